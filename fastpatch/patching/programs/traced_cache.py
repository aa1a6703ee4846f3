"""What a traced layer gets in the place of its cache.

Where an update only appends, the program does that itself with one launch, and gives the cache its new keys at the
end. So no call of the cache comes between the layer's launches. Any other update stays a call of the cache's method.
"""

from typing import Any, TypeVar

from torch import Tensor

from fastpatch.compat import caches, layer_index
from fastpatch.ops.attention.append_keys import append_keys
from fastpatch.patching.programs.watchers import without_modes
from fastpatch.programs.symbolic.lines import Kind
from fastpatch.programs.symbolic.tracer import Tracer

Result = TypeVar("Result")
_INDEX = object()  # stands for the index of whichever layer runs the program


class TracedCache:
    """A program may only call `update`. `cache` is left as it is, and `held_keys` are as in a LayerCall."""

    def __init__(self, tracer: Tracer, cache: Any, index: int | None, held_keys: tuple[Tensor, ...] | None) -> None:
        self._tracer, self._index, self._held_keys = tracer, index, held_keys
        self._cache: Any = None if cache is None else caches.shallow_copy(cache)
        self._assigned: dict[str, Any] = {}  # to the cache's layer
        tracer.parameter("cache", self)
        tracer.parameter("index", _INDEX)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return type(self._cache)

    def update(self, keys: Tensor, values: Tensor, index: Any, *_: Any, **__: Any) -> Any:
        """The layers of the caches that a program takes read none of the other arguments."""
        if not layer_index.is_watched_index(index):
            self._tracer.refuse("updates another layer's cache")
        with without_modes():
            settings = None if self._held_keys is None else caches.set_by_a_first_update(keys, values)
        if settings is not None:
            self._assigned |= {} if self._held_keys else settings
            self._held_keys = joined = append_keys(keys, values, *(self._held_keys or (None, None)))
            self._assigned.update(keys=joined[0], values=joined[1])
            return joined

        def update(keys: Tensor, values: Tensor, _: Any) -> Any:
            return self._cache.update(keys, values, self._index)

        return self._tracer.call_parameter(self, ".update", update, (keys, values, _INDEX), {}, Kind.UPDATES)

    def finished(self, result: Result) -> Result:
        """Takes the layer's result, once that has been traced."""
        if self._assigned:
            self._tracer.add_effect(caches.assign, self, _INDEX, self._assigned)
        return result

    def __getattr__(self, name: str) -> Any:
        getattr(self._cache, name)  # It is no read to find that a cache has no such attribute.
        self._tracer.refuse(f"reads its cache's {name}")
