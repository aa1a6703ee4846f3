"""The one op behind every norm: its reference, its kernel calls and its gradient. Arguments arrive checked."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.activation.activations import ACTIVATIONS
from fastpatch.ops.axis.column_sums import COLUMNS_EACH
from fastpatch.ops.axis.reduction import reduce_into
from fastpatch.ops.core.dispatch import HALF_TYPES, Gradients, define_op, gradients_of
from fastpatch.ops.core.launch_list import launch, new_empty
from fastpatch.ops.core.layout import as_rows, contiguous, packed_or_none
from fastpatch.ops.core.library import kernels

TO_INPUT, TO_WEIGHT, UNROUNDED = range(3)  # the dtype that the normalised value takes before it meets the weight
ALONE, ADD_BEFORE, ADD_AFTER, GATE_BEFORE, GATE_AFTER = range(5)  # the kernels' NormFusion
OF_SUM = 5  # ADD_BEFORE, without the sum as an output
_HALF_MAX = torch.finfo(torch.float16).max
# For these, the backward kernel in residual.cu leaves far fewer partial sums of the weight's gradient to add up.
_WIDTHS_WITH_FEWER_SUMS = range(512, 1024 + 1, COLUMNS_EACH)
_SETTINGS = "float eps, float offset, int rounding, bool center, bool clamp, int fusion, int gate"
_ARGUMENTS = f"(Tensor x, Tensor? other, Tensor? weight, Tensor? bias, ScalarType dtype, {_SETTINGS})"


class NormCall(NamedTuple):
    """The arguments of the ops here, by name. Of a tensor, the properties need only its shape and dtype."""

    x: Any
    other: Any
    weight: Any
    bias: Any
    dtype: torch.dtype
    eps: float
    offset: float
    rounding: int
    center: bool
    clamp: bool
    fusion: int
    gate: int

    @property
    def can_follow_an_add(self) -> bool:
        """Whether `add_then_norm` can take its place."""
        return self.fusion == ALONE and not self.clamp and (self.dtype is self.x.dtype or not self.center)

    @property
    def can_precede_a_step(self) -> bool:
        """Whether a kernel can hand its result straight to an add or a rotation: an RMS norm that keeps the dtype."""
        return self.can_follow_an_add and self.dtype is self.x.dtype and not self.center and self.bias is None


def norm_reference(
    x: Tensor, other: Any, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype, *settings: Any
) -> Any:
    eps, offset, rounding, center, clamp, fusion, gate = settings
    if fusion in (ADD_BEFORE, OF_SUM):
        x = x + other
    if center and rounding == UNROUNDED and not offset and all(t is None or t.dtype == x.dtype for t in (weight, bias)):
        y = F.layer_norm(x, x.shape[-1:], weight, bias, eps).to(dtype)  # the same maths in one pass
        return (y, x) if fusion == ADD_BEFORE else y
    wide = torch.float64 if x.dtype == torch.float64 else torch.float32
    y = x.to(wide)
    if fusion == GATE_BEFORE:
        y = y * ACTIVATIONS[gate](other.to(wide))
    if center:
        y = y - y.mean(-1, keepdim=True)
    y = y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + eps)
    if rounding == TO_INPUT:
        y = y.to(x.dtype)
    if weight is not None:
        if rounding == TO_WEIGHT and weight.dtype in HALF_TYPES:
            y = y.to(weight.dtype)
        y = (weight.to(wide) + offset if offset else weight) * y
    if bias is not None:
        y = y + bias
    if fusion == GATE_AFTER:
        y = y * ACTIVATIONS[gate](other.to(wide))
    y = (y.clamp(-_HALF_MAX, _HALF_MAX) if clamp else y).to(dtype)
    if fusion == ADD_BEFORE:
        return y, x
    return other + y if fusion == ADD_AFTER else y


def _allocate(
    x: Tensor, other: Tensor | None, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype, *settings: Any
) -> Any:
    out = new_empty(x, x.shape, dtype)
    return (out, new_empty(x, x.shape)) if settings[-2] == ADD_BEFORE else out


def _launch(
    x: Tensor,
    other: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    *settings: Any,
    outputs: Any = None,
) -> Any:
    result = outputs or _allocate(x, other, weight, bias, dtype, *settings)
    outputs = (*result, None)[:2] if isinstance(result, tuple) else (result, None)
    other = None if other is None else as_rows(other)
    if settings[-2] == OF_SUM:
        settings = *settings[:-2], ADD_BEFORE, 0
    launch(kernels.norm, as_rows(x), other, contiguous(weight), contiguous(bias), *outputs, *settings)
    return result


def _backward_reference(
    grad: Tensor, x: Tensor, other: Any, weight: Tensor | None, bias: Tensor | None, *settings: Any
) -> list[Tensor]:
    eps, offset, center, fusion, gate, trains = settings
    adds = fusion == ADD_BEFORE
    forward = (grad.dtype, eps, offset, UNROUNDED, center, False, ALONE if adds else fusion, gate)
    grads = gradients_of(lambda *t: norm_reference(*t, *forward), [x, None if adds else other, weight, bias], grad)
    grads[0] = grads[0] + other if adds else grads[0]
    return [gradient for gradient in grads[: 4 if trains else 2] if gradient is not None]


def _empty_gradients(
    x: Tensor, other: Tensor | None, weight: Tensor | None, bias: Tensor | None, fusion: int, trains: bool
) -> list[Tensor | None]:
    wanted = [x, None if fusion == ADD_BEFORE else other, weight if trains else None, bias if trains else None]
    return [None if tensor is None else new_empty(tensor, tensor.shape) for tensor in wanted]


def _allocate_backward(
    grad: Tensor, x: Tensor, other: Tensor | None, weight: Tensor | None, bias: Tensor | None, *settings: Any
) -> list[Tensor]:
    *_, fusion, _, trains = settings
    return [t for t in _empty_gradients(x, other, weight, bias, fusion, trains) if t is not None]


def launch_residual_backward(tensors: Sequence[Any], grads: Sequence[Tensor | None], *settings: Any) -> None:
    """The kernel that residual.py describes. The last three `grads` are sums of columns."""
    x, partials = tensors[1] if tensors[0] is None else tensors[0], None
    if not (grads[2] is grads[3] is grads[4] is None):
        partials = new_empty(x, (kernels.residual_parts(x), 3, x.shape[-1]), torch.float32)
    launch(kernels.residual_backward, *map(packed_or_none, tensors), *grads, partials, *settings)


def _launch_backward(
    grad: Tensor, x: Tensor, other: Tensor | None, weight: Tensor | None, bias: Tensor | None, *settings: Any
) -> list[Tensor]:
    eps, offset, center, fusion, gate, trains = settings
    grads = _empty_gradients(x, other, weight, bias, fusion, trains)
    if trains and fusion in (ALONE, ADD_BEFORE) and x.shape[-1] in _WIDTHS_WITH_FEWER_SUMS:
        tensors = grad, other, None, x, None, weight
        launch_residual_backward(tensors, [grads[0], None, None, *grads[2:]], 0, 0, eps, offset, center)
        return [gradient for gradient in grads if gradient is not None]
    shape = (1, kernels.norm_partial_rows(grad, x, weight, fusion), x.shape[-1])
    partials = [None if total is None else new_empty(x, shape, torch.float32) for total in grads[2:]]
    other = None if other is None else as_rows(other)
    launch(
        kernels.norm_backward,
        grad.contiguous(),
        as_rows(x),
        other,
        contiguous(weight),
        *grads[:2],
        *partials,
        eps,
        offset,
        center,
        fusion,
        gate,
    )
    for total, partial in zip(grads[2:], partials, strict=True):
        if total is not None and partial is not None:
            reduce_into(total, partial, "sum")
    return [gradient for gradient in grads if gradient is not None]


def _gradient(
    saved: Sequence[Any], settings: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Gradients:
    x, other, weight, bias = saved
    dtype, eps, offset, rounding, center, clamp, fusion, gate = settings
    grad, trains = grads[0], needs[2] or needs[3]
    if clamp:
        unclamped = norm(x, other, weight, bias, dtype, eps, offset, rounding, center, False, fusion, gate)
        grad = grad.where(~unclamped.isinf(), 0)
    if fusion == OF_SUM:
        x, other = x + other, None
    adds_apart = center and fusion == ADD_BEFORE  # a layer norm's backward kernel takes no gradient of the sum
    other = grads[1] if fusion == ADD_BEFORE and not center else other
    kernel_fusion = ALONE if adds_apart or fusion in (ADD_AFTER, OF_SUM) else fusion
    results = iter(norm_backward(grad, x, other, weight, bias, eps, offset, center, kernel_fusion, gate, trains))
    grad_x = next(results) + grads[1] if adds_apart else next(results)
    gated = fusion in (GATE_BEFORE, GATE_AFTER)
    grad_other = next(results) if gated else {ADD_BEFORE: grad_x, OF_SUM: grad_x, ADD_AFTER: grad}.get(fusion)
    return grad_x, grad_other, *(next(results) if trains and t is not None else None for t in (weight, bias))


_FORWARD: dict[str, Any] = {
    "reference": norm_reference,
    "launch": _launch,
    "allocate": _allocate,
    "gradient": _gradient,
}
_FORWARD["is_listed"] = True

# `other` has the shape and dtype of `x`. add_then_norm also returns the sum. No gradient needs an addend saved.
norm = define_op("norm", f"{_ARGUMENTS} -> Tensor", **_FORWARD)
norm_then_add = define_op(
    "norm_then_add", f"{_ARGUMENTS} -> Tensor", **_FORWARD, save=lambda tensors, out: (tensors[0], None, *tensors[2:4])
)
add_then_norm = define_op(
    "add_then_norm", f"{_ARGUMENTS} -> (Tensor, Tensor)", **_FORWARD, save=lambda t, out: (out[1], None, *t[2:4])
)
norm_backward = define_op(
    "norm_backward",
    "(Tensor grad, Tensor x, Tensor? other, Tensor? weight, Tensor? bias, "
    "float eps, float offset, bool center, int fusion, int gate, bool trains) -> Tensor[]",
    reference=_backward_reference,
    launch=_launch_backward,
    allocate=_allocate_backward,
)
