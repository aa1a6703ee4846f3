"""What a model sees in a step on pages: a batch that is padded on the left to the step's capacity.

Models take such batches already, so they need not know that the rows have unequal lengths, or that the padding is
never stored. The cache always seems to have one free slot, the last. Only a mask may depend on that length.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.compat import caches
from fastpatch.compat.caches import Cache, Layer
from fastpatch.compat.generation import Inputs
from fastpatch.generation.inputs import InputLayout, StaticInputs
from fastpatch.generation.paged.forms import MASK, POSITIONS, TOKENS, CallForm
from fastpatch.generation.paged.rows import Row, table_entries
from fastpatch.generation.state.adapter import Cursor
from fastpatch.generation.state.cache import CacheLayout, StaticCache
from fastpatch.generation.state.keys import bind_layer, require_keys_kept
from fastpatch.generation.step_runs import POISON
from fastpatch.graphs.failures import NotReplayable
from fastpatch.ops.attention.pages import PAGE_TOKENS, PageLayout, copy_pages, stand_ins
from fastpatch.ops.core.dispatch import Interceptor
from fastpatch.ops.core.operands import on_host_if_small, storage_of, tensors_in

aten = torch.ops.aten
_NOT_A_SHIFT = {aten.mul, aten.div, aten.floor_divide, aten.remainder, aten.fmod}


class Size(NamedTuple):
    """Of a step. It serves any rows that are no more, and no longer."""

    rows: int
    capacity: int

    def holds(self, other: "Size") -> bool:
        return self.rows >= other.rows and self.capacity >= other.capacity


class PagedCache(StaticCache):
    """It holds no keys, only the table that leads to them. One copy from the host sets it up for a step."""

    def __init__(self, page_layout: PageLayout, size: Size, device: torch.device) -> None:
        super().__init__(CacheLayout((), (), size.capacity, 0, size.capacity, 1), device)
        self.page_layout, self.size, self._width = page_layout, size, 1 - (-size.capacity // PAGE_TOKENS)
        self._numbers = torch.zeros(size.rows * (self._width + 1) + 1, dtype=torch.long, device=device)
        table, positions, cursor = self._numbers.split([size.rows * self._width, size.rows, 1])
        self.table, self.positions, self.position = table.view(size.rows, -1), positions[:, None], cursor[0]
        self._stand_ins = stand_ins(page_layout, self.table, size.capacity)

    def point_at(self, rows: Sequence[Row]) -> None:
        """For a step that adds a token to each of these rows, which must have room for it."""
        numbers = table_entries(rows, self._width, self.size.rows)
        for start in range(0, len(rows) * self._width, self._width):
            numbers[start] += 1
        numbers.extend([row.length + row.position_offset for row in rows])
        numbers.extend([*[0] * (self.size.rows - len(rows)), self.size.capacity - 1])
        host = torch.frombuffer(numbers, dtype=torch.long)
        self._numbers.copy_(host.pin_memory() if self._numbers.is_cuda else host, non_blocking=True)

    @contextlib.contextmanager
    def bound(self, like: Cache, cursor: Cursor) -> Iterator[Cache]:
        cache = caches.static_copy(like)
        for layer, (keys, values) in zip(cache.layers, self._stand_ins, strict=True):
            bind_layer(layer, keys, values, cursor.start, cursor)
        yield cache
        require_keys_kept(cache.layers, [keys for keys, _ in self._stand_ins])

    def _copy_newest(self, value: float, *, is_to_pages: bool) -> list[Tensor]:
        """Copies each row's last token. Gives each layer's values."""
        layout, found = self.page_layout, []
        for layer, (heads, size) in enumerate(layout.heads):
            keys, values = self.table.new_full((2, self.size.rows, heads, 1, size), value, dtype=layout.dtype)
            copy_pages(self.table, keys, values, layout.starts(layer), is_to_pages=is_to_pages)
            found.append(values)
        return found

    def poison(self, value: float) -> None:
        self._copy_newest(value, is_to_pages=True)

    def has_missed_step(self, before: Cache, after: Cache, poison: float) -> bool:
        (firsts,) = on_host_if_small(torch.cat([x[..., :8] for x in self._copy_newest(0, is_to_pages=False)], 1))
        return bool((firsts > poison / 2).all(-1).any())


class PagedInputs(StaticInputs):
    """The mask is kept as each row's length."""

    def __init__(self, form: CallForm, cache: PagedCache) -> None:
        settings = *form.settings, ("return_dict", True)
        super().__init__(InputLayout(1, form.cache_keyword, (), settings, None), cache.table.device)
        self.tensors = {TOKENS: torch.zeros_like(cache.positions), POSITIONS: cache.positions, MASK: cache.table[:, :1]}
        self._tokens_to_the_end = torch.arange(cache.size.capacity, 0, -1, device="cpu").to(cache.table.device)

    def load(self, inputs: Inputs, length: int, *, is_new_call: bool) -> None:
        self.tensors[TOKENS].copy_(inputs[TOKENS])

    def at(self, cursor: Cursor) -> Inputs:
        mask = (self._tokens_to_the_end <= self.tensors[MASK]).long()
        return dict(self.layout.settings) | self.tensors | {MASK: mask}


class _OnlyMasksUse(Interceptor):
    """Follows the integers that come from the cache's length. They may be shifted, and compared."""

    def __init__(self, cursor: Cursor) -> None:
        super().__init__()
        self._derived = {storage_of(x): x for x in cursor}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operands = tensors_in((*args, *(kwargs or {}).values()))
        if any(x.dtype is torch.long and storage_of(x) in self._derived for x in operands):
            for x in tensors_in([result]):
                if x.dtype not in (torch.long, torch.bool) or getattr(func, "overloadpacket", None) in _NOT_A_SHIFT:
                    raise NotReplayable("its steps compute with the length of the cache")
                self._derived[storage_of(x)] = x
        return result


class PaddedCache(PagedCache):
    """For a check: the padding that a step on pages only pretends, as real slots that are full of large values."""

    def point_at(self, rows: Sequence[Row]) -> None:
        super().point_at(rows)
        self.position = self.position.clone()

    @contextlib.contextmanager
    def bound(self, like: Cache, cursor: Cursor) -> Iterator[Cache]:
        cache = caches.static_copy(like)
        for layer, (keys, values) in zip(cache.layers, self._stand_ins, strict=True):
            write = functools.partial(self._write, layer, layer.keys, layer.values, cursor.end)
            layer.keys, layer.values = keys, values
            caches.make_static(layer, cursor.start, write)
        with _OnlyMasksUse(cursor):
            yield cache

    def _write(self, layer: Layer, keys: Tensor, values: Tensor, end: Tensor, *new: Tensor) -> Tensor:
        """Only the layers that run get their padding, as a check leaves most of them out."""
        padding = 0, 0, self.size.capacity - keys.shape[2] - 1, 0
        layer.keys = F.pad(torch.cat([keys, new[0]], 2), padding, value=1.0)  # Scores must stay finite in fp16.
        layer.values = F.pad(torch.cat([values, new[1]], 2), padding, value=POISON)
        return end
