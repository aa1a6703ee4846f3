"""Each dropout of torch's becomes ours, which stores no mask, and which other launches can take in.

This is the one rewrite that changes a result, as it draws other masks. So it comes first, and the launches of all
later patterns are compared with the lines that it leaves.
"""

import torch
import torch.nn.functional as F

from fastpatch.ops.core.dispatch import FLOAT_TYPES
from fastpatch.ops.dropout.dropout import dropout
from fastpatch.ops.dropout.masks import levels_of, new_seed
from fastpatch.programs.patterns.editor import Editor
from fastpatch.programs.symbolic.lines import Kind, Line, Value


def apply(editor: Editor) -> bool:
    """Returns whether there was any. A call of the program draws one seed, and each dropout is another site."""
    seed = None
    for site, (line, call) in enumerate(editor.calls_of(F.dropout)):
        x, rate = call.args[0], call.kwargs["p"]
        if line.kind is not Kind.COMPUTES or x.dtype not in FLOAT_TYPES or not line.allows("residual"):
            continue
        if not editor.require(line, f"{x.name}.is_contiguous()", holds=x.is_contiguous):
            continue
        if seed is None:
            seed = Value(editor.source.variable(), torch.int64, x.device, (1,), True, False, False)
            draw, device = editor.source.constant(new_seed, "new_seed"), editor.source.constant(x.device, "device")
            editor.lines.insert(0, Line(Kind.COMPUTES, seed.name, f"{draw}({device})"))  # before any launch list
        editor.replace(line, [], dropout, (x, seed, site, levels_of(rate)), call.result)
    return seed is not None
