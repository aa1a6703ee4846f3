"""The gated delta rule in chunks on tensor cores, and its gradients. `delta_rule.py` describes the operands.

The new state is as exact as in fp32, and all else as in bf16. fp16 has no such kernels, as a state's gradient would
fall out of its range.
"""

from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import define_op, gradients_of
from fastpatch.ops.core.layout import aligned, packed_or_none
from fastpatch.ops.core.library import has_tensor_cores, kernels
from fastpatch.ops.core.precision import widened
from fastpatch.ops.recurrent.operands import unit_keys

CHUNK = 64


def takes(q: Tensor, v: Tensor) -> bool:
    """Whether the kernels take these operands, given that the op does."""
    has_packs = q.shape[-1] % 8 == 0 and v.shape[-1] % 8 == 0
    return v.dtype is torch.bfloat16 and has_packs and v.is_cuda and has_tensor_cores(v.get_device())


def in_pytorch(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The kernels' steps. Autograd keeps a state for each chunk of these, and for each token of the op's reference."""
    q, k = (unit_keys(x, v.shape[2]) for x in (q, k))
    state = q.new_zeros(len(v), *k.shape[2:], v.shape[3]) if state is None else state
    operands = q * q.shape[3] ** -0.5, k, v, decay[..., None], beta[..., None]
    outputs, chunks = [], zip(*(widened(x).transpose(1, 2).split(CHUNK, 2) for x in operands), strict=True)
    for queries, keys, values, decays, betas in chunks:
        so_far = decays.cumsum(2)
        weights = (so_far - so_far.mT).tril().exp().tril() * betas.mT
        unexplained = values - so_far.exp() * (keys @ state)
        errors = torch.linalg.solve_triangular(keys @ keys.mT * weights, unexplained, upper=False, unitriangular=True)
        outputs.append(so_far.exp() * (queries @ state) + (queries @ keys.mT * weights) @ errors)
        state = so_far[:, :, -1:].exp() * state + (keys.mT * weights[:, :, -1:]) @ errors
    return torch.cat(outputs, 2).transpose(1, 2).to(v.dtype), state


def _scratch(v: Tensor, is_backward: bool) -> Tensor:
    return v.new_empty(kernels.delta_scratch_bytes(*v.shape, is_backward), dtype=torch.uint8)


def launch(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None, *results: Tensor
) -> None:
    kernels.delta_chunks(aligned(q), aligned(k), aligned(v), decay, beta, state, _scratch(v, False), *results)


def _backward_reference(d_out: Tensor, d_new_state: Tensor | None, *operands: Any) -> list[Tensor]:
    grads = (d_out,) if d_new_state is None else (d_out, d_new_state)
    found = gradients_of(lambda *given: in_pytorch(*given)[: len(grads)], operands, grads)
    return [x for x in found if x is not None]


def _allocate_backward(d_out: Tensor, d_new_state: Tensor | None, *operands: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in operands if x is not None]


def _launch_backward(d_out: Tensor, d_new_state: Tensor | None, *operands: Any) -> list[Tensor]:
    q, k, v, *others = operands
    results = _allocate_backward(d_out, d_new_state, *operands)
    grads = aligned(d_out), packed_or_none(d_new_state)
    inputs = aligned(q), aligned(k), aligned(v), *others
    kernels.delta_chunks_backward(*inputs, _scratch(v, True), *grads, *[*results, None][:6])
    return results


# Returns the gradient of each operand that is not None.
backward = define_op(
    "delta_rule_backward",
    "(Tensor d_out, Tensor? d_new_state, Tensor q, Tensor k, Tensor v, Tensor decay, Tensor beta, Tensor? state) "
    "-> Tensor[]",
    reference=_backward_reference,
    launch=_launch_backward,
    allocate=_allocate_backward,
    limit=lambda d_out, _, q, *others: None if takes(q, d_out) else "this dtype, head size or GPU",
)
