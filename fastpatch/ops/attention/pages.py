"""A key-value cache in pages. A page holds PAGE_TOKENS tokens of one row for all layers, and may lie anywhere.

A page table is an int64 matrix. Each row has the count of its tokens, and then the addresses of its pages in order. So
a cache grows, shrinks and shares pages by writing that table, and a graph that reads it need not be recorded again.

A model expects its keys as one tensor. It gets stand-ins: [batch, heads, capacity, size] views of a few NaNs, in which
each row's tokens seem to be the last ones, as if it were padded on the left. `cache_write` and `decode_attention` find
the pages behind a stand-in. Any other reader gets NaN, which fails the checks of a step.
"""

import functools
import itertools
import math
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from fastpatch.ops.core.layout import aligned
from fastpatch.ops.core.library import kernels

PAGE_TOKENS = 64


@dataclass(frozen=True)
class PageLayout:
    """A page has each layer's keys and then its values, each as [heads, PAGE_TOKENS, size]."""

    heads: tuple[tuple[int, int], ...]  # their count and size, for each layer
    dtype: torch.dtype

    @functools.cached_property
    def _starts(self) -> list[int]:
        sizes = (count * PAGE_TOKENS * size * self.dtype.itemsize for count, size in self.heads for _ in range(2))
        return [0, *itertools.accumulate(sizes)]

    @property
    def nbytes(self) -> int:
        return self._starts[-1]

    def starts(self, layer: int) -> tuple[int, int]:
        """The bytes of a page at which a layer's keys and its values begin."""
        return self._starts[2 * layer], self._starts[2 * layer + 1]


def page_at(address: int, nbytes: int, device: torch.device) -> Tensor:
    """The bytes of a page, which something else must keep alive."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)  # type: ignore[call-overload]


# A recording must see this as one operator that changes something, since it reads the table on the host.
@torch.library.custom_op("fastpatch::copy_pages_reference", mutates_args=("keys", "values"))
def copy_pages_reference(
    table: Tensor, keys: Tensor, values: Tensor, key_start: int, value_start: int, is_to_pages: bool
) -> None:
    """`copy_pages` in plain PyTorch."""
    _, heads, tokens, size = keys.shape
    for row, (length, *addresses) in enumerate(table.tolist()):
        for number in range(max(length - tokens, 0) // PAGE_TOKENS, math.ceil(length / PAGE_TOKENS)):
            first = number * PAGE_TOKENS
            start, stop = max(first, length - tokens), min(first + PAGE_TOKENS, length)
            for x, offset in (keys, key_start), (values, value_start):
                page = page_at(addresses[number] + offset, heads * PAGE_TOKENS * size * x.itemsize, x.device)
                paged = page.view(x.dtype).view(heads, PAGE_TOKENS, size)[:, start - first : stop - first]
                dense = x[row, :, start + tokens - length : stop + tokens - length]
                paged.copy_(dense) if is_to_pages else dense.copy_(paged)


def copy_pages(table: Tensor, keys: Tensor, values: Tensor, starts: tuple[int, int], *, is_to_pages: bool) -> None:
    """Copies each row's last tokens between its pages and [batch, heads, tokens, size] tensors of one layer.

    A row with fewer tokens than the tensors have is at their end. Tensors that are copied to must be contiguous.
    """
    if keys.is_cuda:
        kernels.copy_pages(table, aligned(keys), aligned(values), *starts, is_to_pages)
    else:
        copy_pages_reference(table, keys, values, *starts, is_to_pages)


class Paged(NamedTuple):
    """What a stand-in is for."""

    table: Tensor
    start: int  # in bytes within a page
    shape: tuple[int, int, int, int]


_behind = weakref.WeakKeyDictionary[UntypedStorage, dict[int, Paged]]()  # by the storage offset of a stand-in


def stand_ins(layout: PageLayout, table: Tensor, capacity: int) -> list[tuple[Tensor, Tensor]]:
    """The keys and the values of each layer, for rows of at most `capacity` tokens."""
    widest = max(size for _, size in layout.heads)
    memory = torch.full((len(layout.heads), 2, widest), math.nan, dtype=layout.dtype, device=table.device)
    behind, pairs = _behind.setdefault(memory.untyped_storage(), {}), []
    for layer, (count, size) in enumerate(layout.heads):
        shape = len(table), count, capacity, size
        keys, values = (x[:size].as_strided(shape, (0, 0, 0, 1)) for x in memory[layer])
        for x, start in zip((keys, values), layout.starts(layer), strict=True):
            behind[int(x.storage_offset())] = Paged(table, start, shape)
        pairs.append((keys, values))
    return pairs


def pages_behind(x: Tensor) -> Paged | None:
    """For a view of a stand-in that has all its tokens, in any number of heads and rows. Otherwise None."""
    if x.dim() != 4 or x.stride(2) or not _behind:
        return None
    paged = _behind.get(x.untyped_storage(), {}).get(int(x.storage_offset()))
    return paged if paged and x.shape[2:] == paged.shape[2:] else None


def whole_stand_in(x: Tensor) -> Tensor:
    """The stand-in of which `x` is such a view, as after its heads were repeated. Any other tensor is as given."""
    paged = pages_behind(x)
    return x.as_strided(paged.shape, (0, 0, 0, 1)) if paged and x.shape != paged.shape else x


def spelled_out(keys: Paged, values: Paged, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The keys and the values that two stand-ins are for, with zeros as padding, and which slots hold a token."""
    table, capacity = keys.table, keys.shape[2]
    k, v = table.new_zeros(2, *keys.shape, dtype=dtype)
    copy_pages_reference(table, k, v, keys.start, values.start, False)
    return k, v, torch.arange(capacity, device=table.device) >= capacity - table[:, :1]
