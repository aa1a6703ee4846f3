"""The static cache, and how a stock cache moves into it and back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from fastpatch.generation.eligibility import NotReplayable
from fastpatch.ops.attention.cache_write import cache_write
from fastpatch.ops.sparse.attention import KeptSummaries
from fastpatch.ops.sparse.block_selection import KEY_GROUP, summarize
from fastpatch.patching.t5.attention import REPLAYED_CACHE
from fastpatch.sparse.attention import SUMMARIES

# Fills the slots that a mask must hide: zero times this is zero, and verification cannot miss any other weight.
_GLARING = 1e4


def parts_of(cache: Any) -> list[Any]:
    """The self-attention cache, then the cross-attention one if it is in use."""
    if type(cache) is not EncoderDecoderCache:
        return [cache]
    crossed = cache.cross_attention_cache.get_seq_length() > 0
    return [cache.self_attention_cache, cache.cross_attention_cache][: 1 + crossed]


def layout_of(part: Any) -> tuple[Any, ...]:
    """All about a stock cache but its length. Raises unless it is plain, with layers that are alike."""
    if type(part) is not DynamicCache or part.offloading:
        raise NotReplayable(f"its cache is {'offloaded' if type(part) is DynamicCache else f'a {type(part).__name__}'}")
    for layer in part.layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise NotReplayable(f"its cache has a {type(layer).__name__}")
    length, windows = (
        part.get_seq_length(),
        tuple(layer.sliding_window if layer.is_sliding else None for layer in part.layers),
    )
    shapes = set()
    for layer, window in zip(part.layers, windows, strict=True):
        held = length - _first_held(length, window)
        if not layer.is_initialized or not all(x.dim() == 4 and x.shape[2] == held for x in (layer.keys, layer.values)):
            raise NotReplayable("the layers of its cache differ in length")
        shapes.add(tuple((x.shape[:2], x.shape[3], x.dtype) for x in (layer.keys, layer.values)))
    if len(shapes) != 1:
        raise NotReplayable("the layers of its cache differ in shape")
    # A graph is verified again once a window is full, as only then does it show whether the mask applies it.
    return windows, tuple(window is not None and length >= window for window in windows), shapes.pop()


def _first_held(length: int, window: int | None) -> int:
    return max(length - window + 1, 0) if window else 0


class Store:
    """Keys and values of all layers, each [layers, batch, heads, capacity, size]. Sliding layers keep all too."""

    def __init__(self, part: Any, capacity: int, keeps_summaries: bool) -> None:
        first, count = part.layers[0], len(part.layers)
        self.keys, self.values = (
            x.new_empty(count, *x.shape[:2], capacity, x.shape[3]) for x in (first.keys, first.values)
        )
        groups = -(-capacity // KEY_GROUP)
        self.summaries = (
            self.keys.new_zeros(*self.keys.shape[:3], groups, self.keys.shape[4]) if keeps_summaries else None
        )
        self.windows: tuple[int | None, ...] = layout_of(part)[0]
        self.capacity, self.length = capacity, 0

    def load(self, part: Any) -> None:
        self.length = part.get_seq_length()
        starts = [_first_held(self.length, window) for window in self.windows]
        for name, filler in (("keys", 0.0), ("values", _GLARING)):
            stored = getattr(self, name)
            stored.fill_(filler)
            held = [layer[:, :, start : self.length] for layer, start in zip(stored, starts, strict=True)]
            torch._foreach_copy_(held, [getattr(layer, name) for layer in part.layers])

    def summarize(self, mask: Tensor | None) -> None:
        """For sparse attention, whose steps keep the summaries up from here on."""
        if self.summaries is not None:
            for summaries, keys in zip(self.summaries, self.keys, strict=True):
                summaries.copy_(summarize(keys, mask))

    def reorder(self, rows: Tensor) -> None:
        """In place: the graph holds these addresses."""
        filled = [x[..., : self.length, :] for x in (self.keys, self.values)]
        for x in filled if self.summaries is None else [*filled, self.summaries]:
            x.copy_(x.index_select(1, rows.to(x.device)))

    def take_back(self, part: Any, own: list[Any]) -> None:
        for index, (layer, window) in enumerate(zip(own, self.windows, strict=True)):
            held = (x[index, :, :, _first_held(self.length, window) : self.length] for x in (self.keys, self.values))
            layer.keys, layer.values = (x.clone(memory_format=torch.contiguous_format) for x in held)
            if layer.is_sliding:
                layer.cumulative_length = self.length
        part.layers = own


def lend(cache: Any, store: Store) -> Callable[[], None]:
    """Puts views of `store` in place of the cache's self-attention layers. Returns the function that undoes it."""
    part, *crossed = parts_of(cache)
    own, part.layers = part.layers, [_LentLayer(store, index) for index in range(len(part.layers))]
    for layer in own:
        layer.keys = layer.values = None
    for other in crossed:  # the beams of one input share its encoding
        other.reorder_cache = lambda _: None

    def give_back() -> None:
        for other in crossed:
            del other.reorder_cache
        store.take_back(part, own)

    return give_back


class _LentLayer(DynamicLayer):
    """What the generation loop sees between steps."""

    is_initialized = True

    def __init__(self, store: Store, index: int) -> None:
        self.store, self.index = store, index

    @property
    def keys(self) -> Tensor:
        return self.store.keys[self.index, :, :, : self.store.length]

    @property
    def values(self) -> Tensor:
        return self.store.values[self.index, :, :, : self.store.length]

    def get_seq_length(self) -> int:
        return self.store.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.index == 0:  # for all layers at once
            self.store.reorder(beam_idx)


class _StaticLayer(CacheLayerMixin):
    """What the model sees in a recorded step. A step advances nothing, so running it again is harmless."""

    is_compileable = is_initialized = True

    def __init__(self, store: Store, index: int, lengths: tuple[Any, Any]) -> None:
        self.keys, self.values, self.sliding_window = store.keys[index], store.values[index], store.windows[index]
        self.is_sliding = self.sliding_window is not None
        self.max_cache_len, self.lengths, self.is_written = store.capacity, lengths, False  # before and after a write
        if store.summaries is not None:
            setattr(self.keys, SUMMARIES, KeptSummaries(store.summaries[index], lengths[0].view(1)))

    def lazy_initialization(self, *_: Tensor) -> None:
        """The store is there already."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.is_written = True
        cache_write(self.keys, self.values, keys, values, self.lengths[0])
        return self.keys, self.values

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self.max_cache_len, 0

    def get_seq_length(self) -> Any:
        return self.lengths[self.is_written]

    def get_max_length(self) -> int:
        return self.max_cache_len


def _uncloned(length: Tensor) -> Tensor:
    """T5 clones the length in each attention, lest a write advance it. None does here, and a clone is a launch."""
    view = length.view(())
    vars(view)["clone"] = lambda: length
    return view


def static_cache(stores: list[Store], position: Tensor, has_encoder: bool) -> Any:
    lengths = (_uncloned(position), _uncloned(position + 1)), (stores[-1].capacity,) * 2
    parts = [
        Cache(layers=[_StaticLayer(store, index, length) for index in range(len(store.windows))])
        for store, length in zip(stores, lengths, strict=False)
    ]
    cache = EncoderDecoderCache(*[*parts, DynamicCache()][:2]) if has_encoder else parts[0]
    setattr(cache, REPLAYED_CACHE, True)
    return cache
