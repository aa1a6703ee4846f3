"""The decode steps of one generate call: replayed where a trusted graph fits, and stock otherwise."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fastpatch.compat import modeling
from fastpatch.generation import eligibility
from fastpatch.generation.cache import lend
from fastpatch.generation.eligibility import NotReplayable
from fastpatch.generation.owner import Owner
from fastpatch.generation.step import Step, signature_of
from fastpatch.sparse.attention import sharing_selections

MOST_GRAPHS = 32
IDLE_MEMORY_SHARE = 0.1  # of the GPU's, for the caches that wait between calls

_generating: dict[int, int] = {}  # calls under way, by thread
_roster = threading.RLock()  # also held while recording, when torch's RNG fails in every other thread


@contextlib.contextmanager
def generating() -> Iterator[None]:
    thread = threading.get_ident()
    with _roster:
        _generating[thread] = _generating.get(thread, 0) + 1
    try:
        yield
    finally:
        with _roster:
            if calls := _generating.pop(thread) - 1:
                _generating[thread] = calls


@contextlib.contextmanager
def sole_generator() -> Iterator[bool]:
    """Whether this thread may record, as no other is generating. None starts meanwhile."""
    with _roster:
        yield len(_generating) == 1


class Session:
    def __init__(self, owner: Owner) -> None:
        self.owner, self.model = owner, owner.model
        eligibility.check_model(self.model)
        if owner.refusal:  # else the first step looks
            self._follow_model()
        if owner.refusal:
            raise NotReplayable(owner.refusal)
        self.replays, self.reason = 0, ""
        self._is_first_step = True
        self.running: Step | None = None
        self._give_back: Callable[[], None] | None = None

    def _follow_model(self) -> None:
        if (state := eligibility.state_of(self.model)) != self.owner.state:
            self.owner.steps.clear()
            self.owner.state, self.owner.refusal = state, None

    def step(self, _: Any, /, **inputs: Any) -> Any:
        running = self.running
        if running and running.stores[0].length < running.limit and inputs.keys() == self._names:
            running.set_inputs(inputs)
            self._output.logits = running.run()
            self.replays += 1
            return self._output
        self.give_cache_back()
        if self.reason:
            return self.model(**inputs)
        try:
            signature = signature_of(self.model, inputs)
        except NotReplayable as error:
            self.reason = str(error)
            return self.model(**inputs)
        if self._is_first_step:  # a prefill may set state for the steps, as multimodal positions do
            self._is_first_step = False
            self._follow_model()
        step = self.owner.steps.get(signature)
        if step is None or not step.is_trusted:
            with sole_generator() as is_sole:
                if is_sole:
                    return self._step_and_verify(signature, step, inputs)
            return self.model(**inputs)
        self.owner.steps.move_to_end(signature)
        self._start(step, inputs)
        return self.step(_, **inputs)

    def _start(self, step: Step, inputs: dict[str, Any]) -> None:
        step.load(inputs)
        cache = inputs[step.cache_keyword]
        self._names, self._output = set(inputs), step.output(logits=step.position, **{step.cache_keyword: cache})
        self.running, self._give_back = step, lend(cache, step.stores[0])

    def give_cache_back(self) -> None:
        if self._give_back:
            self._give_back()
        self.running = self._give_back = None

    def _step_and_verify(self, signature: Any, step: Step | None, inputs: dict[str, Any]) -> Any:
        """Returns the stock step's result, whatever becomes of the graph."""
        with self._giving_up_on_failure(signature):
            step = step or Step(self.model, inputs)
            step.load(inputs)
        versions = eligibility.tensor_versions(self.model)
        selections: list[torch.Tensor] = []
        with sharing_selections(selections, follows=False):
            stock = self.model(**inputs)
        if self.reason or step is None:
            return stock
        with self._giving_up_on_failure(signature):
            if (eligibility.state_of(self.model), eligibility.tensor_versions(self.model)) != (
                self.owner.state,
                versions,
            ):
                raise NotReplayable("its steps keep state on the model")
            if modeling.cache_among(stock) is not modeling.cache_among(inputs):
                raise NotReplayable("its steps replace the cache")
            step.verify(stock, selections, next((other.replay for other in self.owner.steps.values()), None))
            self.owner.steps[signature] = step
            while len(self.owner.steps) > MOST_GRAPHS:
                self.owner.steps.popitem(last=False)
        return stock

    @contextlib.contextmanager
    def _giving_up_on_failure(self, signature: Any) -> Iterator[None]:
        try:
            # What is made here serves later calls too, which may not be in inference mode.
            with torch.inference_mode(False), torch.no_grad():
                yield
        except torch.OutOfMemoryError:
            self.reason = "there was no memory for a graph"
            self.owner.steps.clear()
        except Exception as error:
            message = str(error).strip().partition("\n")[0][:120]
            cause = f"its step cannot be recorded ({type(error).__name__}: {message})"
            self.reason = str(error) if isinstance(error, NotReplayable) else cause
            self.owner.steps.pop(signature, None)
            if not any(step.is_trusted for step in self.owner.steps.values()):  # else this call's inputs are at fault
                self.owner.refusal = self.reason

    def close(self, keeps_cache: bool) -> None:
        if keeps_cache:
            self.give_cache_back()
        steps, device = self.owner.steps, self.model.device
        if device.type == "cuda":
            allowed = IDLE_MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory
            while sum(step.bytes for step in steps.values()) > allowed:
                steps.popitem(last=False)
