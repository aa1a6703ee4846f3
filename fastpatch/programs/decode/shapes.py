"""The operators that can be traced without running, and the layouts of their results.

Each rule allocates an operator's results. It gives None for a call that torch might refuse, which then runs at once.
torch's meta kernels would know every operator, but they import sympy, which takes longer than all the rest.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.attention.decode import decode_attention
from fastpatch.ops.attention.rope import rope_op
from fastpatch.ops.core.dispatch import FLOAT_TYPES
from fastpatch.ops.linear.experts import expert_product
from fastpatch.ops.linear.packed_linear import packed_product
from fastpatch.ops.linear.row_adapters import adapt
from fastpatch.ops.norm.norm_kernel import add_then_norm, norm, norm_then_add
from fastpatch.ops.recurrent.convolution import convolution_step
from fastpatch.ops.recurrent.delta_rule import delta_rule
from fastpatch.ops.recurrent.state_space import state_space
from fastpatch.programs.decode.attention import attention
from fastpatch.programs.decode.pointwise_shapes import broadcast, common_dtype, is_row_major

aten = torch.ops.aten
_OURS = (norm, norm_then_add, add_then_norm, gated_activation, rope_op, attention, decode_attention, expert_product)
_RECURRENT = (convolution_step, delta_rule, state_space)


def _product(a: Tensor, b: Tensor, rank: int) -> Tensor | None:
    fits = a.dim() == b.dim() == rank and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]
    return a.new_empty(*a.shape[:-1], b.shape[-1]) if fits and a.dtype is b.dtype and a.dtype in FLOAT_TYPES else None


def _biased_product(bias: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    return _product(a, b, 2) if (bias.shape, bias.dtype) == (b.shape[1:], b.dtype) else None


def _activation(x: Tensor, approximate: str = "none") -> Tensor | None:
    return x.new_empty(x.shape) if x.dtype in FLOAT_TYPES and x.dim() and is_row_major(x) else None


def _has_rows(x: Tensor, axis: int) -> bool:
    return x.dtype in FLOAT_TYPES and x.dim() > 1 and axis in (-1, x.dim() - 1) and x.is_contiguous()


def _softmax(x: Tensor, axis: int, widens: bool) -> Tensor | None:
    return x.new_empty(x.shape, dtype=torch.float32 if widens else x.dtype) if _has_rows(x, axis) else None


def _reduction(x: Tensor, axes: list[int] | None = None, keeps: bool = False) -> Tensor | None:
    return x.new_empty(*x.shape[:-1], *[1] * keeps) if axes and len(axes) == 1 and _has_rows(x, axes[0]) else None


def _with_indices(values: Tensor | None) -> tuple[Tensor, Tensor] | None:
    return None if values is None else (values, values.new_empty(values.shape, dtype=torch.int64))


def _top(x: Tensor, count: int, axis: int = -1, *_: bool) -> tuple[Tensor, Tensor] | None:
    return _with_indices(x.new_empty(*x.shape[:-1], count) if _has_rows(x, axis) and 0 < count <= x.shape[-1] else None)


def _indexes_rows(x: Tensor, axis: int, index: Tensor) -> bool:
    return _has_rows(x, axis) and (index.shape[:-1], index.dtype) == (x.shape[:-1], torch.int64)


def _scatter(x: Tensor, axis: int, index: Tensor, value: Any) -> Tensor | None:
    return x.new_empty(x.shape) if _indexes_rows(x, axis, index) and type(value) in (int, float) else None


def _is_dense_matrix(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dim() == 2 and (x.is_contiguous() or x.t().is_contiguous())


def _cast_of_matrix(x: Tensor, dtype: Any = None, device: Any = None, layout: Any = None, **options: Any) -> Any:
    """A weight of 8 bits, or a transposed one, is no operand of a pointwise program."""
    keeps_place = device in (None, x.device) and layout in (None, torch.strided) and not options.get("pin_memory")
    if not (keeps_place and options.get("memory_format") in (None, torch.preserve_format) and _is_dense_matrix(x)):
        return None
    return x.new_empty_strided(x.shape, x.stride(), dtype=dtype) if dtype in FLOAT_TYPES else None


def _scaled_matrix(x: Any, scales: Any) -> Tensor | None:
    if not (_is_dense_matrix(x) and isinstance(scales, Tensor) and common_dtype(x, scales) is x.dtype):
        return None
    return x.new_empty_strided(x.shape, x.stride()) if broadcast(x.shape, scales.shape) == x.shape else None


_RULES: dict[Any, Callable[..., Any]] = {
    **{op: vars(op)["allocate"] for op in (*_OURS, *_RECURRENT, adapt, packed_product)},
    aten.mm.default: lambda a, b: _product(a, b, 2),
    aten.bmm.default: lambda a, b: _product(a, b, 3),
    aten.addmm.default: _biased_product,
    aten.relu.default: _activation,
    aten.gelu.default: _activation,
    aten._softmax.default: _softmax,
    aten.sum.dim_IntList: _reduction,
    aten.amax.default: _reduction,
    aten.max.dim: lambda x, axis, keeps=False: _with_indices(_reduction(x, [axis], keeps)),
    aten.topk.default: _top,
    aten.gather.default: lambda x, axis, index: x.new_empty(index.shape) if _indexes_rows(x, axis, index) else None,
    aten.scatter.value: _scatter,
    aten.all.default: lambda x: x.new_empty(()) if x.dtype is torch.bool else None,  # Mask code asks, and never reads.
    aten._to_copy.default: _cast_of_matrix,
    aten.mul.Tensor: _scaled_matrix,
}


def allocate_results(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Unwritten tensors like those that the call returns, or None. Its operands share a device, and none is empty."""
    if func not in _RULES or (kwargs and func not in (aten._to_copy.default, aten.gelu.default)):
        return None
    try:
        return _RULES[func](*args, **kwargs)
    except ValueError:  # The shapes do not broadcast, which torch will say.
        return None
