"""The cache write joins the projections of k and v, and ends their launch."""

from torch import Tensor

from fastpatch.graphs.fusion.launches import Launches, Rules, is_all_of
from fastpatch.ops.attention.cache_write import cache_write
from fastpatch.ops.linear import matvec


def _by_row(cache: Tensor, tokens: int) -> Tensor:
    """A launch writes each row at one position. Rows that are successive tokens get views that start a slot apart."""
    if tokens == 1:
        return cache
    _, heads, capacity, size = cache.shape
    return cache.as_strided((tokens, heads, capacity - tokens + 1, size), (cache.stride(2), *cache.stride()[1:]))


def _cache_write(
    launches: Launches, keys: Tensor, values: Tensor, new_keys: Tensor, new_values: Tensor, position: Tensor
) -> tuple[()] | None:
    launch, tokens, size = launches.open, new_keys.shape[2], keys.shape[3]
    if not launch or not matvec.takes(launch.x, keys, values) or (launch.tables and launch.head_size != size):
        return None
    targets = {}
    for cache, new in (keys, new_keys), (values, new_values):
        if new.shape != (*cache.shape[:2], tokens, size) or cache.shape[3] != size or 1 not in (len(cache), tokens):
            return None
        for layer in launch.layers:
            if is_all_of(new.transpose(1, 2), layer.out if layer.result is None else layer.result):
                targets[layer] = _by_row(cache, tokens)
    if len(targets) != 2:
        return None
    for layer, cache in targets.items():
        layer.cache = cache
    launch.head_size, launch.position = size, position
    launches.send()
    return ()


RULES: Rules = {cache_write: _cache_write}
