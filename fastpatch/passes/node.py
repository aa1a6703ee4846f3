"""The autograd node behind which a stack of layers replays, so that all around it works as in stock.

The usual backward pass, once and from the hidden states, replays too. Any other runs eagerly, through the autograd
graph that the capture made: one that retains the graph, is batched, starts in the cache, or is differentiated again.
The node holds the lease for as long as either may be asked for, as the graph has the activations.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastpatch.graphs import recording
from fastpatch.graphs.cache import GraphLease
from fastpatch.graphs.capture import ConditionFailed
from fastpatch.graphs.failures import NotNow
from fastpatch.ops.core.dispatch import Gradients, is_batching_gradients
from fastpatch.passes.call import Call, differentiable
from fastpatch.passes.training import TrainingPass, eager_gradients
from fastpatch.passes.tree import Flat


def replay(step: TrainingPass, call: Call, lease: GraphLease, trained: list[Tensor]) -> Flat:
    """`trained` are the weights that need a gradient."""
    sources = [*(call.leaves[at] for at in differentiable(call.leaves)), *trained]
    if len(step.outputs) > 1 and any(x._backward_hooks for x in sources):
        raise NotNow("a weight has a hook, which a backward pass from the cache alone would call with None")
    generator = recording.generator_of(call.device)
    state = generator.get_state() if step.draws else None

    @torch.enable_grad()
    def with_history(result: Flat) -> Flat:
        leaves, tensors = result.leaves, lease.state.guards.tensors()
        link = _Link(lease, step.inner_outputs, step.inner_leaves, [sources[at] for at in step.reached], step)
        hidden, *cached = link.attach([leaves[at] for at in step.outputs], [tensors[at] for at in step.saved_weights])
        for at, x in zip(step.outputs, [hidden, *map(link.watched, cached)], strict=True):
            leaves[at] = x
        return result

    try:
        return step.replay(call, with_history)
    except (ConditionFailed, torch.OutOfMemoryError):
        if state is not None:
            generator.set_state(state)
        raise


@dataclass
class _Link:
    """Joins an autograd graph over aliases to the real one. Each of the inner leaves stands for one of the sources."""

    lease: GraphLease
    inner_outputs: Sequence[Tensor]
    inner_leaves: Sequence[Tensor]
    sources: Sequence[Tensor]
    step: TrainingPass | None = None  # while its backward graph may be replayed
    cached: list[tuple["weakref.ref[Tensor]", Any]] = field(default_factory=list)  # each with its hooks

    def attach(self, values: list[Tensor], saved: Sequence[Tensor] = ()) -> tuple[Tensor, ...]:
        """Gives the values a history. Autograd refuses a backward pass after a change to one of `saved`."""
        return _Replayed.apply(self, values, saved, *self.sources)

    def watched(self, x: Tensor) -> Tensor:
        """A cache's tensor, with a node of its own, so that its hooks are not called without a gradient."""
        x = x.view_as(x)
        x.register_hook(bool).remove()  # which makes the dictionary of its hooks
        self.cached.append((weakref.ref(x), x._backward_hooks))
        return x

    def backward(self, incoming: Sequence[Tensor | None], *, keeps_graph: bool) -> Gradients:
        given = {at: x for at, x in enumerate(incoming) if x is not None}
        if not given:
            return [None] * len(self.sources)
        is_usual = list(given) == [0] and not (keeps_graph or torch.is_grad_enabled() or is_batching_gradients())
        if self.step and is_usual and not any(hooks or _retains(x()) for x, hooks in self.cached):
            return self.step.replay_backward(given[0])
        outputs = [self.inner_outputs[at] for at in given]
        if not torch.is_grad_enabled():
            return self._eagerly(outputs, list(given.values()))
        if is_batching_gradients():
            raise RuntimeError('fastpatch: batched gradients with create_graph need cuda_graphs without "training"')
        self.step = None  # the second derivative needs the activations that its backward graph would overwrite
        seeds = [x.detach().requires_grad_() for x in given.values()]
        found = list(self._eagerly(outputs, seeds))
        places = [at for at, x in enumerate(found) if x is not None and x.requires_grad]
        inner: list[Any] = [found[at] for at in places]
        link = _Link(self.lease, inner, [*self.inner_leaves, *seeds], [*self.sources, *given.values()])
        for at, x in zip(places, link.attach([x.detach().clone() for x in inner]), strict=True):
            found[at] = x
        return found

    def _eagerly(self, outputs: list[Tensor], incoming: list[Tensor]) -> Gradients:
        with self._relaying_hooks():
            return eager_gradients(outputs, self.inner_leaves, incoming)

    @contextlib.contextmanager
    def _relaying_hooks(self) -> Iterator[None]:
        """The layers use a cache's tensors too, so that is where their gradients arrive."""
        with contextlib.ExitStack() as stack:
            for inner, (reference, hooks) in zip(self.inner_outputs[1:], self.cached, strict=False):
                for hook in hooks.values():
                    stack.enter_context(inner.register_hook(hook))
                if _retains(outer := reference()):
                    stack.enter_context(inner.register_hook(lambda grad, x=outer: setattr(x, "grad", grad.clone())))
            yield


def _retains(x: Tensor | None) -> bool:
    return x is not None and x.retains_grad


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: _Link, values: list[Tensor], saved: Sequence[Tensor], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.link = link
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(torch.empty(0, device="cpu"), *saved)  # the first shows a graph that has been freed
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.saved_tensors  # noqa: B018 (autograd makes its checks here)
        link, keeps_graph = ctx.link, torch._C._autograd._get_current_graph_task_keep_graph()
        if not keeps_graph:
            del ctx.link  # The lease ends with the last link that has it.
        return None, None, None, *link.backward(incoming, keeps_graph=keeps_graph)
