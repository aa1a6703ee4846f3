"""Operators whose results are written only if something reads them, or still holds them when the run ends."""

import math
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from fastpatch.graphs.fusion import pointwise
from fastpatch.graphs.fusion.lowering import program_for
from fastpatch.graphs.fusion.steps import CASTS, Step, View, dense_strides, layout_of
from fastpatch.ops.core.operands import tensors_in
from fastpatch.ops.pointwise import program
from fastpatch.programs import recorder

_DEEPEST = 48


def _mapped(function: Callable[[Any], Any], args: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(list(map(function, x)) if isinstance(x, list) else function(x) for x in args)


def _allocated(step: Step) -> Tensor:
    return torch.empty_strided(*step.layout[:2], dtype=step.dtype, device=step.device)


class Pending:
    """With a `device`, pointwise operators elsewhere run at once: the host reads its tensors without an operator."""

    def __init__(self, device: torch.device | None, *, poisons: bool) -> None:
        self.steps: weakref.WeakKeyDictionary[UntypedStorage, Step] = weakref.WeakKeyDictionary()
        self._device, self._poisons = device, poisons

    def step_of(self, x: Tensor) -> Step | None:
        return self.steps.get(x.untyped_storage())

    def is_usable(self, x: Tensor) -> bool:
        """Whether another step may build on `x` as it is."""
        step = self.step_of(x)
        return step is None or (step.dtype is x.dtype and step.depth < _DEEPEST)

    def operand(self, x: Any) -> Any:
        """A View if `x` is unwritten, and else `x`."""
        step = self.step_of(x) if isinstance(x, Tensor) else None
        return View(step, layout_of(x)) if step else x

    def source_of(self, x: Tensor) -> Step | None:
        """The step of which `x` is the whole result."""
        return View(step, layout_of(x)).whole() if (step := self.step_of(x)) else None

    def put_off(
        self, out: Tensor, func: Any, *args: Any, into: Any = None, is_pointwise: bool = False, join: Any = None
    ) -> Tensor:
        """Makes `out`, which is all of an allocation, stand for `func(*args)`."""
        args = _mapped(lambda x: x.detach() if type(x) is Tensor else x, _mapped(self.operand, args))
        self.steps[out.untyped_storage()] = Step(
            func, args, layout_of(out), out.dtype, out.device, into, is_pointwise, join
        )
        return out

    def put_off_pointwise(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """None unless a program can hold the operator."""
        if not (result := pointwise.result_of(func, args, kwargs)):
            return None
        tensors = tensors_in(args)
        out = self.allocate(*result, kwargs.get("device") or (tensors[0].device if tensors else "cpu"))
        if any(x.device != out.device for x in tensors) or self._device not in (None, out.device):
            return None
        if not program.runs_on(out.device):
            return None
        return self.put_off(out, *pointwise.simplified(func, args), is_pointwise=True)

    def allocate(self, shape: Iterable[int], dtype: torch.dtype, device: Any, strides: Any = None) -> Tensor:
        shape = tuple(shape)
        with torch._C._DisableTorchDispatch():  # a watcher might hold on to it
            x = torch.empty_strided(shape, strides or dense_strides(shape), dtype=dtype, device=device)
            recorder.note_allocation(x)
            return x.fill_(math.nan if dtype.is_floating_point else 0) if self._poisons else x

    def write(self, is_due: Callable[[UntypedStorage, Step], bool], is_ready: Callable[[Step], bool]) -> None:
        """Writes those that are due. Any that is ready comes along, if it needs no launch of its own."""
        batches: dict[torch.device, list[program.Program]] = {}
        for storage, step in list(self.steps.items()):
            if (due := is_due(storage, step)) or is_ready(step):
                out = step.result_in(storage)
                if lowered := program_for(step, out):
                    batches.setdefault(step.device, []).append(lowered)
                elif due:
                    _write_stepwise(step, out, {})
                else:
                    continue
                del self.steps[storage]
        for batch in batches.values():
            recorder.launch(program.run, batch)


def _write_stepwise(step: Step, out: Tensor, made: dict[Step, Tensor]) -> None:
    """For a step that is more than one program can hold: its operands are written first."""

    def written(x: Any) -> Any:
        if not isinstance(x, View):
            return x
        if x.step not in made:
            made[x.step] = result = _allocated(x.step)
            if lowered := program_for(x.step, result):
                recorder.launch(program.run, [lowered])
            else:
                _write_stepwise(x.step, result, made)
        return made[x.step].as_strided(*x.layout)

    args = _mapped(written, step.args)
    if lowered := program_for(replace(step, args=args), out):
        recorder.launch(program.run, [lowered])
    elif step.func in CASTS:
        out.copy_(args[0])
    elif step.into:
        step.into(*args, out=out)
    else:
        out.copy_(step.func(*args))
