"""The autograd node behind which a training step replays, so that all around it works as in stock."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.graphs import recording
from fastpatch.graphs.capture import ConditionFailed
from fastpatch.graphs.failures import NotNow
from fastpatch.passes.call import Call
from fastpatch.passes.graphs import Hold
from fastpatch.passes.training import Gradients, TrainingPass, differentiable
from fastpatch.passes.tree import Flat


def replay(step: TrainingPass, call: Call, hold: Hold) -> Flat:
    """Keeps `hold` until the backward pass, as the graph has the activations."""
    inputs = differentiable(call.leaves)

    def reached() -> list[Tensor]:
        sources = [*(call.leaves[at] for at in inputs), *hold.weights.trained()]
        return [sources[at] for at in step.reached]

    early = reached() if step.unused else []  # or else later, while the GPU works
    if any(early[at]._backward_hooks for at in step.unused):  # they would be called with None
        raise NotNow("a weight that gets no gradient has a hook")
    generator = recording.generator_of(call.device)
    state = generator.get_state()
    try:
        structure, leaves = step.replay(call)
    except (ConditionFailed, torch.OutOfMemoryError):
        generator.set_state(state)
        raise
    with torch.no_grad():
        backward = _Backward(step, call.copy(), hold, state, inputs)
    outputs = _Replayed.apply(backward, [leaves[at] for at in step.outputs], *early or reached())
    for at, x in zip(step.outputs, outputs, strict=True):
        leaves[at] = x
    return Flat(structure, leaves)


class _Backward:
    """Replays the backward pass that was recorded. For any other it runs the forward pass again, eagerly."""

    def __init__(self, step: TrainingPass, call: Call, hold: Hold, random_state: Tensor, inputs: list[int]) -> None:
        self._call, self._hold, self._random_state = call, hold, random_state
        self._outputs, self._roots = step.outputs, step.roots
        self._inputs = [inputs[at] for at in step.reached if at < len(inputs)]  # the first sources' places in the call

    def __call__(self, sources: Sequence[Tensor], incoming: Sequence[Tensor | None]) -> Gradients:
        given = {at: x for at, x in zip(self._outputs, incoming, strict=True) if x is not None}
        hold = self._hold
        try:
            if not given:
                return [None] * len(sources)
            if hold.entry is None or torch.is_grad_enabled():
                hold.fail(NotNow("its backward pass is run twice, or differentiated"))
            elif tuple(given) == self._roots:
                return hold.entry.replay_backward(list(given.values()))
            else:
                hold.start_from(tuple(given), self._call)
        finally:
            hold.release()
        return self._recompute(sources, given)

    def _recompute(self, sources: Sequence[Tensor], given: dict[int, Tensor]) -> Gradients:
        if not self._hold.is_model_unchanged():
            raise RuntimeError(
                "fastpatch: this backward pass must run the forward pass again, but the model has changed since; "
                'patch it with cuda_graphs that leaves out "training"'
            )
        call, count, creates_graph = self._call, len(self._inputs), torch.is_grad_enabled()
        casts = torch.autocast(call.device.type, call.autocast, enabled=call.autocast is not None)
        with torch.enable_grad():
            aliases = [x.view_as(x) for x in sources]
            inputs = dict(zip(self._inputs, aliases, strict=False))
            call = call.with_leaves([inputs.get(at, x) for at, x in enumerate(call.leaves)])
            with self._hold.weights.replaced(sources[count:], aliases[count:]):
                with recording.drawing_again(call.device, self._random_state), casts:
                    leaves = call.run().leaves
                roots, incoming = [leaves[at] for at in given], list(given.values())
                return list(
                    torch.autograd.grad(roots, aliases, incoming, create_graph=creates_graph, allow_unused=True)
                )


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: _Backward, outputs: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.backward_pass = backward
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*sources)  # so that autograd refuses a weight that changed, or a graph that was freed
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.backward_pass(ctx.saved_tensors, incoming)
