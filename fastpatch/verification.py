"""verify: holds a patched model to the accuracy rule, on the caller's inputs."""

import bisect
import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fastpatch.compat import modeling
from fastpatch.inspection import check_module
from fastpatch.ops.core.checks import REAL_TYPES
from fastpatch.ops.core.dispatch import PLAIN_TENSORS
from fastpatch.patcher import patch_model, unpatch_model
from fastpatch.patching.swap import ENTRY, Patched, restore

FEWEST_VALUES = 4096  # with fewer, chance decides which error is the larger


@dataclass(frozen=True)
class Verification:
    """Errors are relative L2 errors against a run in higher precision."""

    passed: bool
    stock_error: float
    patched_error: float
    allowed_error: float
    token_agreement: float | None  # the share of positions with stock's top logit; None without logits
    first_difference: str | None  # the module whose patch first takes the error past what is allowed

    def __bool__(self) -> bool:
        return self.passed


def verify(
    model: nn.Module, inputs: Mapping[str, Any], *, reference_device: torch.device | str | None = None
) -> Verification:
    """Runs `model(**inputs)` in eval mode: stock, patched, and stock in higher precision. The model is not changed.

    A patched model is judged as it is, and any other with patch_model's defaults. The higher precision needs a copy of
    the weights at twice their size, on `reference_device` if one is given.
    """
    check_module(model)
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs: expected a mapping of forward's arguments, got {type(inputs).__name__}")
    precision = _precision(model)
    wider = torch.float64 if precision is torch.float32 else torch.float32
    patched = _twin(model)
    if not any(ENTRY in vars(module) for module in patched.modules()):
        patch_model(patched)
    stock, has_logits = _run(unpatch_model(_twin(model)), inputs)
    if stock.numel() < FEWEST_VALUES:
        raise ValueError(f"inputs: expected enough for {FEWEST_VALUES} output values, got {stock.numel()}")
    exact = _run_widened(model, inputs, wider, reference_device)
    if not (stock.isfinite().all() and exact.isfinite().all()):
        raise ValueError(f"model: expected finite output from stock, in {precision} and wider, got inf or NaN")

    def error(output: Tensor) -> float:
        return float((output.to(exact.dtype) - exact).norm() / exact.norm().clamp(min=torch.finfo(exact.dtype).tiny))

    def fails(count: int) -> bool:
        partial = _twin(patched)
        for name in names[count:]:
            restore(partial.get_submodule(name))
        return not error(_run(partial, inputs)[0]) <= allowed

    ours, allowed = _run(patched, inputs)[0], 1.25 * error(stock) + 2 * torch.finfo(precision).eps
    passed, culprit = error(ours) <= allowed, None
    # Hooks would make the fusions stand down, so the search takes patches away instead.
    if not passed and (names := list(_patched_names(patched))):
        culprit = names[bisect.bisect_left(range(1, len(names)), True, key=fails)]
    agreement = float((ours.argmax(-1) == stock.argmax(-1)).double().mean()) if has_logits else None
    return Verification(passed, error(stock), error(ours), allowed, agreement, culprit)


def _precision(model: nn.Module) -> torch.dtype:
    """The coarsest dtype in which the model computes."""
    for name, weight in model.named_parameters():
        if weight.is_meta or type(weight) not in PLAIN_TENSORS or weight.dtype not in REAL_TYPES - {torch.float64}:
            raise ValueError(
                "model: expected plain fp16, bf16 or fp32 weights, not offloaded, sharded or quantised, "
                f"got {name}, a {type(weight).__name__} of {weight.dtype} on {weight.device}"
            )
    dtypes = {torch.float32, *(weight.dtype for weight in model.parameters())}
    dtypes.update(map(torch.get_autocast_dtype, filter(torch.is_autocast_enabled, _device_types(model))))
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def _device_types(model: nn.Module) -> set[str]:
    return {weight.device.type for weight in model.parameters()}


def _twin(model: nn.Module) -> nn.Module:
    """A copy in eval mode that shares the weights' memory."""
    shared = {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in model.parameters()}
    return copy.deepcopy(model, shared).eval()


def _run(model: nn.Module, inputs: Mapping[str, Any]) -> tuple[Tensor, bool]:
    """The logits, or else the first output, at the real tokens; and whether these are logits."""
    with torch.no_grad():
        output = model(**copy.deepcopy(dict(inputs)))  # a cache among them grows
    logits = getattr(output, "logits", None)
    found = [x for x in tree_leaves([logits, output]) if isinstance(x, Tensor) and x.is_floating_point()]
    if not found:
        raise ValueError(f"model: expected a floating-point tensor in its output, got {type(output).__name__}")
    is_decoded = "encoder_last_hidden_state" in output if isinstance(output, Mapping) else False
    mask, values = inputs.get("decoder_attention_mask" if is_decoded else "attention_mask"), found[0].cpu()
    if isinstance(mask, Tensor) and mask.dim() == 2 and values.dim() > 2 and mask.shape[1] >= values.shape[1]:
        values = values[mask[:, -values.shape[1] :].bool().cpu()]  # what a pad token gets is undefined
    return values, logits is not None


def _run_widened(
    model: nn.Module, inputs: Mapping[str, Any], dtype: torch.dtype, device: torch.device | str | None
) -> Tensor:
    def widen(x: Tensor) -> Tensor:
        return x.to(device or x.device, dtype if x.is_floating_point() else x.dtype)

    wide: Any = unpatch_model(_twin(model))._apply(widen)
    if modeling.is_model(wide) and dtype is torch.float64:
        wide.set_experts_implementation("eager")  # the grouped product has no fp64
    with contextlib.ExitStack() as stack:
        for device_type in _device_types(wide):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        return _run(wide, tree_map_only(Tensor, widen, dict(inputs)))[0].to(dtype)


def _patched_names(module: nn.Module, name: str = "") -> Iterator[str]:
    """The patched modules, children first, as a parent's fusion needs their patches."""
    for child_name, child in module.named_children():
        yield from _patched_names(child, f"{name}.{child_name}" if name else child_name)
    if isinstance(module, Patched):
        yield name
