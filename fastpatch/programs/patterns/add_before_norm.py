"""norm(a + b) becomes one launch, which writes the sum too only if something else reads it."""

from fastpatch.ops.norm import norm_kernel
from fastpatch.ops.norm.norm_kernel import ADD_BEFORE, OF_SUM, NormCall
from fastpatch.programs.patterns.editor import Editor
from fastpatch.programs.patterns.spellings import ADDS, operands_of


def apply(editor: Editor) -> None:
    for line, call in editor.calls_of(norm_kernel.norm):
        norm = NormCall(*call.args)
        if not (norm.can_follow_an_add and (maker := editor.maker_of(norm.x, *ADDS))):
            continue
        add, addends = maker[0], operands_of(maker[1])
        if not (
            addends and editor.can_fuse("residual", add, line) and editor.are_known_before(add, norm.weight, norm.bias)
        ):
            continue
        if not editor.require_alike(add, *addends):
            continue
        fused = norm._replace(x=addends[0], other=addends[1])
        if editor.only_reader(norm.x) and editor.changes_nothing_between(line):  # Its gradient reads the addends.
            editor.fuse(
                add, [line], norm_kernel.norm, fused._replace(fusion=OF_SUM), call.result, renamed={norm.x: call.result}
            )
        else:
            editor.fuse(
                add, [line], norm_kernel.add_then_norm, fused._replace(fusion=ADD_BEFORE), (call.result, norm.x)
            )
