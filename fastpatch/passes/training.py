"""A stack of layers in a training step at one shape: a graph of its forward pass, and one of its backward pass."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fastpatch.compat import modeling
from fastpatch.compat.twins import twin_of
from fastpatch.graphs import recording
from fastpatch.graphs.cache import ModelState
from fastpatch.graphs.capture import Graph
from fastpatch.graphs.failures import NotNow, NotReplayable, is_interruption, summary
from fastpatch.graphs.host_reads import NoDraws
from fastpatch.ops.core.dispatch import Gradients
from fastpatch.ops.core.operands import storage_of, unowned
from fastpatch.passes.call import Call, differentiable
from fastpatch.passes.checks import are_same_gradients
from fastpatch.passes.forward import ForwardPass
from fastpatch.passes.saved import SavedTensors
from fastpatch.passes.tree import Flat, cloned, places_outside_caches


def root_of(result: Flat) -> int:
    """The place of the one output that needs a gradient, beside those in a cache."""
    roots = places_outside_caches(result.structure).intersection(differentiable(result.leaves))
    if len(roots) != 1:
        raise NotReplayable(f"its layers give {len(roots) or 'no'} tensors that need a gradient, not one")
    return roots.pop()


def _leaves_under(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The tensors in which a backward pass from `outputs` would end."""
    found, seen = [], set()
    with torch.enable_grad():
        pending: list[Any] = [x.view_as(x).grad_fn for x in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
            if type(node).__name__ == "AccumulateGrad":
                found.append(node.variable)
    return found


def eager_gradients(outputs: Sequence[Tensor], leaves: Sequence[Tensor], incoming: Sequence[Tensor]) -> Gradients:
    """A backward pass through the autograd graph of a capture, which is kept. In grad mode it makes a graph too."""
    device = outputs[0].device
    with (
        recording.using_capture_stream(device, outputs[0].dtype),
        torch.autocast(device.type, enabled=False),
        torch.autograd.set_multithreading_enabled(False),
    ):
        return torch.autograd.grad(outputs, leaves, incoming, True, torch.is_grad_enabled(), allow_unused=True)


class TrainingPass(ForwardPass):
    """Its sources are the inputs, and then the weights, that need a gradient.

    It is recorded on aliases of those. A gradient by an alias fires none of the weight's hooks.
    """

    def __init__(self) -> None:
        super().__init__()
        self.random_state = torch.empty(0, device="cpu")  # before the eager call that it is being checked against
        self.outputs: list[int] = []  # the places in the result that need a gradient, the root first
        self.reached: list[int] = []  # the sources on which the root depends
        self.saved_weights: list[int] = []  # the places, among the guards' tensors, of those that autograd saves
        # The autograd graph of the capture, from the outputs to the aliases of the sources that are reached.
        self.inner_outputs: list[Tensor] = []
        self.inner_leaves: list[Tensor] = []
        self._backward: Graph[list[Tensor]] | None = None
        self._incoming = torch.empty(0, device="cpu")

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._incoming.nbytes

    def _as_in_the_eager_call(self) -> AbstractContextManager[None]:
        return recording.drawing_again(self._device, self.random_state) if self.draws else nullcontext()

    def _record(self, call: Call, model: nn.Module, state: ModelState, memory: recording.SharedMemory) -> None:
        static, self._device = self._static_copy(call, model), call.device
        self.draws = not torch.equal(self.random_state, recording.generator_of(call.device).get_state())
        trained = [x for x in state.guards.weights() if x.requires_grad]
        inputs, saved, sources = differentiable(call.leaves), SavedTensors(), list[Tensor]()

        def warm_up(variant: Call) -> None:
            result, own = _differentiable_run(variant, inputs, model, trained)
            root = result.leaves[root_of(result)]
            self._gradients(root, own, torch.ones_like(root), keeps_graph=False)

        def forward() -> Flat:
            with saved.hooks():
                result, sources[:] = _differentiable_run(static, inputs, model, trained)
            return result

        def backward() -> list[Tensor]:
            return self._gradients(self.inner_outputs[0], self.inner_leaves, self._incoming, keeps_graph=True)

        with self._as_in_the_eager_call():
            noted = self._warmed_up(warm_up, static)
            self.graph = self._captured(forward, noted, call.device, state, memory)
            self._require_pure()
            self._plan(self.graph.result, sources)
            storages = saved.storages()
            self.saved_weights = [at for at, x in enumerate(state.guards.tensors()) if storage_of(x) in storages]
            saved.let_go_on_use(memory.disowned)
            self._backward = self._captured(backward, noted, call.device, state, memory)
        if self._backward.has_conditions:
            raise NotReplayable("its backward pass reads a GPU value on the host")
        if any(x is None for x in self._backward.result):
            raise NotReplayable("one of its weights gets no gradient")
        self._let_go(saved, sources, state, memory)
        self._check_backward(call)

    def _plan(self, captured: Flat, sources: list[Tensor]) -> None:
        assert self.graph
        root = root_of(captured)
        self.outputs = [root, *(at for at in differentiable(captured.leaves) if at != root)]
        self.inner_outputs = [captured.leaves[at] for at in self.outputs]
        ends = {id(x): x for x in _leaves_under(self.inner_outputs)}
        self.reached = [at for at, x in enumerate(sources) if ends.pop(id(x), None) is not None]
        self.inner_leaves = [sources[at] for at in self.reached]
        if not self.graph.storages.isdisjoint(map(storage_of, ends.values())):
            raise NotReplayable("it trains a tensor that is neither an input nor among its parameters")
        noise = torch.Generator(self._device).manual_seed(0)
        self._incoming = torch.empty_like(self.inner_outputs[0], memory_format=torch.contiguous_format)
        self._incoming.normal_(0, 1 / 64, generator=noise)

    def _gradients(self, root: Tensor, sources: list[Tensor], incoming: Tensor, *, keeps_graph: bool) -> list[Any]:
        # By every leaf, or autograd would skip a node that hides weights, as a reentrant checkpoint does.
        leaves = [*sources, *_leaves_under([root])]
        try:
            with torch.autocast(self._device.type, enabled=False), NoDraws():  # a checkpoint would draw other masks
                found = torch.autograd.grad(root, leaves, incoming, keeps_graph, allow_unused=True)[: len(sources)]
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or is_interruption(error):
                raise
            if "use_reentrant" in str(error):
                raise NotReplayable("its gradient checkpointing is the reentrant kind") from None
            raise NotReplayable(f"its backward pass cannot be recorded ({summary(error)})") from None
        if any(x.grad is not None for x in sources):
            raise NotReplayable("it runs a backward pass of its own")
        if any(x is not None and x.layout is not torch.strided for x in found):
            raise NotReplayable("it has a sparse gradient")
        return list(found)

    def _let_go(
        self, saved: SavedTensors, sources: list[Tensor], state: ModelState, memory: recording.SharedMemory
    ) -> None:
        """Keeps the autograd graph, but none of the weights, and none of the memory that other shapes may share."""
        assert self.graph and self._backward

        def alias(x: Tensor) -> Tensor:
            return unowned(x) if storage_of(x) in state.guards.storages else memory.disowned(x)

        saved.let_go(alias)
        self._disown_result(memory)
        self._backward.result = list(map(memory.disowned, self._backward.result))
        for x in (*self.inner_outputs, *sources):
            x.data = alias(x)

    def _check_backward(self, call: Call) -> None:
        """The backward graph must do what autograd does eagerly, which shows a kernel that was not captured."""
        assert self._backward
        self.trial(call)
        eager: Any = eager_gradients(self.inner_outputs[:1], self.inner_leaves, [self._incoming])
        if not are_same_gradients(self._backward.replay(), eager, self._precision):
            raise NotNow("a replayed backward pass differs from an eager one")

    def _require_only_rounding(self, call: Call, replayed: Flat, eager: Flat) -> None:
        """With gradients, a capture may take another of torch's attention kernels."""
        self._require_close(call, replayed, eager)

    def check_on_other_inputs(self, call: Call) -> None:
        """It waits for the next real step: a trial has no gradients, and so may run other kernels."""

    def replay_backward(self, incoming: Tensor) -> list[Tensor]:
        """For the last replay, whose saved tensors it overwrites: the gradients, which are the caller's to keep."""
        assert self._backward
        self._incoming.copy_(incoming)
        return cloned(self._backward.replay())


@torch.enable_grad()
def _differentiable_run(
    static: Call, inputs: list[int], model: nn.Module, trained: list[Tensor]
) -> tuple[Flat, list[Tensor]]:
    """The result and its sources. Each run has new ones, as autograd ties a leaf to the stream of its first use."""
    leaves = [x.detach().requires_grad_() if at in inputs else x for at, x in enumerate(static.leaves)]
    aliases, twin = {id(x): nn.Parameter(x.detach()) for x in trained}, twin_of(model)
    for module in twin.modules():
        module._parameters.update({name: aliases.get(id(x), x) for name, x in module._parameters.items()})
        modeling.trust_recomputation(module)  # SDPA keeps its seed on the GPU in a capture, and otherwise on the host
    return static.on(twin).with_leaves(leaves).run(), [*(leaves[at] for at in inputs), *aliases.values()]
