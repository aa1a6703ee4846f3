"""Compares the result of a replayed pass with an eager one's.

transformers drops a mask that hides nothing, but not during a capture. So a right graph may run another attention
kernel than the eager call, and round otherwise. Where the bits differ, the bound is what rounding does to this model.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.graphs.failures import NotNow
from fastpatch.graphs.trust import agree
from fastpatch.passes.tree import Flat

_TIMES_THE_ROUNDING, _LARGEST_ERROR = 4, 0.1


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _is_same(ours: Any, expected: Any) -> bool:
    if not (isinstance(ours, Tensor) and isinstance(expected, Tensor)):
        return type(ours) is type(expected) and ours == expected
    if (ours.shape, ours.dtype, ours.device) != (expected.shape, expected.dtype, expected.device):
        return False
    return torch.equal(ours, expected) or (_is_float(ours) and agree(*torch.atleast_1d(ours, expected)))


def are_same(ours: Flat, expected: Flat) -> bool:
    """Equal bits in half types, and a few roundings in fp32."""
    return ours.structure == expected.structure and all(map(_is_same, ours.leaves, expected.leaves))


def _error(ours: Tensor, expected: Tensor, floor: float = 1e-30) -> float:
    """Relative. It is NaN or inf unless both have their infinities in the same places."""
    difference, size = (ours.float() - expected).where(ours != expected, 0), expected.float().nan_to_num(0, 0, 0)
    return float(difference.norm() / (size.norm() + floor))


def _is_close(ours: Any, expected: Any, rounding: float) -> bool:
    if not (_is_float(ours) and _is_float(expected) and (ours.shape, ours.dtype) == (expected.shape, expected.dtype)):
        return False
    return _error(ours, expected) <= min(
        _TIMES_THE_ROUNDING * rounding + 2 * torch.finfo(ours.dtype).eps, _LARGEST_ERROR
    )


def rounding_between(exact: Flat, eager: Flat) -> float:
    """The most that exact sums change in a result."""
    pairs = zip(exact.leaves, eager.leaves, strict=True)
    return max((_error(*pair) for pair in pairs if _is_float(pair[1])), default=0)


def are_close(replayed: Flat, eager: Flat, rounding: float) -> bool:
    pairs = zip(replayed.leaves, eager.leaves, strict=True)
    return replayed.structure == eager.structure and all(_is_same(*x) or _is_close(*x, rounding) for x in pairs)


def require_same_gradients(replayed: Sequence[Tensor | None], eager: Sequence[Tensor | None]) -> None:
    """Shows a kernel that was not captured. It is loose, as atomic adds vary and some gradients are all rounding."""
    pairs: list[Any] = [pair for pair in zip(replayed, eager, strict=True) if pair[0] is not pair[1]]
    if pairs and (any(x is None for pair in pairs for x in pair) or not _are_alike(*zip(*pairs, strict=True))):
        raise NotNow("a replayed backward pass differs from an eager one")


def _are_alike(ours: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """All in a few launches, and then one by one those that fail, which may hold infinities."""
    errors, sizes = (
        torch.stack(torch._foreach_norm(x)).float()
        for x in (torch._foreach_sub(list(ours), list(expected)), list(expected))
    )
    floor = float(sizes.nan_to_num(0, 0).mean()) / 100 + 1e-30
    doubtful = (errors <= _LARGEST_ERROR * (sizes.nan_to_num(0, 0) + floor)).logical_not().nonzero().flatten()
    return all(_error(ours[at], expected[at], floor) <= _LARGEST_ERROR for at in doubtful.tolist())
