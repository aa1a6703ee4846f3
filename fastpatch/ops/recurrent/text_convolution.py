"""Whole texts through a short causal convolution of each channel, with an optional SiLU.

x is [batch, tokens, channels], the weight [channels, taps] and the bias [channels]. The result is like x.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.core.dispatch import Gradients, define_op, gradients_of
from fastpatch.ops.core.layout import aligned, contiguous
from fastpatch.ops.core.library import kernels
from fastpatch.ops.core.precision import widened
from fastpatch.ops.recurrent.operands import are_floats

MOST_TAPS = 4
_RUN = 32  # tokens for which the kernel sums the parameters' gradients


def takes(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the op may be called with these tensors."""
    return (
        are_floats(x, weight, bias)
        and (x.dim(), weight.dim()) == (3, 2)
        and x.shape[2] == weight.shape[0]
        and (bias is None or (bias.shape, bias.dtype) == (weight.shape[:1], weight.dtype))
        and weight.shape[0] % 4 == 0
        and weight.shape[1] <= MOST_TAPS
    )


def _reference(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    taps = weight.shape[1]
    out = (F.pad(widened(x), (0, 0, taps - 1, 0)).unfold(1, taps, 1) * weight).sum(-1)
    out = out if bias is None else out + bias
    return (F.silu(out) if silu else out).to(x.dtype).contiguous()


def _allocate(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _launch(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    kernels.convolution(aligned(x), weight.contiguous(), contiguous(bias), None, out := _allocate(x), None, silu)
    return out


def _backward_reference(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, has_parameters: bool
) -> list[Tensor]:
    found = gradients_of(lambda *given: _reference(given[0], given[1], given[2], silu), (x, weight, bias), grad)
    return [x for x in found[: 3 if has_parameters else 1] if x is not None]


def _allocate_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, has_parameters: bool
) -> list[Tensor]:
    return [_allocate(x) for x in ((x, weight, bias) if has_parameters else (x,)) if x is not None]


def _launch_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, has_parameters: bool
) -> list[Tensor]:
    (batch, tokens, channels), taps = x.shape, weight.shape[1]
    d_x, *d_parameters = _allocate_backward(grad, x, weight, bias, silu, has_parameters)
    runs = batch * -(-tokens // _RUN)
    parts = x.new_empty(runs, taps + 1, channels, dtype=torch.float32) if has_parameters else None
    kernels.convolution(aligned(x), weight.contiguous(), contiguous(bias), aligned(grad), d_x, parts, silu)
    if parts is not None:
        sums = parts.sum(0)
        for target, source in zip(d_parameters, (sums[:-1].T, sums[-1]), strict=False):
            target.copy_(source)
    return [d_x, *d_parameters]


def _gradient(
    saved: Sequence[Any], settings: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Gradients:
    return [*backward(grads[0], *saved, *settings, needs[1] or needs[2]), None, None][:3]


text_convolution = define_op(
    "text_convolution",
    "(Tensor x, Tensor weight, Tensor? bias, bool silu) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    gradient=_gradient,
)
# Returns the gradient of x, and with `has_parameters` those of the weight and any bias.
backward = define_op(
    "text_convolution_backward",
    "(Tensor grad, Tensor x, Tensor weight, Tensor? bias, bool silu, bool has_parameters) -> Tensor[]",
    reference=_backward_reference,
    launch=_launch_backward,
    allocate=_allocate_backward,
)
