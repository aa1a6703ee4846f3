"""What we rely on in the cache layers that keep compressed states, as DeepSeek's and Qwen's indexers do."""

import functools
from typing import Any

from torch import Tensor

from fastpatch.compat.caches import COMPRESSED_STATES, Layer, Place

_GROUP_SIZES = "_fastpatch_group_sizes"


def _update(
    layer: Layer,
    states: Tensor,
    counts: Tensor,
    query_length: int,
    group_size: int = 1,
    name: str = "indexer",
    *others: Any,
) -> Tensor:
    """Stock's update writes in place if there is room. Its caller expects just the groups that `counts` could fill."""
    held, groups = vars(layer)[COMPRESSED_STATES], (counts.shape[1] + group_size - 2) // group_size
    held[name] = held[name][:, :groups]
    setattr(layer, _GROUP_SIZES, getattr(layer, _GROUP_SIZES, {}) | {name: group_size})
    return layer.__class__.update_compressed_states(layer, states, counts, query_length, group_size, name, *others)


def make_static(layer: Layer, capacity: int) -> None:
    """For a copy of a layer, whose states have room for so many tokens."""
    layer.max_compression_len, layer.update_compressed_states = capacity, functools.partial(_update, layer)


def group_size_of(layer: Layer, place: Place) -> int | None:
    """Of such a layer's states, once a step has updated them."""
    return vars(layer).get(_GROUP_SIZES, {}).get(place.item)
