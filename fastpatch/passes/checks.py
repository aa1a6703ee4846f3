"""Compares the results of two passes, leaf by leaf, under the one rule for closeness."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.graphs import closeness
from fastpatch.passes.tree import Flat


def _all_leaves(ours: Flat, expected: Flat, passes: Callable[[int, Tensor, Tensor], bool]) -> bool:
    def is_right(at: int, x: Any, y: Any) -> bool:
        return passes(at, x, y) if isinstance(x, Tensor) and isinstance(y, Tensor) else type(x) is type(y) and x == y

    pairs = zip(ours.leaves, expected.leaves, strict=True)
    return ours.structure == expected.structure and all(is_right(at, *pair) for at, pair in enumerate(pairs))


def are_equal(ours: Flat, expected: Flat) -> bool:
    """Bit for bit."""
    return _all_leaves(ours, expected, lambda _, x, y: x.dtype is y.dtype and torch.equal(x, y))


def are_close(ours: Flat, eager: Flat, precision: torch.dtype, reference: Callable[[], Flat]) -> bool:
    """transformers drops a mask that hides nothing, but not in a capture, so a right graph may round otherwise."""
    exact = functools.cache(reference)
    return _all_leaves(ours, eager, lambda at, x, y: closeness.is_close(x, y, precision, lambda: exact().leaves[at]))


def are_same_gradients(ours: Sequence[Tensor], eager: Sequence[Tensor], precision: torch.dtype) -> bool:
    """For two runs of the same kernels, whose atomic adds may differ.

    Some gradients are all rounding, so each one's error is taken against its own size plus that of the average one.
    """
    errors, sizes = (
        torch.stack(torch._foreach_norm(x)).float() for x in (torch._foreach_sub(list(ours), list(eager)), list(eager))
    )
    floor = float(sizes.nan_to_num(0, 0).mean())
    # All in a few launches, and then one by one those that fail, which may hold infinities.
    found = enumerate((errors / (sizes + floor)).tolist())
    doubtful = [at for at, error in found if not closeness.is_within(error, 0, precision)]
    return all(closeness.is_within(closeness.error(ours[at], eager[at], floor), 0, precision) for at in doubtful)
