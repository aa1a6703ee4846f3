"""Without fused_loss, a training call with labels runs its head as written, but for two of torch's functions.

They are a large cross-entropy, and a large linear layer whose width cuBLAS is slow on. A function mode watches the
model's own forward for them. It is off inside the model's stacks of layers.
"""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn, overrides
from torch._C import _len_torch_dispatch_stack, _len_torch_function_stack
from torch.compiler import is_compiling

from fastpatch.compat.replaced import is_replaced
from fastpatch.ops.core.dispatch import FLOAT_TYPES, HALF_TYPES, is_plain_float, is_plain_strided, is_transformed
from fastpatch.ops.core.library import device_problem
from fastpatch.ops.loss.cross_entropy import cross_entropy
from fastpatch.ops.loss.ragged_linear import is_ragged, ragged_linear
from fastpatch.patching.limits import LIMITED_KINDS
from fastpatch.patching.programs.attempts import saving_hooks

FEWEST_LOGITS = 2**24  # Below this, torch's passes take less time than our Python.
_UNCHANGED = contextlib.nullcontext()
_CROSS_ENTROPY = F.cross_entropy
_SIGNATURE = inspect.signature(_CROSS_ENTROPY)
_PLAIN_OPTIONS = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0.0}


def plain_arguments(args: Any, kwargs: Any) -> tuple[Any, Tensor, int, str] | None:
    """The logits, target, ignored index and reduction of a call of F.cross_entropy, if it asks for nothing else."""
    given = _SIGNATURE.bind(*args, **(kwargs or {})).arguments
    logits, target = given.pop("input"), given.pop("target")
    ignore_index, reduction = given.pop("ignore_index", -100), given.pop("reduction", "mean")
    is_plain = (
        type(target) is Tensor
        and logits.ndim == 2
        and (target.dtype, target.shape, target.device) == (torch.int64, logits.shape[:1], logits.device)
        and reduction in ("mean", "sum")
        and all(not isinstance(value, Tensor) and value == _PLAIN_OPTIONS[name] for name, value in given.items())
    )
    return (logits, target, ignore_index, reduction) if is_plain else None


def loss_dtype(logits: Any) -> torch.dtype:
    """Of torch's cross-entropy."""
    is_widened = torch.is_autocast_enabled(logits.device.type)
    return torch.promote_types(logits.dtype, torch.float32) if is_widened else logits.dtype


def is_worth_it(x: Tensor, logits: int) -> bool:
    """Whether so many logits, on the device of `x`, gain from our code."""
    return x.is_cuda and logits >= FEWEST_LOGITS and not device_problem(x.get_device())


def _is_trained_unwatched(x: Any) -> bool:
    # A checkpoint, which saves through hooks, would run torch's function when it computes this again.
    is_watched = is_compiling() or _len_torch_dispatch_stack() or is_transformed() or saving_hooks()
    return not is_watched and is_plain_float(x) and x.requires_grad and torch.is_grad_enabled()


def _cross_entropy(*args: Any, **kwargs: Any) -> Tensor | None:
    if not (
        args and _is_trained_unwatched(x := args[0]) and is_worth_it(x, x.numel()) and not is_replaced(_CROSS_ENTROPY)
    ):
        return None
    plain = plain_arguments(args, kwargs)
    return plain and cross_entropy(*plain).to(loss_dtype(x))


def _linear(x: Any = None, weight: Any = None, bias: Any = None, /, **keywords: Any) -> Tensor | None:
    held = [weight] if bias is None else [weight, bias]
    if keywords or not (
        all(map(is_plain_strided, held)) and weight.dim() == 2 and is_ragged(weight) and _is_trained_unwatched(x)
    ):
        return None
    is_cast = torch.is_autocast_enabled(x.device.type)
    dtype = torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype
    fits = weight.shape[1] == x.shape[-1] and (bias is None or bias.shape == weight.shape[:1])
    fits = fits and all(y.device == x.device and y.dtype in (FLOAT_TYPES if is_cast else [dtype]) for y in held)
    if not (fits and dtype in HALF_TYPES and is_worth_it(x, x.shape[:-1].numel() * len(weight))):
        return None
    return ragged_linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


_OURS: dict[Any, Callable[..., Tensor | None]] = {_CROSS_ENTROPY: _cross_entropy, torch._C._nn.linear: _linear}


class _FastLoss(overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = _OURS[func](*args, **kwargs) if func in _OURS else None
        return func(*args, **kwargs) if result is None else result


def watching(model: nn.Module, kwargs: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """For the forward of a model that leaves its layers to a stack."""
    is_wanted = model.training and kwargs.get("labels") is not None and torch.is_grad_enabled()
    if not is_wanted or LIMITED_KINDS in vars(model) or _len_torch_function_stack() or is_replaced(type(model).forward):
        return _UNCHANGED
    return _FastLoss()


def paused() -> contextlib.AbstractContextManager[Any]:
    """For the parts of that model, whose layers would not run as programs under a mode."""
    is_on = _len_torch_function_stack() and type(overrides._get_current_function_mode()) is _FastLoss
    return overrides._pop_mode_temporarily() if is_on else _UNCHANGED
