"""Traces one call of a layer. That runs on a twin, with stand-ins for its cache, its index and its quantised leaves."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastpatch.compat import caches, layer_index
from fastpatch.guards.switches import torch_switches
from fastpatch.patching import limits
from fastpatch.patching.programs.attempts import saving_hooks
from fastpatch.patching.programs.call import LayerCall, autocast_settings
from fastpatch.patching.programs.watchers import without_modes
from fastpatch.programs.symbolic.lines import Kind
from fastpatch.programs.symbolic.source import Source
from fastpatch.programs.symbolic.tracer import Tracer

_INDEX = object()  # stands for the index of whichever layer runs the program


class Subject(NamedTuple):
    """The layer whose call it is."""

    layer: nn.Module
    forward: Callable[..., Any]
    module_ids: Collection[int]  # of the modules that its own state covers
    cache_index: int | None
    held: list[Any]  # its weights, and then its quantised leaves


class _TracedCache:
    """Stands for a cache, of which a program may only call `update`."""

    def __init__(self, tracer: Tracer, cache: caches.Cache, index: int | None) -> None:
        self._tracer, self._cache, self._index = tracer, cache, index

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return type(self._cache)

    def update(self, keys: Tensor, values: Tensor, index: Any, *_: Any, **__: Any) -> Any:
        """The layers of the caches that a program takes read none of the other arguments."""
        if not layer_index.is_watched_index(index):
            self._tracer.refuse("updates another layer's cache")

        def update(keys: Tensor, values: Tensor, _: Any) -> Any:
            return self._cache.update(keys, values, self._index)

        return self._tracer.call_parameter(self, ".update", update, (keys, values, _INDEX), {}, Kind.UPDATES)

    def __getattr__(self, name: str) -> Any:
        getattr(self._cache, name)  # It is no read to find that a cache has no such attribute.
        self._tracer.refuse(f"reads its cache's {name}")


def _call_leaf(tracer: Tracer, leaf: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A program calls the leaf as it is, so the trace does not look inside."""
    with without_modes():
        result = leaf(*args, **kwargs)
    return tracer.call_parameter(leaf, "", lambda *_, **__: result, args, kwargs, Kind.COMPUTES)


def _settings() -> object:
    return torch_switches(), autocast_settings(), torch.is_grad_enabled(), saving_hooks()


def trace_of(subject: Subject, call: LayerCall, cache: caches.Cache | None, *, may_draw: bool) -> Source:
    """`cache` has the state from before the call, and is left as it is."""
    weights = [x for x in subject.held if isinstance(x, Tensor)]
    tracer = Tracer(call.inputs, weights, _settings, may_draw=may_draw)
    leaves = subject.held[len(weights) :]
    for number, leaf in enumerate(leaves):
        tracer.parameter(f"quantised{number}", leaf)
    traced = _TracedCache(tracer, None if cache is None else caches.shallow_copy(cache), subject.cache_index)
    tracer.parameter("cache", traced)
    tracer.parameter("index", _INDEX)
    args, kwargs = call.arguments_with(traced)
    uses_index = functools.partial(tracer.refuse, "uses its index in the stack")
    with layer_index.watched(subject.layer, subject.cache_index, None, uses_index) as twin:
        if limits.has_mixed_kinds(twin):
            limits.add_switches(twin, tracer.limited_to)
        for module, stand_in in zip(subject.layer.modules(), twin.modules(), strict=True):
            if module in leaves:
                stand_in._compiled_call_impl = functools.partial(_call_leaf, tracer, module)
        with tracer.limited_to(limits.kinds_of(twin)):
            return tracer.trace(lambda: subject.forward(twin, *args, **kwargs))
