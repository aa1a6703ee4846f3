"""activation(gate) * up becomes one launch."""

from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.core.dispatch import FLOAT_TYPES
from fastpatch.programs.patterns.editor import Editor
from fastpatch.programs.patterns.spellings import MULTIPLICATIONS, activation_of, other_operand


def apply(editor: Editor) -> None:
    for line in list(editor.lines):
        if not line.call or (code := activation_of(line.call)) is None:
            continue
        gate, activated = line.call.args[0], line.call.result
        product = editor.only_reader(activated)
        if not (product and product.call and (up := other_operand(product.call, MULTIPLICATIONS, activated))):
            continue
        result = product.call.result
        is_alike = {(x.dtype, x.device) for x in (gate, up, activated)} == {(result.dtype, result.device)}
        is_usual = is_alike and result.dtype in FLOAT_TYPES and result.shape and result.is_contiguous
        if not (is_usual and editor.readers_of(activated) == [product] and editor.can_fuse("mlp", line, product)):
            continue
        if editor.require(product, f"{gate.name}.shape == {up.name}.shape", holds=gate.shape == up.shape):
            editor.fuse(product, [line], gated_activation, (gate, up, code), result)
