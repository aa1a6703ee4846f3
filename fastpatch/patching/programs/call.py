"""One call of a layer, taken apart into its tensors and two keys."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fastpatch.compat import caches
from fastpatch.programs.symbolic.tracer import Untraceable
from fastpatch.programs.templates import CONSTANTS

_ALIGNMENT = 16  # of an address, the most that any choice of kernel goes by


class LayerCall:
    """Calls with the same `form` differ only in their `layouts`, and in the values of their tensors."""

    __slots__ = ("_cache_index", "_facts", "_layouts", "args", "cache", "form", "kwargs", "layouts", "tensors")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], cache_index: int | None) -> None:
        self.args, self.kwargs, self._cache_index = args, kwargs, cache_index
        self.tensors: list[Tensor] = []
        self.cache: Any = None
        self._facts: list[Any] = [autocast_settings(), *kwargs]
        self._layouts: list[Any] = []
        self._add((*args, *kwargs.values()))
        self.form: Hashable = tuple(self._facts)
        self.layouts: Hashable = tuple(self._layouts)

    def _add(self, values: tuple[Any, ...]) -> None:
        facts, tensors = self._facts, self.tensors
        facts.append(len(values))
        for value in values:
            kind = type(value)
            if kind is Tensor and value.layout is torch.strided and not value.is_nested:
                twin = next((at for at, x in enumerate(tensors) if x is value), None)
                facts.append((value.dtype, value.device, value.dim(), twin))
                self._layouts += value.shape, value.stride(), value.data_ptr() % _ALIGNMENT
                tensors.append(value)
            elif kind in CONSTANTS:
                facts.append((kind, value))
            elif kind is tuple:
                self._add(value)
            elif self.cache is None and (layout := caches.layout_at(value, self._cache_index)):
                self.cache = value
                facts.append(kind)
                self._layouts.append(layout)
            else:
                raise Untraceable(f"takes a {kind.__name__} that no program can")

    def with_cache(self, cache: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with another object in the place of the cache."""
        args, values = self._swapped((self.args, tuple(self.kwargs.values())), cache)
        return args, dict(zip(self.kwargs, values, strict=True))

    def _swapped(self, value: Any, cache: Any) -> Any:
        if type(value) is tuple:
            return tuple(self._swapped(item, cache) for item in value)
        return cache if value is self.cache and value is not None else value


def autocast_settings() -> Hashable:
    if not torch._C._is_any_autocast_enabled():
        return None
    return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu"))
