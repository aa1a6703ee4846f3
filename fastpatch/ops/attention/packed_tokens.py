"""The real tokens of a padded batch, as one axis."""

import torch
from torch import Tensor

from fastpatch.ops.attention.take_tokens import take_tokens


class PackedTokens:
    """`real` is a boolean [batch, length]. Unpacked states have `fill` at the other places. It waits for the GPU."""

    def __init__(self, real: Tensor, fill: float = 0.0) -> None:
        self.shape, self._fill = real.shape, fill
        self.places = real.flatten().nonzero().int().view(1, -1)  # of each real token, in the flattened batch
        self.count = self.places.shape[1]
        self.ranks = (real.flatten().cumsum(0, dtype=torch.int32).view(real.shape) * real).sub_(1)  # -1 for padding
        self._columns = self.places[0] % real.shape[1]
        self._has_padding = self.count < real.numel()

    def pack(self, x: Tensor) -> Tensor:
        """Turns [batch or 1, length, ...] into [1, count, ...]."""
        if len(x) != self.shape[0]:
            return x.index_select(1, self._columns)
        rows = x.reshape(1, 1, self.shape.numel(), -1)
        rows = take_tokens(rows, self.places, self.ranks.view(1, -1), 0.0) if self._has_padding else rows
        return rows.view(1, self.count, *x.shape[2:])

    def unpack(self, x: Tensor) -> Tensor:
        """Turns [1, count, ...] into [batch, length, ...]."""
        rows = x.reshape(1, 1, self.count, -1)
        rows = take_tokens(rows, self.ranks, self.places, self._fill) if self._has_padding else rows
        return rows.view(*self.shape, *x.shape[2:])

    def unpack_heads(self, x: Tensor) -> Tensor:
        """Turns [1, heads, count, size] into a cache's [batch, heads, length, size], with zeros for the padding."""
        return take_tokens(x, self.ranks, self.places, 0.0)
