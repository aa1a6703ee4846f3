"""Linear layers that would round a widened tensor back, as T5's last ones do under autocast, read it as it was."""

from fastpatch.programs.patterns.editor import Editor
from fastpatch.programs.patterns.spellings import WIDENINGS, widened_by
from fastpatch.programs.patterns.training.neighbours import casts_of, hand_to


def apply(editor: Editor) -> None:
    for line, call in editor.calls_of(*WIDENINGS):
        if (x := widened_by(call)) and (casts := casts_of(editor, line, call.result)):
            if casts.rounded.dtype is x.dtype:
                hand_to(editor, casts.lines, x)
    editor.drop_unread_lines()
