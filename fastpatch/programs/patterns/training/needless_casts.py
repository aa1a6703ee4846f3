"""Linear layers that would round a widened tensor back, as T5's last ones do under autocast, read it as it was."""

from fastpatch.programs.patterns.editor import Editor
from fastpatch.programs.patterns.spellings import WIDENINGS, widened_by
from fastpatch.programs.patterns.training.neighbours import casts_of, hand_to


def apply(editor: Editor) -> None:
    for line, call in editor.calls_of(*WIDENINGS):
        x, casts = widened_by(call), casts_of(editor, line, call.result)
        if x and casts and casts.rounded.dtype is x.dtype:
            hand_to(editor, casts.lines, x)
    editor.drop_unread_lines()
