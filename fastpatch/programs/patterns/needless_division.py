"""A sum or a linear layer's result that is then divided by one, as all over diffusers, stands for the quotient."""

import dataclasses

import torch.nn.functional as F
from torch import Tensor

from fastpatch.programs.patterns.editor import Editor
from fastpatch.programs.patterns.spellings import ADDS


def apply(editor: Editor) -> None:
    for division, call in editor.calls_of(Tensor.div, Tensor.__truediv__):
        x, quotient = call.args[0], call.result
        is_needless = call.args[1:] == (1,) and not call.kwargs and x.dtype is quotient.dtype
        is_private = is_needless and editor.readers_of(x) == [division] and editor.only_reader(x)
        if is_private and (found := editor.maker_of(x, F.linear, *ADDS)):
            maker = dataclasses.replace(found[0], targets=quotient.name, call=found[1]._replace(results=(quotient,)))
            editor.lines = [maker if line is found[0] else line for line in editor.lines if line is not division]
