"""The keys and values of single texts, and how they move from a stock cache into pages and back.

Each page is an allocation of torch's. So torch's allocator is the pool, and a page is free once no row refers to it.
"""

import array
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fastpatch.compat import caches
from fastpatch.compat.caches import Cache
from fastpatch.generation.loops.transfer import upload
from fastpatch.graphs.failures import NotReplayable
from fastpatch.ops.attention.decode import decode_limit
from fastpatch.ops.attention.pages import PAGE_TOKENS, PageLayout, copy_pages

HOST = torch.device("cpu")


class Row:
    """One text. Its next token gets the position `length + position_offset`. Its call may have named an `adapter`."""

    __slots__ = "adapter", "entry", "pages", "position_offset"

    def __init__(
        self, length: int = 0, position_offset: int = 0, pages: Iterable[Tensor] = (), adapter: str | None = None
    ) -> None:
        self.pages, self.position_offset, self.adapter = list(pages), position_offset, adapter
        self.entry = array.array("q", [length, *(page.data_ptr() for page in self.pages)])  # its row of a page table

    @property
    def length(self) -> int:
        return self.entry[0]

    @property
    def reach(self) -> int:
        """The slots and the positions that it needs with its next token, whichever are more."""
        return self.entry[0] + max(self.position_offset, 0) + 1

    @property
    def is_full(self) -> bool:
        return self.entry[0] >= len(self.pages) * PAGE_TOKENS

    def advance(self, tokens: int = 1) -> None:
        """After a step has stored its token. A negative count forgets tokens."""
        self.entry[0] += tokens

    def add_page(self, layout: PageLayout, device: torch.device) -> None:
        self.append(torch.empty(layout.nbytes, dtype=torch.uint8, device=device))

    def append(self, page: Tensor) -> None:
        self.pages.append(page)
        self.entry.append(page.data_ptr())

    def fork(self) -> "Row":
        """A row with the same text. It shares the full pages, which are never written again."""
        full = self.length // PAGE_TOKENS
        return self.on([*self.pages[:full], *map(Tensor.clone, self.pages[full:])])

    def on(self, pages: Iterable[Tensor]) -> "Row":
        """The same row, on copies of its pages."""
        return Row(self.length, self.position_offset, pages, self.adapter)


def pages_for(length: int) -> int:
    """The pages of a row with so many tokens, and with room for its next one."""
    return math.ceil((length + 1) / PAGE_TOKENS)


def table_entries(rows: Sequence[Row], width: int, count: int) -> "array.array[int]":
    """A page table of `count` rows, of which those after the given ones are empty."""
    table = array.array("q", bytes(8 * width * count))
    for start, row in zip(range(0, len(table), width), rows, strict=False):
        table[start : start + len(row.entry)] = row.entry
    return table


def _table_of(rows: Sequence[Row], device: torch.device) -> Tensor:
    entries = table_entries(rows, max(len(row.entry) for row in rows), len(rows))
    return upload(torch.frombuffer(entries, dtype=torch.long).view(len(rows), -1), torch.long, device)


def layout_of(cache: Cache) -> PageLayout:
    """For a cache whose layers keep nothing but keys and values. Raises NotReplayable unless pages can hold those."""
    if not (cache.layers and all(map(caches.holds_keys, cache.layers))):
        raise NotReplayable("a layer of its cache holds no keys")
    first = cache.layers[0].keys
    for keys, values in ((layer.keys, layer.values) for layer in cache.layers):
        is_alike = keys.dim() == 4 and (keys.shape, keys.device) == (values.shape, first.device)
        if not is_alike or len(keys) != len(first) or keys.dtype is not first.dtype or decode_limit(keys, keys, values):
            raise NotReplayable("its keys do not suit pages")
    return PageLayout(tuple((layer.keys.shape[1], layer.keys.shape[3]) for layer in cache.layers), first.dtype)


def load(cache: Cache, layout: PageLayout, rows: list[Row]) -> list[Row]:
    """Gives new rows the keys of a stock cache that is padded on the left, and room for one more token."""
    device = cache.layers[0].keys.device
    for row in rows:
        while row.is_full:
            row.add_page(layout, device)
    table = _table_of(rows, device)
    for number, layer in enumerate(cache.layers):
        copy_pages(table, layer.keys, layer.values, layout.starts(number), is_to_pages=True)
    return rows


def export(rows: Sequence[Row], layout: PageLayout, cache: Cache, length: int, device: torch.device) -> None:
    """Fills a stock cache that has seen `length` tokens, padding included. The pages must be on this device."""
    table = _table_of(rows, device)
    for number, (layer, (heads, size)) in enumerate(zip(cache.layers, layout.heads, strict=True)):
        held = min(length, (caches.window_of(layer) or length + 1) - 1)
        keys, values = (torch.zeros(len(rows), heads, held, size, dtype=layout.dtype, device=device) for _ in range(2))
        copy_pages(table, keys, values, layout.starts(number), is_to_pages=False)
        caches.set_keys(layer, keys, values, length)


def moved(rows: Sequence[Row], device: torch.device) -> list[Row]:
    """Copies of the rows on another device, which share the pages that the originals share."""
    pages = {id(page): page for row in rows for page in row.pages}
    copies = {key: page.to(device, copy=True) for key, page in pages.items()}
    return [row.on(copies[id(page)] for page in row.pages) for row in rows]
