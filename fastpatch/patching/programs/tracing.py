"""Traces one call of a layer. That runs on a twin, with stand-ins for its cache, its index and its opaque parts."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastpatch.compat import caches, experts, formats, layer_index
from fastpatch.guards.switches import torch_switches
from fastpatch.patching import limits
from fastpatch.patching.packed_layer import PackedLayer, packed_layer_of
from fastpatch.patching.programs.attempts import saving_hooks
from fastpatch.patching.programs.call import LayerCall, autocast_settings
from fastpatch.patching.programs.traced_cache import traced_cache
from fastpatch.patching.programs.watchers import without_modes
from fastpatch.programs.symbolic.lines import Kind
from fastpatch.programs.symbolic.source import Source
from fastpatch.programs.symbolic.tracer import Tracer


class Subject(NamedTuple):
    """The layer whose call it is."""

    layer: nn.Module
    forward: Callable[..., Any]
    module_ids: Collection[int]  # of the modules that its own state covers
    cache_index: int | None
    held: list[Any]  # as `LayerState.held` gives it, and then the call's numbers


def _call_leaf(tracer: Tracer, leaf: nn.Module, packed: PackedLayer | None, /, *args: Any, **kwargs: Any) -> Any:
    """A program calls the leaf as it is, unless it is a packed layer and our op takes the call."""
    if packed and len(args) == 1 and not kwargs and (dtype := packed.product_dtype(args[0])):
        return packed.multiply(args[0], dtype)
    with without_modes():
        result = leaf(*args, **kwargs)
    return tracer.call_parameter(leaf, "", lambda *_, **__: result, args, kwargs, Kind.COMPUTES)


def _packed_layers(leaves: list[nn.Module], weights: list[Tensor]) -> dict[nn.Module, PackedLayer]:
    """Each is on the tensors that the program knows, which are the last of its `weights`."""
    found = {leaf: layer for leaf in leaves if (layer := packed_layer_of(leaf))}
    known = iter(weights[len(weights) - sum(1 for layer in found.values() for _ in layer.tensors()) :])
    return {leaf: layer.on(known) for leaf, layer in found.items()}


def _settings() -> object:
    return torch_switches(), autocast_settings(), torch.is_grad_enabled(), saving_hooks()


def trace_of(subject: Subject, call: LayerCall, cache: caches.Cache | None, *, may_draw: bool) -> Source:
    """`cache` has the state from before the call, and is left as it is."""
    weights = [x for x in subject.held if isinstance(x, Tensor)]
    tracer = Tracer(call.inputs, weights, _settings, may_draw=may_draw)
    leaves = subject.held[len(weights) : len(subject.held) - len(call.numbers)]
    for number, leaf in enumerate(leaves):
        tracer.parameter(f"{type(leaf).__name__}_{number}", leaf)
    try:
        return _traced(tracer, subject, call, cache, dict.fromkeys(leaves) | _packed_layers(leaves, weights))
    finally:
        tracer.take_back_numbers()


def _traced(
    tracer: Tracer, subject: Subject, call: LayerCall, cache: caches.Cache | None, leaves: dict[nn.Module, Any]
) -> Source:
    """Beside each of the `leaves` is its packed layer, or None."""
    numbers = [tracer.number(x.__class__(x), is_setting=True) for x in call.numbers.values()]
    traced = traced_cache(tracer, cache, subject.cache_index, call.held_keys)
    args, kwargs = call.arguments_with(traced, call.copies, numbers)
    for name, value in call.unread_numbers.items():
        kwargs[name] = layer_index.watched_number(value, functools.partial(tracer.refuse, f"reads {name}"))
    uses_index = functools.partial(tracer.refuse, "uses its index in the stack")
    with layer_index.watched(subject.layer, subject.cache_index, None, uses_index) as twin:
        if limits.has_mixed_kinds(twin):
            limits.add_switches(twin, tracer.limited_to)
        for module, stand_in in zip(subject.layer.modules(), twin.modules(), strict=True):
            if module in leaves:
                stand_in._compiled_call_impl = functools.partial(_call_leaf, tracer, module, leaves[module])
            if formats.name_of(module) or experts.treats_tokens_alone(module):
                inner = stand_in._compiled_call_impl or stand_in._call_impl
                stand_in._compiled_call_impl = functools.partial(tracer.tokenwise, inner)
        with tracer.limited_to(limits.kinds_of(twin)):
            return tracer.trace(lambda: traced.finished(subject.forward(twin, *args, **kwargs)))
