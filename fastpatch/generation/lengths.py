"""Lets model code use a static cache's length, which is a tensor, where it was written for an int."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastpatch.generation.state.adapter import Cursor

_ADDS = (Tensor.add, Tensor.__add__, Tensor.__radd__, Tensor.add_, Tensor.__iadd__, torch.add)
_SUBTRACTIONS = (Tensor.sub, Tensor.__sub__, Tensor.sub_, Tensor.__isub__, torch.sub)
_FILLS = (torch.ones, torch.zeros)


class StaticLengths(TorchFunctionMode):
    """Follows the scalars that are the length plus a known number, and takes them as bounds and sizes.

    The rewrites are guesses at what the code means. Comparing the step with stock's decides whether they were right.
    """

    def __init__(self, cursor: Cursor, width: int, capacity: int) -> None:
        super().__init__()
        self._width, self._capacity = width, capacity
        self._by_offset = {0: cursor.start, width: cursor.end}
        self._offsets = {id(x): offset for offset, x in self._by_offset.items()}

    def _at(self, offset: int) -> Tensor:
        if offset not in self._by_offset:
            self._by_offset[offset] = self._by_offset[0] + offset
            self._offsets[id(self._by_offset[offset])] = offset
        return self._by_offset[offset]

    def _size(self, size: Any) -> Any:
        """The size of all the text becomes that of all the slots."""
        if isinstance(size, tuple | list):
            return type(size)(map(self._size, size))
        return self._capacity + self._offsets[id(size)] - self._width if id(size) in self._offsets else size

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, offsets = kwargs or {}, self._offsets
        if args and id(args[0]) in offsets and not kwargs:
            offset = offsets[id(args[0])]
            # Like an int, it never changes in place, so it needs no copy either.
            if func is Tensor.clone:
                return args[0]
            if func in _ADDS + _SUBTRACTIONS and type(args[1]) is int:
                return self._at(offset + (args[1] if func in _ADDS else -args[1]))
            if func in _SUBTRACTIONS and id(args[1]) in offsets:
                return offset - offsets[id(args[1])]
        if func is torch.arange and len(args) == 2 and id(args[0]) in offsets and id(args[1]) in offsets:
            return func(offsets[id(args[1])] - offsets[id(args[0])], **kwargs) + args[0]
        if func in _FILLS or (func is torch.arange and len(args) == 1):
            args = self._size(args)
        if func is Tensor.__getitem__:
            indices = args[1] if type(args[1]) is tuple else (args[1],)
            if any(type(x) is slice and (id(x.start) in offsets or id(x.stop) in offsets) for x in indices):
                return args[0][tuple(self._index(x, args[0].device) for x in indices)]
        return func(*args, **kwargs)

    def _index(self, index: Any, device: torch.device) -> Any:
        """x[length:] is taken to end with the new tokens, and x[:length] with the slots."""
        if type(index) is not slice or index.step is not None:
            return index
        start, stop = self._offsets.get(id(index.start)), self._offsets.get(id(index.stop))
        if start is not None and (stop is not None or index.stop is None):
            return torch.arange((self._width if stop is None else stop) - start, device=device) + index.start
        return slice(index.start, self._size(index.stop))
