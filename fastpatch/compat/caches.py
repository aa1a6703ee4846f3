"""What we rely on in transformers' caches: the kinds of layer, and the attributes in which each keeps its state."""

import copy
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from fastpatch.compat import modeling
from fastpatch.compat.replaced import is_replaced

if TYPE_CHECKING:
    from transformers import Cache as Cache
else:
    Cache = object  # importing transformers takes seconds

Layer: TypeAlias = Any  # their classes have no common base
KEYWORDS = (*modeling.CACHE_KEYWORDS, "cache_params")  # the last is Mamba's on 5.17
STATIC = "_fastpatch_static"  # marks the cache of a recorded step, in which every query sees a key

HOME = "transformers.cache_utils"  # the Python module of all that we know

_WITH_KEYS = (
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
)
_WITHOUT_KEYS = ("LinearAttentionLayer", "DummyLayer")
_COMPRESSING = ("DynamicCompressedLayer", "DynamicSlidingWindowCompressedLayer")  # Only decode steps take these.
COMPRESSED_STATES, _COMPRESSION_TAILS = "compressed_states", "compression_tails"
_NOT_RECURRENT = ("keys", "values", "_sliding_window_tensor")
# What a recorded step, or the loop around it, does without calling the cache.
_SKIPPED_METHODS = frozenset(
    {"update", "update_conv_state", "update_recurrent_state", "update_compressed_states"}
    | {"get_seq_length", "get_mask_sizes", "reorder_cache", "crop"}
)


def _is_one_of(value: object, names: tuple[str, ...]) -> bool:
    """A subclass may keep more state. A class that transformers no longer has simply matches nothing."""
    return type(value).__module__ == HOME and type(value).__name__ in names


def keyword_in(arguments: dict[str, Any]) -> str | None:
    return next((name for name in KEYWORDS if arguments.get(name) is not None), None)


def is_users(cache: Cache | None) -> bool:
    """Whether it was passed to generate."""
    return getattr(cache, "_is_user_defined", False)


def is_paired(cache: Cache) -> bool:
    return _is_one_of(cache, ("EncoderDecoderCache",))


def parts_of(cache: Cache) -> list[Cache]:
    """The self-attention cache, then the cross-attention one if there is one."""
    return [cache.self_attention_cache, cache.cross_attention_cache] if is_paired(cache) else [cache]


def objects_in(cache: Cache) -> list[Any]:
    """The cache itself, its parts if it is paired, and all their layers."""
    parts = parts_of(cache)
    return [cache, *(parts if is_paired(cache) else ()), *(layer for part in parts for layer in part.layers)]


def oddity(cache: Cache) -> str | None:
    """What about the cache is unknown to us."""
    for part in parts_of(cache):
        if not _is_one_of(part, ("DynamicCache",)):
            return f"is a {type(part).__name__}"
        if part.offloading:
            return "is offloaded"
        for layer in part.layers:
            if not _is_one_of(layer, _WITH_KEYS + _WITHOUT_KEYS + _COMPRESSING):
                return f"has a {type(layer).__name__}"
    owners = objects_in(cache)
    replaced = {name for owner in owners for name in _SKIPPED_METHODS.intersection(vars(owner))}
    for cls in set(map(type, owners)):
        replaced.update(name for name in _SKIPPED_METHODS if is_replaced(getattr(cls, name, None)))
    return f"has had its {min(replaced)} replaced" if replaced else None


def is_known(value: object) -> bool:
    """Whether this is a cache that is nothing but its attributes."""
    return _is_one_of(value, ("EncoderDecoderCache", "DynamicCache"))


def is_known_part(value: object) -> bool:
    """Whether this is such a cache, or one of the layers that we know."""
    return is_known(value) or _is_one_of(value, (*_WITH_KEYS, *_WITHOUT_KEYS))


def is_known_and_empty(cache: Cache) -> bool:
    if not is_known(cache) or oddity(cache) or not all(map(is_known_part, objects_in(cache))):
        return False
    return not any(holds_keys(layer) or recurrent_places(layer) for part in parts_of(cache) for layer in part.layers)


def holds_keys(layer: Layer) -> bool:
    return getattr(layer, "keys", None) is not None and layer.keys.numel() > 0


def window_of(layer: Layer) -> int | None:
    return layer.sliding_window if getattr(layer, "is_sliding", False) else None


def keeps_history(layer: Layer) -> bool:
    """Whether the layer has been told to keep what a crop needs."""
    return getattr(layer, "record_past", False)


def can_crop_anywhere(cache: Cache) -> bool:
    return not oddity(cache) and all(_is_one_of(layer, _WITH_KEYS[:2]) for layer in parts_of(cache)[0].layers)


def layout_at(cache: Cache, index: int) -> Any:
    """All that decides the layouts of what one layer's `update` returns. None unless that only joins keys."""
    if is_paired(cache):
        return _layout_of_pair(cache, index)
    if not _is_one_of(cache, ("DynamicCache",)) or cache.offloading or is_replaced(cache.update):
        return None
    if index >= len(cache.layers):
        kind = cache.layer_class_to_replicate
        return kind if index == len(cache.layers) and kind and not is_replaced(kind.update) else None
    layer = cache.layers[index]
    if not _is_one_of(layer, _WITH_KEYS[:2]) or is_replaced(layer.update):
        return None
    keys = layer.keys
    held = keys is not None and (keys.shape, keys.stride(), keys.dtype, keys.device, layer.values.shape)
    return type(layer), held, window_of(layer) and (layer.sliding_window, layer.cumulative_length, keeps_history(layer))


def _layout_of_pair(cache: Cache, index: int) -> Any:
    """Only for the empty cache that an encoder-decoder model fills in training. Decoding has programs of its own."""
    if not torch.is_grad_enabled() or cache.is_updated.get(index) or is_replaced(cache.get_seq_length):
        return None
    layouts = tuple(layout_at(part, index) for part in parts_of(cache))
    return layouts if all(layouts) and all(keys_to_extend(part, index) == () for part in parts_of(cache)) else None


def attributes_at(cache: Cache, index: int) -> dict[str, Any]:
    """Of one layer. The cache may not have made that yet."""
    if is_paired(cache):
        return {"parts": [attributes_at(x, index) for x in parts_of(cache)], "is_updated": cache.is_updated.get(index)}
    return vars(cache.layers[index]) if index < len(cache.layers) else {}


def keys_to_extend(cache: Cache, index: int) -> tuple[Tensor, ...] | None:
    """For a cache with a `layout_at` this index: that layer's keys and values, or nothing before its first update.

    None unless the layer keeps every token, so that an update only appends to those.
    """
    if is_paired(cache):
        return ()
    state = attributes_at(cache, index)
    kind = type(cache.layers[index]) if state else cache.layer_class_to_replicate
    if (kind.__module__, kind.__name__) != (HOME, "DynamicLayer"):
        return None
    if not state.get("is_initialized"):
        return None if is_replaced(kind.lazy_initialization) or "lazy_initialization" in state else ()
    held = state["keys"], state["values"]
    return held if type(held[0]) is type(held[1]) is Tensor and held[0].numel() else None


def set_by_a_first_update(keys: Tensor, values: Tensor) -> dict[str, Any] | None:
    """The other attributes that such a layer sets for these.

    None if one of them might depend on a size, or if it casts what it stores, as 5.17 does values to the keys' dtype.
    """
    layer = importlib.import_module(HOME).DynamicLayer()
    before = vars(layer).copy()
    if [x.dtype for x in layer.update(keys, values)] != [keys.dtype, values.dtype]:
        return None
    others = {name: x for name, x in vars(layer).items() if name not in ("keys", "values")}
    if not all(x is None or isinstance(x, bool | torch.dtype | torch.device) for x in others.values()):
        return None
    return {name: x for name, x in others.items() if (name, x) not in before.items()}


def assign(cache: Cache, index: int, attributes: dict[str, Any]) -> None:
    """Sets some of a layer's `attributes_at`. The layer is made first if it is the cache's next."""
    if is_paired(cache):
        for part, own in zip(parts_of(cache), attributes["parts"], strict=True):
            if own:
                assign(part, index, own)
        if attributes["is_updated"] is not None:
            cache.is_updated[index] = attributes["is_updated"]
        return
    if index == len(cache.layers):
        cache.layers.append(cache.layer_class_to_replicate())
    vars(cache.layers[index]).update(attributes)


def undoing(cache: Cache | None, index: int | None) -> Callable[[], None]:
    """A function that undoes any later update at this index, where the cache has a `layout_at`.

    Such an update changes no tensor in place.
    """
    if cache is not None and is_paired(cache):
        undo_parts, flags = [undoing(part, index) for part in parts_of(cache)], cache.is_updated.copy()

        def undo_pair() -> None:
            for undo_part in undo_parts:
                undo_part()
            cache.is_updated = flags

        return undo_pair
    layers = [] if cache is None else cache.layers
    count, states = len(layers), [(layer, vars(layer).copy()) for layer in layers[index or 0 :][:1]]

    def undo() -> None:
        del layers[count:]
        for layer, state in states:
            layer.__dict__ = state

    return undo


def take_layer(cache: Cache, other: Cache, index: int | None) -> None:
    """Gives one layer the state that it has in a `shallow_copy`, if the copy has that layer."""
    if attributes := attributes_at(other, index or 0):
        assign(cache, index or 0, attributes)


def set_keys(layer: Layer, keys: Tensor, values: Tensor, length: int) -> None:
    """`length` also counts the tokens that a window has dropped."""
    layer.keys, layer.values = keys, values
    if window_of(layer):
        layer.cumulative_length = length


def drop_keys(cache: Cache) -> None:
    """Frees them. The cache is of no use until `set_keys` has given each layer others."""
    for layer in cache.layers:
        layer.keys = layer.values = None


@dataclass(frozen=True)
class Place:
    """Where in a layer a state other than keys and values is: an attribute, or an item of one."""

    name: str
    item: int | str | None = None

    def get(self, layer: Layer) -> Tensor:
        return vars(layer)[self.name] if self.item is None else vars(layer)[self.name][self.item]

    def set(self, layer: Layer, value: Tensor) -> None:
        if self.item is None:
            setattr(layer, self.name, value)
        else:
            vars(layer)[self.name][self.item] = value


def compressed_places(layer: Layer) -> list[Place]:
    return [Place(COMPRESSED_STATES, name) for name in vars(layer).get(COMPRESSED_STATES, ())]


def recurrent_places(layer: Layer) -> list[Place]:
    """Of the states that have a fixed size. A compression's tail, the tokens of its unfinished group, is one."""
    if _is_one_of(layer, _COMPRESSING):
        return [Place(_COMPRESSION_TAILS, name) for name in vars(layer)[_COMPRESSION_TAILS]]
    if not any(getattr(layer, "has_previous_state", {}).values()):
        return []
    places = []
    for name, value in vars(layer).items():
        if isinstance(value, Tensor) and name not in _NOT_RECURRENT:
            places.append(Place(name))
        elif isinstance(value, dict):
            places += [Place(name, item) for item, x in value.items() if isinstance(x, Tensor)]
    return places


def _with_own_dicts(original: Any) -> Any:
    twin = copy.copy(original)
    vars(twin).update({name: dict(value) for name, value in vars(twin).items() if type(value) is dict})
    return twin


def shallow_copy(cache: Cache) -> Cache:
    """A cache with layers of its own, which share their tensors with the original's."""
    twin = _with_own_dicts(cache)
    if is_paired(cache):
        twin.self_attention_cache, twin.cross_attention_cache = map(shallow_copy, parts_of(cache))
    else:
        twin.layers = list(map(_with_own_dicts, cache.layers))
    return twin


def static_copy(cache: Cache) -> Cache:
    """A `shallow_copy` for a recorded step, whose layers the caller then passes to `make_static`."""
    setattr(twin := shallow_copy(cache), STATIC, True)
    return twin


def independent_copy(cache: Cache) -> Cache:
    """A cache on which a step leaves the original alone. It shares the keys, as a step replaces those."""
    twin = shallow_copy(cache)
    for layer in parts_of(twin)[0].layers:
        for place in (*recurrent_places(layer), *compressed_places(layer)):
            place.set(layer, place.get(layer).clone())
    return twin


class Snapshot:
    """A cache as it was before a step. A step appends to full keys, so no second copy of those is held."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._twin = cache, independent_copy(cache)
        self._counts: dict[int, int] = {}
        for number, layer in enumerate(parts_of(self._twin)[0].layers):
            if holds_keys(layer) and not window_of(layer):
                self._counts[number], layer.keys, layer.values = layer.keys.shape[2], None, None

    def after_the_step(self) -> Cache:
        layers, grown = (parts_of(cache)[0].layers for cache in (self._twin, self._cache))
        for number, count in self._counts.items():
            layers[number].keys, layers[number].values = (
                x[:, :, :count] for x in (grown[number].keys, grown[number].values)
            )
        return self._twin


@functools.cache
def missing_internal() -> str | None:
    """The first attribute that the functions here need, and that this transformers' caches lack."""
    needed = {
        "DynamicCache": ({}, ("layers", "offloading", "crop", "reorder_cache", "activate_past_recording")),
        "DynamicLayer": ({}, ("keys", "values", "update", "get_seq_length", "get_mask_sizes")),
        "DynamicSlidingWindowLayer": ({"sliding_window": 2}, ("is_sliding", "sliding_window", "cumulative_length")),
        "LinearAttentionLayer": ({}, ("has_previous_state",)),
    }
    for name, (arguments, attributes) in needed.items():
        cls = getattr(importlib.import_module(HOME), name, None)
        for attribute in attributes if cls else ():
            if not hasattr(cls(**arguments), attribute):  # type: ignore[misc]
                return f"{name}.{attribute}"
    return None


class _StaticKeys:
    """What a layer's class gains for one recorded step. Its keys have spare room, and its length is a tensor."""

    is_compileable = True
    keys: Tensor
    values: Tensor
    _length: Tensor | int
    _mask_sizes: tuple[int, Tensor | int]
    _write: Callable[[Tensor, Tensor], Tensor]

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self._length = self._write(keys, values)
        return self.keys, self.values

    def get_mask_sizes(self, *_: Any) -> tuple[int, Tensor | int]:
        return self._mask_sizes

    def get_seq_length(self) -> Tensor | int:
        return self._length

    def get_max_length(self) -> int:
        return self.keys.shape[2]


@functools.cache
def _static_class(stock: type) -> type:
    members = {name: x for name, x in vars(_StaticKeys).items() if not name.startswith("__")}
    return type(stock.__name__, (stock,), members)  # a second base would change the instances' layout


def make_static(layer: Layer, length: Tensor | int, write: Callable[[Tensor, Tensor], Tensor]) -> None:
    """For a copy of a layer. `write` stores new keys and values in the layer's own, and returns the new length."""
    layer.__class__ = _static_class(layer.__class__)
    layer._length, layer._write, layer._mask_sizes = length, write, (layer.keys.shape[2], 0)


class _SlotCount(int):
    """A mask's code adds the offset to this, only to ask whether the padding mask reaches that far. It always does."""

    offset: Tensor
    reach: int

    def __add__(self, other: Any) -> Any:
        return self.reach if other is self.offset else int(self) + other


def offset_slots(layer: Layer, offset: Tensor, reach: int) -> None:
    """After `make_static`: the first slot is for position `offset`, and the last for one below `reach`."""
    count = _SlotCount(layer.keys.shape[2])
    count.offset, count.reach = offset, reach
    layer._mask_sizes = count, offset
