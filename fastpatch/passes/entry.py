"""The `forward` that patch_model puts on each model and stack of layers, to replay its passes."""

import functools
import weakref
from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import Any, ClassVar

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.utils._pytree import tree_leaves

from fastpatch.compat import caches, modeling
from fastpatch.generation import context
from fastpatch.generation.obstacles import OBSERVED, is_observed
from fastpatch.graphs import memory
from fastpatch.graphs.failures import NotReplayable
from fastpatch.graphs.outcome import History, Outcome
from fastpatch.graphs.recording import device_obstacle
from fastpatch.ops.attention.packed_mask import sharing_packed_masks
from fastpatch.ops.core.dispatch import is_intercepted
from fastpatch.passes.call import Call, differentiable
from fastpatch.passes.graphs import PassGraphs
from fastpatch.passes.parts import other_models_in, stacks_in
from fastpatch.passes.routing import Router
from fastpatch.patching.loss import plain as plain_loss
from fastpatch.patching.methods import Method
from fastpatch.patching.padding import forward as padding
from fastpatch.patching.padding.context import FORBIDDEN, skipping
from fastpatch.patching.t5.attention import with_path_chosen
from fastpatch.pickles import pickled_as

FORWARD, TRAINING = "forward", "training"
_GRADIENTS_IN_EVALUATION = "gradients are on in evaluation mode"

_installed: "weakref.WeakSet[Passes]" = weakref.WeakSet()
# Inside the eager call of a model: that call's outcome, or None if the parts inside it must not replay.
_outer: ContextVar[tuple[Outcome | None] | None] = ContextVar("fastpatch_outer_pass", default=None)


@pickled_as("Passes")
class Passes(Method):
    """A copy of the model gets one of its own, which records its own graphs."""

    name = "forward"
    uses: ClassVar[tuple[str, ...]] = FORWARD, TRAINING
    only_replays = True
    _takes_host_inputs: ClassVar[bool] = False  # The numbers that transformers' models get are all settings.

    def __init__(self, model: nn.Module, inner: Callable[..., Any] | None = None) -> None:
        super().__init__(model, inner)
        self.histories = {use: History() for use in self.uses}
        self.graphs = {use: PassGraphs(is_training=use == TRAINING) for use in self.uses}
        self.is_on = True  # another's wrapper may still call it after an unpatch
        _installed.add(self)
        self._parameter_names = modeling.parameter_names(type(model))

    @property
    def is_stock_in_eval(self) -> bool:
        return self.inner is None

    @functools.cached_property
    def _is_stack(self) -> bool:
        """Whether it replays in training. A head, and all that the user does with its outputs, is ordinary autograd."""
        return not modeling.is_model(self.model) or next(stacks_in(self.model), None) is self.model

    def release(self) -> None:
        self.is_on = False
        _installed.discard(self)
        for graphs in self.graphs.values():
            graphs.clear()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return padding.call(self.model, self.__wrapped__, self._parameter_names, args, kwargs)
        with plain_loss.paused():
            return self._serve(args, kwargs)

    def _serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer, generating = _outer.get(), context.current.get()
        if generating and generating.step and generating.backbone is self.model:
            return generating.step(dict(zip(self._parameter_names, args, strict=False), **kwargs))
        is_ours_or_recomputed = is_intercepted() or torch._C._current_graph_task_id() != -1
        if not self.is_on or outer == (None,) or is_ours_or_recomputed:
            return self._forward(*args, **kwargs)
        obstacle = _cache_obstacle(kwargs)
        if obstacle and generating:  # a decode step, which generate's own verdict covers
            return self._eager(None, args, kwargs)
        outcome = outer[0] if outer and outer[0] else Outcome()
        reason, use = outcome.reason, TRAINING if self._needs_gradients(args, kwargs) else FORWARD
        try:
            obstacle = obstacle or padding.replay_obstacle(self.model, self._parameter_names, args, kwargs)
            if obstacle or is_observed(with_gradients=use == TRAINING):
                outcome.reason = obstacle or OBSERVED
                return self._eager(None, args, kwargs)
            return self._route(use, outcome, args, kwargs, generating)
        finally:
            outcome.reason = reason or outcome.reason  # the outermost model's tells most
            if not outer and use in self.histories:
                self.histories[use].add(outcome)

    def _needs_gradients(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return torch.is_grad_enabled() and (
            any(x.requires_grad for x in self.model.parameters()) or bool(differentiable(tree_leaves((args, kwargs))))
        )

    def _route(
        self,
        use: str,
        outcome: Outcome,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        generating: context.Generating | None,
    ) -> Any:
        model, device, is_training = self.model, _device_of(self.model) or torch.device("cpu"), use == TRAINING
        try:
            self._require_replayable(use, device, kwargs)
            call = None if is_training and not self._is_stack else self._call(device, args, kwargs)
        except NotReplayable as failure:
            outcome.reason, call = str(failure), None
        if call is None:
            output = self._eager(outcome, args, kwargs)
            outcome.reason = outcome.reason or "it has no list of layers that could replay"
            return output

        def eager(lets_parts_replay: bool) -> Any:
            try:
                return self._eager(outcome if lets_parts_replay else None, args, kwargs)
            except torch.OutOfMemoryError:
                can_start_again = not (model.training or caches.keyword_in(kwargs))
                if not (memory.evict(device) and can_start_again):
                    raise
            return self._eager(None, args, kwargs)

        decoding = generating.budget if generating else None
        with skipping(FORBIDDEN):  # A replay must have the launches of an eager call, whatever its mask holds.
            options = is_training, decoding, self._takes_host_inputs
            return Router(model, self.graphs[use], outcome, call, (args, kwargs), eager, *options).run()

    def _require_replayable(self, use: str, device: torch.device, kwargs: dict[str, Any]) -> None:
        if use not in self.uses:
            raise NotReplayable(f'cuda_graphs leaves out "{use}"')
        if obstacle := device_obstacle(device):
            raise NotReplayable(obstacle)
        if use == TRAINING and not self.model.training:
            raise NotReplayable(_GRADIENTS_IN_EVALUATION)
        if use == TRAINING and modeling.returns_inner_states(self.model, kwargs):
            raise NotReplayable("attentions or hidden states were asked for")  # and maybe their gradients

    def _call(self, device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return Call.of(self._forward, device, self._parameter_names, args, kwargs)

    def _eager(self, outcome: Outcome | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        token = _outer.set((outcome,))
        try:
            return self._forward(*args, **kwargs)
        finally:
            _outer.reset(token)

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = with_path_chosen(self.model, args, kwargs)
        with sharing_packed_masks(), plain_loss.watching(self.model, {} if self._is_stack else kwargs):
            return padding.call(self.model, self.__wrapped__, self._parameter_names, args, kwargs)


def _cache_obstacle(kwargs: dict[str, Any]) -> str | None:
    if not (keyword := caches.keyword_in(kwargs)) or caches.is_known_and_empty(cache := kwargs[keyword]):
        return None
    if oddity := caches.oddity(cache):
        return f"its cache {oddity}" + ", as in generate_batch" * ("Paged" in oddity)
    return "it continues a cache, as a decode loop of your own does"


def _device_of(module: Any) -> torch.device | None:
    """Of its first weight. `parameters()` takes ten times as long."""
    for x in module._parameters.values():
        if x is not None:
            return x.device
    return next(filter(None, (_device_of(x) for x in module._modules.values() if x is not None)), None)


@pickled_as("ForwardPasses")
class ForwardPasses(Passes):
    uses = (FORWARD,)


@pickled_as("TrainingPasses")
class TrainingPasses(Passes):
    uses = (TRAINING,)


@pickled_as("OtherPasses")
class OtherPasses(ForwardPasses):
    """Of a model that is not transformers'. A call that cannot replay gets to it as quickly as may be."""

    _takes_host_inputs = True

    def _serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.model.training and torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        return super()._serve(args, kwargs)

    def _require_replayable(self, use: str, device: torch.device, kwargs: dict[str, Any]) -> None:
        if use == TRAINING:
            self.histories[FORWARD].add(Outcome(reason=_GRADIENTS_IN_EVALUATION))
        super()._require_replayable(use, device, kwargs)


def installed_in(model: nn.Module) -> list[Passes]:
    """Those of the model and its parts, the outermost first, also if another's wrapper has hidden one since."""
    by_module = {id(method.model): method for method in list(_installed) if method.is_alive}
    return [by_module[id(module)] for module in model.modules() if id(module) in by_module]


def install(model: nn.Module, uses: Collection[str]) -> None:
    """A model with the fused loss keeps that forward, and the parts inside it replay."""
    kinds = [kind for kind in (Passes, ForwardPasses, TrainingPasses) if set(kind.uses) <= set(uses)]
    for module in (*filter(modeling.is_model, model.modules()), *stacks_in(model)) if kinds else ():
        if not isinstance(vars(module).get("forward"), Method):
            kinds[0].install(module)
    for module in other_models_in(model) if FORWARD in uses else ():
        OtherPasses.install(module)
