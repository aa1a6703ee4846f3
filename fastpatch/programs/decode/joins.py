"""Code that expands a latent cache allocates its keys, and copies their parts into them. That is traced as one node.

Any other allocation launches what was traced before it, which here would be the very expansion that a pattern avoids.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.core.operands import storage_of
from fastpatch.programs.decode.plan import Run
from fastpatch.programs.decode.trace import Node, aten
from fastpatch.programs.decode.views import is_same_view


def side_by_side(parts: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Joins the parts along the last axis. Any columns after them stay unwritten."""
    _into([out := torch.empty(tuple(shape), dtype=dtype, device=device)], parts)
    return out


def _into(outputs: Sequence[Tensor], parts: Sequence[Tensor], *_: Any) -> None:
    start = 0
    for part in parts:
        outputs[0].narrow(-1, start, part.shape[-1]).copy_(part)
        start += part.shape[-1]


vars(side_by_side)["into"] = _into


def is_expansion(node: Node | None, run: Run) -> bool:
    """Whether it is a product of a tensor that is older than the run, such as a cache."""
    if node is None or node.function is not aten.mm.default:
        return False
    return run.allows("attention") and node.args[0].untyped_storage() not in run.made


def with_part(node: Node, target: Tensor, source: Tensor) -> tuple[Any, ...] | None:
    """The arguments of a `side_by_side` that also has the copy of `source` to `target`, if that is its next part."""
    if node.function is not side_by_side or storage_of(target) not in node.makes or not target.dim():
        return None
    parts, *layout = node.args
    start = sum(part.shape[-1] for part in parts)
    is_next = is_same_view(target, node.result[..., start : start + target.shape[-1]])
    return ([*parts, source], *layout) if is_next and source.shape == target.shape else None
