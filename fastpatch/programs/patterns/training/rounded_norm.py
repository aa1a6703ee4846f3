"""A norm whose fp32 result only linear layers read gives it in their half type."""

from fastpatch.ops.norm.norm_kernel import NormCall, norm
from fastpatch.programs.patterns.editor import Editor
from fastpatch.programs.patterns.training.neighbours import casts_of, hand_to


def apply(editor: Editor) -> None:
    for line, call in editor.calls_of(norm):
        if (casts := casts_of(editor, line, call.result)) and casts.are_all_readers:
            rounded = casts.rounded
            args = NormCall(*call.args)._replace(dtype=rounded.dtype)
            hand_to(editor, casts.lines, rounded)
            editor.replace(line, [], norm, args, rounded, {call.result: rounded})
            editor.compare(norm, args, call.result._replace(dtype=rounded.dtype), rounded.dtype)
