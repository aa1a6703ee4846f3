"""Follows the batch and the length through a trace, and so shows that only attention lets one token reach another.

Each tensor that holds tokens gets the shape that it would have for a batch and a length that are large primes. No width
is a multiple of those, so a shape tells which axes count tokens, even if the traced call's sizes were ambiguous.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.attention.append_keys import append_keys
from fastpatch.ops.attention.flash import attention_op
from fastpatch.ops.attention.rope import rope_op
from fastpatch.programs.packing import operators
from fastpatch.programs.symbolic.lines import Call, Kind, Line, needed
from fastpatch.programs.symbolic.source import Source, TokenwisePart

Shape = tuple[int, ...]
BATCH, LENGTH = 4099, 16777259
_COUNTS = BATCH, LENGTH, BATCH * LENGTH
_CALLED = re.compile(r"t\d+\.(\w+)|(\w+)")  # a method, or else a function
_SCATTER = re.compile(r"t\d+\.scatter_\((-?\d+),")  # with its axis
_OF_MEMORY = re.compile(r"\.(stride|data_ptr|storage_offset|nbytes)\b")


class MixesTokens(Exception):
    """The layer may let padding reach a real token. The message says how."""


def sized(shape: Shape, batch: int, length: int) -> Shape:
    """The shape in a call with these sizes."""
    counts = dict(zip(_COUNTS, (batch, length, batch * length), strict=True))
    return tuple(counts.get(size, size) for size in shape)


def blank(shape: Shape) -> Tensor:
    return torch.empty(shape, dtype=torch.bool, device="meta")


def is_of_cache(line: Line) -> bool:
    """Whether it updates the cache, by that object's own method or by assignment."""
    return line.kind is Kind.UPDATES or line.expression.startswith("cache.")


def _leading(shape: Shape) -> Shape:
    """As far as its last axis of tokens."""
    return shape[: max(axis for axis, size in enumerate(shape) if size in _COUNTS) + 1]


def _token_strides(x: Tensor) -> list[tuple[int, int]]:
    """How far apart its rows and its tokens lie. A view that keeps these keeps every value with its token."""
    found = []
    for size, stride in zip(x.shape, x.stride(), strict=True):
        if size == BATCH * LENGTH:
            found += [(BATCH, stride * LENGTH), (LENGTH, stride)]
        elif size >= LENGTH // 2 or _counts_tokens(size):
            found.append((size, stride))
    return sorted(found)


def _has_each_token_once(shape: Shape) -> bool:
    return sorted(size for size in shape if size in _COUNTS) in ([LENGTH], [BATCH, LENGTH], [BATCH * LENGTH])


def _counts_tokens(value: Any) -> bool:
    sizes = value if isinstance(value, tuple) else [value]
    return any(size and (size % BATCH == 0 or size % LENGTH == 0) for size in sizes)


class TokenShapes:
    """Raises MixesTokens unless the trace of a call on these `inputs`, and then the `weights`, needs no padding.

    The first input is [batch, length, ...], and the one at `mask_at` is [batch, 1, length, length].
    """

    def __init__(self, source: Source, inputs: Sequence[Tensor], weights: Sequence[Tensor], mask_at: int) -> None:
        self._source, self._sizes = source, tuple(inputs[0].shape[:2])
        self.mask = source.parameters[mask_at]
        self.shapes: dict[str, Shape] = {}  # of each tensor, but for those inside a tokenwise part
        self.of_tokens: set[str] = set()  # the tensors that hold tokens, and the sizes that count them
        self.of_mask = {self.mask}  # the mask, and its views
        self.of_memory: set[str] = set()  # the sizes that follow from more than the `shapes`
        self.attentions: dict[str, Call] = {}  # by their first result
        self.updates: set[str] = set()  # the results of the cache's updates
        self._scope: dict[str, Any] = dict(source.constants)
        self._shared: set[str] = set()  # the tensors whose memory another may have too
        for name, x in zip(source.parameters, (*inputs, *weights), strict=False):
            self._note(name, self._input_shape(name, x) if len(self.shapes) < len(inputs) else tuple(x.shape))
        parts = {line: part for part in source.tokenwise_parts for line in part.lines}
        self.inside_parts = set(parts)
        for line in needed(source.lines, source.result, checks=True):
            if line.kind is Kind.DERIVES:
                self._derive(line)
            elif line in parts:
                self._follow_part(line, parts[line])
            elif line.kind is not Kind.GUARDS:
                self._follow(line)

    def _input_shape(self, name: str, x: Tensor) -> Shape:
        if name == self.mask:
            return BATCH, 1, LENGTH, LENGTH
        if x.shape[:2] == self._sizes:
            return BATCH, LENGTH, *x.shape[2:]
        return (1, LENGTH, *x.shape[2:]) if x.shape[:2] == (1, self._sizes[1]) else tuple(x.shape)

    def _note(self, name: str, shape: Shape) -> None:
        self.shapes[name], self._scope[name] = shape, blank(shape)
        if name not in self.of_mask and any(size in _COUNTS for size in shape):
            self.of_tokens.add(name)

    def _derive(self, line: Line) -> None:
        name = line.targets
        if name[0] == "k" or _OF_MEMORY.search(line.expression) or not all(x in self._scope for x in line.read):
            self.of_memory.add(name)
            return
        value = self._scope[name] = eval(line.expression, self._scope)
        is_arithmetic = all(type(self._scope[x]) is int for x in line.read)
        if _counts_tokens(value) or (is_arithmetic and not self.of_tokens.isdisjoint(line.read)):
            self.of_tokens.add(name)

    def _follow_part(self, line: Line, part: TokenwisePart) -> None:
        if part.result.name in line.assigned:
            leads = {self.shapes[name][:-1] if name in self.of_tokens else () for name in part.operands}
            if len(leads) != 1 or not _has_each_token_once(lead := leads.pop()):
                raise MixesTokens("gives its experts or a quantised layer more than tokens")
            self._note(part.result.name, (*lead, part.result.shape[-1]))

    def _follow(self, line: Line) -> None:
        tensors = [name for name in line.read if name[0] == "t"]
        counts = [name for name in line.read if name[0] == "s" and (name in self.of_tokens or name in self.of_memory)]
        method, function = _CALLED.match(line.expression).groups()  # type: ignore[union-attr]
        called = line.call.function if line.call else self._source.constants.get(function)
        name = method.strip("_") if method else operators.name_of(called) if called else ""
        # The draws must be stock's in generate, and in a reentrant checkpoint, whose second run is padded.
        if name == "dropout" and not torch.is_grad_enabled():
            raise MixesTokens("has dropout without gradients")
        try:
            shapes = self._results(line, name, called, tensors, counts)
        except (RuntimeError, IndexError, KeyError, ValueError):  # The line is not valid at other sizes.
            shapes = None
        traced = [x.shape for x in line.call.results] if line.call else None
        if shapes is None or (traced and [sized(x, *self._sizes) for x in shapes] != traced[: len(shapes)]):
            raise MixesTokens(f"runs {name or function.strip('_')}, which may mix tokens")
        for result, shape in zip(line.assigned, shapes, strict=False):
            self._note(result, shape)

    def _results(self, line: Line, name: str, called: Any, tensors: list[str], counts: list[str]) -> list[Shape] | None:
        """None if the line may mix tokens."""
        call = line.call
        if called is attention_op and call:
            return self._attention(line, call)
        if called is append_keys or is_of_cache(line):
            return self._cache_line(line, tensors)
        if not self.of_mask.isdisjoint(tensors):
            return self._view_of_mask(line)
        if not counts and self.of_tokens.isdisjoint(tensors):
            return [x.shape for x in call.results] if call else []
        if name in operators.VIEWS or name in operators.RESHAPES:
            return self._view(line, name, tensors, counts)
        if counts:
            return None
        if not line.assigned:
            return self._change(line, name, tensors)
        if name in operators.CASTS:
            self._shared.update(tensors, line.assigned)
            return [self.shapes[tensors[0]]]
        if name in operators.ELEMENTWISE or (name in ("max", "min") and len(tensors) == 2):
            shape = self._broadcast(tensors)
            return [shape] if _has_each_token_once(shape) else None
        if call is None:
            return None
        if called is rope_op:
            q, k, *tables = (self.shapes[x] for x in tensors)
            is_by_token = q[:2] == k[:2] == (BATCH, LENGTH) and all(x[1] == LENGTH for x in tables)
            return [q, k] if is_by_token else None
        return self._along_features(name, call, tensors)

    def _broadcast(self, tensors: list[str]) -> Shape:
        return tuple(torch.broadcast_tensors(*(self._scope[x] for x in tensors))[0].shape)

    def _change(self, line: Line, name: str, tensors: list[str]) -> list[Shape] | None:
        """A reshape may copy at one size and not at another, so only a tensor without views may change in place."""
        shape = self.shapes[tensors[0]]
        if scattered := _SCATTER.match(line.expression):
            lead = _leading(shape)
            is_after_tokens = int(scattered[1]) % len(shape) >= len(lead)
            is_alone = is_after_tokens and all(_leading(self.shapes[x]) == lead for x in tensors)
        else:
            is_elementwise = not operators.ELEMENTWISE.isdisjoint((name, name.removeprefix("i")))
            is_alone = is_elementwise and self._broadcast(tensors) == shape
        return [] if is_alone and tensors[0] not in self._shared else None

    def _view(self, line: Line, name: str, tensors: list[str], counts: list[str]) -> list[Shape] | None:
        if len(tensors) != 1 or (line.kind is not Kind.VIEWS and name not in operators.RESHAPES):
            return None
        if counts and (name in operators.VIEWS or not all(self._scope[x] in _COUNTS for x in counts)):
            return None
        result = eval(line.expression, self._scope)
        views = [result] if isinstance(result, Tensor) else result
        self._shared.update(tensors, line.assigned)
        strides = _token_strides(self._scope[tensors[0]])
        is_faithful = len(views) == len(line.assigned) and all(_token_strides(x) == strides for x in views)
        return [tuple(x.shape) for x in views] if is_faithful else None

    def _along_features(self, name: str, call: Call, tensors: list[str]) -> list[Shape] | None:
        with_tokens = [x for x in tensors if x in self.of_tokens]
        expected = [tensors[operators.WITH_WEIGHTS[name]]] if name in operators.WITH_WEIGHTS else tensors
        leads, rank = {_leading(self.shapes[x]) for x in with_tokens}, len(self.shapes[with_tokens[0]])
        if with_tokens != expected or len(leads) != 1 or (axes := operators.axes_worked_on(name, call)) is None:
            return None
        lead = leads.pop()
        is_after_tokens = all((axis if axis >= 0 else rank + axis) >= len(lead) for axis in axes)
        return [(*lead, *x.shape[len(lead) :]) for x in call.results] if is_after_tokens else None

    def _view_of_mask(self, line: Line) -> list[Shape] | None:
        """Attention takes a row for each query, or the first one if all are the same memory."""
        views = {
            ".squeeze(1)": (BATCH, LENGTH, LENGTH),
            ".__getitem__((slice(None, None, None), 0, 0))": (BATCH, LENGTH),
        }
        self.of_mask.update(line.assigned)
        return [views[line.expression.removeprefix(self.mask)]]

    def _are_heads(self, tensors: Sequence[str]) -> bool:
        return all(len(shape := self.shapes[x]) == 4 and shape[::2] == (BATCH, LENGTH) for x in tensors)

    def _attention(self, line: Line, call: Call) -> list[Shape] | None:
        q, k, v, mask, bias, seed, _, is_causal, _, wants_log_sum_exp = call.args
        if seed and not torch.is_grad_enabled():
            raise MixesTokens("has dropout without gradients")
        if bias or is_causal or wants_log_sum_exp or not mask or mask.name not in self.of_mask:
            return None
        self.attentions[line.assigned[0]] = call
        return [(BATCH, LENGTH, *call.result.shape[2:])] if self._are_heads([q.name, k.name, v.name]) else None

    def _cache_line(self, line: Line, tensors: list[str]) -> list[Shape] | None:
        """The mask has as many keys as queries, so the cache was empty, and an update gives what it takes."""
        if len(tensors) != 2 or not self._are_heads(tensors):
            return None
        self._shared.update(tensors, line.assigned)
        self.updates.update(line.assigned)
        return [self.shapes[x] for x in tensors[: len(line.assigned)]]
