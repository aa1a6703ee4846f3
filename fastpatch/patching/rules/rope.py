"""Attention with rotary embeddings: the rotation of q and k, and their RMS norms if they lead straight to it."""

import functools
import inspect
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_compiling

from fastpatch.compat import kernels, modeling
from fastpatch.ops.attention.rope import ALL_HEADS, EACH_HEAD, NO_NORM, fits_kernel
from fastpatch.patching.deferred import Shield, is_plain, resolve
from fastpatch.patching.hooks import is_unhooked
from fastpatch.patching.overlay import Overlay, globals_used, scope_of, with_globals
from fastpatch.patching.probing import probe, rope_probe
from fastpatch.patching.probing.hazards import require_safe_to_defer
from fastpatch.patching.probing.reads import guards_for
from fastpatch.patching.probing.stand_in import noise
from fastpatch.patching.probing.twin import BATCH, LENGTH, Twin, has_only_small_tensors, input_width, required_arguments
from fastpatch.patching.probing.verdict import Findings, Unrecognised, Verdict
from fastpatch.patching.rules.norm import DeferredNorm, is_rms_verdict, norm_twin
from fastpatch.patching.sdpa import DENSE_ATTENTION, Table, redirections
from fastpatch.patching.small_calls import is_cpu_step
from fastpatch.patching.swap import Patched, stock_class

_ROTARY = re.compile("rotary|rope")


class RopePlan(NamedTuple):
    name: str  # of the global that the forward calls
    rotation: rope_probe.Rotation
    norms: tuple[str, ...] = ()
    defaults: tuple[tuple[str, int], ...] = ()  # of that function, which the forward spells out


class _NormedHeads(DeferredNorm):
    """Follows the views between a norm and the rotation, on the norm's input."""

    def __init__(self, norm: nn.Module, x: Tensor, moves: tuple[tuple[str, Any], ...] = ()) -> None:
        super().__init__(norm, x)
        self.moves = moves

    def _after(self, method: str, arguments: Any) -> "_NormedHeads":
        self.require_unchanged()
        return _NormedHeads(self.norm, self.x, (*self.moves, (method, arguments)))

    def view(self, *shape: Any) -> "_NormedHeads":
        return self._after("view", shape)

    def transpose(self, *axes: int) -> "_NormedHeads":
        return self._after("transpose", axes)

    def moved(self, x: Tensor) -> Tensor:
        for method, arguments in self.moves:
            x = getattr(x, method)(*arguments)
        return x

    def compute(self) -> Tensor:
        return self.moved(super().compute())

    def span(self, heads: Tensor) -> int:
        """What the norm spans, given its input as [batch, heads, length, head_size]; NO_NORM if that is unclear."""
        if self.moves in ((), (("transpose", (1, 2)),)):
            return EACH_HEAD
        split = len(self.moves) == 2 and self.moves[0][0] == "view" and self.moves[1] == ("transpose", (1, 2))
        return ALL_HEADS if split and self.x.shape[:-1] == (heads.shape[0], heads.shape[2]) else NO_NORM


def _defer(norm: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return _NormedHeads(norm, args[0]) if len(args) == 1 and not kwargs and is_plain(args[0]) else norm(*args, **kwargs)


def _takes(rotation: rope_probe.Rotation, q: Any, k: Any, cos: Any, sin: Any, span: int) -> bool:
    if not (is_plain(q) and is_plain(k) and is_plain(cos) and is_plain(sin)) or (q.dim(), k.dim(), cos.dim()) != (
        4,
        4,
        3,
    ):
        return False
    (batch, heads, length, size), rotated = q.shape, rotation.rotated(cos.shape[2])
    return (
        k.shape == (batch, k.shape[1], length, size)
        and cos.shape == sin.shape
        and cos.shape[:2] in ((batch, length), (1, length))
        and (rotated == size or (rotation.partial and 0 < rotated < size))
        and fits_kernel(size, rotated, span, heads + k.shape[1], q.element_size())
        and (q.dtype, cos.dtype) == (k.dtype, sin.dtype)
        and q.device == k.device == cos.device == sin.device
        and not (cos.requires_grad or sin.requires_grad)
    )


def _rotate_with_norms(rotation: rope_probe.Rotation, q: Any, k: Any, cos: Any, sin: Any) -> Any:
    if not (isinstance(q, _NormedHeads) and isinstance(k, _NormedHeads)):
        return None
    q_norm, k_norm = q.fusable(), k.fusable()
    if not q_norm or not k_norm or q_norm[1] != k_norm[1]:
        return None
    if {getattr(weight, "dtype", None) for weight in (q_norm[0], k_norm[0])} not in ({None}, {q.x.dtype}):
        return None
    heads = q.moved(q.x), k.moved(k.x)
    span = q.span(heads[0]) if heads[0].dim() == heads[1].dim() == 4 else NO_NORM
    if not span or span != k.span(heads[1]) or not _takes(rotation, *heads, cos, sin, span):
        return None
    return rotation.apply(*heads, cos, sin, span, (q_norm[0], k_norm[0]), q_norm[1])


def _are_defaults(kwargs: dict[str, Any], defaults: Collection[tuple[str, Any]]) -> bool:
    return all(type(value) is int and (name, value) in defaults for name, value in kwargs.items())


def _rotate(plan: RopePlan, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    rotation, usual = plan.rotation, len(args) == 4 and (not kwargs or _are_defaults(kwargs, plan.defaults))
    if usual and (result := _rotate_with_norms(rotation, *args)):
        return result
    args = resolve(args)
    if usual and _takes(rotation, *args, NO_NORM):  # type: ignore[call-arg]
        return rotation.apply(*args)
    return stock(*args, **{name: resolve(value) for name, value in kwargs.items()})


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
            if not is_unhooked(wrapper, is_verified=True):
                return None
    return _fused_forward(forward, plan, stock, table)


class PatchedRopeAttention(Patched):
    label = "FastRopeAttention"
    _fastpatch_plan: RopePlan

    def _fused(self) -> Any:
        return fused_forward(self, super().forward.__func__, self._fastpatch_plan, DENSE_ATTENTION)  # type: ignore[attr-defined]

    def obstacle(self) -> str | None:
        return super().obstacle() or (None if self._fused() else "its rotary function has a hook")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or is_cpu_step(args, kwargs) or not (fused := self._fused()):
            return super().forward(*args, **kwargs)
        return fused(with_deferred(self, self._fastpatch_plan.norms), *args, **kwargs)


def with_deferred(module: nn.Module, norms: tuple[str, ...]) -> Any:
    """The module, as a forward sees it whose q and k norms wait for the rotation."""
    children = module._modules
    deferring = {name: Shield(norm, _defer) for name in norms if (norm := children.get(name)) is not None}
    return Overlay(module, **{**children, **deferring}) if deferring else module


def examine(module: nn.Module, findings: Findings) -> Verdict | None:
    if not module._modules or modeling.is_model(module) or not _rotary_functions(stock_class(module).forward):
        return None
    return findings.remember(module, _judge, findings) if has_only_small_tensors(module) else None


def _rotary_functions(forward: Any) -> dict[str, Any]:
    used = globals_used(forward).items()
    return {
        name: value for name, value in used if _ROTARY.search(name) and callable(value) and not inspect.isclass(value)
    }


class _Reached(Unrecognised):
    """Ends the probe at the rotary function, with the function's name and arguments."""


def _reach(name: str, /, *args: Any, **kwargs: Any) -> None:
    raise _Reached(name, args, kwargs)


def _call_to_rotary(twin: Twin, norms: tuple[str, ...]) -> tuple[str, Any, Any]:
    module, forward = twin.root, type(twin.root).forward
    spies = [(name, functools.partial(_reach, name)) for name in _rotary_functions(forward)]
    width = input_width(module)
    tables = tuple(noise(2, BATCH, LENGTH, getattr(module, "head_dim", 8)))
    arguments = {**required_arguments(module), "position_embeddings": tables}

    def forward_with_spies(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return with_globals(forward, *spies)(with_deferred(module, norms), *args, **kwargs)

    try:
        with probe.OpLog() as log:
            probe.run(module, noise(BATCH, LENGTH, width), through=forward_with_spies, **arguments)
    except _Reached as call:
        if norms:
            log.refuse_changes_in_place()
        return call.args
    except probe.ProbeFailed:
        pass
    raise Unrecognised("it does not rotate q and k by the position embeddings that it is given")


def _judge(module: nn.Module, findings: Findings) -> Verdict:
    verdicts = {name: findings.verdicts.get(child) for name, child in module.named_children()}
    norms = {name: verdict for name, verdict in verdicts.items() if verdict and is_rms_verdict(verdict)}
    twin = Twin(module, lambda path, child: norm_twin(child, norms[path]) if path in norms else None)
    try:
        name, args, kwargs = _call_to_rotary(twin, ())
        function = scope_of(type(twin.root).forward)[name]
        is_wrapped = isinstance(function, nn.Module)
        function = type(function).forward.__get__(function) if is_wrapped else function
        rotation, trace = rope_probe.identify(function)
        defaults = [(x.name, x.default) for x in inspect.signature(function).parameters.values()] if kwargs else []
        is_usual = len(args) == 4 and _are_defaults(kwargs, defaults)
        if not is_usual or not all(is_plain(x) and x.dim() == 4 for x in args[:2]):
            raise Unrecognised("it does not call its rotary function with just q, k, cos and sin")
        guards = guards_for(module, trace, forward_globals=[name])
    except Unrecognised as error:
        return Verdict("attention", reason=str(error))
    deferred = tuple(norm for norm in norms if _leads_to_rotary(twin, norm) and _can_defer(module, name))
    plan = RopePlan(name, rotation, deferred, tuple(kwargs.items()))
    return Verdict("attention", PatchedRopeAttention, plan, guards=guards)


def _can_defer(module: nn.Module, rotary: str) -> bool:
    try:
        require_safe_to_defer(module, until=rotary)
    except Unrecognised:
        return False
    return True


def _leads_to_rotary(twin: Twin, norm: str) -> bool:
    try:
        return any(isinstance(x, _NormedHeads) for x in _call_to_rotary(twin, (norm,))[1][:2])
    except Unrecognised:
        return False
