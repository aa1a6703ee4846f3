"""`grouped_linear` on packed experts, which are read as they are stored. Only x and the bias get gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import FLOAT_TYPES, Gradients, define_op
from fastpatch.ops.core.launch_list import launch, new_empty
from fastpatch.ops.core.library import has_tensor_cores, kernels
from fastpatch.ops.experts import weights as stored
from fastpatch.ops.experts.groups import MOST_SLOTS
from fastpatch.ops.experts.products import by_group
from fastpatch.ops.experts.tiled import multiply_in_tiles
from fastpatch.ops.experts.weighted_gate import weighted
from fastpatch.ops.linear.experts import Gate
from fastpatch.ops.linear.unpack import STORED_TYPES
from fastpatch.ops.linear.weights import Packed


def _operands(*args: Any) -> tuple[Any, ...]:
    """The arguments of `packed_grouped_linear`, from those of its op."""
    x, order, starts, bias, weights, *described, of_tokens, numbers = args
    gate = Gate(bool(numbers[0]), int(numbers[1]), *numbers[2:]) if numbers else None
    return x, Packed.from_arguments(*described), order, starts, of_tokens, bias, weights, gate


def _times_experts(groups: Sequence[Tensor], weight: Packed, bias: Tensor | None, is_backward: bool) -> Tensor:
    """Sorted rows in fp32. It unpacks one expert at a time, and only those that were chosen."""
    parts = []
    for expert, rows in enumerate(groups):
        if expert == len(weight) or not len(rows):
            parts.append(rows.new_zeros(len(rows), weight.shape[1 + is_backward], dtype=torch.float32))
            continue
        matrix = stored.matrices_of(weight, expert, False)
        with torch.autocast(rows.device.type, enabled=False):
            parts.append(rows.float() @ (matrix if is_backward else matrix.T) + (0 if bias is None else bias[expert]))
    return torch.cat(parts)


def _of_each_token(rows: Tensor, order: Tensor) -> Tensor:
    return rows[order.flatten().argsort()].unflatten(0, order.shape).sum(1)


def _reference(*args: Any) -> Tensor:
    x, weight, order, starts, of_tokens, bias, weights, gate = _operands(*args)
    rows = _times_experts(by_group(x, order, starts, of_tokens), weight, bias, False)
    rows = gate.reference(rows) if gate else rows
    rows = rows if weights is None else weighted(rows, weights, order)
    return (rows if of_tokens else _of_each_token(rows, order)).to(x.dtype)


def _allocate(*args: Any) -> Tensor:
    x, weight, order, _, of_tokens, _, _, gate = _operands(*args)
    return new_empty(x, (order.numel() if of_tokens else order.shape[0], weight.shape[1] // (2 if gate else 1)))


def _limit(*args: Any) -> str | None:
    x, weight, order, _, _, bias, weights, _ = _operands(*args)
    if not has_tensor_cores(x.get_device()):
        return "this GPU or build"
    if weight.data.device != x.device or weight.shape[-1] != x.shape[1] or not 0 < order.numel() <= MOST_SLOTS:
        return "these shapes or devices"
    for operand, shape in (bias, weight.shape[:2]), (weights, order.shape):
        if operand is not None and (
            (operand.shape, operand.device) != (shape, x.device) or operand.dtype not in FLOAT_TYPES
        ):
            return "this bias or these routing weights"
    return stored.packed_problem(weight, x.dtype)


def _launch(*args: Any) -> Tensor:
    x, weight, order, starts, of_tokens, bias, weights, gate = _operands(*args)
    out = _allocate(*args)
    rows = out if of_tokens else new_empty(x, (order.numel(), out.shape[1]))
    multiply_in_tiles(rows, x, weight, (order, starts), bias, weights, gate, of_tokens=of_tokens)
    if not of_tokens:
        launch(kernels.add_slots, rows, out)
    return out


def _gradient(
    saved: Sequence[Any], settings: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Gradients:
    """There is no kernel for this direction, so it waits for the sizes of the groups."""
    _, weight, order, starts, of_tokens, bias, weights, gate = _operands(None, *saved, *settings)
    if gate or weights is not None:
        raise RuntimeError("packed_grouped_linear has no gradient through a gate or routing weights")
    groups, results = by_group(grads[0], order, starts, not of_tokens), list[Any]([None] * (len(saved) + 1))
    if needs[0]:
        rows = _times_experts(groups, weight, None, True)
        results[0] = (_of_each_token(rows, order) if of_tokens else rows).to(grads[0].dtype)
    if needs[3]:
        results[3] = torch.stack([rows.sum(0, dtype=bias.dtype) for rows in groups[:-1]])
    return results


_product = define_op(
    "packed_grouped_linear",
    f"(Tensor x, Tensor order, Tensor starts, Tensor? bias, Tensor? weights, {stored.SCHEMA}, bool of_tokens, "
    "float[] gate) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    dtypes=STORED_TYPES,
    gradient=_gradient,
    save=lambda arguments, _: arguments[1 : 5 + stored.SCHEMA.count("Tensor")],
    limit=_limit,
    is_listed=True,
)


def packed_grouped_linear(
    x: Tensor,
    weight: Packed,
    order: Tensor,
    starts: Tensor,
    of_tokens: bool,
    bias: Tensor | None = None,
    weights: Tensor | None = None,
    gate: Gate | None = None,
) -> Tensor:
    """Each slot's product with its bias goes through the gate, which must suit the weight, and then gets its weight."""
    described = stored.as_arguments(weight, False)
    return _product(x, order, starts, bias, weights, *described, of_tokens, tuple(map(float, gate or ())))
