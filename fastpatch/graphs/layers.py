"""Runs the Python of each kind of layer once in a fused run. Equal layers repeat its launches on their own tensors.

Two calls are equal if their layers, arguments and parts of the cache have equal outlines. The first is recorded as a
program, and that is kept only if the launches, and assignments in those values, are all that the call did. Programs
last for one run, so every branch on a size has been taken by the model's own code.
"""

import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastpatch.compat import caches, layer_index
from fastpatch.compat.twins import twin_of
from fastpatch.graphs.outline import Outline
from fastpatch.ops.core.dispatch import PLAIN_TENSORS, hand_over, is_intercepted
from fastpatch.ops.core.operands import tensors_in
from fastpatch.programs.decode.backlog import OpenNorm
from fastpatch.programs.decode.tracer import Tracer, between_operators, running, spoil
from fastpatch.programs.draft import Draft
from fastpatch.programs.program import Program

LayerCall = Callable[[int, nn.Module, tuple[Any, ...], dict[str, Any]], Any]  # takes the layer with its number
Skips = dict[int, int]  # by its turn, a call that a check may leave out, with the turn of an equal one
_MOST_UNUSED = 12  # programs in a row that nothing has repeated; after those, the layers are taken to be all unlike


def _layers_in(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists that have several."""
    if isinstance(module, nn.ModuleList) and len(module) > 1:
        return [x for x in module if x is not None and x._modules and not isinstance(x, nn.ModuleList | nn.ModuleDict)]
    return [layer for child in module.children() for layer in _layers_in(child)]


def _with_layer_calls(model: nn.Module, call: LayerCall) -> Any:
    """A twin of the model that hands each call of a layer to a function."""

    def stand_in(number: int, layer: nn.Module) -> nn.Module:
        twin = object.__new__(type(layer))
        vars(twin).update(vars(layer), _compiled_call_impl=lambda *args, **kwargs: call(number, layer, args, kwargs))
        return twin

    stand_ins = {layer: stand_in(number, layer) for number, layer in enumerate(_layers_in(model))}
    return twin_of(model, given=stand_ins, keeps_wrapper=True)


def _run(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What a subclass's own `__call__` adds has been done by the stand-in."""
    return nn.Module.__call__(layer, *args, **kwargs)


def shortened(model: nn.Module, skips: Skips, call: LayerCall | None = None) -> Any:
    """A twin for one run, in which the skipped layers hand their input on. A check then costs the same at any depth."""
    outputs: list[Any] = []

    def call_or_skip(number: int, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(outputs) in skips:
            given, like = tensors_in((*args, *kwargs.values()))[0], outputs[skips[len(outputs)]]
            outputs.append(given if isinstance(like, Tensor) else (given, *like[1:]))
        else:
            outputs.append(call(number, layer, args, kwargs) if call else _run(layer, args, kwargs))
        return outputs[-1]

    return _with_layer_calls(model, call_or_skip) if skips or call else model


def _can_hand_on(output: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the layer's first input could stand for its first output."""
    first, given = output[0] if type(output) is tuple and output else output, tensors_in((*args, *kwargs.values()))
    return isinstance(first, Tensor) and bool(given) and (first.shape, first.dtype) == (given[0].shape, given[0].dtype)


class _ForeignAddresses(TorchFunctionMode):
    """Code that asks for a tensor's address, as Triton does, launches a kernel that no operator shows."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.data_ptr and not sys._getframe(1).f_globals.get("__name__", "").startswith("fastpatch."):
            spoil()
        return func(*args, **(kwargs or {}))


def _repeat(inputs: list[Tensor], written: list[Tensor], program: Program) -> list[Tensor | None]:
    """Runs a program as one operator, so that the watchers see what it reads and writes."""
    return hand_over(_repeat, inputs, written, program) if is_intercepted() else program.run(inputs)


vars(_repeat)["_schema"] = torch._C.parse_schema("repeat(Tensor[] inputs, Tensor(a!)[] written, Any program) -> Any")


class _Result(NamedTuple):
    """All that a layer's call leaves behind."""

    output: Any
    changes: Any  # to the objects that it was given, and to its part of the cache
    open_norm: OpenNorm | None
    written: list[Tensor]  # older tensors that it has changed in place
    filled: list[Tensor]  # caches to which it has added tokens


_WRITTEN = _Result._fields.index("written")


class _Layer(NamedTuple):
    """What a layer's outline says. It keeps none of the layer's tensors alive."""

    kind: object  # the same for the layers whose outlines are equal
    cache_index: int | None
    references: list["weakref.ref[Tensor]"]
    addresses: list[int]

    def tensors(self) -> list[Tensor] | None:
        """None if another tensor has taken the place of one."""
        found = [x for reference in self.references if (x := reference()) is not None]
        return found if [x.data_ptr() for x in found] == self.addresses else None


class _Call:
    """One call of a layer, whose first launch may take in the `open_norm` that came before it."""

    def __init__(
        self,
        layer: nn.Module,
        described: _Layer,
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        open_norm: OpenNorm | None,
        tracer: Tracer,
    ) -> None:
        self._layer, self._open_norm, self._tracer = layer, open_norm, tracer
        self._args, self._kwargs = args, kwargs = arguments
        self._cache, self._index = next(filter(caches.is_known, (*args, *kwargs.values())), None), described.cache_index
        self._outline = outline = Outline(tracer.run.plan.device)
        if self._cache is not None:
            outline.set_aside(self._cache)
        outline.add((args, *kwargs.items(), *layer_index.cached_for(self._cache, self._index), open_norm))
        tensors = (*outline.tensors, *(described.tensors() or ()))
        self._inputs = [x if type(x) in PLAIN_TENSORS else x.as_subclass(Tensor) for x in tensors]
        places: dict[int, int] = {}
        aliases = [places.setdefault(x.data_ptr(), len(places)) for x in self._inputs]
        states = [(tracer.run.is_weight(x), tracer.run.is_settled(x)) for x in outline.tensors]
        self.key = described.kind, *outline.facts, *aliases, *states

    def record(self) -> tuple[Any, Program | None]:
        """Runs the layer as written. There is no program if it has done more than one can."""
        tracer, backlog = self._tracer, self._tracer.backlog
        written, filled = len(tracer.written), len(tracer.filled)

        def finish() -> Program | None:
            open_norm, changes = backlog.end_stretch(), self._outline.changes()
            if open_norm:
                draft.add_buffer(open_norm.out)
            program = draft.finish(
                _Result(output, changes, open_norm, tracer.written[written:], tracer.filled[filled:])
            )
            is_whole = not (draft.is_spoiled or backlog.nodes or tracer.blank or changes is None)
            backlog.resume(open_norm)
            return program if is_whole else None

        draft = backlog.draft = between_operators(lambda: Draft(self._inputs))
        backlog.resume(self._open_norm)
        try:
            with layer_index.watched(self._layer, self._index, self._cache, spoil) as twin, _ForeignAddresses():
                output = _run(twin, self._args, self._kwargs)
            return output, between_operators(finish)
        finally:
            backlog.draft = None

    def repeat(self, program: Program) -> Any:
        """Runs the program of an equal call, which has the open norm among its launches."""
        with torch._C.DisableTorchFunction():
            written = program.build(program.result.members[_WRITTEN], self._inputs)
            made = _repeat(self._inputs, written, program)
            output, changes, open_norm, _, filled = program.build(program.result, [*self._inputs, *made])
            self._outline.apply(changes)
            self._tracer.run.note_changes(filled)
            self._tracer.backlog.resume(open_norm)
        return output


class _Recorded(NamedTuple):
    program: Program | None  # None if calls of this kind must run as written
    turn: int
    call: _Call  # which keeps the objects alive that its key names by their ids


class EqualLayers:
    """Knows which layers of a model are equal. It serves that model and its twins, while their guards hold."""

    def __init__(self) -> None:
        self._layers: dict[int, _Layer] = {}  # by their numbers

    def for_one_run(self, *, shares_programs: bool = True) -> tuple[LayerCall, Skips]:
        """The function that calls the layers, and the skips that it fills in. Those leave two calls of each kind.

        The launches are the same whether or not the layers share programs.
        """
        skips: Skips = {}
        return _Run(skips, self._layers, _MOST_UNUSED if shares_programs else 0), skips


class _Run:
    def __init__(self, skips: Skips, layers: dict[int, _Layer], most_unused: int) -> None:
        self._skips, self._layers, self._most_unused = skips, layers, most_unused
        self._kinds: dict[Hashable, tuple[object, Outline]] = {}  # an outline keeps alive what its facts name by id
        self._recorded: dict[Hashable, _Recorded] = {}
        self._repeated: set[int] = set()  # the turns of the calls whose programs have served another
        self._turn, self._unused = -1, 0

    def _describe(self, number: int, layer: nn.Module) -> _Layer:
        if number not in self._layers or self._layers[number].tensors() is None:
            outline, index = Outline(running().run.plan.device), layer_index.index_of(layer)
            outline.add_module(layer, ignores_index=index is not None)
            kind, _ = self._kinds.setdefault(tuple(outline.facts), (object(), outline))
            references, addresses = [*map(weakref.ref, outline.tensors)], [x.data_ptr() for x in outline.tensors]
            self._layers[number] = _Layer(kind, index, references, addresses)
        return self._layers[number]

    def __call__(self, number: int, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._turn, tracer = self._turn + 1, running()
        open_norm, backlog = between_operators(tracer.backlog.end_stretch), tracer.backlog
        if self._unused == self._most_unused or backlog.nodes:
            backlog.resume(open_norm)
            return _run(layer, args, kwargs)
        call = between_operators(lambda: _Call(layer, self._describe(number, layer), (args, kwargs), open_norm, tracer))
        if (recorded := self._recorded.get(call.key)) is None:
            output, program = call.record()
            self._recorded[call.key], self._unused = _Recorded(program, self._turn, call), self._unused + 1
            return output
        if recorded.program is None:
            backlog.resume(open_norm)
            return _run(layer, args, kwargs)
        output, self._unused = call.repeat(recorded.program), 0
        if recorded.turn in self._repeated and _can_hand_on(output, args, kwargs):
            self._skips[self._turn] = recorded.turn
        self._repeated.add(recorded.turn)
        return output
