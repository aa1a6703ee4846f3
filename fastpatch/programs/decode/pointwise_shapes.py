"""Which of torch's operators a pointwise program can hold, and the shape and dtype of their results."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.core.operands import tensors_in
from fastpatch.ops.pointwise.program import TYPES
from fastpatch.programs.decode.trace import Node, name_of

aten = torch.ops.aten
ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "minimum", "maximum"}
COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
BITWISE = {"bitwise_and", "bitwise_or", "bitwise_xor"}
FLOAT_FUNCTIONS = {"exp", "log", "log1p", "sin", "cos", "tanh", "rsqrt", "sigmoid", "silu", "softplus"}
LOOKUPS = {"embedding", "index", "index_select"}
# The value of each. Those of the others are their last argument.
FILLS = {
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros"], 0),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], 1),
    **dict.fromkeys(["full", "full_like", "new_full", "scalar_tensor"]),
}
_OPTIONS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_MOST_PARTS = 4

Result = tuple[Sequence[int], torch.dtype]


def broadcast(*shapes: Sequence[int]) -> tuple[int, ...]:
    """Raises ValueError if they do not fit. torch.broadcast_shapes imports sympy."""
    rank = max(map(len, shapes))
    axes = zip(*((*[1] * (rank - len(shape)), *shape) for shape in shapes), strict=True)
    return tuple(size for sizes in axes for (size,) in [set(sizes) - {1} or {1}])


def lookup_of(name: str, args: Sequence[Any]) -> tuple[int, list[Any]]:
    """The first axis that is looked up, and the indices from there on."""
    if name == "index":
        first = next(axis for axis, index in enumerate(args[1]) if index is not None)
        return first, list(args[1][first:])
    return (0, [args[1]]) if name == "embedding" else (args[1] % max(len(args[0].shape), 1), [args[2]])


def common_dtype(a: Any, b: Any) -> torch.dtype:
    """torch.result_type, for anything with a shape and a dtype."""
    kinds: list[Any] = [(x.dtype, bool(x.shape)) if hasattr(x, "dtype") else type(x) for x in (a, b)]
    return _promoted(torch.get_default_dtype(), *kinds)


@functools.cache
def _promoted(default: torch.dtype, *kinds: Any) -> torch.dtype:
    with torch._C._DisableTorchDispatch():
        a, b = (x() if isinstance(x, type) else torch.empty([1] * x[1], dtype=x[0], device="cpu") for x in kinds)
        return torch.result_type(a, b)


def is_row_major(x: Tensor) -> bool:
    """torch lays a result out like its operands, and ours are contiguous."""
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and stride]
    return strides == sorted(set(strides), reverse=True)


def result_of(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Result | None:
    """None unless a program could compute it, were it small enough."""
    name, tensors, asked = name_of(func), tensors_in(args), kwargs.get("memory_format")
    if (
        getattr(func, "namespace", None) != "aten"
        or kwargs.keys() - _OPTIONS
        or kwargs.get("pin_memory")
        or kwargs.get("layout") not in (None, torch.strided)
        or asked not in (None, torch.preserve_format, torch.contiguous_format)
        or not all(x.dtype in TYPES and x.numel() for x in tensors)
        or not (asked is torch.contiguous_format or all(map(is_row_major, tensors)))
        or any(isinstance(x, complex) or (isinstance(x, int) and abs(x) >= 2**63) for x in args)
    ):
        return None
    try:
        result = _generated(name, args, kwargs.get("dtype")) or _moved(name, args) or _computed(name, args)
    except ValueError:  # torch will say why
        return None
    return result if result and result[1] in TYPES and math.prod(result[0]) > 0 else None


def simplified(func: Any, args: Any, kwargs: dict[str, Any], result: Tensor) -> tuple[Any, Any, dict[str, Any]]:
    """The call that a node records. All fills become one operator, which reads no tensor."""
    if (name := name_of(func)) not in FILLS:
        return aten.mul.Tensor if name == "bmm" else func, args, kwargs
    value = args[-1] if FILLS[name] is None else FILLS[name]
    return aten.full.default, (result.shape, value), {"dtype": result.dtype, "device": result.device}


def as_computed(node: Node) -> tuple[str, tuple[Any, ...]]:
    """The operator and the arguments by which torch computes a node. A GPU multiplies to divide by a number."""
    if node.name == "div" and not isinstance(node.args[1], Tensor) and node.result.is_cuda:
        return "mul", (node.args[0], _reciprocal(node.args[1], node.result.device))
    return node.name, node.args


@functools.cache
def _reciprocal(divisor: float, device: torch.device) -> float:
    """How torch rounds it depends on its version."""
    with torch._C._DisableTorchDispatch():
        return (torch.ones((), dtype=torch.float32, device=device) / divisor).item()


def _generated(name: str, args: Sequence[Any], dtype: torch.dtype | None) -> Result | None:
    if name == "arange":
        is_exact = all(type(x) is int for x in args) and dtype in (None, torch.int64)
        return ((len(range(*args)),), torch.int64) if is_exact else None
    if name in ("_to_copy", "clone") or (name in FILLS and name.endswith("_like")):
        return args[0].shape, dtype or args[0].dtype
    if name not in FILLS:
        return None
    if name.startswith("new_"):
        return args[1], dtype or args[0].dtype
    default = common_dtype(args[1], args[1]) if name == "full" else torch.get_default_dtype()
    return () if name == "scalar_tensor" else args[0], dtype or default


def _moved(name: str, args: Sequence[Any]) -> Result | None:
    if name in LOOKUPS:
        shape, (first, indices) = args[0].shape, lookup_of(name, args)
        if first + len(indices) > len(shape) or any(x is None or x.dtype is not torch.int64 for x in indices):
            return None
        if name == "index_select" and indices[0].dim() != 1:
            return None
        return (*shape[:first], *broadcast(*(x.shape for x in indices)), *shape[first + len(indices) :]), args[0].dtype
    if name == "repeat" and len(args[1]) == args[0].dim():
        return [size * times for size, times in zip(args[0].shape, args[1], strict=True)], args[0].dtype
    if name == "cat" and len(parts := args[0]) <= _MOST_PARTS and parts[0].dim():
        axis = (args[1] if len(args) > 1 else 0) % parts[0].dim()
        ((before, after, dtype),) = {(x.shape[:axis], x.shape[axis + 1 :], x.dtype) for x in parts}
        return (*before, sum(x.shape[axis] for x in parts), *after), dtype
    return None


def _computed(name: str, args: Sequence[Any]) -> Result | None:
    dtype = None
    if name in ARITHMETIC | COMPARISONS | BITWISE and len(args) == 2:
        common = common_dtype(*args)
        if name in COMPARISONS:
            dtype = torch.bool if common in TYPES else None
        elif name in BITWISE:
            dtype = None if common.is_floating_point else common
        elif common.is_floating_point or (common is torch.int64 and name != "div"):
            dtype = common
    elif name == "where" and len(args) == 3:
        dtype = common_dtype(*args[1:])
    elif name == "bmm":  # Many models make their rotary angles with a product over an axis of one.
        a, b = args
        is_outer = a.dim() == b.dim() == 3 and a.shape[2] == 1 and b.shape[:2] == (len(a), 1) and a.dtype is b.dtype
        dtype = a.dtype if is_outer and a.is_floating_point() else None
    elif name == "isinf":
        dtype = torch.bool
    elif name == "clamp":
        dtype = args[0].dtype if all(x is None or common_dtype(args[0], x) is args[0].dtype for x in args) else None
    elif name in ("masked_fill", "neg", "bitwise_not") or (name in FLOAT_FUNCTIONS and args[0].is_floating_point()):
        dtype = args[0].dtype
    return (broadcast(*(x.shape for x in tensors_in(args))), dtype) if dtype else None
