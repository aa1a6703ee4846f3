"""The autograd node behind which a backward half runs.

A program computes its steps with gradients off. It calls `save` once all that the backward half needs exists, and
`attach` at the end, which gives the outputs their history. Only the usual backward pass runs the backward half. One
that is differentiated again, or batched, runs the steps once more for autograd to record, and so is as stock's.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _autograd
from torch.autograd.graph import saved_tensors_hooks

from fastpatch.ops.core.dispatch import Gradients, is_batching_gradients
from fastpatch.ops.core.launch_list import LaunchList
from fastpatch.programs.backward.half import BackwardHalf

# Takes a backward half's gradients, and those that autograd finds for the same steps. It raises if they differ.
CompareGradients = Callable[[Gradients, Gradients], None]


class _Saved(NamedTuple):
    tensors: tuple[Tensor, ...]  # for autograd to save
    unchecked: tuple[Tensor, ...]  # The usual backward pass does not read these, so they may change meanwhile.
    packed: list[Any] | None  # what the hooks around the call have made of the `tensors`, if they have seen them


@contextlib.contextmanager
def _without_saving_hooks() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        while hooks := _autograd._top_saved_tensors_default_hooks(False):
            _autograd._pop_saved_tensors_default_hooks()
            stack.callback(_autograd._push_saved_tensors_default_hooks, *hooks)
        yield


class Node:
    """Made in the autocast of its program's calls. `weights` are the variables that no checkpoint needs to see."""

    def __init__(self, half: BackwardHalf, weights: set[str], device: torch.device) -> None:
        self.half, kind = half, device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False
        # The arguments of `save` are the half's `saved`, these activations, and then these weights.
        self.activations = [x for x in half.only_for_a_rerun if x not in weights]
        self.weights = [x for x in half.only_for_a_rerun if x in weights]

    def save(self, saved: tuple[Tensor, ...], activations: tuple[Tensor, ...], weights: tuple[Tensor, ...]) -> _Saved:
        """A checkpoint's second run ends in here, and so spares the products whose results nothing needs."""
        if not (hooks := _autograd._top_saved_tensors_default_hooks(False)):
            return _Saved(saved, activations + weights, None)
        tensors, is_in_backward = saved + activations, torch._C._current_graph_task_id() != -1
        return _Saved(tensors, weights, list(map(hooks[0], tensors)) if is_in_backward else None)

    def attach(self, saved: _Saved, others: tuple[Any, ...], outputs: tuple[Tensor, ...], *inputs: Tensor) -> Any:
        torch._C._set_grad_enabled(True)
        if saved.packed is None:
            return ProgramFunction.apply((self, saved, others, outputs), *inputs)
        packed, unpack = iter(saved.packed), _autograd._top_saved_tensors_default_hooks(False)[1]
        with saved_tensors_hooks(lambda _: next(packed), unpack):
            return ProgramFunction.apply((self, saved, others, outputs), *inputs)

    def gradients(self, saved: Sequence[Tensor], others: Sequence[Any], incoming: Gradients) -> Gradients:
        """The first of the `others` holds the launch lists for these layouts. The first layer to need one makes it."""
        lists, has_gradient = others[0], tuple([grad is not None for grad in incoming])
        saved = saved[: len(self.half.saved)]
        tensors = [*saved, *[grad for grad in incoming if grad is not None]]
        launches, is_found = lists.get(has_gradient, (None, ()))
        if launches and (found := launches.run(*tensors)):
            remaining = iter(found)
            return [next(remaining) if is_there else None for is_there in is_found]
        function = self.half.function_for(has_gradient)
        with torch._C._DisableAutocast(), LaunchList(*[] if launches else tensors, trains=True) as new:
            results = function(*saved, *others[1:], *incoming)
            new.finish(*[x for x in results if x is not None])
        if not (launches or torch._C._len_torch_dispatch_stack()):
            lists[has_gradient] = new, [x is not None for x in results]
        return results

    def recorded_gradients(
        self, tensors: Sequence[Tensor], others: Sequence[Any], incoming: Gradients, alias: Callable[[Tensor], Tensor]
    ) -> Gradients:
        """Autograd's, by an `alias` of each input, which hides how the inputs depend on each other."""
        half, creates_graph = self.half, torch.is_grad_enabled()
        named = dict(zip([*half.saved, *self.activations, *self.weights], tensors, strict=True))
        with torch.enable_grad(), torch.autocast(*self._autocast):
            named |= {name: alias(named[name]) for name in half.inputs}
            outputs = half.rerun()(*(named[x] for x in (*half.saved, *half.only_for_a_rerun)), *others[1:])
        given = [(x, grad) for x, grad in zip(outputs, incoming, strict=True) if grad is not None and x.requires_grad]
        if not given:
            return [None] * len(half.inputs)
        roots, grads = zip(*given, strict=True)
        with torch._C._DisableAutocast():
            inputs = [named[name] for name in half.inputs]
            return torch.autograd.grad(roots, inputs, grads, create_graph=creates_graph, allow_unused=True)

    def audit(self, compare: CompareGradients, saved: _Saved, others: Any, outputs: Any, *inputs: Tensor) -> Any:
        """Takes the place of `attach` once, and compares the backward half with autograd on random gradients."""
        noise, tensors = torch.Generator(outputs[0].device).manual_seed(0), saved.tensors + saved.unchecked
        incoming = [x.new_empty(x.shape).normal_(0, 1 / 64, generator=noise) for x in outputs]
        with _without_saving_hooks(), torch.autograd.set_multithreading_enabled(False):
            expected = self.recorded_gradients(tensors, others, incoming, lambda x: x.detach().requires_grad_())
            compare(self.gradients(tensors, others, incoming), expected)
        return self.attach(saved, others, outputs, *inputs)


class ProgramFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Node, _Saved, Any, Sequence[Tensor]], *_: Tensor) -> tuple[Tensor, ...]:
        node, saved, others, outputs = call
        ctx.held = node, saved.unchecked, others
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved.tensors)
        return tuple([x.detach() for x in outputs])  # A view could not be changed in place afterwards.

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, (node, unchecked, others) = ctx.saved_tensors, ctx.held
        if saved and not _autograd._get_current_graph_task_keep_graph():
            ctx.held = node, (), others
        if torch.is_grad_enabled() or is_batching_gradients():
            return None, *node.recorded_gradients(saved + unchecked, others, incoming, lambda x: x.view_as(x))
        return None, *node.gradients(saved, others, incoming)
