"""Keeps the reports that `fastpatch run` prints at the end up to date, in one process of its command.

They cannot just be written at exit. By then a script has often freed its model, which we must not keep alive, and a
server or a pool's worker is usually ended by a signal. So they are saved as calls end, from counters that outlive the
model.
"""

import atexit
import contextlib
import os
import threading
import time
import weakref
from dataclasses import replace

from torch import nn

from fastpatch import verdicts
from fastpatch.graphs.outcome import History
from fastpatch.inspection import layer_histories, patch_report, programs_of
from fastpatch.patching.programs.entry import LayerHistory
from fastpatch.patching.report import PatchReport
from fastpatch_launcher.job import Job

_FREE_SECONDS, _MOST_SHARE = 0.1, 0.005  # Saving the counts may take so long, and this share of the process's time.


class _Watch:
    """The report of one model, which may be freed at any time."""

    _report: PatchReport

    def __init__(self, model: nn.Module, title: str) -> None:
        self._title, self._loaded_at = title, time.time_ns()
        self._layers: list[LayerHistory] = []
        self._model = weakref.ref(model, self._release_layers)
        self._text = ""
        self.describe()

    @property
    def is_over(self) -> bool:
        """Whether the model has been freed."""
        return self._model() is None

    def _release_layers(self, _: object) -> None:
        """A layer's history holds its program, which must be freed with the model."""
        self._report, self._layers = replace(self._report, programs=programs_of(self._layers)), []

    def describe(self) -> None:
        """Looks at the model again, as it may have been moved, wrapped or patched anew since it was loaded."""
        if (model := self._model()) is not None:
            self._report, self._tallies = patch_report(model), verdicts.tallies_of(model)

    def save(self, job: Job) -> None:
        if (model := self._model()) is not None:
            self._layers = layer_histories(model)
            self._report = replace(self._report, programs=programs_of(self._layers))
        replays = {use: tally.replay() for use, tally in self._tallies.items() if tally.calls}
        text = f"{self._title}\n{replace(self._report, replays=replays, replayed=False)}"
        if text != self._text:
            job.save_report(f"{self._loaded_at}-{os.getpid()}", text)
            self._text = text


class JobReport:
    def __init__(self, job: Job) -> None:
        self._job, self._watches = job, list[_Watch]()
        self._called = weakref.WeakSet[History]()
        self._start, self._spent = time.perf_counter(), 0.0
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)
        atexit.register(self._save, describes=True)
        History.observer = self._after_call

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    def watch(self, model: nn.Module, title: str) -> None:
        watch = _Watch(model, title)
        with self._lock:
            self._watches.append(watch)
        self._save(describes=False)

    def _after_call(self, history: History) -> None:
        now = time.perf_counter()
        if history not in self._called:
            self._called.add(history)
            self._save(describes=True)
        elif self._spent <= _FREE_SECONDS + _MOST_SHARE * (now - self._start):
            self._save(describes=False)
            self._spent += time.perf_counter() - now

    def _save(self, *, describes: bool) -> None:
        with self._lock:
            for watch in list(self._watches):
                if watch.is_over:  # Its counts are final, and are saved once more.
                    self._watches.remove(watch)
                # The job goes on if the folder is full or gone, or another thread adds a module as we walk the model.
                with contextlib.suppress(OSError, RuntimeError):
                    if describes:
                        watch.describe()
                    watch.save(self._job)
