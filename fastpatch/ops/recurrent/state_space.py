"""Mamba-2's state space model, over any number of tokens.

x is [batch, tokens, heads, head_size], `step` [batch, tokens, heads], and b and c [batch, tokens, groups, state_size].
`rate`, `step_bias` and `skip` are [heads]. The state is [batch, heads, head_size, state_size] in fp32, or None for
zeros. The op gives an output like x but of `dtype`, and the new state.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.core.dispatch import define_op
from fastpatch.ops.core.layout import contiguous, with_dense_rows
from fastpatch.ops.core.library import kernels
from fastpatch.ops.core.precision import widened
from fastpatch.ops.recurrent.operands import are_floats, for_each_head, is_state

LARGEST_STATE_SIZE = 256


def takes(
    x: Tensor, step: Tensor, b: Tensor, c: Tensor, rate: Tensor, step_bias: Tensor, skip: Tensor, state: Tensor | None
) -> bool:
    """Whether the op may be called with these tensors."""
    if not (are_floats(x, step, b, c, rate, step_bias, skip, state) and x.dim() == b.dim() == 4):
        return False
    batch, tokens, heads, head_size = x.shape
    return (
        step.shape == (batch, tokens, heads)
        and b.shape == c.shape
        and b.shape[:2] == (batch, tokens)
        and rate.shape == step_bias.shape == skip.shape == (heads,)
        and heads % b.shape[2] == 0
        and b.shape[3] <= LARGEST_STATE_SIZE
        and is_state(state, (batch, heads, head_size, b.shape[3]))
    )


def _reference(x: Tensor, step: Tensor, b: Tensor, c: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    rate, step_bias, skip, state, shortest_step, longest_step, dtype = others
    b, c = (for_each_head(t, x.shape[2])[:, :, :, None] for t in (b, c))
    step = F.softplus(widened(step) + step_bias).clamp(shortest_step, longest_step)[..., None]
    state = b.new_zeros(len(x), *x.shape[2:], b.shape[-1]) if state is None else state
    outputs = []
    for t in range(x.shape[1]):
        state = state * (step[:, t] * rate[:, None]).exp()[..., None] + (step[:, t] * x[:, t])[..., None] * b[:, t]
        outputs.append((state * c[:, t]).sum(-1) + widened(skip[:, None]) * x[:, t])
    return torch.stack(outputs, 1).to(dtype), state


@dataclass
class StateSpace:
    """A launch of the op, which may also take on the steps that make its rate and, for one token, a gate."""

    x: Tensor
    step: Tensor
    b: Tensor
    c: Tensor
    rate: Tensor
    step_bias: Tensor
    skip: Tensor
    state: Tensor | None
    shortest_step: float
    longest_step: float
    out: Tensor
    new_state: Tensor  # may be `state`
    rate_is_log: bool = False  # if so, the rate is -exp(rate)
    gate: Tensor | None = None  # like x, with dense rows
    gated: Tensor | None = None  # takes out * silu(gate)

    def run(self) -> None:
        x, b, c = map(with_dense_rows, (self.x, self.b, self.c))
        limits = self.shortest_step, self.longest_step
        if x.is_cuda:
            per_head = map(contiguous, (self.rate, self.step_bias, self.skip))
            results = self.new_state, self.out, self.gate, self.gated
            kernels.state_space(x, self.step, b, c, *per_head, self.rate_is_log, *limits, self.state, *results)
            return
        rate = -widened(self.rate).exp() if self.rate_is_log else self.rate
        out, state = _reference(
            x, self.step, b, c, rate, self.step_bias, self.skip, self.state, *limits, self.out.dtype
        )
        self.out.copy_(out)
        self.new_state.copy_(state)
        if self.gate is not None and self.gated is not None:
            self.gated.copy_(out * F.silu(widened(self.gate)))


def _allocate(x: Tensor, step: Tensor, b: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    state = x.new_empty(len(x), *x.shape[2:], b.shape[3], dtype=torch.float32)
    return x.new_empty(x.shape, dtype=others[-1]), state


def _launch(*arguments: Any) -> tuple[Tensor, Tensor]:
    results = _allocate(*arguments)
    fields: tuple[Any, ...] = *arguments[:-1], *results
    StateSpace(*fields).run()
    return results


state_space = define_op(
    "state_space",
    "(Tensor x, Tensor step, Tensor b, Tensor c, Tensor rate, Tensor step_bias, Tensor skip, Tensor? state, "
    "float shortest_step, float longest_step, ScalarType dtype) -> (Tensor, Tensor)",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
)
