"""Draws [rows, 1] tokens from [rows, vocabulary] logits, filtered by temperature, top-k, top-p and min-p in turn.

`noise` is exponentially distributed, in fp32. Given the noise that torch.multinomial would draw, the tokens are its
tokens. A row that has no distribution, through NaN or inf, gives -1.
"""

import math

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import FLOAT_TYPES, HALF_TYPES, define_op, launches_directly
from fastpatch.ops.core.layout import with_dense_rows
from fastpatch.ops.core.library import kernels
from fastpatch.ops.sampling.best_token import launch_best_token

_LARGEST_FP32_TOP_K = 256
_LEAST_TEMPERATURE_IN_LOGARITHMS = 0.1  # Below this, a scaled logit is so large that it rounds its noise away.


def _reference(logits: Tensor, noise: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    scores, order = (logits.float() / temperature).sort(stable=True)
    scores = scores.masked_fill(scores < scores[:, -min(top_k, scores.shape[1]), None], -math.inf)
    shares = scores.softmax(-1)
    dropped = (shares.cumsum(-1) <= 1 - top_p) | (shares < min_p * shares[:, -1:])
    dropped[:, -1] = False
    shares = shares.scatter(1, order, shares.masked_fill(dropped, 0))
    return (shares / noise).argmax(-1, keepdim=True).where(scores[:, -1:].isfinite(), -1)


def _allocate(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(len(logits), 1, dtype=torch.long)


def _launch(logits: Tensor, noise: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    rows, vocabulary = logits.shape
    if top_k >= vocabulary and top_p >= 1 and min_p <= 0 and temperature >= _LEAST_TEMPERATURE_IN_LOGARITHMS:
        return launch_best_token(logits, noise.contiguous(), temperature)
    out = _allocate(logits)
    if logits.dtype in HALF_TYPES:
        kernel, scratch = kernels.sample, logits.new_zeros(rows, 2**16, dtype=torch.int32)
    else:
        kernel, scratch = kernels.sample_fp32, logits.new_empty(rows, 1024, dtype=torch.int32)
    kernel(with_dense_rows(logits), noise.contiguous(), scratch, out, temperature, min(top_k, vocabulary), top_p, min_p)
    return out


def beats_sorting(logits: Tensor, top_k: int, top_p: float) -> bool:
    """Whether a kernel serves these logits, and quickly. In fp32 it is slow to find a cut among many tokens."""
    return launches_directly(logits, logits, None) and (
        logits.dtype in HALF_TYPES or top_k <= _LARGEST_FP32_TOP_K or (top_k >= logits.shape[1] and top_p >= 1)
    )


sample = define_op(
    "sample",
    "(Tensor logits, Tensor noise, float temperature, int top_k, float top_p, float min_p) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    dtypes=FLOAT_TYPES,
)
