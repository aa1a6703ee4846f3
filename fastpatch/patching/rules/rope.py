"""Attention with rotary embeddings, whose rotation of q and k runs on our op."""

import functools
import inspect
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_compiling

from fastpatch.compat import kernels, modeling
from fastpatch.ops.attention.rope import NO_NORM, fits_kernel
from fastpatch.ops.core.dispatch import is_plain_float
from fastpatch.patching.cpu_steps import is_cpu_step
from fastpatch.patching.hooks import is_unhooked
from fastpatch.patching.overlay import globals_used, scope_of, with_globals
from fastpatch.patching.probing import probe, rope_probe
from fastpatch.patching.probing.reads import guards_for
from fastpatch.patching.probing.stand_in import noise
from fastpatch.patching.probing.twin import BATCH, LENGTH, Twin, has_only_small_tensors, input_width, required_arguments
from fastpatch.patching.probing.verdict import Findings, Unrecognised, Verdict
from fastpatch.patching.sdpa import DENSE_ATTENTION, Table, redirections
from fastpatch.patching.swap import Patched, stock_class

_ROTARY = re.compile("rotary|rope")


class RopePlan(NamedTuple):
    name: str  # of the global that the forward calls
    rotation: rope_probe.Rotation
    defaults: tuple[tuple[str, int], ...] = ()  # of that function, which the forward spells out


def _takes(rotation: rope_probe.Rotation, q: Any, k: Any, cos: Any, sin: Any) -> bool:
    if not all(map(is_plain_float, (q, k, cos, sin))) or (q.dim(), k.dim(), cos.dim()) != (4, 4, 3):
        return False
    (batch, heads, length, size), rotated = q.shape, rotation.rotated(cos.shape[2])
    return (
        k.shape == (batch, k.shape[1], length, size)
        and cos.shape == sin.shape
        and cos.shape[:2] in ((batch, length), (1, length))
        and (rotated == size or (rotation.partial and 0 < rotated < size))
        and fits_kernel(size, rotated, NO_NORM, heads + k.shape[1], q.element_size())
        and (q.dtype, cos.dtype) == (k.dtype, sin.dtype)
        and q.device == k.device == cos.device == sin.device
        and not (cos.requires_grad or sin.requires_grad)
    )


def _are_defaults(kwargs: dict[str, Any], defaults: Collection[tuple[str, Any]]) -> bool:
    return all(type(value) is int and (name, value) in defaults for name, value in kwargs.items())


def _rotate(plan: RopePlan, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_usual = len(args) == 4 and (not kwargs or _are_defaults(kwargs, plan.defaults))
    return plan.rotation.apply(*args) if is_usual and _takes(plan.rotation, *args) else stock(*args, **kwargs)


@functools.lru_cache(maxsize=256)
def _fused_forward(forward: Any, plan: RopePlan, stock: Any, table: Table) -> Any:
    return with_globals(forward, (plan.name, functools.partial(_rotate, plan, stock)), *redirections(forward, table))


def fused_forward(module: Patched, forward: Any, plan: RopePlan, table: Table) -> Callable[..., Any] | None:
    """A copy of `forward` with our rotation and this attention table. None if its rotary function has changed."""
    if module._fastpatch_guards.broken(module):
        return None
    stock = scope_of(forward).get(plan.name)
    if isinstance(stock, nn.Module):  # the kernels library wraps the function in modules, which can have hooks
        for wrapper in (stock, *kernels.functions_of(module).values()):
            # A profiler's global hooks may cover only one of a checkpoint's two runs, which must do the same.
            if not is_unhooked(wrapper, is_verified=True, counts_global_hooks=False):
                return None
    return _fused_forward(forward, plan, stock, table)


class PatchedRopeAttention(Patched):
    label = "FastRopeAttention"
    _fastpatch_has_programs = True
    _fastpatch_plan: RopePlan

    def _fused(self) -> Any:
        return fused_forward(self, super().forward.__func__, self._fastpatch_plan, DENSE_ATTENTION)  # type: ignore[attr-defined]

    def obstacle(self) -> str | None:
        return super().obstacle() or (None if self._fused() else "its rotary function has a hook")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or is_cpu_step(args, kwargs) or not (fused := self._fused()):
            return super().forward(*args, **kwargs)
        return fused(self, *args, **kwargs)


def examine(module: nn.Module, findings: Findings) -> Verdict | None:
    if not module._modules or modeling.is_model(module) or not _rotary_functions(stock_class(module).forward):
        return None
    return findings.remember(module, _judge) if has_only_small_tensors(module) else None


def _rotary_functions(forward: Any) -> dict[str, Any]:
    used = globals_used(forward).items()
    return {
        name: value for name, value in used if _ROTARY.search(name) and callable(value) and not inspect.isclass(value)
    }


class _Reached(Unrecognised):
    """Ends the probe at the rotary function, with the function's name and arguments."""


def _reach(name: str, /, *args: Any, **kwargs: Any) -> None:
    raise _Reached(name, args, kwargs)


def _call_to_rotary(twin: Twin) -> tuple[str, Any, Any]:
    module, forward = twin.root, type(twin.root).forward
    spies = [(name, functools.partial(_reach, name)) for name in _rotary_functions(forward)]
    width = input_width(module)
    tables = tuple(noise(2, BATCH, LENGTH, getattr(module, "head_dim", 8)))
    arguments = {**required_arguments(module), "position_embeddings": tables}

    try:
        probe.run(module, noise(BATCH, LENGTH, width), through=with_globals(forward, *spies), **arguments)
    except _Reached as call:
        return call.args
    except probe.ProbeFailed:
        pass
    raise Unrecognised("it does not rotate q and k by the position embeddings that it is given")


def _judge(module: nn.Module) -> Verdict:
    twin = Twin(module, lambda *_: None)
    try:
        name, args, kwargs = _call_to_rotary(twin)
        function = scope_of(type(twin.root).forward)[name]
        is_wrapped = isinstance(function, nn.Module)
        function = type(function).forward.__get__(function) if is_wrapped else function
        rotation, trace = rope_probe.identify(function)
        defaults = [(x.name, x.default) for x in inspect.signature(function).parameters.values()] if kwargs else []
        is_usual = len(args) == 4 and _are_defaults(kwargs, defaults)
        if not is_usual or not all(is_plain_float(x) and x.dim() == 4 for x in args[:2]):
            raise Unrecognised("it does not call its rotary function with just q, k, cos and sin")
        guards = guards_for(module, trace, forward_globals=[name])
    except Unrecognised as error:
        return Verdict("attention", reason=str(error))
    return Verdict("attention", PatchedRopeAttention, RopePlan(name, rotation, tuple(kwargs.items())), guards=guards)
