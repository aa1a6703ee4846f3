"""What a model keeps between generate calls."""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

import torch

from fastpatch.generation import obstacles
from fastpatch.generation.inputs import InputLayout
from fastpatch.generation.precedent import Precedents
from fastpatch.generation.state.cache import CacheLayout, StaticCache
from fastpatch.generation.step import Step
from fastpatch.graphs.backoff import Backoff
from fastpatch.graphs.cache import GraphCache, ModelState
from fastpatch.graphs.failures import NotNow

_MOST_STEPS = 8
_MOST_DEBT, _SHARE_AT_RISK = 60.0, 0.02  # seconds, and a share of the time of the eager steps beyond that
_FAILURES_TO_UNFUSE = 2  # A single one may be a router's tie.


class StepKey(NamedTuple):
    """All that one step's graph is for, beside the model."""

    cache: CacheLayout
    inputs: InputLayout
    autocast: torch.dtype | None

    @property
    def form(self) -> Hashable:
        """Equal for the steps that differ only in their sizes."""
        return self.cache.form, self.inputs.form, self.autocast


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


class DecodeGraphs(GraphCache):
    """A decode step is recorded at first sight, as a call repeats it for each token."""

    def __init__(self) -> None:
        super().__init__(obstacles.check_model)
        self.state_changes = Backoff()  # of steps that leave the model in a new state each time
        self._precedents = weakref.WeakKeyDictionary[ModelState, Precedents]()
        self.first_padding = weakref.WeakKeyDictionary[ModelState, frozenset[str]]()  # of each state's first call
        self.causal_states = weakref.WeakSet[ModelState]()
        self.obstacles_to_pages = weakref.WeakKeyDictionary[ModelState, str | None]()
        self.arrivals: set[object] = set()  # the calls that transformers is still preparing
        self.eager_seconds = 0.0
        self.sparse_from: float | None = None  # the capacity from which a cache keeps summaries for sparse attention
        self.shares_cross_keys = True  # until the model's attention has been seen not to take that
        self.checks_fusion = True  # `verify` turns this off, to judge the fused step itself
        self.fusion_failures = 0  # in a row

    @property
    def fuses(self) -> bool:
        """False once the decode kernels have been seen to change this model's logits."""
        return self.fusion_failures < _FAILURES_TO_UNFUSE

    def precedents_of(self, state: ModelState) -> Precedents:
        return self._precedents.setdefault(state, Precedents())

    @functools.cached_property
    def of_backbone(self) -> "DecodeGraphs":
        """For the transformers model inside this one, which replays if the code around it must run as written."""
        graphs = DecodeGraphs()
        graphs.budget, graphs.checks_fusion = self.budget, self.checks_fusion
        return graphs

    def clear(self) -> None:
        super().clear()
        vars(self).pop("of_backbone", None)

    def require_no_great_debt(self) -> None:
        """Stops the recordings of a job in which no two calls are alike, and each is too short to pay for its own."""
        if self.budget.debt > _MOST_DEBT + _SHARE_AT_RISK * self.eager_seconds:
            raise NotNow("its graphs have cost more time than they saved")
