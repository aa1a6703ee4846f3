"""A forward pass at one shape, or for one bucket of lengths: its graph, and the checks that earn it trust."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.graphs.capture import Graph, reference, trial
from fastpatch.graphs.failures import NotNow, NotReplayable, explained
from fastpatch.graphs.guards import Guards
from fastpatch.graphs.operands import storage_of, tensors_in
from fastpatch.graphs.recording import SharedMemory
from fastpatch.graphs.trust import exact_rows
from fastpatch.passes import padding
from fastpatch.passes.call import Call
from fastpatch.passes.checks import are_close, rounding_between
from fastpatch.passes.padding import Bucket
from fastpatch.passes.payoff import Timing, timed
from fastpatch.passes.tree import Flat, cloned

Result = TypeVar("Result")


def record(
    function: Callable[[], Result],
    eager: Callable[[Call], Result],
    static: Call,
    guards: Guards,
    memory: SharedMemory,
    draws: bool = False,
) -> Graph[Result]:
    """`eager` does what `function` does, for any call like `static`."""
    # In a capture, transformers keeps a mask that hides nothing. So the warm-up must also take the path for padding.
    full = {at: x for at, x in static.masks.items() if x.dim() == 2 and x.shape[1] > 1 and x.all()}
    holed = [F.pad(x[:, :-1], (0, 1)) if at in full else x for at, x in enumerate(static.leaves)]

    def warm_up() -> Result:
        result = eager(static)
        if full:
            eager(static.with_leaves(holed))
        return result

    try:
        graph = Graph(function, static.device, borrowed=guards.storages, warm_up=warm_up, draws=draws, memory=memory)
    finally:
        torch.clear_autocast_cache()  # an autocast inside the model may have cached casts that never ran
    guards.depend_on(graph.storages)
    return graph


class ForwardPass:
    """It is checked on a real call that has just run eagerly, and on other inputs or else the next such call."""

    draws = False

    def __init__(self, bucket: Bucket | None = None) -> None:
        self._bucket = bucket
        self._crops: padding.Crops = []
        self._inputs: list[Any] = []
        self._input_bytes = 0
        self._rounding = 0.0  # what exact sums last changed in its result
        self.graph: Graph[Flat] | None = None
        self.is_trusted, self.replays = False, 0

    @property
    def nbytes(self) -> int:
        """Beside its graphs' memory."""
        return self._input_bytes

    def record(self, call: Call, guards: Guards, memory: SharedMemory) -> None:
        if self._bucket:
            self._crops = padding.prove_harmless(self._bucket, call)
        static = self._static_copy(self._bucket.padded(call) if self._bucket else call)
        self.graph = record(static.run, Call.run, static, guards, memory)
        # LongRoPE writes a buffer on each call. Padding is not shown to leave what is written alone.
        self._require_pure(writable=set() if self._bucket else set(guards.storages) - guards.parameter_storages)

    def _static_copy(self, call: Call) -> Call:
        static = call.copy()
        self._inputs, self._input_bytes = static.leaves, sum(x.nbytes for x in tensors_in(static.leaves))
        return static

    def _require_pure(self, writable: Collection[int] = ()) -> None:
        assert self.graph
        self.graph.take_eager_result()
        if any(storage_of(x) not in writable for x in self.graph.written):
            raise NotReplayable("it changes its inputs or the model in place")

    def _load(self, call: Call) -> None:
        bucket = self._bucket
        pairs = zip(self._inputs, (padding.with_mask(call) if bucket else call).leaves, strict=True)
        statics, sources = zip(*[pair for pair in pairs if isinstance(pair[0], Tensor)], strict=True)
        targets = list(statics)
        if bucket and (padded := [at for at, x in enumerate(sources) if x.shape != statics[at].shape]):
            torch._foreach_zero_([statics[at] for at in padded])
            for at in padded:
                targets[at] = bucket.window(statics[at], sources[at].shape[1])
        torch._foreach_copy_(targets, sources)

    def _handed_out(self, result: Flat, call: Call) -> Flat:
        """A trial takes this path too: it checks what a caller gets, and loads the copy's kernel before a replay."""
        if self._bucket:
            result = self._bucket.cropped(result, self._crops, padding.length_of(call))
        return Flat(result.structure, cloned(result.leaves))

    def replay(self, call: Call) -> Flat:
        """The result is the caller's to keep."""
        assert self.graph
        with torch.no_grad():
            self._load(call)
            return self._handed_out(self.graph.replay(), call)

    def trial(self, call: Call) -> Flat:
        assert self.graph
        self._load(call)
        with self._as_in_the_eager_call():
            return self._handed_out(self.graph.trial(), call)

    def check(self, call: Call, replayed: Flat, eager: Flat) -> None:
        """A router's tie may fail this, so it is a passing failure."""
        if are_close(replayed, eager, self._rounding):
            return
        with self._as_in_the_eager_call():
            self._rounding = rounding_between(reference(call.run, call.device, exact_rows, self.draws), eager)
        if not are_close(replayed, eager, self._rounding):
            raise NotNow("a replayed pass differs from an eager one")

    def check_on_other_inputs(self, call: Call) -> Timing | None:
        """Shows what the graph has frozen, without waiting for another call. Gives the replay's time, if it can."""
        if (other := call.shifted()) is None:
            return None
        try:
            with explained():
                eager = trial(other.run, call.device)
                replayed, replay_time = timed(lambda: self.trial(other), call.device)
        except NotReplayable:  # the model cares where its tokens are
            return None
        self.check(other, replayed, eager)
        return replay_time

    @contextlib.contextmanager
    def _as_in_the_eager_call(self) -> Iterator[None]:
        """For a pass that draws random numbers, to draw the same ones."""
        yield
