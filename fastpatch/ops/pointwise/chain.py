"""A chain of steps on each row of a tensor, in one launch and in fp32. It has no gradient.

`steps` is a string of the words below. They take the operands in order, each of which is broadcast to the shape of `x`,
and repeated along its rows if it is narrower. So a gated residual, and then a norm with a scale and a shift from a
conditioning vector, is "multiply add keep layer_norm scale add".

    add, multiply          x + operand, x * operand
    scale                  x * (1 + operand)
    layer_norm, rms_norm   without a weight; a chain has at most one
    rotate                 turns each pair of neighbours by two operands, with a cosine and a sine for each feature
    rotate_pairs           the same, with the cosine of a pair's first feature and the sine of its second
    keep                   rounds to `kept_dtype`, and gives that as a second result; a chain has at most one

The results are dense, with their axes in the order that those of `x` have in memory.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.core.dispatch import define_op
from fastpatch.ops.core.launch_list import launch, new_empty
from fastpatch.ops.core.layout import axis_order, has_aligned_rows
from fastpatch.ops.core.library import kernels

MOST_OPERANDS, MOST_AXES = 6, 4
WIDTHS = range(8, 8192 + 1, 8)  # that the kernel takes
_STEPS = "end", "add", "multiply", "scale", "layer_norm", "rms_norm", "rotate", "rotate_pairs", "keep"  # ChainStep
_STEP_BITS, _MOST_ROWS = 4, 2**31


def _limit(x: Tensor, *others: Any) -> str | None:
    tensors = x, *(operand for operand in others[:MOST_OPERANDS] if operand is not None)
    fits = all(t.dim() <= MOST_AXES and t.shape[-1] in WIDTHS for t in tensors) and x.shape[:-1].numel() < _MOST_ROWS
    return None if fits else f"a shape of {tuple(x.shape)}"


def _reference(x: Tensor, *others: Any) -> list[Tensor]:
    steps, eps = others[MOST_OPERANDS:-2]
    wide, width, results = torch.promote_types(x.dtype, torch.float32), x.shape[-1], _allocate(x, *others, empty=_empty)
    operands = (t.to(wide).tile(width // t.shape[-1]) for t in others[:MOST_OPERANDS])
    x = x.to(wide)
    for step in steps.split():
        if step == "add":
            x = x + next(operands)
        elif step in ("multiply", "scale"):
            x = x * (next(operands) + (step == "scale"))
        elif step in ("layer_norm", "rms_norm"):
            x = getattr(F, step)(x, (width,), eps=eps)
        elif step == "keep":
            x = results[1].copy_(x).to(wide)
        else:
            cos, sin, first, second, by_pair = (
                next(operands),
                next(operands),
                x[..., ::2],
                x[..., 1::2],
                step != "rotate",
            )
            even = first * cos[..., ::2] - second * sin[..., int(by_pair) :: 2]
            odd = second * cos[..., int(not by_pair) :: 2] + first * sin[..., 1::2]
            x = torch.stack((even, odd), -1).flatten(-2)
    results[0].copy_(x)
    return results


def _empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """No launch list takes it for memory that only our kernels write."""
    return like.new_empty(shape, dtype=dtype)


def _allocate(x: Tensor, *others: Any, empty: Callable[..., Tensor] = new_empty) -> list[Tensor]:
    dtypes = filter(None, others[-2:])
    if x.is_contiguous():
        return [empty(x, x.shape, dtype) for dtype in dtypes]
    order = axis_order(x.stride())
    shape, back = [x.shape[axis] for axis in order], [order.index(axis) for axis in range(x.dim())]
    return [empty(x, shape, dtype).permute(back) for dtype in dtypes]


@functools.cache
def _encoded(steps: str) -> int:
    return sum(_STEPS.index(step) << _STEP_BITS * place for place, step in enumerate(steps.split()))


def _launch(*args: Any) -> list[Tensor]:
    *tensors, steps, eps, _, _ = args
    results = _allocate(*args)
    tensors = [
        t if t is None or has_aligned_rows(t) else t.clone(memory_format=torch.contiguous_format) for t in tensors
    ]
    launch(kernels.chain, *tensors, *[*results, None][:2], _encoded(steps), eps)
    return results


chain = define_op(
    "chain",
    "(Tensor x, Tensor? a, Tensor? b, Tensor? c, Tensor? d, Tensor? e, Tensor? f, "
    "str steps, float eps, ScalarType dtype, ScalarType? kept_dtype) -> Tensor[]",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    limit=_limit,
    falls_back_by_design=lambda *_: True,
    is_listed=True,
)
