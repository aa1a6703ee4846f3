"""Attention that is spelled out becomes our decode attention too, with its soft-capping and sinks.

The product of a few queries and their keys is put off, and so is each step from there that attention may take: a
scale, a tanh, an additive mask, a column of sinks, less the maximum, softmax. If the weights then meet values, the
kernel does it all. The scores and weights themselves are made only if something else reads them.
"""

import enum
import functools
import math
import weakref
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastpatch.graphs.fusion.attention import attend, unrepeated
from fastpatch.graphs.fusion.launches import Launches, Rules
from fastpatch.graphs.fusion.steps import Layout, Step, is_plain_cast, layout_of
from fastpatch.ops.attention.decode import MOST_QUERIES, decode_limit

aten = torch.ops.aten
_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm)


class Stage(enum.IntEnum):
    PRODUCTS = enum.auto()
    CAPPED = enum.auto()
    MASKED = enum.auto()
    WITH_SINKS = enum.auto()
    SHIFTED = enum.auto()
    WEIGHTS = enum.auto()
    MAXIMA = enum.auto()  # of each row of the step `source`


@dataclass(frozen=True)
class Scores:
    """What a pending step holds: the rows of `q`'s scores, in order, at some stage.

    Its tensors are written first, so the step reads them, and it is made, and so forgotten, before any of them changes.
    """

    q: Tensor  # [batch * heads, queries, size]
    k: Tensor  # [batch or 1, distinct heads, keys, size]
    stage: Stage = Stage.PRODUCTS
    scale: float = 1.0  # before the tanh, if there is one
    cap: float = 0.0  # after it
    mask: Tensor | None = None
    sinks: Tensor | None = None
    shape: tuple[int, ...] | None = None  # the batch, heads and queries that the mask and the sinks are for
    source: Step | None = None

    @property
    def width(self) -> int:
        return 1 if self.stage is Stage.MAXIMA else self.k.shape[2] + (self.sinks is not None)


_scores = weakref.WeakKeyDictionary[Step, Scores]()


def _scores_in(launches: Launches, x: Any, *, without_sinks: bool = False) -> Scores | None:
    """Of a view that has all the rows in order. `without_sinks`, it must have just the columns of the keys."""
    step = launches.pending.step_of(x) if isinstance(x, Tensor) else None
    if step is None or (scores := _scores.get(step)) is None:
        return None
    (slabs, queries, _), width = scores.q.shape, scores.k.shape[2] if without_sinks else scores.width
    own, rows = layout_of(x), Layout((slabs * queries, width), (scores.width, 1))
    is_whole = x.shape[-2:] == (queries, width) and (own.offset, own.axes) == (0, rows.axes)
    return scores if is_whole and x.dtype is step.dtype else None


def _put_off(launches: Launches, scores: Scores, shape: Any, dtype: torch.dtype, func: Any, *args: Any) -> Tensor:
    pending = launches.pending
    out = pending.allocate(shape, dtype, scores.q.device)
    pending.put_off(out, func, *args, into=getattr(torch, func.overloadpacket.__name__, None))
    _scores[pending.steps[out.untyped_storage()]] = scores
    return out


def _products(launches: Launches, q: Tensor, columns: Tensor) -> Tensor | None:
    if q.dim() != 3 or columns.dim() != 3 or (len(q), q.shape[2]) != columns.shape[:2] or launches.is_weight(columns):
        return None
    if not q.numel() or q.shape[1] > MOST_QUERIES or columns.stride(1) != 1 or q.device != columns.device:
        return None
    k = unrepeated(launches, columns.mT[None])
    if decode_limit(q[None], k, k):
        return None
    launches.write([q, k])
    shape = len(q), q.shape[1], k.shape[2]
    return _put_off(launches, Scores(q.detach(), k.detach()), shape, q.dtype, aten.bmm.default, q, columns)


def _scaled(func: Any, launches: Launches, x: Tensor, number: Any) -> Tensor | None:
    scores = _scores_in(launches, x)
    if not scores or scores.stage > Stage.CAPPED or type(number) not in (int, float) or not 0 < number < math.inf:
        return None
    factor = number if func is aten.mul.Tensor else 1 / number
    scores = replace(scores, cap=scores.cap * factor) if scores.cap else replace(scores, scale=scores.scale * factor)
    return _put_off(launches, scores, x.shape, x.dtype, func, x, number)


def _tanh(launches: Launches, x: Tensor) -> Tensor | None:
    if not (scores := _scores_in(launches, x)) or scores.stage is not Stage.PRODUCTS:
        return None
    return _put_off(launches, replace(scores, stage=Stage.CAPPED, cap=1.0), x.shape, x.dtype, aten.tanh.default, x)


def _fits(scores: Scores, x: Tensor, other: Any, shape: tuple[int, ...]) -> bool:
    """Whether `other` is a tensor like the queries that broadcasts to `shape`, the rows of `x`."""
    if not isinstance(other, Tensor) or (other.dtype, other.device) != (scores.q.dtype, scores.q.device):
        return False
    broadcasts = all(own in (1, full) for own, full in zip(other.shape, shape, strict=False))
    return x.dim() == other.dim() == 4 and broadcasts and scores.shape in (None, x.shape[:3])


def _masked(launches: Launches, x: Tensor, mask: Any) -> Tensor | None:
    if not (scores := _scores_in(launches, x)) or scores.stage >= Stage.MASKED or not _fits(scores, x, mask, x.shape):
        return None
    launches.write([mask])
    scores = replace(scores, stage=Stage.MASKED, mask=mask, shape=x.shape[:3])
    return _put_off(launches, scores, x.shape, x.dtype, aten.add.Tensor, x, mask)


def _with_sinks(launches: Launches, parts: list[Tensor], axis: int = 0) -> Tensor | None:
    if len(parts) != 2 or not (scores := _scores_in(launches, x := parts[0])) or scores.stage >= Stage.WITH_SINKS:
        return None
    sinks, rows = parts[1], x.shape[:-1]
    if axis not in (3, -1) or sinks.shape != (*rows, 1) or not _fits(scores, x, sinks, sinks.shape):
        return None
    if any(sinks.shape[axis] > 1 and sinks.stride(axis) for axis in (0, 2)):  # and not one for each head
        return None
    launches.write([sinks])
    scores = replace(scores, stage=Stage.WITH_SINKS, sinks=sinks[0, :, 0, 0], shape=rows)
    return _put_off(launches, scores, (*rows, scores.width), x.dtype, aten.cat.default, parts, axis)


def _maxima(launches: Launches, x: Tensor, axis: int, keepdim: bool = False) -> tuple[Tensor, Tensor] | None:
    scores = _scores_in(launches, x)
    if not scores or scores.stage >= Stage.WEIGHTS or axis not in (-1, x.dim() - 1) or not keepdim:
        return None
    pending, shape = launches.pending, (*x.shape[:-1], 1)
    indices = pending.put_off(pending.allocate(shape, torch.long, x.device), lambda x: x.max(-1, True).indices, x)
    scores = replace(scores, stage=Stage.MAXIMA, source=pending.step_of(x))
    return _put_off(launches, scores, shape, x.dtype, aten.amax.default, x, [-1], True), indices


def _shifted(launches: Launches, x: Tensor, other: Any) -> Tensor | None:
    scores, maxima = _scores_in(launches, x), _scores_in(launches, other)
    if not (scores and maxima) or maxima.source is not launches.pending.step_of(x):
        return None
    if (other.shape[:-1], other.dtype) != (x.shape[:-1], x.dtype):
        return None
    return _put_off(launches, replace(scores, stage=Stage.SHIFTED), x.shape, x.dtype, aten.sub.Tensor, x, other)


def _softmax(launches: Launches, x: Tensor, axis: int, widens: bool) -> Tensor | None:
    if not (scores := _scores_in(launches, x)) or scores.stage >= Stage.WEIGHTS or axis not in (-1, x.dim() - 1):
        return None
    scores, dtype = replace(scores, stage=Stage.WEIGHTS), torch.float32 if widens else x.dtype
    return _put_off(launches, scores, x.shape, dtype, aten._softmax.default, x, axis, widens)


def _cast(launches: Launches, x: Tensor, dtype: torch.dtype | None = None, **options: Any) -> Tensor | None:
    """To the dtype of the queries, or to that of the kernel's scores."""
    scores = _scores_in(launches, x)
    if not scores or dtype not in (scores.q.dtype, torch.float32) or not is_plain_cast(x, **options):
        return None
    return _put_off(launches, scores, x.shape, dtype, aten._to_copy.default, x)


class WeightedValues(TorchFunctionMode):
    def __init__(self, launches: Launches) -> None:
        super().__init__()
        self._launches = launches

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = func in _PRODUCTS and len(args) == 2 and not kwargs and all(type(x) is Tensor for x in args)
        if is_product and (result := self._attend(*args)) is not None:
            return result
        return func(*args, **(kwargs or {}))

    def _attend(self, weights: Tensor, v: Tensor) -> Tensor | None:
        scores = _scores_in(self._launches, weights, without_sinks=True)
        if not scores or scores.stage is not Stage.WEIGHTS or (weights.dim(), v.dim()) != (4, 4):
            return None
        (batch, heads, queries, keys), k, kind = weights.shape, scores.k, v.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weights.dtype
        if v.shape[:3] != (batch, heads, keys) or not dtype is weights.dtype is v.dtype:
            return None
        if scores.shape not in (None, (batch, heads, queries)):
            return None
        if len(k) == 1 and k.shape[1] == batch * heads:
            k = k[0].unflatten(0, (batch, heads))
        q, v = scores.q.unflatten(0, (batch, heads)), unrepeated(self._launches, v)
        scale = scores.scale * (scores.cap or 1)
        out = attend(self._launches, q, k, v, scores.mask, scale=scale, softcap=scores.cap, sinks=scores.sinks)
        return None if out is None else out.contiguous()


KIND = "attention"
PATTERNS: Rules = {
    aten.bmm.default: _products,
    aten.mul.Tensor: functools.partial(_scaled, aten.mul.Tensor),
    aten.div.Tensor: functools.partial(_scaled, aten.div.Tensor),
    aten.tanh.default: _tanh,
    aten.add.Tensor: _masked,
    aten.cat.default: _with_sinks,
    aten.max.dim: _maxima,
    aten.sub.Tensor: _shifted,
    aten._softmax.default: _softmax,
    aten._to_copy.default: _cast,
}
