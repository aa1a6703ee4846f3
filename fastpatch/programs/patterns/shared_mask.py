"""Attention on a mask that the layer is given takes that mask's bits, which only the first layer has to pack."""

import torch
from torch import Tensor

from fastpatch.ops.attention.flash import attention_op
from fastpatch.ops.attention.packed_mask import packed_attention, packed_once
from fastpatch.programs.patterns.editor import Editor
from fastpatch.programs.symbolic.lines import Kind, Line


def apply(editor: Editor) -> None:
    if torch.is_inference_mode_enabled():
        return
    for line, call in editor.calls_of(attention_op):
        q, k, v, rows, bias, seed, scale, is_causal, dropped_levels, wants_log_sum_exp = call.args
        if bias or is_causal or wants_log_sum_exp or not (squeeze := editor.maker_of(rows, Tensor.squeeze)):
            continue
        mask, *axes = squeeze[1].args
        if axes != [1] or len(rows.shape) != 3 or mask.name not in editor.source.parameters:
            continue
        packing = f"{editor.source.constant(packed_once, 'packed_once')}({mask.name})"
        packed = editor.source.variable()
        editor.lines.insert(0, Line(Kind.COMPUTES, packed, packing))  # before any launch list
        results = [x._replace(name=name) for x, name in zip(call.results, line.assigned, strict=True)]
        compared_on = [q.name, k.name, v.name, rows.name, packing]
        arguments = q, k, v, rows, packed, seed, scale, dropped_levels
        editor.fuse(line, [], packed_attention, arguments, results, compared_on=compared_on)
