"""A group norm becomes ours, with the SiLU after it and the add of a value for each channel before it."""

import torch.nn.functional as F

from fastpatch.ops.activation.activations import SILU
from fastpatch.ops.core.dispatch import FLOAT_TYPES
from fastpatch.ops.norm.group_norm import group_norm
from fastpatch.programs.patterns.editor import Editor
from fastpatch.programs.patterns.spellings import ADDS, activation_of, operands_of
from fastpatch.programs.symbolic.lines import Line, Value


def _addends(editor: Editor, line: Line, total: Value) -> tuple[Value, ...] | None:
    """Those of a sum that only this line reads, if the second has one value for each batch entry and channel."""
    add = editor.maker_of(total, *ADDS)
    if not (add and editor.only_reader(total) and editor.can_fuse("residual", add[0], line)):
        return None
    if not (addends := operands_of(add[1])) or any(x.dtype is not total.dtype for x in addends):
        return None
    (x, vector), ones = addends, (1,) * (len(total.shape) - 2)
    condition = f"{x.name}.is_contiguous() and {vector.name}.shape == (*{x.name}.shape[:2], *{ones})"
    holds = x.is_contiguous and vector.shape == (*x.shape[:2], *ones)
    return addends if editor.require(line, condition, holds=holds) else None


def apply(editor: Editor) -> None:
    for line, call in editor.calls_of(F.group_norm):
        (x, groups), result = call.args[:2], call.result
        weight, bias, eps = (call.kwargs.get(name) for name in ("weight", "bias", "eps"))
        is_alike = all(t is None or t.dtype is result.dtype for t in (x, weight, bias)) and x.dtype in FLOAT_TYPES
        if not (is_alike and type(groups) is int and type(eps) is float and line.allows("layer_norm")):
            continue
        addends, others, renamed = _addends(editor, line, x), [], {}
        if addends:
            renamed[x] = addends[0]
        elif not (editor.require(line, f"{x.name}.is_contiguous()", holds=x.is_contiguous) or result.is_contiguous):
            continue  # Where torch's result keeps the channels last, the next convolution gains from that.
        silu = editor.only_reader(result)
        if silu and silu.call and activation_of(silu.call) == SILU and editor.can_fuse("activation", line, silu):
            others, renamed[result], result = [silu], silu.call.result, silu.call.result
        arguments = *(addends or (x, None)), weight, bias, groups, eps, bool(others)
        editor.fuse(line, others, group_norm, arguments, result, renamed=renamed)
        editor.drop_unread_lines()
