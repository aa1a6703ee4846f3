"""linear(activation(gate) * up), with a weight that is trained, no longer saves that product for its backward pass."""

import torch.nn.functional as F

from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.linear.gated_projection import gated_projection
from fastpatch.programs.patterns.editor import Editor


def apply(editor: Editor) -> None:
    for line, call in editor.calls_of(gated_activation):
        (gate, up, code), projection = call.args, editor.only_reader(call.result)
        if not (up and projection and (linear := projection.call) and linear.function is F.linear) or linear.kwargs:
            continue
        x, weight, *biases = linear.args
        bias = biases[0] if biases else None
        is_trained = linear.result.requires_grad and weight.requires_grad and len(weight.shape) == 2
        is_usual = (
            x.name == call.result.name and linear.result.dtype is gate.dtype and (not bias or len(bias.shape) == 1)
        )
        if not (is_trained and is_usual and editor.can_fuse("mlp", line, projection)):
            continue
        if editor.readers_of(x) == [projection] and editor.changes_nothing_between(line):
            editor.fuse(projection, [line], gated_projection, (gate, up, weight, bias, code), linear.result)
