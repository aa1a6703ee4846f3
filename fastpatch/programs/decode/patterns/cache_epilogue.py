"""A cache write that attention's launch cannot take in, as that of several tokens, joins the projections."""

from dataclasses import replace

from torch import Tensor

from fastpatch.ops.attention.cache_write import cache_write
from fastpatch.ops.attention.new_token import Write
from fastpatch.ops.linear import matvec
from fastpatch.ops.linear.matvec import Layer, Matvec
from fastpatch.programs.decode.matvecs import matvec_of
from fastpatch.programs.decode.trace import Trace
from fastpatch.programs.decode.views import columns

KIND = "attention"


def _by_row(cache: Tensor, tokens: int) -> Tensor:
    """A launch writes each row at one position. Rows that are successive tokens get views that start a slot apart."""
    if tokens == 1:
        return cache
    _, heads, capacity, size = cache.shape
    return cache.as_strided((tokens, heads, capacity - tokens + 1, size), (cache.stride(2), *cache.stride()[1:]))


def _with_write(launch: Matvec, write: Write) -> Matvec | None:
    tokens, size = write.new_keys.shape[2], write.keys.shape[3]
    if launch.position is not None or not matvec.takes_operands(launch.x, write.keys, write.values):
        return None
    if (launch.tables and launch.head_size != size) or any(len(layer.weight) % size for layer in launch.layers):
        return None
    cached: dict[Layer, Layer] = {}
    for cache, new in (write.keys, write.new_keys), (write.values, write.new_values):
        if new.shape != (*cache.shape[:2], tokens, size) or cache.shape[3] != size or 1 not in (len(cache), tokens):
            return None
        for layer in launch.layers:
            last = layer.last if layer.result is None else layer.result
            if columns(new.transpose(1, 2), last) == range(last.shape[1]):
                cached[layer] = replace(layer, cache=_by_row(cache, tokens))
    layers = [cached.get(layer, layer) for layer in launch.layers]
    return replace(launch, layers=layers, head_size=size, position=write.position) if len(cached) == 2 else None


def apply(trace: Trace) -> None:
    for node in trace.calls_of(cache_write):
        write = Write(*node.args)
        maker = None if write.fits_kernel() else trace.maker_of(write.new_keys)
        if maker and (launch := matvec_of(maker)) and (launch := _with_write(launch, write)):
            trace.fuse([maker, node], launch)
