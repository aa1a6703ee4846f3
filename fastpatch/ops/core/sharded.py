"""Runs a function of rows on a DTensor's local tensor, which a kernel can take."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor


def on_local_rows(rowwise: Callable[..., Tensor], x: Tensor, *per_feature: Any) -> Tensor | None:
    """Applies `rowwise` to each rank's rows of the DTensor `x`.

    Returns None if `x` is no DTensor, if its rows are split across ranks, or if a `per_feature` one is not replicated.
    """
    library = sys.modules.get("torch.distributed.tensor")  # without it there are no DTensors
    if library is None or not isinstance(x, library.DTensor) or not x.is_contiguous():
        return None
    mesh, copies = x.device_mesh, (library.Replicate(),) * x.device_mesh.ndim
    if not all(
        way.is_replicate() or (type(way) is library.Shard and way.dim % x.dim() != x.dim() - 1) for way in x.placements
    ) or not all(
        t is None or (isinstance(t, library.DTensor) and (t.device_mesh, t.placements) == (mesh, copies))
        for t in per_feature
    ):
        return None
    # Ranks that see different rows each find a part of a weight's gradient.
    parts = [way if way.is_replicate() else library.Partial() for way in x.placements]
    out = rowwise(x.to_local(), *(None if t is None else t.to_local(grad_placements=parts) for t in per_feature))
    return library.DTensor.from_local(out.contiguous(), mesh, x.placements, shape=x.shape, stride=x.stride())
