"""residual + norm(x), with an RMS norm, becomes one launch."""

from fastpatch.ops.norm import norm_kernel
from fastpatch.ops.norm.norm_kernel import ADD_AFTER, NormCall
from fastpatch.programs.patterns.editor import Editor
from fastpatch.programs.patterns.spellings import ADDS, other_operand


def apply(editor: Editor) -> None:
    for line, call in editor.calls_of(norm_kernel.norm):
        norm, add = NormCall(*call.args), editor.only_reader(call.result)
        if not (
            norm.can_precede_a_step and add and add.call and (residual := other_operand(add.call, ADDS, call.result))
        ):
            continue
        if not (editor.can_fuse("residual", line, add) and editor.are_known_before(line, residual)):
            continue
        if editor.require_alike(line, norm.x, residual):
            fused, total = norm._replace(other=residual, fusion=ADD_AFTER), add.call.result
            editor.fuse(
                line, [add], norm_kernel.norm_then_add, fused, total, renamed={call.result: total}, addend=residual
            )
