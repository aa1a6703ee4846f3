"""Up to three linear layers that read the same rows, in training: plain or packed, each with a LoRA adapter or none.

`projections` is the specification, which autograd can follow to any order. A program runs it as a few launches (see
programs/backward/linear_steps.py), and its backward half calls `gradients`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.axis.column_sums import column_sums
from fastpatch.ops.dropout.dropout import dropout
from fastpatch.ops.linear import adapters
from fastpatch.ops.linear.casts import cast
from fastpatch.ops.linear.matmul import matmul, project
from fastpatch.ops.linear.unpack import as_matrix
from fastpatch.ops.linear.weights import Weight

Weights = Sequence[Weight]


class Lora(NamedTuple):
    """What the adapters of one call have in common, and the site of each one's dropout."""

    rank: int
    dtype: torch.dtype
    scale: float
    dropped_levels: int
    sites: tuple[int, ...]

    @property
    def settings(self) -> tuple[Any, ...]:
        """As the ops in adapters.py take them."""
        return *adapters.filled(self.sites, 0), self.dropped_levels, self.scale


class Settings(NamedTuple):
    dtype: torch.dtype  # of the products
    result_dtype: torch.dtype
    lora: Lora | None


def products(x: Tensor, weights: Weights, biases: Sequence[Tensor | None]) -> list[Tensor]:
    """Only one weight at a time is unpacked."""
    pairs = zip(weights, biases, strict=True)
    return [project(x, as_matrix(w, x.dtype), bias if bias is None else as_matrix(bias, x.dtype)) for w, bias in pairs]


def projections(
    x: Tensor,
    weights: Weights,
    biases: Sequence[Tensor | None],
    downs: Sequence[Tensor],
    ups: Sequence[Tensor],
    seed: Tensor | None,
    settings: Settings,
) -> list[Tensor]:
    x, lora = x.to(settings.dtype), settings.lora
    pairs = zip(weights, biases, strict=True)
    results = [F.linear(x, as_matrix(w, x.dtype), bias if bias is None else bias.to(x.dtype)) for w, bias in pairs]
    for at, (down, up) in enumerate(zip(downs, ups, strict=True)):
        assert lora
        dropped = x if seed is None else dropout(x, seed, lora.sites[at], lora.dropped_levels)
        results[at] = results[at] + F.linear(F.linear(dropped, down.to(x.dtype)) * lora.scale, up.to(x.dtype))
    return [result.to(settings.result_dtype) for result in results]


def gradients(
    grads: Sequence[Tensor],
    x: Tensor | None,
    weights: Weights,
    weight_dtypes: Sequence[torch.dtype | None],
    bias_dtypes: Sequence[torch.dtype | None],
    adapted: Sequence[Any],
    settings: Settings,
) -> list[Tensor | None]:
    """Those of x, and then of the weights, the biases, the downs and the ups.

    Only a weight or a bias with a dtype gets one, and x gets one only if the `weights` are given. `x` has the dtype of
    the products, and is needed only for trained weights and adapters. `adapted` is `hidden`, `matrices` and the seed.
    """
    dtype, leading = settings.dtype, grads[0].shape[:-1]
    rows = [cast(grad, dtype).reshape(-1, grad.shape[-1]) for grad in grads]
    grad_x = None
    for grad, weight in zip(rows, weights, strict=False):
        grad_x = matmul(grad, as_matrix(weight, dtype), None, grad_x, dtype)
    grad_x = grad_x if grad_x is None else grad_x.view(*leading, -1)
    inputs: Any = x.reshape(-1, x.shape[-1]) if x is not None and any(weight_dtypes) else None
    found: list[Any] = [
        kind and matmul(grad.T, inputs, None, None, kind) for grad, kind in zip(rows, weight_dtypes, strict=True)
    ]
    found += [kind and column_sums(grad, kind) for grad, kind in zip(rows, bias_dtypes, strict=True)]
    if lora := settings.lora:
        hidden, matrices, seed = adapted
        operands = x, hidden, matrices, grad_x, *adapters.filled(rows), seed
        found += adapters.backward(*operands, *lora.settings, lora.rank, lora.dtype)
        grad_x = grad_x if grad_x is None else found.pop()
    return [grad_x, *found]
