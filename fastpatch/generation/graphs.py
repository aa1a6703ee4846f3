"""What a model keeps between generate calls: its graphs, and the guards that say whether they still hold."""

import math
import threading
import weakref
from collections import OrderedDict

import torch
from torch import UntypedStorage, nn

from fastpatch.generation import eligibility
from fastpatch.generation.inputs import InputLayout
from fastpatch.generation.state.cache import CacheLayout, StaticCache
from fastpatch.generation.step import Step
from fastpatch.graphs.guards import Guards
from fastpatch.graphs.pool import Allowance, Failures, Shelf
from fastpatch.ops.sparse.config import fewest_keys
from fastpatch.sparse.rule import plans_of

_MOST_STEPS = 8


class CacheWithSteps:
    """What a call leases: a static cache, and the steps that have been recorded on it."""

    def __init__(self, layout: CacheLayout, device: torch.device) -> None:
        self.cache = StaticCache(layout, device)
        self.steps: OrderedDict[InputLayout, Step] = OrderedDict()

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def nbytes(self) -> int:
        return self.cache.layout.nbytes + sum(step.nbytes for step in self.steps.values())

    def keep(self, layout: InputLayout, step: Step) -> None:
        self.steps[layout] = step
        if len(self.steps) > _MOST_STEPS:
            self.steps.popitem(last=False)


class ModelGraphs:
    def __init__(self) -> None:
        self.shelf = Shelf()
        self.state_changes = Failures()  # of steps that change the model, which clears the shelf and its failures
        self.allowance = Allowance()
        self.guards: Guards | None = None
        self.sparse_from = math.inf  # the capacity from which a cache keeps summaries for sparse attention
        self._lock = threading.Lock()

    def clear(self) -> None:
        self.guards = None
        self.shelf.clear()

    def check(self, model: nn.Module, device: torch.device) -> tuple[Guards, list[UntypedStorage]]:
        """Drops the graphs if the model has changed. Returns the guards, and the weights to keep while replaying."""
        with self._lock:
            guards = self.guards
            weights = guards.pin() if guards and guards.hold() else None
            if guards is None or weights is None:
                self.clear()
                eligibility.check_model(model, device)
                self.sparse_from = min((fewest_keys(plan.config, 1) for plan in plans_of(model)), default=math.inf)
                clear = weakref.WeakMethod(self.clear)
                guards = self.guards = Guards(model, device, on_freed=lambda: (clear() or bool)())
                weights = guards.pin() or []
            return guards, weights
