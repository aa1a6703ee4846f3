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


class _StandIn:
    """It passes for the cache, and refuses the trace if the layer reads more than a subclass offers."""

    def __init__(self, tracer: Tracer, cache: Any) -> None:
        self._tracer, self._cache = tracer, cache
        self._assigned: dict[str, Any] = {}  # what `caches.assign` will be given

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return type(self._cache)

    def _require_own(self, index: Any) -> None:
        if not layer_index.is_watched_index(index):
            self._tracer.refuse("uses another layer's cache")

    def finished(self, result: Result) -> Result:
        """Takes the layer's result, once that has been traced."""
        if self._assigned:
            self._tracer.add_effect(caches.assign, self, _INDEX, self._assigned)
        return result

    def __getattr__(self, name: str) -> Any:
        getattr(self._cache, name)  # It is no read to find that a cache has no such attribute.
        self._tracer.refuse(f"reads its cache's {name}")


class _TracedCache(_StandIn):
    """A program may only call `update`."""

    def __init__(self, tracer: Tracer, cache: Any, index: int | None, held_keys: tuple[Tensor, ...] | None) -> None:
        super().__init__(tracer, cache)
        self._index, self._held_keys = index, held_keys

    def update(self, keys: Tensor, values: Tensor, index: Any, *_: Any, **__: Any) -> Any:
        """The layers of the caches that a program takes read none of the other arguments."""
        self._require_own(index)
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


class _TracedPair(_StandIn):
    """An encoder-decoder cache that holds nothing for this layer yet."""

    def __init__(self, tracer: Tracer, cache: Any, index: int | None) -> None:
        super().__init__(tracer, cache)
        parts = [_TracedCache(tracer, part, index, ()) for part in caches.parts_of(cache)]
        self.self_attention_cache, self.cross_attention_cache = parts
        self._assigned.update(parts=[part._assigned for part in parts], is_updated=None)

    def get_seq_length(self, index: Any = 0) -> int:
        self._require_own(index)
        if self.self_attention_cache._assigned:  # as T5's cross attention does, which then has no use for it
            return layer_index.watched_number(0, lambda: self._tracer.refuse("computes with its cache's length"))
        return 0

    @property
    def is_updated(self) -> "_Flag":
        return _Flag(self)


class _Flag:
    """Stands for a pair's table that says whether each layer's cross attention has been cached."""

    def __init__(self, pair: _TracedPair) -> None:
        self._pair = pair

    def get(self, index: Any) -> bool:
        self._pair._require_own(index)
        return bool(self._pair._assigned["is_updated"])

    def __setitem__(self, index: Any, value: bool) -> None:
        self._pair._require_own(index)
        self._pair._assigned["is_updated"] = value


def traced_cache(tracer: Tracer, cache: Any, index: int | None, held_keys: tuple[Tensor, ...] | None) -> _StandIn:
    """`cache` is left as it is, and `held_keys` are as in a LayerCall."""
    copy = None if cache is None else caches.shallow_copy(cache)
    traced = (
        _TracedPair(tracer, copy, index) if caches.is_paired(cache) else _TracedCache(tracer, copy, index, held_keys)
    )
    tracer.parameter("cache", traced)
    tracer.parameter("index", _INDEX)
    return traced
