"""RoPE joins the projections of q and k."""

from typing import Any

from torch import Tensor

from fastpatch.graphs.fusion.launches import Launches, Rules
from fastpatch.ops.attention.rope import NO_NORM, rope_op
from fastpatch.ops.linear import matvec


def _rope(launches: Launches, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *others: Any) -> Any:
    _, _, dtype, interleaved, transposed, span, *_ = others
    if dtype is not q.dtype or transposed or span != NO_NORM or 1 not in q.shape[:2] or q.shape[3] % cos.shape[2]:
        return None
    if not (cos.is_contiguous() and sin.is_contiguous()):
        return None
    tables = cos.flatten(0, 1), sin.flatten(0, 1)
    return launches.add_epilogue(
        matvec.ROTATE, [q, k], [cos, sin], tables=tables, interleaved=interleaved, head_size=q.shape[3]
    )


RULES: Rules = {rope_op: _rope}
