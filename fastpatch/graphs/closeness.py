"""The one rule for closeness, by which `verify` and every check of a graph judge a result.

Against a more precise reference, our relative L2 error may be 1.25 times stock's, plus two eps of the precision.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fastpatch.compat import formats
from fastpatch.ops.core.operands import on_host_if_small

# A single run in fp32 varies by many eps with the order of its sums. This is far less than one eps of a half type.
_FP32_NOISE = 2e-5


def allowed_error(stock_error: float, precision: torch.dtype) -> float:
    return 1.25 * stock_error + 2 * torch.finfo(precision).eps


def coarsest(*dtypes: torch.dtype | None) -> torch.dtype:
    """The precision of a computation that uses all of these."""
    floats = (dtype for dtype in dtypes if dtype is not None and dtype.is_floating_point and dtype.itemsize > 1)
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


def precision_of(model: nn.Module) -> torch.dtype:
    """The coarsest dtype in which the model computes, under the autocast of the moment."""
    weights = list(model.parameters())
    casts = map(torch.get_autocast_dtype, filter(torch.is_autocast_enabled, {x.device.type for x in weights}))
    compute_dtypes = (known.compute_dtype(layer) for layer, known in formats.layers_of(model))
    return coarsest(*{x.dtype for x in weights}, *casts, *compute_dtypes)


def _errors(ours: Tensor, reference: Tensor, axis: int | None, floor: float = 0.0) -> Tensor:
    """Relative L2 errors along an axis. They are NaN or inf unless both have their infinities in the same places.

    Some models rule a token out with a huge logit, which would hide any error beside it. So a value on which both
    agree counts as no larger than the largest on which they differ.
    """
    wide = torch.promote_types(reference.dtype, torch.float32)
    ours, reference = ours.to(wide), reference.to(wide)
    differs, sizes = ours != reference, reference.abs()
    largest = torch.maximum(sizes, ours.abs()).where(differs, 0).amax(() if axis is None else axis, keepdim=True)
    size = torch.linalg.vector_norm(sizes.minimum(largest), dim=axis)
    difference = torch.linalg.vector_norm((ours - reference).where(differs, 0), dim=axis)
    return difference / (size + floor + torch.finfo(wide).tiny)


def error(ours: Tensor, reference: Tensor, floor: float = 0.0) -> float:
    """The relative L2 error. `floor` is added to the reference's norm."""
    ours, reference = on_host_if_small(ours, reference)
    return 0.0 if torch.equal(ours, reference) else float(_errors(ours, reference, None, floor))


def _are_alike(ours: Tensor, stock: Tensor) -> bool:
    return (ours.shape, ours.dtype, ours.device) == (stock.shape, stock.dtype, stock.device)


def is_same(ours: Tensor, expected: Tensor) -> bool:
    """For two runs with the same sums: equal bits in half types, and in fp32 no more than noise in any row."""
    if not _are_alike(ours, expected):
        return False
    ours, expected = on_host_if_small(ours, expected)
    if torch.equal(ours, expected):
        return True
    return ours.is_floating_point() and bool((_errors(ours[None], expected[None], -1) <= _FP32_NOISE).all())


def is_within(found: float, stock_error: float, precision: torch.dtype) -> bool:
    """Whether one run's error meets the rule."""
    return found <= max(allowed_error(stock_error, precision), _FP32_NOISE)


def is_close(ours: Tensor, stock: Tensor, precision: torch.dtype, reference: Callable[[], Tensor]) -> bool:
    """Whether our result meets the rule. One that is within two eps of stock's does so whatever the reference is."""
    if not _are_alike(ours, stock):
        return False
    if not ours.is_floating_point():
        return torch.equal(ours, stock)
    precision = coarsest(precision, ours.dtype)
    if is_within(error(ours, stock), 0.0, precision):
        return True
    exact = reference()
    return is_within(error(ours, exact), error(stock, exact), precision)
