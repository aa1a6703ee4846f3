"""The ways in which models write the operators that the patterns look for."""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.activation.activations import GELU, GELU_TANH, RELU, SILU
from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.core.dispatch import HALF_TYPES
from fastpatch.programs.symbolic.lines import Call, Value

ADDS = Tensor.add, Tensor.__add__, torch.add
MULTIPLICATIONS = Tensor.mul, Tensor.__mul__, torch.mul
WIDENINGS = Tensor.to, Tensor.float

# torch's functions, each with the keyword arguments that its module or transformers gives it.
_ACTIVATIONS: tuple[tuple[object, dict[str, object], int], ...] = (
    (F.gelu, {}, GELU),
    (F.gelu, {"approximate": "none"}, GELU),
    (F.gelu, {"approximate": "tanh"}, GELU_TANH),
    (F.silu, {"inplace": False}, SILU),
    (F.relu, {"inplace": False}, RELU),
    (torch.relu, {}, RELU),
)


def activation_of(call: Call) -> int | None:
    """The code of the activation that this call applies to its first argument, if that is all that it does."""
    if call.function is gated_activation:
        return call.args[2] if call.args[1] is None else None
    found = (code for function, kwargs, code in _ACTIVATIONS if call.function is function and call.kwargs == kwargs)
    return next(found, None) if len(call.args) == 1 else None


def widened_by(call: Call) -> Value | None:
    """The tensor in a half type that a call of one of the WIDENINGS turns into fp32, if that is all that it does."""
    x, result = call.args[0], call.result
    is_plain = len(call.args) + len(call.kwargs) <= 2 and x.device == result.device
    return x if is_plain and x.dtype in HALF_TYPES and result.dtype is torch.float32 else None


def operands_of(call: Call) -> tuple[Value, ...] | None:
    """Its arguments, if they are two tensors and nothing else."""
    is_binary = not call.kwargs and len(call.args) == 2 and all(isinstance(x, Value) for x in call.args)
    return call.args if is_binary else None


def other_operand(call: Call, functions: Collection[Any], value: Value) -> Value | None:
    """The tensor with which one of these functions combines the value."""
    others = [x for x in (operands_of(call) or ()) if x.name != value.name]
    return others[0] if call.function in functions and len(others) == 1 else None


def linear_operands(call: Call) -> tuple[Value, Value, Value | None] | None:
    """The input, the weight and the bias of a call of F.linear, if it is that of a linear layer on its own tensors."""
    if call.kwargs:
        return None
    (x, weight), bias = call.args[:2], next(iter(call.args[2:]), None)
    is_held = all(t is None or (t.is_weight and t.is_contiguous) for t in (weight, bias))
    return (
        (x, weight, bias)
        if is_held and len(weight.shape) == 2 and (not bias or bias.shape == weight.shape[:1])
        else None
    )
