"""What a pattern may ask about the lines of a trace, and how it puts one call in the place of several."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fastpatch.programs.symbolic.lines import VARIABLE, Call, Kind, Line, Value, needed, with_names
from fastpatch.programs.symbolic.source import Source


class Comparison(NamedTuple):
    """A fused call, which must give what the trace's own lines do. Its texts use the variables of those."""

    call: str
    results: tuple[Value, ...]
    precision: torch.dtype  # of its operands
    addend: Value | None  # which the trace adds after a rounding
    after: Line | None = None  # the line of the trace that completes the results, if that is not where they are made


def _targets(results: Value | Sequence[Value]) -> str:
    return results.name if isinstance(results, Value) else f"({''.join(f'{x.name}, ' for x in results).rstrip()})"


class Editor:
    """With `trains`, the program serves training, and may call only ops that have a gradient."""

    def __init__(self, source: Source, *, trains: bool) -> None:
        self.source, self.trains = source, trains
        self.lines = needed(source.lines, source.result, checks=True)
        self.comparisons: list[Comparison] = []

    def calls_of(self, *functions: Any) -> list[tuple[Line, Call]]:
        return [(line, line.call) for line in self.lines if line.call and line.call.function in functions]

    def maker_of(self, value: Any, *functions: Any) -> tuple[Line, Call] | None:
        """The call that gives this value, if it is one of these functions."""
        return next((pair for pair in self.calls_of(*functions) if value in pair[1].results), None)

    def place_of(self, value: Value) -> int:
        """The number of the line that gives this value, or -1 for a parameter."""
        return next((at for at, line in enumerate(self.lines) if value.name in line.assigned), -1)

    def readers_of(self, value: Value) -> list[Line]:
        """A line for each time that it names the value, even if only for its layout."""
        return [line for line in self.lines for name in line.read if name == value.name]

    def only_reader(self, value: Value) -> Line | None:
        """The one line that reads the value's numbers, unless the trace returns them."""
        readers = [line for line in self.readers_of(value) if not line.kind.reads_only_layouts]
        return readers[0] if len(readers) == 1 and value.name not in VARIABLE.findall(self.source.result) else None

    def are_known_before(self, line: Line, *values: Value | None) -> bool:
        later = {name for other in self.lines[self.lines.index(line) :] for name in other.assigned}
        return not any(value and value.name in later for value in values)

    def changes_nothing_between(self, first: Line, last: Line | None = None) -> bool:
        """Whether no tensor is changed in place from `first` up to `last`, or to the end."""
        between = self.lines[self.lines.index(first) : self.lines.index(last) if last else None]
        return not any(line.kind is Kind.CHANGES for line in between)

    def can_fuse(self, kind: str, first: Line, last: Line) -> bool:
        """Whether one launch of this kind may stand for both lines."""
        return first.allows(kind) and last.allows(kind) and self.changes_nothing_between(first, last)

    def require(self, line: Line, condition: str, *, holds: bool) -> bool:
        """Guards a condition on layouts before this line, and returns whether it `holds` in the trace.

        The guard stands either way, so that no two programs which round differently serve the same call.
        """
        self.lines.insert(self.lines.index(line), Line(Kind.GUARDS, "", condition if holds else f"not ({condition})"))
        return holds

    def require_alike(self, line: Line, a: Value, b: Value) -> bool:
        """Whether two values are contiguous and of one shape, dtype and device, as the addends of a norm must be."""
        return (a.dtype, a.device) == (b.dtype, b.device) and self.require_same_layout(line, a, b)

    def require_same_layout(self, line: Line, a: Value, b: Value) -> bool:
        """Whether two values are contiguous and of one shape."""
        condition = f"{a.name}.is_contiguous() and {b.name}.is_contiguous() and {a.name}.shape == {b.name}.shape"
        return self.require(line, condition, holds=a.is_contiguous and b.is_contiguous and a.shape == b.shape)

    def text_of(self, value: Any) -> str:
        if isinstance(value, torch.dtype):
            return self.source.constant(value, str(value).removeprefix("torch."))
        if type(value) in (list, tuple):
            return f"[{', '.join(map(self.text_of, value))}]"
        if isinstance(value, Value | str):
            return value.name if isinstance(value, Value) else value
        return self.source.constant(value, type(value).__name__) if hasattr(value, "_fields") else repr(value)

    def _name_of(self, function: Any) -> str:
        is_op = hasattr(function, "choose")
        return self.source.constant(function, f"fused_{function._schema.name}" if is_op else function.__name__)

    def call_text(self, function: Any, args: Sequence[Any]) -> str:
        return f"{self._name_of(function)}({', '.join(map(self.text_of, args))})"

    def replace(
        self,
        place: Line,
        others: Sequence[Line],
        function: Any,
        args: Sequence[Any],
        results: Value | Sequence[Value],
        renamed: Mapping[Value, Value] | None = None,
    ) -> None:
        """Puts one call in the `place` of a line, and drops the `others`.

        A value that is no longer made is `renamed` to one of its layout.
        """
        is_op, name, arguments = (
            hasattr(function, "choose"),
            self._name_of(function),
            ", ".join(map(self.text_of, args)),
        )
        call, kernel = Call(function, tuple(args), {}, _all_of(results)), self.source.variable("k") if is_op else name
        new = [Line(Kind.DERIVES, kernel, f"{name}.choose({arguments})")] * is_op
        kind = Kind.LAUNCHES if is_op and function.is_listed else Kind.COMPUTES
        new.append(Line(kind, _targets(results), f"{kernel}({arguments})", call, place.kinds))
        names = {old.name: value.name for old, value in (renamed or {}).items()}
        kept = (line for old in self.lines if old not in others for line in (new if old is place else [old]))
        self.lines = [line if names.keys().isdisjoint(line.read) else _with_names(line, names) for line in kept]

    def fuse(
        self,
        place: Line,
        others: Sequence[Line],
        function: Callable[..., Any],
        args: Sequence[Any],
        results: Value | Sequence[Value],
        *,
        renamed: Mapping[Value, Value] | None = None,
        addend: Value | None = None,
        compared_on: Sequence[str] = (),
        precision: torch.dtype | None = None,
    ) -> None:
        """Like `replace`, and the call is then compared with the lines that it replaces.

        The comparison takes the same arguments, except that the first few may be given as texts that it is
        `compared_on`. It allows for the roundings of a `precision`, which is by default the dtype of the first one.
        """
        self.replace(place, others, function, args, results, renamed)
        self.compare(function, [*compared_on, *args[len(compared_on) :]], results, precision or args[0].dtype, addend)

    def compare(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        results: Value | Sequence[Value],
        precision: torch.dtype,
        addend: Value | None = None,
    ) -> None:
        """Has a call compared with these values of the trace, each of which is first cast to the dtype given here."""
        self.comparisons.append(Comparison(self.call_text(function, args), _all_of(results), precision, addend))

    def drop_unread_lines(self) -> None:
        self.lines = needed(self.lines, self.source.result, checks=True)


def _all_of(results: Value | Sequence[Value]) -> tuple[Value, ...]:
    return (results,) if isinstance(results, Value) else tuple(results)


def _with_names(line: Line, names: Mapping[str, str]) -> Line:
    return dataclasses.replace(line, expression=with_names(line.expression, names))
