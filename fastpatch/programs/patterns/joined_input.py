"""linear(cat([a, b], -1)) on large parts becomes two of cuBLAS's products, each on its columns of the weight."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.core.dispatch import HALF_TYPES
from fastpatch.ops.linear.matmul import project
from fastpatch.programs.patterns.editor import Editor
from fastpatch.programs.patterns.spellings import linear_operands

_FEWEST_VALUES = 2**22  # Below this, the copy costs less than a second product.


def _project_parts(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return project(b, weight[:, a.shape[-1] :], None, project(a, weight[:, : a.shape[-1]], bias))


def apply(editor: Editor) -> None:
    for line, call in editor.calls_of(F.linear):
        if not ((operands := linear_operands(call)) and (found := editor.maker_of(operands[0], torch.cat))):
            continue
        (x, weight, bias), (joining, cat) = operands, found
        axis = [*cat.args[1:], *cat.kwargs.values()]
        if not (cat.args and len(cat.args[0]) == 2 and axis in ([-1], [len(x.shape) - 1])):
            continue
        a, b = cat.args[0]
        is_alike = x.dtype in HALF_TYPES and all(t.dtype is x.dtype for t in (a, b, weight, call.result))
        if not (
            is_alike
            and editor.only_reader(x)
            and editor.readers_of(x) == [line]
            and editor.can_fuse("mlp", joining, line)
        ):
            continue
        condition = (
            f"{a.name}.shape[:-1] == {b.name}.shape[:-1] and {a.name}.numel() + {b.name}.numel() >= {_FEWEST_VALUES}"
        )
        if editor.require(line, condition, holds=a.shape[:-1] == b.shape[:-1] and math.prod(x.shape) >= _FEWEST_VALUES):
            editor.fuse(line, [joining], _project_parts, (a, b, weight, bias), call.result)
