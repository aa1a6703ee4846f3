"""Layers with a short convolution, a gated delta rule or Mamba-2's state space model: the functions that compute those.

The layer's own forward keeps running, and keeps the cache. Only those globals are redirected.
"""

import functools
import itertools
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from fastpatch.compat import modeling, recurrences
from fastpatch.ops.core.dispatch import is_intercepted, is_transformed
from fastpatch.ops.core.operands import needs_gradient
from fastpatch.patching.hooks import is_unhooked
from fastpatch.patching.overlay import globals_used, scope_of, with_globals
from fastpatch.patching.probing import recurrence_probe
from fastpatch.patching.probing.reads import guards_for
from fastpatch.patching.probing.verdict import Findings, Unrecognised, Verdict
from fastpatch.patching.swap import Patched, has_hub_forward, stock_class

KIND = "recurrent"


class RecurrencePlan(NamedTuple):
    """Names of globals."""

    for_steps: tuple[str, ...]
    for_prompts: tuple[str, ...]
    callers: tuple[str, ...]  # through which the forward reaches some of those


def _is_wanted(substitute: Callable[..., Any], values: tuple[Any, ...]) -> bool:
    first, is_for_prompts = (
        next((x for x in values if isinstance(x, Tensor)), None),
        substitute in recurrences.FOR_PROMPTS,
    )
    if first is None or (is_for_prompts and not first.is_cuda):  # Stock's code for a prompt is faster than a reference.
        return False
    if substitute in recurrences.FOR_TRAINING:
        return True
    # Autocast may change the dtype of the state that a prompt gives.
    return not (needs_gradient(*values) or (is_for_prompts and torch.is_autocast_enabled("cuda")))


def _call(substitute: Callable[..., Any], stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_wanted(substitute, (*args, *kwargs.values())) and (result := substitute(*args, **kwargs)) is not None:
        return result
    return stock(*args, **kwargs)


@functools.lru_cache(maxsize=256)
def _redirected(forward: Any, functions: tuple[tuple[str, Any], ...], callers: tuple[tuple[str, Any], ...]) -> Any:
    replacements: list[tuple[str, Any]] = []
    for name, stock in functions:
        function: Any = recurrences.without_module(stock)
        substitute: Any = recurrences.substitute_for(function)
        if not (substitute in recurrences.FOR_PROMPTS and recurrences.has_package(function)):
            replacements.append((name, functools.partial(_call, substitute, stock)))
    inner = [(name, with_globals(recurrences.without_module(stock), *replacements)) for name, stock in callers]
    return with_globals(forward, *replacements, *inner)


class PatchedRecurrence(Patched):
    label = "FastRecurrence"
    _fastpatch_plan: RecurrencePlan

    def _free(self, scope: dict[str, Any], names: tuple[str, ...], *, is_verified: bool) -> tuple[tuple[str, Any], ...]:
        return tuple(
            (name, scope[name])
            for name in names
            if all(is_unhooked(x, is_verified=is_verified) for x in recurrences.wrappers_of(self, scope[name]))
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else next(iter(kwargs.values()), None)
        if (
            is_compiling()
            or not (getattr(x, "is_cuda", False) or is_intercepted())
            or is_transformed()
            or self.obstacle()
        ):
            return super().forward(*args, **kwargs)
        if isinstance(x, Tensor) and x.is_cuda:
            recurrences.move_token_count(self, kwargs, x.device)
        forward, plan = super().forward.__func__, self._fastpatch_plan  # type: ignore[attr-defined]
        free = functools.partial(self._free, scope_of(forward))
        # A step must be one that a graph can see. For a prompt, a hub kernel's chunks are as fast.
        functions = free(plan.for_steps, is_verified=True) + free(plan.for_prompts, is_verified=False)
        return _redirected(forward, functions, free(plan.callers, is_verified=False))(self, *args, **kwargs)


def _functions_used(function: Any) -> dict[str, FunctionType]:
    """Those of its own Python module."""
    found = {name: recurrences.without_module(value) for name, value in globals_used(function).items()}
    return {name: x for name, x in found.items() if x and scope_of(x) is scope_of(function)}


def _proposals(forward: Any) -> tuple[dict[str, FunctionType], list[str]]:
    """The functions that have a substitute's parameters, and the callers between the forward and them."""
    used = _functions_used(forward)
    reached = {name: _functions_used(function) for name, function in used.items()}
    everything = itertools.chain(used.items(), *(inner.items() for inner in reached.values()))
    proposed = {name: function for name, function in everything if recurrences.substitute_for(function)}
    return proposed, [name for name, inner in reached.items() if name not in proposed and inner.keys() & proposed]


def examine(module: nn.Module, findings: Findings) -> Verdict | None:
    if modeling.is_model(module) or not any(isinstance(x, nn.Conv1d) and x.groups > 1 for x in module.children()):
        return None
    verdict = findings.remember(module, _judge)
    return Verdict(KIND, reason="a hub kernel runs the whole layer") if verdict and has_hub_forward(module) else verdict


def _judge(module: nn.Module) -> Verdict | None:
    proposed, callers = _proposals(stock_class(module).forward)
    if not proposed:
        return None
    for_steps: list[str] = []
    for_prompts: list[str] = []
    traces, reasons = [], []
    for name, function in proposed.items():
        substitute: Any = recurrences.substitute_for(function)
        try:
            traces.append(recurrence_probe.require_same(recurrences.in_pytorch(function), substitute))
        except Unrecognised as error:
            reasons.append(str(error))
        else:
            (for_steps if substitute in recurrences.FOR_STEPS else for_prompts).append(name)
    try:
        if not traces:
            raise Unrecognised(reasons[0])
        replaced: Any = list(itertools.chain(*traces))
        guards = guards_for(module, replaced, forward_globals=[*for_steps, *for_prompts, *callers])
    except Unrecognised as error:
        return Verdict(KIND, reason=str(error))
    return Verdict(
        KIND, PatchedRecurrence, RecurrencePlan(*map(tuple, (for_steps, for_prompts, callers))), guards=guards
    )
