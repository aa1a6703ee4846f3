"""rope(norm(q), norm(k)) becomes one launch. The views between the two are then taken of the norms' inputs."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastpatch.ops.attention.rope import rope_op, with_norms
from fastpatch.ops.norm import norm_kernel
from fastpatch.ops.norm.norm_kernel import NormCall
from fastpatch.programs.patterns.editor import Editor
from fastpatch.programs.symbolic.lines import Line, Value

_VIEWS = Tensor.view, Tensor.transpose, Tensor.permute, torch.transpose, torch.permute  # none of which ever copies


class _Norm(NamedTuple):
    line: Line
    call: NormCall
    result: Value
    heads: Value  # the view of its result that is rotated


def _norm_before(editor: Editor, rope: Line, heads: Value) -> _Norm | None:
    value, reader = heads, rope
    while editor.only_reader(value) is reader and (maker := editor.maker_of(value, norm_kernel.norm, *_VIEWS)):
        reader, call = maker
        if call.function is norm_kernel.norm:
            is_free = value.dtype is heads.dtype and editor.can_fuse("attention", reader, rope)
            return _Norm(reader, NormCall(*call.args), value, heads) if is_free else None
        if not (call.args and isinstance(value := call.args[0], Value)):
            break
    return None


def apply(editor: Editor) -> None:
    for line, call in editor.calls_of(rope_op):
        q, k = (_norm_before(editor, line, heads) for heads in call.args[:2])
        if not (q and k and (others := with_norms(call.args, q.call, k.call))):
            continue
        pairs = [(norm.call.x, norm.heads) for norm in (q, k)]
        if not all(
            editor.require(line, f"{x.name}.is_contiguous()", holds=x.is_contiguous) for pair in pairs for x in pair
        ):
            continue
        editor.fuse(
            line,
            [q.line, k.line],
            rope_op,
            (q.heads, k.heads, *others),
            call.results,
            renamed={norm.result: norm.call.x for norm in (q, k)},
            compared_on=[f"{x.name}.view({heads.name}.shape)" for x, heads in pairs],
        )
