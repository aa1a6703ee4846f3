"""In a half type, our kernel makes the changes of layout around a 3 x 3 convolution, and between images and tokens.

The one after a convolution also adds its bias, and any residual.
"""

import dataclasses

import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.core.dispatch import HALF_TYPES
from fastpatch.ops.core.library import has_tensor_cores
from fastpatch.ops.pointwise.transpose import channels_first, convolve
from fastpatch.programs.patterns.editor import Editor
from fastpatch.programs.patterns.spellings import ADDS, operands_of, other_operand
from fastpatch.programs.symbolic.lines import Call, Line, Value

_KEEPS_THE_SIZE = (1, 1), (1, 1), (1, 1), 1  # the stride, padding, dilation and groups


def _is_taken(line: Line, x: Value) -> bool:
    has_kernel = x.device.type != "cuda" or has_tensor_cores(x.device.index)
    return x.dtype in HALF_TYPES and len(x.shape) in (3, 4) and has_kernel and line.allows("residual")


def apply(editor: Editor) -> None:
    for line, call in editor.calls_of(F.conv2d):
        if call.args[3:] == _KEEPS_THE_SIZE and _is_taken(line, call.args[0]):
            _fuse_convolution(editor, line, call)
    for line, call in editor.calls_of(Tensor.contiguous):
        x = call.args[0]
        if len(call.args) == 1 and not call.kwargs and _is_taken(line, x) and x.strides[1] == 1:
            editor.fuse(line, [], channels_first, [x], call.result)
            if editor.changes_nothing_between(editor.lines[0]):
                _add_the_copy(editor, x, call.result)


def _fuse_convolution(editor: Editor, line: Line, call: Call) -> None:
    (x, weight, bias), result = call.args[:3], call.result
    is_plain = weight.is_weight and weight.is_contiguous and weight.shape[2:] == (3, 3) and len(x.shape) == 4
    if (
        not is_plain
        or x.dtype is not weight.dtype
        or x.dtype is not result.dtype
        or any(n % 8 for n in weight.shape[:2])
    ):
        return
    condition = f"{x.name}.is_contiguous() and {x.name}.shape[2:].numel() % 8 == 0"
    if not editor.require(line, condition, holds=x.is_contiguous and x.shape[2] * x.shape[3] % 8 == 0):
        return
    add = editor.only_reader(result) if len(editor.readers_of(result)) == 1 else None
    other = add and add.call and editor.can_fuse("residual", line, add) and other_operand(add.call, ADDS, result)
    if add and add.call and other and (other.dtype, other.device) == (x.dtype, x.device):
        shape = f"(len({x.name}), {result.shape[1]}, *{x.name}.shape[2:])"
        condition = f"{other.name}.is_contiguous() and {other.name}.shape == {shape}"
        if editor.require(add, condition, holds=other.is_contiguous and other.shape == result.shape):
            return editor.fuse(add, [line], convolve, (x, weight, bias, other), add.call.result, addend=other)
    editor.fuse(line, [], convolve, (x, weight, bias, None), result)


def _add_the_copy(editor: Editor, x: Value, copy: Value) -> None:
    """A later sum with a contiguous tensor reads the copy, and can then join that tensor's product."""
    for line, call in editor.calls_of(*ADDS):
        first, second = operands_of(call) or (None, None)
        if (
            first
            and second == x
            and first.is_contiguous
            and first.shape == x.shape
            and editor.are_known_before(line, copy)
        ):
            text, call = f"{first.name}.add({copy.name})", call._replace(args=(first, copy))
            editor.lines[editor.lines.index(line)] = dataclasses.replace(line, expression=text, call=call)
