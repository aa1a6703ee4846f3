"""What joins a sublayer to the residual stream in training: residual + dropout(update + update_bias), and its norm.

The sum has the residual's dtype, and each other tensor may have its own. `update_bias` is the bias of the linear layer
that has made the update, which is added here because its gradient then comes with the same launch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpatch.ops.axis.column_sums import COLUMNS_EACH
from fastpatch.ops.core.dispatch import FLOAT_TYPES, Gradients, define_op, gradients_of
from fastpatch.ops.core.launch_list import launch, new_empty
from fastpatch.ops.core.layout import packed_or_none
from fastpatch.ops.core.library import kernels
from fastpatch.ops.core.precision import widened
from fastpatch.ops.dropout.masks import factors
from fastpatch.ops.norm.norm_kernel import ALONE, UNROUNDED, launch_residual_backward, norm_reference

WIDTHS = range(COLUMNS_EACH, 4096 + 1, COLUMNS_EACH)  # that the kernels take
_ARGUMENTS = (
    "(Tensor residual, Tensor? update, Tensor? update_bias, Tensor? seed, Tensor? weight, Tensor? bias, "
    "ScalarType? update_dtype, ScalarType? dtype, ScalarType? rounded_dtype, "
    "int site, int dropped_levels, float eps, float offset, bool center, int rounding)"
)


class ResidualCall(NamedTuple):
    """The arguments of the ops here, by name."""

    residual: Any
    update: Any = None
    update_bias: Any = None
    seed: Any = None
    weight: Any = None
    bias: Any = None
    update_dtype: torch.dtype | None = None  # Its gradient needs this, and the update itself is not saved.
    dtype: torch.dtype | None = None  # of the norm's result, if there is a norm
    rounded_dtype: torch.dtype | None = None  # a half type, in which that result is given once more
    site: int = 0
    dropped_levels: int = 0
    eps: float = 0.0
    offset: float = 0.0
    center: bool = False
    rounding: int = UNROUNDED


def _limit(x: Tensor, *_: Any) -> str | None:
    return None if x.shape[-1] in WIDTHS else f"a width of {x.shape[-1]}"


def _reference(*args: Any) -> Any:
    call = ResidualCall(*args)
    total = call.residual.clone()
    if call.update is not None:
        update = widened(call.update) if call.update_bias is None else widened(call.update) + call.update_bias
        if call.seed is not None:
            update = update * factors(call.seed, call.site, call.dropped_levels, update.shape)
        total = (call.residual + update).to(call.residual.dtype)
    if call.dtype is None:
        return total
    settings = call.dtype, call.eps, call.offset, call.rounding, call.center, False, ALONE, 0
    normed = norm_reference(total, None, call.weight, call.bias, *settings)
    return (normed, total) if call.rounded_dtype is None else (normed, total, normed.to(call.rounded_dtype))


def _allocate(residual: Tensor, *args: Any) -> Any:
    shape, dtype, rounded_dtype = residual.shape, args[6], args[7]
    total = new_empty(residual, shape)
    if dtype is None:
        return total
    normed = new_empty(residual, shape, dtype)
    return (normed, total) if rounded_dtype is None else (normed, total, new_empty(residual, shape, rounded_dtype))


def _launch(*args: Any) -> Any:
    results = _allocate(*args)
    outputs = (*results, None)[:3] if type(results) is tuple else (None, results, None)
    launch(kernels.residual, *map(packed_or_none, args[:6]), *outputs, *args[9:])
    return results


def _backward_reference(*args: Any) -> list[Tensor]:
    grad, grad_total, grad_rounded, total, seed, weight, update_bias, bias, update_dtype, trains_weight = args[:10]
    site, dropped_levels, eps, offset, center = args[10:]
    grad, grad_weight, grad_bias = widened(grad), None, None
    if total is not None:
        settings = grad.dtype, eps, offset, UNROUNDED, center, False, ALONE, 0
        grad, _, grad_weight, grad_bias = gradients_of(
            lambda *tensors: norm_reference(*tensors, *settings),
            [widened(total), None, weight, bias],
            grad if grad_rounded is None else grad + grad_rounded,
        )
        grad = grad if grad_total is None else grad + grad_total
    dropped = grad if seed is None else grad * factors(seed, site, dropped_levels, grad.shape)
    grads = (
        None if total is None else grad.to(total.dtype),
        None if update_dtype is None else dropped.to(update_dtype),
        None if update_bias is None else dropped.sum_to_size(update_bias.shape).to(update_bias.dtype),
        grad_weight if trains_weight else None,
        grad_bias,
    )
    return [x for x in grads if x is not None]


def _empty_gradients(grad: Tensor, *args: Any) -> list[Tensor | None]:
    total, _, weight, update_bias, bias, update_dtype, trains_weight = args[2:9]
    return [
        None if total is None else new_empty(total, grad.shape),
        None if update_dtype is None else new_empty(grad, grad.shape, update_dtype),
        *[None if x is None else new_empty(x, x.shape) for x in (update_bias, weight if trains_weight else None, bias)],
    ]


def _launch_backward(*args: Any) -> list[Tensor]:
    grads = _empty_gradients(*args)
    tensors = (None, args[0], *args[2:6]) if args[3] is None else args[:6]  # Without a norm, `grad` is the sum's.
    launch_residual_backward(tensors, grads, *args[10:])
    return [x for x in grads if x is not None]


def _save(args: Sequence[Any], results: Any) -> Sequence[Tensor | None]:
    return None if args[7] is None else results[1], *args[2:6]


def _gradient(
    saved: Sequence[Any], settings: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Gradients:
    total, update_bias, seed, weight, bias = saved
    has_norm, update_dtype = total is not None, settings[0]
    is_shared = seed is None and update_dtype is (total if has_norm else grads[0]).dtype  # with the residual
    wanted = has_norm, needs[1] and not is_shared, needs[2], False, needs[4], needs[5]
    results: Any = ()
    if any(wanted):
        tensors = total, seed, weight, update_bias if needs[2] else None, bias if needs[5] else None
        incoming = (*grads, None, None)[:3]
        results = iter(backward(*incoming, *tensors, update_dtype if wanted[1] else None, needs[4], *settings[3:8]))
    found = [next(results) if is_wanted else None for is_wanted in wanted]
    if not has_norm:
        found[0] = grads[0]
    if is_shared and needs[1]:
        found[1] = found[0]
    return found


_SHARED: dict[str, Any] = {"dtypes": FLOAT_TYPES | {torch.int64}, "limit": _limit}
_FORWARD: dict[str, Any] = {"reference": _reference, "launch": _launch, "allocate": _allocate, "gradient": _gradient}
_FORWARD |= _SHARED | {"save": _save, "is_listed": True}

# These give the sum; the norm's result and the sum; and those two and the rounded result.
residual_add = define_op("residual_add", f"{_ARGUMENTS} -> Tensor", **_FORWARD)
residual_norm = define_op("residual_norm", f"{_ARGUMENTS} -> (Tensor, Tensor)", **_FORWARD)
residual_norm_and_cast = define_op("residual_norm_and_cast", f"{_ARGUMENTS} -> (Tensor, Tensor, Tensor)", **_FORWARD)
# It takes the gradients of those results, and the sum if there was a norm. It gives the gradients of the residual (if
# there was a norm), the update (if it has a dtype), update_bias, the weight (if it trains) and the bias.
backward = define_op(
    "residual_backward",
    "(Tensor grad, Tensor? grad_total, Tensor? grad_rounded, Tensor? total, Tensor? seed, Tensor? weight, "
    "Tensor? update_bias, Tensor? bias, ScalarType? update_dtype, bool trains_weight, "
    "int site, int dropped_levels, float eps, float offset, bool center) -> Tensor[]",
    reference=_backward_reference,
    launch=_launch_backward,
    allocate=lambda *args: [x for x in _empty_gradients(*args) if x is not None],
    **_SHARED,
)
