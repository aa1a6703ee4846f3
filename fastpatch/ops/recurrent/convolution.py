"""One token through a short causal convolution of each channel.

The token is [batch, channels, 1], and the weight [channels, taps]. The state, [batch, channels, taps], holds the last
inputs, oldest first, and is shifted in place.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.core.dispatch import define_op
from fastpatch.ops.core.layout import contiguous
from fastpatch.ops.core.library import kernels
from fastpatch.ops.core.precision import widened
from fastpatch.ops.recurrent.operands import are_floats

MOST_TAPS = 8


def takes(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the op may be called with these tensors."""
    return (
        are_floats(x, state, weight, bias)
        and all(t is None or t.dtype is x.dtype for t in (state, weight, bias))
        and state.dim() == 3
        and (x.shape, weight.shape) == ((*state.shape[:2], 1), state.shape[1:])
        and (bias is None or bias.shape == weight.shape[:1])
        and state.shape[2] <= MOST_TAPS
        and state.is_contiguous()
    )


def _reference(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    state.copy_(torch.cat([state[..., 1:], x], -1))
    out = (widened(state) * weight).sum(-1, keepdim=True)
    out = out if bias is None else out + bias[:, None]
    return (F.silu(out) if silu else out).to(x.dtype)


@dataclass
class ConvolutionStep:
    """A launch of the op, which may also take on a product before it and one after it."""

    x: Tensor
    state: Tensor
    weight: Tensor
    bias: Tensor | None
    silu: bool
    out: Tensor
    in_gate: Tensor | None = None  # multiplies x
    out_gate: Tensor | None = None
    gated: Tensor | None = None  # takes out * out_gate

    def run(self) -> None:
        if self.x.is_cuda:
            inputs = self.x, self.in_gate, self.out_gate, self.weight.contiguous(), contiguous(self.bias)
            kernels.convolution_step(self.state, *inputs, self.out, self.gated, self.silu)
            return
        x = self.x if self.in_gate is None else self.x * self.in_gate
        self.out.copy_(_reference(x, self.state, self.weight, self.bias, self.silu))
        if self.out_gate is not None and self.gated is not None:
            self.gated.copy_(self.out * self.out_gate)


def _allocate(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _launch(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    ConvolutionStep(x, state, weight, bias, silu, out := _allocate(x)).run()
    return out


convolution_step = define_op(
    "convolution_step",
    "(Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias, bool silu) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
)
