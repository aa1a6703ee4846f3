"""A training step at one shape: a graph of its forward pass, and one of the backward pass from some of its outputs."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastpatch.graphs import recording
from fastpatch.graphs.capture import Graph
from fastpatch.graphs.failures import NotReplayable, summary
from fastpatch.graphs.guards import Guards
from fastpatch.graphs.host_reads import NoDraws
from fastpatch.graphs.operands import storage_of
from fastpatch.passes.call import Call
from fastpatch.passes.checks import require_same_gradients
from fastpatch.passes.forward import ForwardPass, record
from fastpatch.passes.leaves import Weights, leaves_under
from fastpatch.passes.tree import Flat, cloned

Gradients = list[Tensor | None]


def differentiable(leaves: Sequence[Any]) -> list[int]:
    return [at for at, x in enumerate(leaves) if isinstance(x, Tensor) and x.requires_grad]


class TrainingPass(ForwardPass):
    """`roots` are the places in the result where the backward pass starts. By default: the loss, or the first.

    Its sources are the inputs, and then the weights, that need a gradient.
    """

    def __init__(self, weights: Weights, roots: tuple[int, ...] | None) -> None:
        super().__init__()
        self._weights, self.roots = weights, roots or ()
        self.outputs: list[int] = []  # the places in the result that need a gradient
        self.reached: list[int] = []  # the sources on which any of those depend
        self.unused: list[int] = []  # those of them that get no gradient from the roots
        self._incoming: list[Tensor] = []
        self._backward: Graph[Gradients] | None = None
        self.random_state = torch.empty(0)  # before the eager call that it is being checked against

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(x.nbytes for x in self._incoming)

    @contextlib.contextmanager
    def _as_in_the_eager_call(self) -> Iterator[None]:
        with recording.drawing_again(self._device, self.random_state):
            yield

    def record(self, call: Call, guards: Guards, memory: recording.SharedMemory) -> None:
        static, inputs, sources = self._static_copy(call), differentiable(call.leaves), list[Tensor]()
        self._device = call.device
        self.draws = not torch.equal(self.random_state, recording.generator_of(call.device).get_state())

        def forward() -> Flat:
            result, sources[:] = self._differentiable_run(static, inputs)
            return result

        def warm_up(variant: Call) -> Flat:
            warm_runs.append(self._differentiable_run(variant, inputs))
            return warm_runs[-1][0]

        def warm_up_backward(_: Call) -> Gradients:
            return self._gradients(*warm_runs.pop(0))

        warm_runs: list[tuple[Flat, list[Tensor]]] = []
        settings = static, guards, memory, self.draws
        with self._as_in_the_eager_call():
            self.graph = record(forward, warm_up, *settings)
            self._require_pure()
            captured = self.graph.result
            self._plan(captured, sources)
            self._backward = record(lambda: self._gradients(captured, sources), warm_up_backward, *settings)
        if self._backward.has_conditions:
            raise NotReplayable("its backward pass reads a GPU value on the host")
        # Other shapes may then use that memory too. It also drops the autograd graph, which holds the weights.
        self.graph.result = Flat(captured.structure, list(map(memory.disowned, captured.leaves)))
        self._backward.result = list(map(memory.disowned, self._backward.result))
        self.unused = [at for at, source in enumerate(self.reached) if self._backward.result[source] is None]
        self.trial(call)
        require_same_gradients(self._backward.trial(), self._backward.take_eager_result())

    def check_on_other_inputs(self, call: Call) -> None:
        """It waits for the next real step: a trial has no gradients, and so may run other kernels."""

    @torch.enable_grad()
    def _differentiable_run(self, static: Call, inputs: list[int]) -> tuple[Flat, list[Tensor]]:
        """The result and its sources. Each run has new ones, as autograd ties a leaf to the stream of its first use."""
        leaves = [x.detach().requires_grad_() if at in inputs else x for at, x in enumerate(static.leaves)]
        trained = self._weights.trained()
        aliases = [nn.Parameter(x.detach()) for x in trained]
        with self._weights.replaced(trained, aliases):
            return static.with_leaves(leaves).run(), [*(leaves[at] for at in inputs), *aliases]

    def _plan(self, captured: Flat, sources: list[Tensor]) -> None:
        assert self.graph
        leaves, self.outputs = captured.leaves, differentiable(captured.leaves)
        if not self.outputs:
            raise NotReplayable("none of its outputs needs a gradient")
        if not (self.roots and set(self.roots) <= set(self.outputs)):
            self.roots = (next((at for at in self.outputs if not leaves[at].dim()), self.outputs[0]),)
        with torch.enable_grad():
            ends = {id(x): x for x in leaves_under(leaves[at] for at in self.outputs)}
        self.reached = [at for at, x in enumerate(sources) if ends.pop(id(x), None) is not None]
        if not self.graph.storages.isdisjoint(map(storage_of, ends.values())):
            raise NotReplayable("it trains a tensor that is neither an input nor among its parameters")
        noise = torch.Generator().manual_seed(0)
        self._incoming = [(1 + torch.randn(leaves[at].shape, generator=noise) / 2).to(leaves[at]) for at in self.roots]

    def _gradients(self, result: Flat, sources: list[Tensor]) -> Gradients:
        roots = [result.leaves[at] for at in self.roots]
        # By every leaf, or autograd would skip a node that hides weights, as a reentrant checkpoint does.
        with torch.enable_grad():
            leaves = [*sources, *leaves_under(roots)]
        try:
            with torch.autocast(self._device.type, enabled=False), NoDraws():  # a checkpoint would draw other masks
                found = torch.autograd.grad(roots, leaves, self._incoming, allow_unused=True)[: len(sources)]
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise NotReplayable(f"its backward pass cannot be recorded ({summary(error)})") from None
        if any(x.grad is not None for x in leaves):
            raise NotReplayable("it runs a backward pass of its own")
        if any(x is not None and x.layout is not torch.strided for x in found):
            raise NotReplayable("it has a sparse gradient")
        return list(found)

    def replay_backward(self, incoming: Sequence[Tensor]) -> Gradients:
        """For the last replay: a gradient, the caller's to keep, or None for each source that is reached."""
        assert self._backward
        for static, x in zip(self._incoming, incoming, strict=True):
            static.copy_(x)
        found = self._backward.replay()
        return cloned([found[at] for at in self.reached])
