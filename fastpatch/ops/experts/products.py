"""Products that are grouped by expert, and read the rows of tokens in place.

A matrix is either `of_tokens`, with a row for each token, or sorted (see groups.py). `grouped_linear` takes one kind to
the other: a token's row goes to each of its experts, or the results of a token's slots are added up. Its gradients are
the product in the other direction and `grouped_outer`, whose own are these again.

`weight` is [experts, outputs, inputs], or transposed [experts, inputs, outputs], and `bias` [experts, outputs].
A slot whose expert is out of range gets zeros. Hopper has a kernel for all of these. Other GPUs have the one of
tiled.py, which has no outer products.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import HALF_TYPES, Gradients, define_op
from fastpatch.ops.core.launch_list import launch, new_empty
from fastpatch.ops.core.layout import packed, packed_or_none
from fastpatch.ops.core.library import has_tensor_cores, has_wgmma, kernels
from fastpatch.ops.experts.groups import MOST_SLOTS
from fastpatch.ops.experts.tiled import multiply_in_tiles
from fastpatch.ops.experts.weighted_gate import GROUPED_TYPES, gate_reference
from fastpatch.ops.linear.experts import Gate


def _limit(x: Tensor, other: Tensor, order: Tensor, *_: Any) -> str | None:
    """Names what keeps the kernel from multiplying `x`, on a GPU, with a weight or another matrix."""
    if not (has_wgmma if other.dim() == 2 else has_tensor_cores)(x.get_device()):
        return "this GPU or build"
    if x.dtype not in HALF_TYPES or (other.dtype, other.device) != (x.dtype, x.device):
        return "these dtypes or devices"
    if any(not size or size % 8 for size in (x.shape[1], *other.shape[1:])):
        return "widths that are not multiples of 8"
    return None if 0 < order.numel() <= MOST_SLOTS else "this number of slots"


def by_group(x: Tensor, order: Tensor, starts: Tensor, of_tokens: bool) -> Sequence[Tensor]:
    rows = x.index_select(0, order.flatten() // order.shape[1]) if of_tokens else x
    return rows.split(starts.diff().tolist())


def _reference(
    x: Tensor, weight: Tensor, order: Tensor, starts: Tensor, bias: Tensor | None, of_tokens: bool, transposed: bool
) -> Tensor:
    *groups, lost = by_group(x, order, starts, of_tokens)
    with torch.autocast(x.device.type, enabled=False):
        parts = list(map(torch.mm, groups, weight if transposed else weight.mT))
        parts = parts if bias is None else list(map(torch.add, parts, bias))
        rows = torch.cat([*parts, x.new_zeros(len(lost), parts[0].shape[1])])
        return rows if of_tokens else rows[order.flatten().argsort()].view(*order.shape, rows.shape[1]).sum(1)


def _allocate(
    x: Tensor, weight: Tensor, order: Tensor, starts: Tensor, bias: Tensor | None, of_tokens: bool, transposed: bool
) -> Tensor:
    return new_empty(x, (order.numel() if of_tokens else order.shape[0], weight.shape[2 if transposed else 1]))


def _multiply(
    out: Tensor,
    x: Tensor,
    other: Tensor,
    order: Tensor,
    starts: Tensor,
    bias: Tensor | None,
    of_tokens: bool,
    transposed: bool,
    weights: Tensor | None = None,
    activation: int = 0,
) -> Tensor:
    if not has_wgmma(x.get_device()):
        after = bias, weights, None if weights is None else Gate(activation=activation)
        return multiply_in_tiles(
            out, x, packed(other), (order, starts), *after, of_tokens=of_tokens, transposed=transposed
        )
    operands = packed(x), of_tokens, packed(other), transposed, order, starts, packed_or_none(bias)
    launch(kernels.grouped_products, *operands, weights, activation, out, new_empty(order, [1]))
    return out


def _launch(
    x: Tensor, weight: Tensor, order: Tensor, starts: Tensor, bias: Tensor | None, of_tokens: bool, transposed: bool
) -> Tensor:
    arguments = x, weight, order, starts, bias, of_tokens, transposed
    out = _allocate(*arguments)
    if of_tokens:
        return _multiply(out, *arguments)
    launch(kernels.add_slots, _multiply(new_empty(x, (order.numel(), out.shape[1])), *arguments), out)
    return out


def _gradient(
    saved: Sequence[Any], settings: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Gradients:
    (x, weight, order, starts, _), (of_tokens, transposed), (grad,) = saved, settings, grads
    results: list[Tensor | None] = [None] * 5
    if needs[0]:
        results[0] = grouped_linear(grad, weight, order, starts, None, not of_tokens, not transposed)
    if needs[1]:
        results[1] = grouped_outer(*((x, grad) if transposed else (grad, x)), order, starts, of_tokens == transposed)
    if needs[4]:
        ones = grad.new_ones(order.shape[0] if of_tokens else order.numel(), 8)
        results[4] = grouped_outer(ones, grad, order, starts, of_tokens)[:, 0]
    return results


def _gated_reference(*arguments: Any) -> Tensor:
    x, weight, order, starts, bias, weights, transposed, activation = arguments
    product = _reference(x, weight, order, starts, bias, True, transposed)
    return gate_reference(product, weights, order, activation)


def _allocate_gated(x: Tensor, weight: Tensor, order: Tensor, *others: Any) -> Tensor:
    *_, transposed, _ = others
    return new_empty(x, (order.numel(), weight.shape[2 if transposed else 1] // 2))


def _launch_gated(*arguments: Any) -> Tensor:
    x, weight, order, starts, bias, weights, transposed, activation = arguments
    out = _allocate_gated(*arguments)
    return _multiply(out, x, weight, order, starts, bias, True, transposed, weights.contiguous(), activation)


def _outer_reference(x: Tensor, y: Tensor, order: Tensor, starts: Tensor, of_tokens: bool) -> Tensor:
    pairs = zip(by_group(x, order, starts, of_tokens), by_group(y, order, starts, not of_tokens), strict=True)
    with torch.autocast(x.device.type, enabled=False):
        return torch.stack([left.T @ right for left, right in pairs][:-1])


def _allocate_outer(x: Tensor, y: Tensor, order: Tensor, starts: Tensor, of_tokens: bool) -> Tensor:
    return x.new_empty(starts.shape[0] - 2, x.shape[1], y.shape[1])


def _launch_outer(x: Tensor, y: Tensor, order: Tensor, starts: Tensor, of_tokens: bool) -> Tensor:
    return _multiply(_allocate_outer(x, y, order, starts, of_tokens), x, y, order, starts, None, of_tokens, False)


def _outer_gradient(saved: Sequence[Any], settings: Sequence[Any], grads: Sequence[Tensor], _: object) -> Gradients:
    (x, y, order, starts), (of_tokens,), (grad,) = saved, settings, grads
    grad_x = grouped_linear(y, grad, order, starts, None, not of_tokens, False)
    return grad_x, grouped_linear(x, grad, order, starts, None, of_tokens, True), None, None


grouped_linear = define_op(
    "grouped_linear",
    "(Tensor x, Tensor weight, Tensor order, Tensor starts, Tensor? bias, bool of_tokens, bool transposed) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    dtypes=GROUPED_TYPES,
    gradient=_gradient,
    limit=_limit,
    is_listed=True,
)
# `weighted_gate` of the product of tokens, in one launch. It has no gradient, for which the product must be kept.
gated_grouped_linear = define_op(
    "gated_grouped_linear",
    "(Tensor x, Tensor weight, Tensor order, Tensor starts, Tensor? bias, Tensor weights, bool transposed, "
    "int activation) -> Tensor",
    reference=_gated_reference,
    launch=_launch_gated,
    allocate=_allocate_gated,
    dtypes=GROUPED_TYPES,
    limit=_limit,
    is_listed=True,
)
# For each expert, x.T @ y over its slots. `of_tokens` is about `x`, and `y` is of the other kind.
grouped_outer = define_op(
    "grouped_outer",
    "(Tensor x, Tensor y, Tensor order, Tensor starts, bool of_tokens) -> Tensor",
    reference=_outer_reference,
    launch=_launch_outer,
    allocate=_allocate_outer,
    dtypes=GROUPED_TYPES,
    gradient=_outer_gradient,
    limit=_limit,
)
