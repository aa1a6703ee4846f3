"""Argument checks. Each error names the argument, what was expected and what came."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

# Unlike is_floating_point(), this leaves out the 8-bit types, which torch cannot do arithmetic on.
REAL_TYPES = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a torch.Tensor, got {type(value).__name__}")


def check_float_tensor(name: str, value: Any) -> None:
    check_tensor(name, value)
    if value.dtype not in REAL_TYPES:
        raise TypeError(f"{name}: expected dtype float16, bfloat16, float32 or float64, got {value.dtype}")


def check_same_device(name: str, value: Tensor, x: Tensor) -> None:
    if value.device != x.device:
        raise ValueError(f"{name}: expected the device of x, {x.device}, got {value.device}")


def check_int(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral | torch.SymInt):
        raise TypeError(f"{name}: expected an int, got {type(value).__name__}")


def check_size(name: str, value: Any) -> None:
    check_int(name, value)
    if not 1 <= value < 2**31:
        raise ValueError(f"{name}: expected an int from 1 to 2**31 - 1, got {value}")


def check_number(name: str, value: object, minimum: float = -math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name}: expected a number, got {type(value).__name__}")
    if not (minimum <= float(value) and abs(float(value)) < math.inf):
        bound = f" of at least {minimum}" if minimum > -math.inf else ""
        raise ValueError(f"{name}: expected a finite number{bound}, got {value}")


def check_bool(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name}: expected True or False, got {value!r}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}: expected one of {', '.join(map(repr, choices))}, got {value!r}")
