"""The real tokens of a padded batch, as one axis."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fastpatch.ops.attention.take_tokens import take_tokens
from fastpatch.ops.core.layout import is_packed


class PackedTokens:
    """`real` is a boolean [batch, length]. Unpacked states have `fill` at the other places. It waits for the GPU.

    A tensor that has not changed since it was packed or unpacked need not be packed again. But a change through `.data`
    leaves no trace, so that holds only while `trusts_versions` says so.
    """

    def __init__(self, real: Tensor, fill: float = 0.0, trusts_versions: Callable[[], bool] = lambda: False) -> None:
        self.shape, self._fill, self._trusts_versions = real.shape, fill, trusts_versions
        self.places = real.flatten().nonzero().int().view(1, -1)  # of each real token, in the flattened batch
        self.count = self.places.shape[1]
        self.ranks = (real.flatten().cumsum(0, dtype=torch.int32).view(real.shape) * real).sub_(1)  # -1 for padding
        self._has_padding = self.count < real.numel()
        # Padded tensors, each with its version and its packed form. Of the unpacked ones, only the latest is kept.
        self._given, self._returned = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    @functools.cached_property
    def _positions(self) -> Tensor:
        """Of each real token, in its row."""
        return self.places[0] % self.shape[1]

    def pack(self, x: Tensor) -> Tensor:
        """Turns [batch or 1, length, ...] into [1, count, ...]."""
        version, packed = self._returned.get(x) or self._given.get(x, (None, None))
        if packed is not None and version == x._version and not x.requires_grad and self._trusts_versions():
            return packed
        if len(x) != self.shape[0]:
            packed = x.index_select(1, self._positions)
        else:
            rows = x.reshape(1, 1, self.shape.numel(), -1)
            rows = take_tokens(rows, self.places, self.ranks.view(1, -1), 0.0) if self._has_padding else rows
            packed = rows.view(1, self.count, *x.shape[2:])
        if x not in self._returned:
            self._remember(self._given, x, packed)
        return packed

    def unpack(self, x: Tensor) -> Tensor:
        """Turns [1, count, ...] into [batch, length, ...]."""
        rows = x.reshape(1, 1, self.count, -1)
        rows = take_tokens(rows, self.ranks, self.places, self._fill) if self._has_padding else rows
        padded = rows.view(*self.shape, *x.shape[2:])
        self._returned.clear()
        self._remember(self._returned, padded, x)
        return padded

    def unpack_heads(self, x: Tensor) -> Tensor:
        """Turns [1, heads, count, size] into a cache's [batch, heads, length, size], with zeros for the padding."""
        return take_tokens(x, self.ranks, self.places, 0.0)

    def _remember(self, table: WeakIdKeyDictionary, padded: Tensor, packed: Tensor) -> None:
        """With gradients, a hook on the padded tensor must get its own. Inference mode counts no versions."""
        if self._has_padding and not (padded.requires_grad or padded.is_inference()) and is_packed(packed):
            table[padded] = padded._version, packed
