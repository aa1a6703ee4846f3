"""Without fused_loss, a training call with labels makes its logits as written, and only its cross-entropy is ours.

A function mode watches the model's own forward for that one call. It is off inside the model's stacks of layers.
"""

import contextlib
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn, overrides
from torch._C import _len_torch_dispatch_stack, _len_torch_function_stack
from torch.compiler import is_compiling

from fastpatch.compat.replaced import is_replaced
from fastpatch.ops.core.dispatch import is_plain_float, is_transformed
from fastpatch.ops.core.library import device_problem
from fastpatch.ops.loss.cross_entropy import cross_entropy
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


def has_kernel_for(logits: Tensor) -> bool:
    return logits.is_cuda and logits.numel() >= FEWEST_LOGITS and not device_problem(logits.get_device())


def _takes(logits: Any) -> bool:
    """A checkpoint, which saves through hooks, would run torch's function when it computes this again."""
    is_watched = is_compiling() or _len_torch_dispatch_stack() or is_transformed() or saving_hooks()
    is_trained = is_plain_float(logits) and logits.requires_grad and torch.is_grad_enabled()
    return not is_watched and is_trained and has_kernel_for(logits) and not is_replaced(_CROSS_ENTROPY)


class _FastCrossEntropy(overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _CROSS_ENTROPY and args and _takes(args[0]) and (plain := plain_arguments(args, kwargs)):
            return cross_entropy(*plain).to(loss_dtype(args[0]))
        return func(*args, **(kwargs or {}))


def watching(model: nn.Module, kwargs: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """For the forward of a model that leaves its layers to a stack."""
    is_wanted = model.training and kwargs.get("labels") is not None and torch.is_grad_enabled()
    if not is_wanted or LIMITED_KINDS in vars(model) or _len_torch_function_stack() or is_replaced(type(model).forward):
        return _UNCHANGED
    return _FastCrossEntropy()


def paused() -> contextlib.AbstractContextManager[Any]:
    """For the parts of that model, whose layers would not run as programs under a mode."""
    is_on = _len_torch_function_stack() and type(overrides._get_current_function_mode()) is _FastCrossEntropy
    return overrides._pop_mode_temporarily() if is_on else _UNCHANGED
