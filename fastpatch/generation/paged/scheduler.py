"""Has the calls of one form share their steps.

A lone call runs its steps in its own thread. Once it has company, a worker thread runs them for all: whole `Request`s
for plain calls, and single `Ride`s for the others. That thread ends when it has nothing left to wait for.
"""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor

from fastpatch.compat.generation import Model
from fastpatch.generation.context import Generating, generating
from fastpatch.generation.graphs import DecodeGraphs
from fastpatch.generation.paged.company import Company
from fastpatch.generation.paged.forms import CallForm
from fastpatch.generation.paged.requests import Request, Ride, send_back
from fastpatch.generation.paged.runner import Demand, StepRunner
from fastpatch.generation.paged.worker import Worker
from fastpatch.graphs.cache import ModelState

_POLL_SECONDS = 2e-4
_LONGEST_WAIT_FOR_ARRIVALS = 0.02  # seconds. Their preparation holds the GIL, so little could be done meanwhile.
_schedulers: "weakref.WeakValueDictionary[Hashable, Scheduler]" = weakref.WeakValueDictionary()  # while calls have them
_finding = threading.Lock()


def scheduler_for(model: Model, graphs: DecodeGraphs, form: CallForm) -> "Scheduler":
    """In torch's deterministic mode each call gets its own, as a shared step may round otherwise."""
    if torch.are_deterministic_algorithms_enabled():
        return Scheduler(model, graphs, form)
    key = id(graphs), form
    with _finding:
        if (scheduler := _schedulers.get(key)) is None:
            scheduler = _schedulers[key] = Scheduler(model, graphs, form)
    return scheduler


def _wait_until(has_come: Callable[[], bool], pause: Callable[[float], object]) -> None:
    deadline = time.monotonic() + _LONGEST_WAIT_FOR_ARRIVALS
    while not has_come() and time.monotonic() < deadline:
        pause(_POLL_SECONDS)


class Scheduler:
    def __init__(self, model: Model, graphs: DecodeGraphs, form: CallForm) -> None:
        self.form, self.company = form, Company(model.device)
        self.model, self.graphs = model, graphs
        self._runner, self._runner_lock = StepRunner(model, graphs, form), threading.Lock()
        self._next_in_line = threading.Lock()
        self._news = threading.Condition()  # guards the three that follow
        self._requests: list[Request] = []
        self._rides: list[Ride] = []
        self._has_worker = False

    @property
    def is_shared(self) -> bool:
        return len(self.company) > 1

    @property
    def model_state(self) -> ModelState | None:
        """In which the last step ran."""
        return self._runner.state

    @contextlib.contextmanager
    def joined(self, arrival: object) -> Iterator[None]:
        """Around a call. It first waits to see if it will have company. The last one to leave gives the steps back."""
        try:
            with self.company.joined():
                self.graphs.arrivals.discard(arrival)
                _wait_until(lambda: self.is_shared or not self.graphs.arrivals, time.sleep)
                yield
        finally:
            with self._news:
                self._news.notify()
            self._close_if_deserted()

    def _close_if_deserted(self) -> None:
        if not self.company:
            with self.runner() as runner:
                if not self.company:  # Another call may have come meanwhile.
                    runner.close()

    @contextlib.contextmanager
    def runner(self) -> Iterator[StepRunner]:
        """Python's locks are not fair, so the worker would take the runner again before a waiting thread woke up."""
        with contextlib.ExitStack() as held:
            with self._next_in_line:
                held.enter_context(self._runner_lock)
            yield self._runner

    def submit(self, *requests: Request) -> None:
        with self._news:
            self._requests += requests
            self._wake_worker()

    def step(self, ride: Ride) -> Tensor:
        """[rows, vocabulary] logits that are the caller's to keep. It returns once the step has been queued."""
        if not self.is_shared:
            with self.runner() as runner:
                if ride.may_have_changed_model:
                    runner.notice_changes()
                return runner.run(ride.layout, ride.rows, ride.tokens, Demand()).clone()
        with self._news:
            self._rides.append(ride)
            self._wake_worker()
        return ride.logits.result()

    def _wake_worker(self) -> None:
        if not self._has_worker:
            try:
                threading.Thread(target=self._work, name="fastpatch shared steps").start()
                self._has_worker = True
            except RuntimeError:  # Some versions of Python start no thread once the main one has ended.
                self._send_back_newcomers()
        self._news.notify()

    def _send_back_newcomers(self) -> None:
        send_back(self._requests, self._rides)
        self._requests, self._rides, self._has_worker = [], [], False

    def _work(self) -> None:
        worker, device = Worker(self.model, self.form, self._runner, self.company), self.model.device
        with contextlib.ExitStack() as as_the_callers:
            as_the_callers.enter_context(generating(Generating(self.graphs.budget)))
            try:
                if device.type == "cuda":
                    as_the_callers.enter_context(torch.cuda.device(device))
                    as_the_callers.enter_context(torch.cuda.stream(self.form.stream))
                self._run_rounds(worker, torch.cuda.Event() if device.type == "cuda" else None)
            except RuntimeError:  # The GPU has failed, which each caller will hear from torch.
                with self._news:
                    send_back((*worker.running, *worker.waiting), ())
                    self._send_back_newcomers()
            self._close_if_deserted()

    def _run_rounds(self, worker: Worker, last_step: torch.cuda.Event | None) -> None:
        riders = set[object]()
        while (rides := self._gather(worker, riders, last_step)) is not None:
            with self.runner():
                worker.run_round(rides)
            riders = {ride.caller for ride in rides}
            if riders and last_step:
                last_step.record()
            del rides  # whose rows may be the last to hold their pages

    def _gather(self, worker: Worker, riders: set[object], last_step: torch.cuda.Event | None) -> list[Ride] | None:
        """Waits for work, and gives the next step's rides. None ends the thread.

        Those who rode the last step are waited for until the GPU has finished it, and no longer. With nothing
        running, calls that are about to come are waited for too, so that their prompts run together.
        """
        with self._news:
            while not riders <= {ride.caller for ride in self._rides} and last_step and not last_step.query():
                self._news.wait(_POLL_SECONDS)
            while not (self._requests or self._rides or worker.running or worker.waiting):
                if not self.is_shared:
                    self._has_worker = False
                    return None
                self._news.wait()
            if not (self._rides or worker.running or worker.waiting):
                _wait_until(self._have_all_come, self._news.wait)
            worker.waiting += self._requests
            rides, self._requests, self._rides = self._rides, [], []
        return rides

    def _have_all_come(self) -> bool:
        return bool(self._rides) or (not self.graphs.arrivals and len(self._requests) >= len(self.company))
