"""An output projection and its cross-entropy, a run of the vocabulary at a time. PyTorch on every device.

Splitting the vocabulary, not the tokens, gives each row of the weight's gradient from one product, as stock does.
The backward pass projects again, so that it sees the real incoming gradient: fp16's loss scale works as in stock.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK_VALUES = 2**25  # 128 MB in fp32
ALIGNMENT = 128  # columns; cuBLAS is slower on ragged widths

# (some columns of the logits, which columns) -> the same after scaling, capping and the like
Finish = Callable[[Tensor, slice], Tensor]


def summed_cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, finish: Finish) -> Tensor:
    """`hidden` is [tokens, width], and each target is a row of `weight`. The sum is in fp32 or wider."""
    dtype, wide = hidden.dtype, torch.promote_types(hidden.dtype, torch.float32)

    def summarize(hidden: Tensor, weight: Tensor, bias: Tensor | None, start: int) -> tuple[Tensor, ...]:
        logits = F.linear(hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
        logits = finish(logits, slice(start, start + len(weight))).to(wide)
        column = target - start
        inside = column.clamp(0, len(weight) - 1)
        picked = logits.gather(1, inside[:, None])[:, 0].where(column == inside, 0)
        # Not logsumexp: rounding the peak and the sum into one number blurs the gradients of large logits.
        peak = logits.detach().amax(1)
        return peak, (logits - peak[:, None]).exp().sum(1), picked

    width = max(CHUNK_VALUES // max(len(hidden), 1) // ALIGNMENT, 1) * ALIGNMENT
    weights = weight.split(width)
    biases = [None] * len(weights) if bias is None else bias.split(width)
    hidden = hidden.to(wide)  # so that the chunks' gradients add up without rounding
    with torch.autocast(hidden.device.type, enabled=False):
        chunks = [
            checkpoint(summarize, hidden, *chunk, index * width, use_reentrant=False, preserve_rng_state=False)
            for index, chunk in enumerate(zip(weights, biases, strict=True))
        ]
    peaks, sums, picked = map(torch.stack, zip(*chunks, strict=True))
    peak = peaks.amax(0)
    return ((sums * (peaks - peak).exp()).sum(0).log() + (peak - picked.sum(0))).sum()
