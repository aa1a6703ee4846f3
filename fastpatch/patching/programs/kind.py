"""The programs of one kind of layer, and how a new one earns its place.

A call that no program serves runs as written, and is watched. If only the code of known libraries ran, and changed
nothing that it reads, the call is traced. The trace must then give that call's very bits, and each
launch that the patterns fuse must be close to the operators that it replaces. The caller gets the program's result, as
all later callers will.
"""

import functools
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastpatch.compat import caches, layer_index
from fastpatch.graphs.failures import is_interruption, summary
from fastpatch.guards.model import ModelGuards
from fastpatch.guards.origins import Origin
from fastpatch.guards.switches import torch_switches
from fastpatch.guards.trace import Function, Trace
from fastpatch.guards.walk import Walk
from fastpatch.patching.programs.call import LayerCall, autocast_settings
from fastpatch.patching.programs.checks import ProgramDiffers, require_close, require_identical
from fastpatch.patching.programs.watchers import without_modes
from fastpatch.programs.patterns.rewrite import rewritten
from fastpatch.programs.symbolic.functions import SymbolicProgram, function_of, program_of
from fastpatch.programs.symbolic.source import Source
from fastpatch.programs.symbolic.tracer import Tracer, Untraceable

NO_RESULT = object()
_INDEX = object()  # stands for the index of whichever layer runs the program
# Code that computes with a length needs a trace for each one. Past the first few, each must have been paid for.
_FREE_TRACES, _CALLS_FOR_A_TRACE = 8, 512
_COST_OF_A_BRANCH = 1 / 8  # of one of those traces, for one that serves any size
_MOST_LAYOUTS = 1024


class Subject(NamedTuple):
    """The layer whose call it is."""

    layer: nn.Module
    forward: Callable[..., Any]
    module_ids: Collection[int]  # of the modules that its own state covers
    cache_index: int | None
    weights: list[Tensor]


class _TracedCache:
    """Stands for a cache, of which a program may only call `update`."""

    def __init__(self, tracer: Tracer, cache: caches.Cache, index: int | None) -> None:
        self._tracer, self._cache, self._index = tracer, cache, index

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return type(self._cache)

    def update(self, keys: Tensor, values: Tensor, index: Any, *_: Any, **__: Any) -> Any:
        """The layers of the caches that a program takes read none of the other arguments."""
        if not layer_index.is_watched_index(index):
            self._tracer.refuse("updates another layer's cache")

        def update(keys: Tensor, values: Tensor, _: Any) -> Any:
            return self._cache.update(keys, values, self._index)

        return self._tracer.call_method(self, "update", update, (keys, values, _INDEX), {})

    def __getattr__(self, name: str) -> Any:
        getattr(self._cache, name)  # It is no read to find that a cache has no such attribute.
        self._tracer.refuse(f"reads its cache's {name}")


class LayerKind:
    def __init__(self, named: list[Any], limits: Collection[frozenset[str]]) -> None:
        """`limits` has the kinds of kernel that patch_model's options allow, for each module that they limit."""
        self._fuses_linears, self._fuses_residuals = (all(x in kinds for kinds in limits) for x in ("mlp", "residual"))
        self.refusal: str | None = None  # why its last trace gave no program
        self.programs: dict[Hashable, list[SymbolicProgram]] = {}  # by the form of their calls
        self._named = named  # The facts by which it is found hold their ids.
        self._ready: dict[Hashable, Callable[..., Any]] = {}  # a program with its plan, by a call's form and layouts
        self._refused: set[Hashable] = set()  # forms
        self._guards: ModelGuards | None = None
        self._functions: dict[Any, Function] = {}  # that any of its programs stands for, by their code
        self._traces, self._served = 0.0, 0

    @property
    def functions(self) -> Iterable[Function]:
        """That its programs stand for."""
        return list(self._functions.values())

    def drop_outdated_programs(self) -> None:
        if (guards := self._guards) and not guards.hold():
            self.programs, self._ready, self._guards = {}, {}, None

    def run(self, call: LayerCall, weights: list[Tensor], cache_index: int | None) -> Any:
        """The result of a program, or NO_RESULT if none serves this call."""
        key, has_modes = (call.form, call.layouts), torch._C._len_torch_dispatch_stack()
        if not has_modes and (ready := self._ready.get(key)):  # A plan launches kernels that no mode would see.
            self._served += 1
            return ready(*call.tensors, *weights, call.cache, cache_index)
        for program in (programs := self.programs.get(call.form, [])):
            try:
                with caches.undone_on_failure(call.cache, cache_index):
                    result, plan = program.check(*call.tensors, *weights, call.cache, cache_index)
            except Exception as error:  # A guard has failed, or the layer as written will say what is wrong.
                if is_interruption(error):
                    raise
                continue
            if program is not programs[0]:
                self.programs[call.form] = sorted(programs, key=lambda other: other is not program)
            if not has_modes:
                self._ready = self._ready if len(self._ready) < _MOST_LAYOUTS else {}
                self._ready[key] = functools.partial(program.run, plan)
            return result
        return NO_RESULT

    def can_trace(self, call: LayerCall) -> bool:
        return self._traces < _FREE_TRACES + self._served // _CALLS_FOR_A_TRACE and call.form not in self._refused

    def run_and_trace(self, subject: Subject, call: LayerCall, is_unchanged: Callable[[], bool]) -> tuple[Any, bool]:
        """Gives the call's result, and whether that is a new program's. If not, it is that of the layer as written."""
        before = None if call.cache is None else caches.shallow_copy(call.cache)
        with Trace() as lines:
            as_written = subject.forward(subject.layer, *call.args, **call.kwargs)
        self._traces += 1
        try:
            with without_modes():
                if not is_unchanged():  # A trace would make the same change again.
                    raise Untraceable("keeps state")
                self._guard(subject, list(lines.functions.values()), call.tensors[0].device)
                program = self._checked_program(subject, call, before, as_written)
                if not (is_unchanged() and self._guards and self._guards.hold()):
                    raise Untraceable("keeps state")
            result, _ = program.check(*call.tensors, *subject.weights, before, subject.cache_index)
        except Exception as error:
            if is_interruption(error):
                raise
            is_explained = isinstance(error, Untraceable | ProgramDiffers)
            self.refusal = str(error) if is_explained else f"fails in a trace ({summary(error)})"
            if not isinstance(error, torch.OutOfMemoryError | ProgramDiffers):
                self._refused.add(call.form)
            return as_written, False
        self.programs.setdefault(call.form, []).append(program)
        if before is not None:
            caches.take_layer(call.cache, before, subject.cache_index)
        return result, True

    def _checked_program(
        self, subject: Subject, call: LayerCall, cache: caches.Cache | None, as_written: Any
    ) -> SymbolicProgram:
        source = self._trace(subject, call, cache)
        # Lengths that get no trace run as written. Those that get one must then round the same.
        may_fuse = self._fuses_linears and not source.fixes_a_length
        fused = rewritten(source, require_close, fuses_residuals=self._fuses_residuals) if may_fuse else None
        program = program_of(source, fused.lines if fused else source.lines)
        audit = function_of(source, fused.audit if fused else source.lines)
        spare = None if cache is None else caches.shallow_copy(cache)
        require_identical(audit(*call.tensors, *subject.weights, spare, subject.cache_index), as_written)
        self._traces -= 0 if source.fixes_a_length else 1 - _COST_OF_A_BRANCH
        return program

    def _guard(self, subject: Subject, ran: list[Function], device: torch.device) -> None:
        """Watches the classes, globals and shared objects that this code reads, from now on."""
        if users := [function.code.co_name for function in ran if function.origin is Origin.USER]:
            raise Untraceable(f"runs code of your own ({users[0]})")
        if self._guards is None or not all(function.code in self._functions for function in ran):
            self._functions |= {function.code: Function(function.code, function.scope) for function in ran}
            walk = Walk([subject.layer], self._functions.values(), descends=True)
            self._guards = ModelGuards(walk, device, leave_out=subject.module_ids)

    def _trace(self, subject: Subject, call: LayerCall, cache: caches.Cache | None) -> Source:
        tracer = Tracer(call.tensors, subject.weights, lambda: (torch_switches(), autocast_settings()))
        traced = _TracedCache(tracer, None if cache is None else caches.shallow_copy(cache), subject.cache_index)
        tracer.parameter("cache", traced)
        tracer.parameter("index", _INDEX)
        args, kwargs = call.with_cache(traced)
        uses_index = functools.partial(tracer.refuse, "uses its index in the stack")
        with layer_index.watched(subject.layer, subject.cache_index, None, uses_index) as twin:
            return tracer.trace(lambda: subject.forward(twin, *args, **kwargs))
