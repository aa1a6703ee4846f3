"""The best token of each row of logits. torch's argmax gives a whole row to one thread block."""

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import launches_directly
from fastpatch.ops.core.layout import with_dense_rows
from fastpatch.ops.core.library import kernels

_SLICE = 4096  # the tokens that one thread block searches


def launch_best_token(logits: Tensor, noise: Tensor | None, temperature: float) -> Tensor:
    """With contiguous `noise`, it is the sample op's draw when no filter drops a token."""
    tokens = logits.new_empty(len(logits), 1, dtype=torch.long)
    winners = tokens.new_empty(len(logits), -(-logits.shape[1] // _SLICE))
    kernels.best_token(with_dense_rows(logits), noise, winners, tokens, temperature)
    return tokens


def best_tokens(scores: Tensor) -> Tensor:
    """`scores.argmax(-1, keepdim=True)`."""
    if scores.dim() != 2 or not launches_directly(scores, scores, None):
        return scores.argmax(-1, keepdim=True)
    return launch_best_token(scores, None, 1.0)
