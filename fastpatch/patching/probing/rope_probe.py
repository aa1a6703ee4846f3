"""Finds which rotation, if any, a function of (q, k, cos, sin) computes."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpatch.guards.trace import Trace
from fastpatch.ops.attention.rope import rope
from fastpatch.patching.probing import probe
from fastpatch.patching.probing.branches import require_settled
from fastpatch.patching.probing.stand_in import noise
from fastpatch.patching.probing.verdict import Unrecognised

# How a function turns the tables that it is given into one value for each rotated feature.
TABLES: dict[str, Callable[[Tensor], Tensor]] = {
    "as given": lambda table: table,
    "first half, each twice": lambda table: table[..., : table.shape[-1] // 2].repeat_interleave(2, -1),
    "each twice": lambda table: table.repeat_interleave(2, -1),
    "twice over": lambda table: torch.cat((table, table), -1),
}


class Rotation(NamedTuple):
    tables: str
    interleaved: bool
    partial: bool = False  # tables narrower than a head leave its other features alone
    promotes: bool = True  # else the result keeps the dtype of q

    def rotated(self, table_width: int) -> int:
        return table_width * (2 if self.tables in ("each twice", "twice over") else 1)

    def apply(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """q and k are [batch, heads, length, head_size]."""
        dtype = torch.promote_types(q.dtype, cos.dtype) if self.promotes else q.dtype
        expand = TABLES[self.tables]
        q, k = rope(q.transpose(1, 2), k.transpose(1, 2), expand(cos), expand(sin), dtype, self.interleaved)
        return q.transpose(1, 2), k.transpose(1, 2)


def _run_on_meta(function: Callable[..., Any], rotation: Rotation, batch: int, length: int) -> None:
    heads = torch.empty(batch, 4, length, 16, device="meta")
    table = torch.empty(batch, length, 16 // rotation.rotated(1), device="meta")
    function(heads, heads, table, table)


def identify(function: Callable[..., Any]) -> tuple[Rotation, Trace]:
    """The rotation, and a trace of the code that it can replace."""
    trace, log = Trace(), probe.OpLog()

    def fits(rotation: Rotation, size: int, rotated: int, *dtypes: torch.dtype, rows: int = 2) -> bool:
        dtype, table_dtype = dtypes or (torch.float32, torch.float32)
        q, k = (noise(2, 5, heads, size, dtype=dtype).transpose(1, 2) for heads in (4, 3))
        cos, sin = noise(2, rows, 5, rotated // rotation.rotated(1), dtype=table_dtype)
        try:
            with log, trace, probe.stock_may_fail():
                stock = function(q, k, cos, sin)
        except probe.ProbeFailed:
            return False
        precision = torch.bfloat16 if dtypes else torch.float32
        return (
            isinstance(stock, tuple)
            and len(stock) == 2
            and all(
                probe.agree(ours, theirs, precision) and ours.dtype == theirs.dtype
                for ours, theirs in zip(rotation.apply(q, k, cos, sin), stock, strict=True)
            )
        )

    pairs = list(itertools.product((torch.float32, torch.bfloat16), repeat=2))
    for tables, interleaved, promotes in itertools.product(TABLES, (False, True), (True, False)):
        rotation = Rotation(tables, interleaved, promotes=promotes)
        if fits(rotation, 16, 16) and fits(rotation, 40, 40, rows=1) and all(fits(rotation, 32, 32, *p) for p in pairs):
            partial = fits(rotation, 40, 16) and all(fits(rotation, 32, 8, *pair) for pair in pairs)
            log.require_only(probe.ARITHMETIC | {"repeat_interleave"})
            require_settled(trace)
            probe.require_same_at_any_size(trace, functools.partial(_run_on_meta, function, rotation))
            return rotation._replace(partial=partial), trace
    raise Unrecognised("its rotary function is not one of the known rotations of q and k")
