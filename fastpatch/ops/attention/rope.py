"""Rotary position embedding of queries and keys, after their RMS norms if they have them.

q and k are [batch, length, heads, head_size]. cos and sin are [batch or 1, length, rotated], with a value for each
rotated feature, and get no gradient. Features past `rotated` pass through.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import Gradients, define_op
from fastpatch.ops.core.launch_list import launch, new_empty
from fastpatch.ops.core.layout import aligned
from fastpatch.ops.core.library import kernels
from fastpatch.ops.norm.norm_kernel import ALONE, TO_INPUT, UNROUNDED, NormCall, norm_backward
from fastpatch.ops.norm.variants import Recipe, normalize

NO_NORM, EACH_HEAD, ALL_HEADS = range(3)  # the kernel's RopeNorm


def fits_kernel(head_size: int, rotated: int, span: int, heads: int, item_size: int) -> bool:
    """Whether the kernel takes this shape. `heads` counts those of q and k together."""
    if span == NO_NORM:
        return head_size <= 512 and head_size % 2 == rotated % 2 == 0
    # What one norm spans must fit in the registers of a warp, or of a block, as 16-byte packs.
    head_bytes = max(1 << (head_size * item_size - 1).bit_length(), 32)
    return (
        head_bytes <= 1024
        and head_size % 8 == rotated % 16 == 0
        and (span == EACH_HEAD or heads * head_bytes <= 24 * 1024)
    )


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """Both results are contiguous and of `dtype`."""
    return rope_op(q, k, cos, sin, None, None, dtype, interleaved, False, NO_NORM, 0.0, 0.0, False)


def with_norms(arguments: Sequence[Any], q_norm: NormCall, k_norm: NormCall) -> tuple[Any, ...] | None:
    """The arguments after q and k with which the op also does the work of their norms. None if it cannot.

    `arguments` are those of a call of the op. Of a tensor, this needs only its shape and dtype.
    """
    q, k, cos, sin, _, _, dtype, interleaved, transposed, span, *_ = arguments
    recipes = {(norm.eps, norm.offset, norm.rounding != UNROUNDED) for norm in (q_norm, k_norm)}
    if span or transposed or len(recipes) > 1 or not (q_norm.can_precede_a_step and k_norm.can_precede_a_step):
        return None
    weights, size = (q_norm.weight, k_norm.weight), q.shape[3]
    if {weight if weight is None else weight.dtype for weight in weights} not in ({None}, {q.dtype}):
        return None
    spans = {(q.shape[2] * size, k.shape[2] * size): ALL_HEADS, (size, size): EACH_HEAD}
    span = spans.get((q_norm.x.shape[-1], k_norm.x.shape[-1]))
    if not span or not fits_kernel(size, cos.shape[2], span, q.shape[2] + k.shape[2], q.dtype.itemsize):
        return None
    return cos, sin, *weights, dtype, interleaved, False, span, *recipes.pop()


def _as_norm_rows(x: Tensor, span: int) -> Tensor:
    return x.flatten(2) if span == ALL_HEADS else x


def _quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    if interleaved:
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def _reference(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, *settings: Any
) -> tuple[Tensor, Tensor]:
    dtype, interleaved, transposed, span, eps, offset, rounds = settings
    cos, sin, rotated = cos.unsqueeze(2), sin.unsqueeze(2), cos.shape[-1]

    def rotate(x: Tensor, weight: Tensor | None) -> Tensor:
        if span:
            recipe = Recipe(eps, offset, TO_INPUT if rounds else UNROUNDED)
            x = normalize(_as_norm_rows(x, span), weight, None, recipe).view(x.shape)
        whole = rotated == x.shape[-1]
        part = x if whole else x[..., :rotated]
        turned = -_quarter_turn(part * sin, interleaved) if transposed else _quarter_turn(part, interleaved) * sin
        part = part * cos + turned
        return (part if whole else torch.cat((part, x[..., rotated:]), -1)).to(dtype).contiguous()

    return rotate(q, q_weight), rotate(k, k_weight)


def _allocate(q: Tensor, k: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return new_empty(q, q.shape, others[4]), new_empty(k, k.shape, others[4])


def _as_tokens(x: Tensor) -> Tensor:
    if x.is_contiguous():
        return x
    batch, length, _, head_size = x.shape
    evenly_strided = batch == 1 or length == 1 or x.stride(0) == length * x.stride(1)
    return x if evenly_strided and x.stride()[2:] == (head_size, 1) else x.contiguous()


def _launch(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    *settings: Any,
    outputs: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    outputs = outputs or _allocate(q, k, cos, sin, q_weight, k_weight, *settings)
    dtype, _, _, span = settings[:4]
    if not cos.dtype == q.dtype == dtype:
        cos, sin = cos.float(), sin.float()
    operands = [_as_tokens(q), _as_tokens(k), cos.contiguous(), sin.contiguous(), q_weight, k_weight]
    if span:
        operands = [None if tensor is None else aligned(tensor) for tensor in operands]
    launch(kernels.rope, *operands, *outputs, *settings[1:])
    return outputs


def _gradient(
    saved: Sequence[Any], settings: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Gradients:
    *inputs, cos, sin, q_weight, k_weight = saved
    _, interleaved, transposed, span, eps, offset, _ = settings
    unrotated = rope_op(
        *grads, cos, sin, None, None, grads[0].dtype, interleaved, not transposed, NO_NORM, 0.0, 0.0, False
    )
    if not span:
        return *unrotated, None, None, None, None
    input_grads, weight_grads = [], []
    for x, grad, weight, trains in zip(inputs, unrotated, (q_weight, k_weight), needs[4:], strict=False):
        rows = _as_norm_rows(grad, span), _as_norm_rows(x, span)
        results = norm_backward(*rows, None, weight, None, eps, offset, False, ALONE, 0, trains)
        input_grads.append(results[0].reshape(x.shape))
        weight_grads.append(results[1] if trains else None)
    return *input_grads, None, None, *weight_grads


rope_op = define_op(
    "rope",
    "(Tensor q, Tensor k, Tensor cos, Tensor sin, Tensor? q_weight, Tensor? k_weight, ScalarType dtype, "
    "bool interleaved, bool transposed, int span, float eps, float offset, bool rounds) -> (Tensor, Tensor)",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    gradient=_gradient,
    # Without a norm the gradient needs only the tables.
    save=lambda inputs, outputs: inputs[:6] if inputs[9] else (None, None, *inputs[2:6]),
    is_listed=True,
)
