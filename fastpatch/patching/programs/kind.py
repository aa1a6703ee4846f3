"""The programs of one kind of layer, and how a new one earns its place.

A call that no program serves runs as written, and is watched. If all its code can be vouched for, and changed nothing
that it reads, the call is traced. The trace must then give that call's very bits, and each launch that the patterns
fuse must be close to the operators that it replaces, as must the gradients of its backward half. The caller gets the
program's result, as all later callers will.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch

from fastpatch.compat import caches
from fastpatch.graphs.failures import is_interruption, summary
from fastpatch.guards import vouch
from fastpatch.guards.model import ModelGuards
from fastpatch.guards.origins import Origin
from fastpatch.guards.trace import Function, Trace
from fastpatch.guards.walk import Walk
from fastpatch.patching.programs.attempts import Attempt, RandomState, saving_nothing
from fastpatch.patching.programs.call import LayerCall
from fastpatch.patching.programs.checks import ProgramDiffers, require_close, require_close_gradients, require_identical
from fastpatch.patching.programs.tracing import Subject, trace_of
from fastpatch.patching.programs.watchers import ProgramUse, programs, without_modes
from fastpatch.programs.backward.rewrite import lowered
from fastpatch.programs.packing.rewrite import packed_program
from fastpatch.programs.packing.shapes import MixesTokens, TokenShapes
from fastpatch.programs.patterns.rewrite import rewritten
from fastpatch.programs.symbolic.functions import SymbolicProgram, function_of, program_of
from fastpatch.programs.symbolic.lines import Line
from fastpatch.programs.symbolic.source import Source
from fastpatch.programs.symbolic.tracer import Untraceable

NO_RESULT = object()
_FREE_TRACES, _CALLS_FOR_A_TRACE = 16, 512  # Past the first few, each trace must have been paid for.
_MOST_LAYOUTS = 1024


class Refusal(NamedTuple):
    reason: str
    # The call that was traced gave its caller the result of code as written. Later ones must then round alike.
    lets_parts_run: bool


class _FixesALength(Untraceable):
    """The whole trace has succeeded, so the call is known to have no effect, and may be made again."""


class LayerKind:
    def __init__(self, named: list[Any], *, is_training: bool, may_draw: bool, has_users_modules: bool) -> None:
        self.programs: dict[Hashable, list[SymbolicProgram]] = {}  # by the form of their calls
        self.packed_programs: dict[Hashable, list[SymbolicProgram]] = {}  # the same, on real tokens alone
        self.restarts_prompts = False  # It has needed the padding that the layers before it had skipped.
        self._mixing: dict[Hashable, str] = {}  # by form, why a program has no packed one
        self._is_training, self.may_draw, self._has_users_modules = is_training, may_draw, has_users_modules
        self._named = named  # The facts by which it is found hold their ids.
        self._ready: dict[Hashable, tuple[SymbolicProgram, Any]] = {}  # with any plan, by a call's form and layouts
        self._refusals: dict[Hashable, Refusal] = {}  # by form
        self._guards: ModelGuards | None = None
        self._functions: dict[Any, Function] = {}  # that any of its programs stands for, by their code
        self._traces = self._served = 0

    @property
    def functions(self) -> Iterable[Function]:
        """That its programs stand for."""
        return list(self._functions.values())

    def drop_outdated_programs(self) -> None:
        if (guards := self._guards) and not guards.hold():
            self.programs, self._ready, self._guards = {}, {}, None
            self.packed_programs, self._mixing, self.restarts_prompts = {}, {}, False

    def run(self, call: LayerCall, held: list[Any], cache_index: int | None) -> Any:
        """The result of a program, or NO_RESULT if none serves this call."""
        key, has_modes = (call.form, call.layouts), torch._C._len_torch_dispatch_stack()
        known, plan = self._ready.get(key, (None, None))
        if known and plan is not None and not has_modes:  # A plan launches kernels that no mode would see.
            self._served += 1
            return known.run(plan, *call.inputs, *held, call.cache, cache_index)
        # A capture must find its program at once, as it would keep what another launched before a guard failed.
        table = self.packed_programs if call.is_packed else self.programs
        programs = table.get(call.form, [])
        for program in [known] if known else programs:
            draws, undo = RandomState(call.device, may_draw=self.may_draw), caches.undoing(call.cache, cache_index)
            try:
                with Attempt() as attempt:
                    result, plan = program.check(*call.inputs, *held, call.cache, cache_index)
            except Exception as error:  # A guard has failed, or the layer as written will say what is wrong.
                undo()
                if is_interruption(error):
                    raise
                draws.restore()
                continue
            if not known and program is not programs[0]:
                table[call.form] = sorted(programs, key=lambda other: other is not program)
            if not (known and has_modes):
                self._note_ready(call, program, None if has_modes else plan)
            attempt.commit()
            return result
        return NO_RESULT

    def _note_ready(self, call: LayerCall, program: SymbolicProgram, plan: Any) -> None:
        self._ready = self._ready if len(self._ready) < _MOST_LAYOUTS else {}
        self._ready[call.form, call.layouts] = program, plan

    def refusal_of(self, call: LayerCall) -> Refusal | None:
        """None if the call may be traced."""
        if call.form not in self._refusals and self._traces >= _FREE_TRACES + self._served // _CALLS_FOR_A_TRACE:
            return Refusal("needs a new trace for too many of its calls", lets_parts_run=True)
        return self._refusals.get(call.form)

    def why_padded(self, call: LayerCall) -> str | None:
        """What is known to keep all calls of this form from skipping their padding."""
        if refusal := self._refusals.get(call.form):
            return refusal.reason
        return None if call.form in self.packed_programs else self._mixing.get(call.form)

    def run_and_trace(
        self, subject: Subject, call: LayerCall, is_unchanged: Callable[[], bool]
    ) -> tuple[Any, str | None]:
        """Gives the call's result, and why that is not a new program's, or else None."""
        before = None if call.cache is None else caches.shallow_copy(call.cache)
        inputs = *call.inputs, *subject.held  # Any copy is made now, in case the layer changes its input.
        with without_modes():
            draws = RandomState(call.device, may_draw=self.may_draw)
            # The code of the user's modules is followed before it runs, so that this run shows what it changes.
            if self._has_users_modules:
                self._guard(subject, call.device)
        with Attempt() as attempt, programs(ProgramUse.OFF), Trace() as ran:
            result = subject.forward(subject.layer, *call.args, **call.kwargs)
        self._traces += 1
        with without_modes():
            drawn = RandomState(call.device, may_draw=self.may_draw)
        reason: str | None = None
        try:
            with without_modes(), programs(ProgramUse.OFF), saving_nothing():
                self._vouch_for(subject, list(ran.functions.values()), call.device, is_unchanged)
                program, packed = self._checked_programs(subject, call, before, result, draws)
                if not (is_unchanged() and self._guards and self._guards.hold()):
                    raise Untraceable("keeps state")
            draws.restore()  # A program may draw fewer numbers, and must leave the stream as all later calls will.
            with Attempt() as fused:
                result, _ = program.check(*inputs, before, subject.cache_index)
        except _FixesALength as failure:
            reason = str(failure)
            self._refusals[call.form] = Refusal(reason, lets_parts_run=True)
        except Exception as error:
            if is_interruption(error):
                raise
            reason = (
                str(error)
                if isinstance(error, Untraceable | ProgramDiffers)
                else f"fails in a trace ({summary(error)})"
            )
            if not isinstance(error, torch.OutOfMemoryError | ProgramDiffers):
                self._refusals[call.form] = Refusal(reason, lets_parts_run=False)
            drawn.restore()
            attempt.commit()
            return result, reason
        else:
            self.programs.setdefault(call.form, []).append(program)
            if packed:
                self.packed_programs.setdefault(call.form, []).append(packed)
            self._note_ready(call, program, None)
            fused.commit()
        if reason:
            del result, attempt
            args, kwargs = call.arguments_with(before, {})
            draws.restore()
            result = subject.forward(subject.layer, *args, **kwargs)
        if before is not None:
            caches.take_layer(call.cache, before, subject.cache_index)
        return result, reason

    def _checked_programs(
        self, subject: Subject, call: LayerCall, cache: caches.Cache | None, as_written: Any, draws: RandomState
    ) -> tuple[SymbolicProgram, SymbolicProgram | None]:
        """The call's program, and its packed form if it has one."""
        with draws.repeated():
            source = trace_of(subject, call, cache, may_draw=self.may_draw)
        if source.fixes_a_length:
            raise _FixesALength("computes with a length, and would need a trace for each")
        trains = self._is_training or torch.is_grad_enabled()
        fused = rewritten(source, require_close, trains=trains, seeds_dropout=call.seeds_dropout)

        def run(lines: list[Line]) -> tuple[Any, caches.Cache | None]:
            spare = None if cache is None else caches.shallow_copy(cache)
            with draws.repeated():
                return function_of(source, lines)(*call.inputs, *subject.held, spare, subject.cache_index), spare

        if fused.draws_other_masks:
            run(fused.audit)
        traced, spare = run(source.lines if fused.draws_other_masks else fused.audit)
        require_identical(traced, as_written, compares_strides=not call.is_copied)
        if spare is not None and subject.cache_index is not None:
            ours, expected = (caches.attributes_at(x, subject.cache_index) for x in (spare, call.cache))
            require_identical(ours, expected, compares_strides=False)
        del traced, spare
        if torch.is_grad_enabled():
            run(lowered(source, fused.lines, require_close_gradients))
        return program_of(source, lowered(source, fused.lines)), self._packed(source, fused.lines, subject, call)

    def _packed(self, source: Source, lines: list[Line], subject: Subject, call: LayerCall) -> SymbolicProgram | None:
        if (mask_at := call.mask_at) is None:
            return None
        try:
            weights = [x for x in subject.held if isinstance(x, torch.Tensor)]
            return packed_program(source, lines, TokenShapes(source, call.inputs, weights, mask_at), len(call.inputs))
        except Exception as error:  # The padded program is no worse for it.
            if is_interruption(error):
                raise
            is_known = isinstance(error, MixesTokens)
            self._mixing[call.form] = str(error) if is_known else f"could not be packed ({summary(error)})"
            return None

    def _guard(self, subject: Subject, device: torch.device) -> Walk:
        """Watches the classes, globals and shared objects that its code reads, from now on."""
        walk = Walk([subject.layer], self._functions.values(), descends=True, also_follows=vouch.is_users_own)
        self._guards = ModelGuards(walk, device, leave_out=subject.module_ids)
        return walk

    def _vouch_for(
        self, subject: Subject, ran: list[Function], device: torch.device, is_unchanged: Callable[[], bool]
    ) -> None:
        """Raises unless the code that has just run may run again, for the trace, and be skipped from then on."""
        users, guards = [function for function in ran if function.origin is Origin.USER], self._guards
        if not is_unchanged() or (users and guards and not guards.hold()):
            raise Untraceable("keeps state")
        if unseen := [x.code for x in users if not (self._has_users_modules and guards and x.code in guards.followed)]:
            raise Untraceable(f"runs code of your own ({unseen[0].co_name})")
        if users or guards is None or not all(function.code in self._functions for function in ran):
            self._functions |= {function.code: Function(function.code, function.scope) for function in ran}
            walk = self._guard(subject, device)
            if reason := vouch.obstacle(walk, users, device, skips_backward=torch.is_grad_enabled()):
                raise Untraceable(f"runs code of your own: {reason}")
