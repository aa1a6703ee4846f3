"""LoRA's two thin products, with its dropout and in both directions, for up to three layers that read the same rows.

A layer's adapter has `down` as [rank, inputs] and `up` as [outputs, rank], and adds `scale * up(down(dropout(x)))`.
All adapters of a call have one rank and one float type. The products run in the dtype of `x`, and sum in fp32.

`project_down` gives `hidden`, which has each adapter's scaled values side by side, and `matrices`, which has each
`down` and then each transposed `up` side by side, in the dtype of `x`. Both pad the rank with zeros to RANK_STEP.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.core.dispatch import FLOAT_TYPES, HALF_TYPES, define_op
from fastpatch.ops.core.launch_list import launch, new_empty
from fastpatch.ops.core.layout import packed, packed_or_none
from fastpatch.ops.core.library import has_tensor_cores, kernels
from fastpatch.ops.dropout.dropout import dropout
from fastpatch.ops.linear.linear import MOST_WEIGHTS

RANK_STEP = 16
_MOST_RANK = 128  # The kernels read the rows again for each RANK_STEP, so cuBLAS is faster past this.
_MOST_ROWS = 2**30
_DROPOUT = "int site0, int site1, int site2, int dropped_levels, float scale"


def filled(values: Sequence[Any], filler: Any = None) -> list[Any]:
    """One value for each layer that an op can take."""
    return [*values, *[filler] * (MOST_WEIGHTS - len(values))]


def _present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [x for x in tensors if x is not None]


def _limit(rows: Sequence[Tensor], widths: Sequence[int], rank: int) -> str | None:
    x = rows[0]
    takes_rows = x.dtype in HALF_TYPES and has_tensor_cores(x.get_device()) and x.numel() < _MOST_ROWS * x.shape[-1]
    return None if takes_rows and rank <= _MOST_RANK and not any(width % 8 for width in widths) else "such adapters"


def _dropped(x: Tensor, seed: Tensor | None, site: int, dropped_levels: int) -> Tensor:
    return x if seed is None else dropout(x, seed, site, dropped_levels)


def _down_reference(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    """Here and below, the `others` are three downs, three ups, the seed, three sites, the rate and the scale."""
    downs, ups, (seed, *sites, dropped_levels, scale) = _present(others[:3]), _present(others[3:6]), others[6:]
    matrices = torch.cat([*downs, *(up.T for up in ups)], 1).to(x.dtype)
    matrices = F.pad(matrices, (0, 0, 0, -len(matrices) % RANK_STEP))
    pairs = zip(matrices.split(x.shape[-1], 1), sites[: len(downs)], strict=False)
    hidden = [F.linear(_dropped(x, seed, site, dropped_levels), down) for down, site in pairs]
    return torch.cat(hidden, -1) * scale, matrices


def _allocate_down(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    ups = _present(others[3:6])
    rank = ups[0].shape[1] + -ups[0].shape[1] % RANK_STEP
    width = sum(x.shape[-1] + up.shape[0] for up in ups)
    return new_empty(x, (*x.shape[:-1], len(ups) * rank)), new_empty(x, (rank, width))


def _launch_down(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    results, weights = (
        _allocate_down(x, *others),
        [*map(packed_or_none, others[:6])],
    )
    launch(kernels.adapters_down, packed(x), *weights, *results, *others[6:])
    return results


project_down = define_op(
    "adapters_down",
    "(Tensor x, Tensor down0, Tensor? down1, Tensor? down2, Tensor up0, Tensor? up1, Tensor? up2, Tensor? seed, "
    f"{_DROPOUT}) -> (Tensor, Tensor)",
    reference=_down_reference,
    launch=_launch_down,
    allocate=_allocate_down,
    dtypes=FLOAT_TYPES | {torch.int64},
    limit=lambda x, *others: _limit([x], [x.shape[-1], *map(len, _present(others[3:6]))], len(others[0])),
    falls_back_by_design=lambda *_: True,
    is_listed=True,
)


def _ups_of(matrices: Tensor, results: Sequence[Tensor]) -> Sequence[Tensor]:
    widths = [x.shape[-1] for x in results]
    return matrices[:, -sum(widths) :].split(widths, 1)


def _up_reference(*operands: Any) -> list[Tensor]:
    """Here and below, the `operands` are three results of the layers' own weights, `hidden` and `matrices`."""
    results, (hidden, matrices) = _present(operands[:3]), operands[3:]
    parts = zip(results, hidden.chunk(len(results), -1), _ups_of(matrices, results), strict=True)
    return [result + part @ up for result, part, up in parts]


def _allocate_up(*operands: Any) -> list[Tensor]:
    return [new_empty(x, x.shape) for x in _present(operands[:3])]


def _launch_up(*operands: Any) -> list[Tensor]:
    sums = _allocate_up(*operands)
    launch(kernels.adapters_up, *map(packed_or_none, operands), *filled(sums))
    return sums


def _up_limit(*operands: Any) -> str | None:
    results, matrices = _present(operands[:3]), operands[4]
    widths = [x.shape[-1] for x in results]
    return _limit(results, [*widths, matrices.shape[1]], len(matrices))


add_updates = define_op(
    "adapters_up",
    "(Tensor result0, Tensor? result1, Tensor? result2, Tensor hidden, Tensor matrices) -> Tensor[]",
    reference=_up_reference,
    launch=_launch_up,
    allocate=_allocate_up,
    limit=_up_limit,
    falls_back_by_design=lambda *_: True,
    is_listed=True,
)


def _backward_reference(x: Tensor, hidden: Tensor, matrices: Tensor, grad_x: Tensor | None, *others: Any) -> Any:
    """The `others` are the gradients of three results, the seed, three sites, the rate, the scale, rank and dtype."""
    grads, (seed, *sites, dropped_levels, scale, rank, dtype) = _present(others[:3]), others[3:]
    rows, grad_downs, grad_ups = x.reshape(-1, x.shape[-1]), [], []
    parts = hidden.chunk(len(grads), -1), matrices.split(x.shape[-1], 1), _ups_of(matrices, grads), sites
    for grad, part, down, up, site in zip(grads, *parts, strict=False):
        grad_rows = grad.reshape(len(rows), -1)
        grad_hidden = F.linear(grad_rows, up) * scale
        grad_downs.append((grad_hidden[:, :rank].T @ _dropped(rows, seed, site, dropped_levels)).to(dtype))
        grad_ups.append((grad_rows.T @ part.reshape(len(rows), -1)[:, :rank]).to(dtype))
        if grad_x is not None:
            grad_x = grad_x + _dropped(grad_hidden @ down, seed, site, dropped_levels).view(x.shape)
    return [*grad_downs, *grad_ups, *_present([grad_x])]


def _allocate_backward(x: Tensor, hidden: Tensor, matrices: Tensor, grad_x: Tensor | None, *others: Any) -> Any:
    grads, (rank, dtype) = _present(others[:3]), others[-2:]
    shapes = [*[(rank, x.shape[-1])] * len(grads), *[(grad.shape[-1], rank) for grad in grads]]
    return [new_empty(x, shape, dtype) for shape in shapes] + ([] if grad_x is None else [new_empty(x, x.shape)])


def _launch_backward(x: Tensor, hidden: Tensor, matrices: Tensor, grad_x: Tensor | None, *others: Any) -> Any:
    results = _allocate_backward(x, hidden, matrices, grad_x, *others)
    count, grad_hidden = len(results) // 2, new_empty(hidden, hidden.shape)
    operands = map(packed_or_none, (x, hidden, matrices, grad_x, *others[:3]))
    targets = *filled(results[:count]), *filled(results[count : 2 * count]), None if grad_x is None else results[-1]
    launch(kernels.adapters_backward, *operands, grad_hidden, *targets, *others[3:-2])
    return results


# Gives the gradient of each `down` and then of each `up`. With `grad_x`, it also gives that plus the adapters' share.
backward = define_op(
    "adapters_backward",
    "(Tensor x, Tensor hidden, Tensor matrices, Tensor? grad_x, Tensor grad0, Tensor? grad1, Tensor? grad2, "
    f"Tensor? seed, {_DROPOUT}, int rank, ScalarType dtype) -> Tensor[]",
    reference=_backward_reference,
    launch=_launch_backward,
    allocate=_allocate_backward,
    dtypes=FLOAT_TYPES | {torch.int64},
    limit=lambda x, *others: _limit([x], [y.shape[-1] for y in _present((x, *others[3:6]))], others[-2]),
    falls_back_by_design=lambda *_: True,
)
