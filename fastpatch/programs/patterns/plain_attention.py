"""SDPA without a mask, which a layer reaches in a way that no patch can follow, runs on our kernel.

That needs no plan for each new shape, as cuDNN's does, and a launch list can hold it.
"""

from typing import cast

import torch
from torch import Tensor

from fastpatch.ops.attention.decode import MOST_QUERIES
from fastpatch.ops.attention.flash import attention_fallback, attention_op, runs_wgmma
from fastpatch.ops.attention.sdpa import SDPA_FUNCTIONS, Attention
from fastpatch.programs.patterns.editor import Comparison, Editor
from fastpatch.programs.symbolic.lines import Kind, Line, Value

# From so many keys on, torch's choice is taken to be faster.
_MANY_KEYS, _MANY_KEYS_ON_HOPPER = 2048, 2**30


def _have_shapes(q: Tensor | Value, k: Tensor | Value, v: Tensor | Value, size: int, most_keys: int) -> bool:
    is_alike = k.shape == v.shape and q.shape[:2] == k.shape[:2] and q.shape[3] == k.shape[3] == size
    return is_alike and q.shape[2] > MOST_QUERIES and 0 < k.shape[2] < most_keys


def apply(editor: Editor) -> None:
    for line, call in editor.calls_of(*SDPA_FUNCTIONS):
        sdpa, result, reader = Attention(*call.args, **call.kwargs), call.result, editor.only_reader(call.result)
        q, k, v = cast("tuple[Value, ...]", sdpa[:3])
        if sdpa.attn_mask is not None or sdpa.dropout_p or sdpa.is_causal or not line.allows("attention"):
            continue
        # Our result has its tokens outermost, which suits a caller that goes on to put them there.
        if not (reader and reader.call and reader.call.function in (Tensor.transpose, Tensor.permute)):
            continue
        if any((x.dtype, len(x.shape)) != (result.dtype, 4) for x in (q, k, v)):
            continue
        size, device = q.shape[3], q.device
        scale = size**-0.5 if sdpa.scale is None else sdpa.scale
        if type(scale) is not float or scale <= 0 or attention_fallback(q.dtype, device, size):
            continue
        most_keys = _MANY_KEYS_ON_HOPPER if device.type == "cuda" and runs_wgmma(device.index) else _MANY_KEYS
        condition = editor.call_text(_have_shapes, (q, k, v, size, most_keys))
        if not editor.require(line, condition, holds=_have_shapes(q, k, v, size, most_keys)):
            continue
        out, sums = (result._replace(name=editor.source.variable(), dtype=x) for x in (result.dtype, torch.float32))
        arguments = q, k, v, None, None, None, scale, False, 0, False
        editor.lines.insert(editor.lines.index(line) + 1, Line(Kind.VIEWS, result.name, f"{out.name}.transpose(1, 2)"))
        editor.replace(line, [], attention_op, arguments, (out, sums))
        ours = f"{editor.call_text(attention_op, arguments)}[0].transpose(1, 2)"
        editor.comparisons.append(Comparison(ours, (result,), result.dtype, None))
