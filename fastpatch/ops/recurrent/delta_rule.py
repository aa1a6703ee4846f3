"""The gated delta rule, over any number of tokens.

q and k are [batch, tokens, key_heads, key_size], and v is [batch, tokens, heads, value_size]. `decay`, a logarithm,
and `beta` are [batch, tokens, heads]. The state is [batch, heads, key_size, value_size] in fp32, or None for zeros.
The op gives an output like v, and the new state.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.activation.activations import SILU
from fastpatch.ops.core.dispatch import Gradients, define_op
from fastpatch.ops.core.layout import with_dense_rows
from fastpatch.ops.core.library import kernels
from fastpatch.ops.core.precision import widened
from fastpatch.ops.norm import norm_kernel
from fastpatch.ops.recurrent import delta_chunks
from fastpatch.ops.recurrent.operands import are_floats, is_state, unit_keys

LARGEST_HEAD = 128  # of keys; of values too, with a norm
FEWEST_TOKENS_IN_CHUNKS = 32  # Fewer are faster one at a time.


def takes(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None) -> bool:
    """Whether the op may be called with these tensors."""
    if not (are_floats(q, k, v, decay, beta, state) and q.dim() == v.dim() == 4 and q.dtype is k.dtype is v.dtype):
        return False
    batch, tokens, heads, value_size = v.shape
    return (
        q.shape == k.shape
        and q.shape[:2] == (batch, tokens)
        and decay.shape == beta.shape == (batch, tokens, heads)
        and heads % q.shape[2] == 0
        and q.shape[3] <= LARGEST_HEAD
        and is_state(state, (batch, heads, q.shape[3], value_size))
    )


def _reference(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    q, k = (unit_keys(x, v.shape[2])[..., None] for x in (q, k))
    state = q.new_zeros(len(v), *k.shape[2:4], v.shape[3]) if state is None else state
    outputs = []
    for t in range(v.shape[1]):
        state = state * widened(decay[:, t, :, None, None]).exp()
        delta = (v[:, t] - (k[:, t] * state).sum(2)) * beta[:, t, :, None]
        state = state + k[:, t] * delta[:, :, None]
        outputs.append((q[:, t] * state).sum(2) * q.shape[3] ** -0.5)
    return torch.stack(outputs, 1).to(v.dtype), state


class HeadNorm(NamedTuple):
    """An RMS norm of each head's output, times an activated gate. `gate` and `out` have the shape of v."""

    gate: Tensor
    weight: Tensor
    out: Tensor
    eps: float
    offset: float
    activation: int  # SILU or SIGMOID


@dataclass
class DeltaRule:
    """A launch of the op, which may also take on the steps that make its gates and, for one token, a norm."""

    q: Tensor
    k: Tensor
    v: Tensor
    decay: Tensor
    beta: Tensor
    state: Tensor | None
    out: Tensor
    new_state: Tensor  # may be `state`
    rates: tuple[Tensor, Tensor] | None = None  # a and b, contiguous [heads], for -exp(a) * softplus(decay + b)
    beta_is_logit: bool = False
    norm: HeadNorm | None = None

    def run(self) -> None:
        if not self.q.is_cuda:
            self._reference()
            return
        gates = self.decay, self.beta, *(self.rates or (None, None)), self.beta_is_logit
        norm = (*self.norm[:5], self.norm.activation == SILU) if self.norm else (None, None, None, 0.0, 0.0, False)
        heads = map(with_dense_rows, (self.q, self.k, self.v))
        kernels.delta_rule(*heads, *gates, self.state, self.new_state, self.out, *norm)

    def _reference(self) -> None:
        decay, beta = widened(self.decay), widened(self.beta)
        if self.rates:
            decay = -widened(self.rates[0]).exp() * F.softplus(decay + self.rates[1])
        out, state = _reference(
            self.q, self.k, self.v, decay, beta.sigmoid() if self.beta_is_logit else beta, self.state
        )
        self.out.copy_(out)
        self.new_state.copy_(state)
        if norm := self.norm:
            settings = norm.eps, norm.offset, norm_kernel.UNROUNDED, False, False, norm_kernel.GATE_AFTER
            norm.out.copy_(
                norm_kernel.norm(out, norm.gate, norm.weight, None, norm.out.dtype, *settings, norm.activation)
            )


def _allocate(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return v.new_empty(v.shape), v.new_empty(len(v), v.shape[2], k.shape[3], v.shape[3], dtype=torch.float32)


def _launch(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    results = _allocate(q, k, v)
    if v.shape[1] >= FEWEST_TOKENS_IN_CHUNKS and delta_chunks.takes(q, v):
        delta_chunks.launch(q, k, v, decay, beta, state, *results)
    else:
        DeltaRule(q, k, v, decay, beta, state, *results).run()
    return results


def _gradient(
    saved: Sequence[Any], settings: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Gradients:
    return [*delta_chunks.backward(*grads, *saved), None][:6]


delta_rule = define_op(
    "delta_rule",
    "(Tensor q, Tensor k, Tensor v, Tensor decay, Tensor beta, Tensor? state) -> (Tensor, Tensor)",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    gradient=_gradient,
)
