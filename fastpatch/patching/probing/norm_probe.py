"""Finds which norm, if any, a leaf module computes. Shared by the plain and the gated rule."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from fastpatch.guards.patches import Guards
from fastpatch.guards.trace import Trace
from fastpatch.ops.core.dispatch import FLOAT_TYPES
from fastpatch.patching.probing import probe
from fastpatch.patching.probing.branches import require_settled
from fastpatch.patching.probing.reads import guards_for
from fastpatch.patching.probing.stand_in import noise, stand_in
from fastpatch.patching.probing.verdict import Unrecognised, is_scripted, settings, tensor_names

Plan = TypeVar("Plan")
DtypePairs = frozenset[tuple[torch.dtype, torch.dtype | None]]

FUSED_IN_TORCH = frozenset({"native_layer_norm", "_fused_rms_norm"})
_OPERATORS = (
    probe.ARITHMETIC
    | FUSED_IN_TORCH
    | {"pow", "mean", "sum", "var", "rsqrt", "sqrt", "reciprocal", "add_", "mul_", "div_", "silu", "sigmoid"}
)
_ORDERED_TYPES = sorted(FLOAT_TYPES, key=str)
_WIDTHS_WITHOUT_WEIGHT = (64, 40)
_DEVICES = ("cpu", "cuda", "meta")


class Case(NamedTuple):
    twin: nn.Module
    inputs: list[Tensor]
    expected: Any
    weight_dtype: torch.dtype


def is_plain_mode(x: Tensor) -> bool:
    """Whether `x` is on a usual device, with autocast off there and on CUDA, which answers when no device is named."""
    if torch.is_autocast_enabled("cuda"):
        return False
    return x.is_cuda or x.is_meta or (x.is_cpu and not torch.is_autocast_enabled("cpu"))


def looks_like_a_norm(module: nn.Module) -> bool:
    """Whether a module has a norm's name or an epsilon, at most two tensors, and no child but an activation."""
    if any(tensor_names(child) or child._modules for child in module.children()) or len(tensor_names(module)) > 2:
        return False
    if isinstance(module, nn.modules.batchnorm._NormBase | nn.GroupNorm) or any(map(is_scripted, module.children())):
        return False
    named_eps = any("eps" in name and isinstance(value, float) for name, value in settings(module).items())
    return named_eps or "norm" in type(module).__name__.lower()


def _widths(module: nn.Module) -> tuple[int, ...]:
    shapes = {tuple(getattr(module, name).shape) for name in tensor_names(module)}
    if not shapes and isinstance(shape := getattr(module, "normalized_shape", None), tuple):
        shapes = {shape}
    if not shapes:
        return _WIDTHS_WITHOUT_WEIGHT
    only = shapes.pop()
    if shapes or len(only) != 1 or only[0] < 2:
        raise Unrecognised("its weights are not one vector over the last axis")
    return only


def _rows(leading: tuple[int, ...], width: int, dtype: torch.dtype) -> Tensor:
    """Rows whose mean is not zero, from where eps dominates to where squares overflow fp16."""
    scales = torch.tensor([1e-3, 3e-2, 1.0, 30.0, 2e3, 2e3 if dtype is torch.float16 else 1e6], dtype=torch.float32)
    rows = noise(*leading, width).view(-1, width) + 0.5
    return (rows * scales[torch.arange(len(rows)) % len(scales), None]).view(*leading, width).to(dtype)


class NormProbe:
    """Records the stock forward over ranks, modes and dtypes, then judges proposals against that record."""

    def __init__(self, module: nn.Module, gated: bool) -> None:
        self.module, self.gated, self.widths = module, gated, _widths(module)
        self.log, self.trace = probe.OpLog(), Trace()
        shapes = zip([(2, 3), (6,), (2, 1, 3), (1, 2, 3, 1)], itertools.cycle(self.widths))
        self.exact = [self._case(*shape, training=bool(index % 2)) for index, shape in enumerate(shapes)]
        self.log.require_only(_OPERATORS)
        self.mixed = list(self._mixed_cases())
        self.log.require_only(_OPERATORS)

    def guards(self, *, needs_plain_mode: bool = False) -> Guards:
        """Guards under which no call can run code that the probe did not, or feel what it did not.

        With `needs_plain_mode`, the patch takes only calls for which `is_plain_mode` holds.
        """
        if needs_plain_mode:
            require_settled(self.trace, fixed=["torch.is_autocast_enabled"], devices=_DEVICES)
        else:
            require_settled(self.trace)
        probe.require_same_at_any_size(self.trace, self._run_on_meta)
        return guards_for(self.module, self.trace, stepped_over=dict(self.module.named_children()))

    def _twin(self, dtype: torch.dtype, training: bool) -> nn.Module:
        twin = stand_in(self.module, dtype, training)
        for name, child in self.module.named_children():
            vars(twin)[name] = stand_in(child, dtype, training).forward
        return twin

    def _run_on_meta(self, batch: int, length: int) -> None:
        with torch.device("meta"):
            twin, x = self._twin(torch.float32, False), torch.empty(batch, length, self.widths[0], dtype=torch.float32)
        twin.forward(*[x] * (1 + self.gated))

    def _case(
        self,
        leading: tuple[int, ...],
        width: int,
        dtype: torch.dtype = torch.float32,
        weight_dtype: torch.dtype = torch.float32,
        training: bool = False,
    ) -> Case:
        twin = self._twin(weight_dtype, training)
        inputs = [_rows(leading, width, dtype)] + [noise(*leading, width, dtype=dtype)] * self.gated
        with self.log, self.trace:
            return Case(twin, inputs, probe.run(twin, *inputs), weight_dtype)

    def _mixed_cases(self) -> Iterator[Case]:
        for dtype, weight_dtype in itertools.product(_ORDERED_TYPES, repeat=2):
            try:
                yield self._case((2, 3), self.widths[0], dtype, weight_dtype)
            except probe.ProbeFailed:
                continue  # a pair that stock refuses stays stock's

    def epsilons(self) -> list[float]:
        """The constants that stock used which could be its epsilon."""
        return sorted(value for value in self.log.constants if 0 <= value < 0.5) or [0.0]

    def weights_and_biases(self) -> Iterable[tuple[Any, Any]]:
        """Every way to name a weight and a bias among the module's tensors, with None for neither."""
        names = tensor_names(self.module)
        return [*itertools.permutations(names, 2), *((name, None) for name in names), (None, None)]

    def fitting(self, proposals: Iterable[Plan], compute: Callable[..., Tensor]) -> Plan:
        """The first proposal for which `compute(plan, module, *inputs)` gives stock's fp32 values and gradients."""
        for plan in proposals:
            if all(probe.agree(compute(plan, case.twin, *case.inputs), case.expected) for case in self.exact):
                self._check_gradients(lambda *args, plan=plan: compute(plan, *args))
                return plan
        raise Unrecognised("it computes neither an RMS norm nor a layer norm over the last axis")

    def _check_gradients(self, ours: Callable[..., Tensor]) -> None:
        twin, inputs, expected, _ = self._case((3,), self.widths[0], training=True)
        leaves = [tensor.requires_grad_() for tensor in (*inputs, *twin._parameters.values()) if tensor is not None]
        incoming = noise(*expected.shape)
        with torch.enable_grad():
            outputs = ours(twin, *inputs), probe.run(twin, *inputs)
            if outputs[1].requires_grad:
                grads = [torch.autograd.grad(out, leaves, incoming, materialize_grads=True) for out in outputs]
                # A narrow row's gradient cancels, so fp32's tolerance would be too tight.
                if all(probe.agree(mine, theirs, torch.float16) for mine, theirs in zip(*grads, strict=True)):
                    return
        raise Unrecognised("its gradient differs from that of a norm")

    def best_in_half_types(self, variants: Iterable[Plan], compute: Callable[..., Tensor]) -> tuple[Plan, list[Case]]:
        """The variant that gives stock's dtype and values for the most dtype pairs, and those pairs' cases."""
        ranked = []
        for plan in variants:
            passed, identical = [], 0
            for case in self.mixed:
                ours = compute(plan, case.twin, *case.inputs)
                coarsest = max(case.inputs[0].dtype, case.weight_dtype, key=lambda dtype: torch.finfo(dtype).eps)
                if ours.dtype == case.expected.dtype and probe.agree(ours, case.expected, coarsest):
                    passed.append(case)
                    identical += torch.equal(ours, case.expected)
            ranked.append((len(passed), identical, plan, passed))
        *_, plan, passed = max(ranked, key=lambda entry: entry[:2])
        for dtype in _ORDERED_TYPES:
            if not any(case.inputs[0].dtype == case.weight_dtype == dtype for case in passed):
                raise Unrecognised(f"in {dtype} it differs from a norm accumulated in fp32")
        return plan, passed


def dtype_pairs(cases: list[Case], weight: str | None) -> DtypePairs:
    return frozenset((case.inputs[0].dtype, case.weight_dtype if weight else None) for case in cases)
