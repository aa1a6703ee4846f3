"""The cache write of one token waits for the attention that follows. That of several joins the projections."""

from torch import Tensor

from fastpatch.graphs.fusion.launches import Launches, Rules, is_all_of
from fastpatch.ops.attention.cache_write import cache_write
from fastpatch.ops.attention.new_token import NewToken, Write
from fastpatch.ops.core.operands import is_same_view, storage_of
from fastpatch.ops.linear import matvec


def _by_row(cache: Tensor, tokens: int) -> Tensor:
    """A launch writes each row at one position. Rows that are successive tokens get views that start a slot apart."""
    if tokens == 1:
        return cache
    _, heads, capacity, size = cache.shape
    return cache.as_strided((tokens, heads, capacity - tokens + 1, size), (cache.stride(2), *cache.stride()[1:]))


def _as_epilogue(
    launches: Launches, keys: Tensor, values: Tensor, new_keys: Tensor, new_values: Tensor, position: Tensor
) -> tuple[()] | None:
    launch, tokens, size = launches.matvec, new_keys.shape[2], keys.shape[3]
    if not launch or not matvec.takes(launch.x, keys, values) or (launch.tables and launch.head_size != size):
        return None
    targets = {}
    for cache, new in (keys, new_keys), (values, new_values):
        if new.shape != (*cache.shape[:2], tokens, size) or cache.shape[3] != size or 1 not in (len(cache), tokens):
            return None
        for layer in launch.layers:
            if is_all_of(new.transpose(1, 2), layer.last if layer.result is None else layer.result):
                targets[layer] = _by_row(cache, tokens)
    if len(targets) != 2:
        return None
    for layer, cache in targets.items():
        layer.cache = cache
    launch.head_size, launch.position = size, position
    launches.send()
    return ()


def _cache_write(launches: Launches, *args: Tensor) -> tuple[()] | None:
    write, token = Write(*args), launches.open
    if not write.fits_kernel():
        return _as_epilogue(launches, *args)
    if not (isinstance(token, NewToken) and _follows(write, token)):
        launches.send()
        token = launches.open = NewToken()
    token.write = write
    token.is_settled &= launches.is_settled(write.keys) and launches.is_settled(write.values)
    return ()


def _follows(write: Write, token: NewToken) -> bool:
    """Whether the token's rotation gives the new keys, and nothing else that the write touches."""
    if token.write or not token.rotation or not is_same_view(write.new_keys.transpose(1, 2), token.rotation.outputs[1]):
        return False
    others = write.keys, write.values, write.new_values
    return set(map(storage_of, token.rotation.outputs)).isdisjoint(map(storage_of, others))


KIND = "attention"
RULES: Rules = {cache_write: _cache_write}
