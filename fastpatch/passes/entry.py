"""The `forward` that patch_model puts on each transformers model, to replay its passes."""

import functools
import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import Any, ClassVar

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.utils._pytree import tree_leaves

from fastpatch.compat import caches, modeling
from fastpatch.generation.eligibility import device_obstacle
from fastpatch.generation.outcome import History, Outcome
from fastpatch.graphs import pool
from fastpatch.graphs.failures import NotReplayable
from fastpatch.passes import eligibility
from fastpatch.passes.call import Call
from fastpatch.passes.graphs import PassGraphs
from fastpatch.passes.padding import TextSettings
from fastpatch.passes.routing import Router
from fastpatch.passes.training import differentiable
from fastpatch.patching.methods import Method
from fastpatch.patching.t5.attention import with_path_chosen

FORWARD, TRAINING = "forward", "training"

_installed: "weakref.WeakSet[Passes]" = weakref.WeakSet()
# Inside the eager call of a model: that call's outcome, or None if the models inside it must not replay.
_outer: ContextVar[tuple[Outcome | None] | None] = ContextVar("fastpatch_outer_pass", default=None)


class Passes(Method):
    """Pickles name this class and its subclasses: keep their place and arguments. A copy records its own graphs."""

    name = "forward"
    uses: ClassVar[tuple[str, ...]] = FORWARD, TRAINING
    only_replays = True

    def __init__(self, model: nn.Module, inner: Callable[..., Any] | None = None) -> None:
        super().__init__(model, inner)
        self.histories = {use: History() for use in self.uses}
        self.is_on = True  # another's wrapper may still call it after an unpatch
        _installed.add(self)
        self._graphs: defaultdict[tuple[str, bool], PassGraphs] = defaultdict(PassGraphs)
        self._parameter_names = list(inspect.signature(type(model).forward).parameters)[1:]

    @property
    def is_stock_in_eval(self) -> bool:
        return self.inner is None

    @functools.cached_property
    def _text_settings(self) -> TextSettings:
        return TextSettings.of(self.model)

    def release(self) -> None:
        self.is_on = False
        _installed.discard(self)
        for graphs in self._graphs.values():
            graphs.clear()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return self.__wrapped__(*args, **kwargs)
        outer = _outer.get()
        if not self.is_on or outer == (None,) or eligibility.is_observed():
            return self._forward(*args, **kwargs)
        if (keyword := caches.keyword_in(kwargs)) and not caches.is_known_and_empty(kwargs[keyword]):
            return self._eager(None, args, kwargs)  # a decode step
        outcome = outer[0] if outer and outer[0] else Outcome()
        reason, use = outcome.reason, TRAINING if self._needs_gradients(args, kwargs) else FORWARD
        try:
            return self._route(use, outcome, args, kwargs)
        finally:
            outcome.reason = reason or outcome.reason  # the outermost model's tells most
            if not outer and use in self.histories:
                self.histories[use].add(outcome)

    def _needs_gradients(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return torch.is_grad_enabled() and (
            any(x.requires_grad for x in self.model.parameters()) or bool(differentiable(tree_leaves((args, kwargs))))
        )

    def _route(self, use: str, outcome: Outcome, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model, device = self.model, _device_of(self.model) or torch.device("cpu")
        try:
            if use not in self.uses:
                raise NotReplayable(f'cuda_graphs leaves out "{use}"')
            if obstacle := device_obstacle(device):
                raise NotReplayable(obstacle)
            if use == TRAINING and not model.training:
                raise NotReplayable("gradients are on in evaluation mode")
            if use == TRAINING and modeling.returns_inner_states(model, kwargs):
                raise NotReplayable("attentions or hidden states were asked for")  # and maybe their gradients
            call = Call.of(self._forward, device, self._parameter_names, args, kwargs)
        except NotReplayable as failure:
            outcome.reason = str(failure)
            call = None
        if call is None:
            return self._eager(outcome, args, kwargs)

        def eager(lets_parts_replay: bool) -> Any:
            try:
                return self._eager(outcome if lets_parts_replay else None, args, kwargs)
            except torch.OutOfMemoryError:
                can_start_again = not (model.training or caches.keyword_in(kwargs))
                if not (pool.evict(device) and can_start_again):
                    raise
            return self._eager(None, args, kwargs)

        router = Router(model, self._graphs[use, model.training], outcome, eager, kwargs)
        return router.train(call) if use == TRAINING else router.forward(call, self._text_settings)

    def _eager(self, outcome: Outcome | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        token = _outer.set((outcome,))
        try:
            return self._forward(*args, **kwargs)
        finally:
            _outer.reset(token)

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = with_path_chosen(self.model, args, kwargs)
        return self.__wrapped__(*args, **kwargs)


def _device_of(module: Any) -> torch.device | None:
    """Of its first weight. `parameters()` takes ten times as long."""
    for x in module._parameters.values():
        if x is not None:
            return x.device
    return next(filter(None, (_device_of(x) for x in module._modules.values() if x is not None)), None)


class ForwardPasses(Passes):
    uses = (FORWARD,)


class TrainingPasses(Passes):
    uses = (TRAINING,)


def installed_on(module: nn.Module) -> Passes | None:
    """Also if another's wrapper has hidden it since."""
    return next((x for x in list(_installed) if x.model is module), None) if modeling.is_model(module) else None


def install(module: nn.Module, uses: Collection[str]) -> None:
    """A model with the fused loss keeps that forward, and the models inside it replay."""
    kinds = [kind for kind in (Passes, ForwardPasses, TrainingPasses) if set(kind.uses) <= set(uses)]
    if kinds and modeling.is_model(module) and not isinstance(vars(module).get("forward"), Method):
        kinds[0].install(module)
