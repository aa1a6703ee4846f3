"""An activation becomes an op of ours, with the bias before it, and the product and the dropout after it.

Under autocast some activations run in fp32, on a widened gate, and the next linear layer rounds their result. Our
kernels compute in fp32 anyway, so both casts go.
"""

from fastpatch.ops.activation.activations import RELU
from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.activation.hidden_units import hidden_units
from fastpatch.ops.axis.column_sums import COLUMNS_EACH
from fastpatch.ops.core.dispatch import FLOAT_TYPES
from fastpatch.ops.dropout.dropout import dropout
from fastpatch.programs.patterns.editor import Editor
from fastpatch.programs.patterns.spellings import MULTIPLICATIONS, WIDENINGS, activation_of, other_operand, widened_by
from fastpatch.programs.patterns.training.neighbours import bias_in, casts_of, hand_to, take_bias
from fastpatch.programs.symbolic.lines import Call, Line, Value


def _next(editor: Editor, first: Line, value: Value) -> tuple[Line, Call] | None:
    """The one line that reads the value's numbers, if it could share a launch with the `first`."""
    line = editor.only_reader(value)
    return (line, line.call) if line and line.call and editor.can_fuse("mlp", first, line) else None


def _fuse(editor: Editor, line: Line, gate: Value, up: Value | None, code: int, result: Value) -> bool:
    """Returns whether it could. `gate` may be narrower than the `result` of the `line`."""
    place, others, unstored = line, [], []
    is_widened, has_whole_columns = gate.dtype is not result.dtype, gate.shape[-1] % COLUMNS_EACH == 0
    if is_widened and (product := _next(editor, line, result)) and editor.readers_of(result) == [product[0]]:
        factor = other_operand(product[1], MULTIPLICATIONS, result)
        if factor and (factor.dtype, factor.device) == (gate.dtype, gate.device):
            place, others, up, result = product[0], [line], factor, product[1].result
    seed, site, dropped_levels = None, 0, 0
    if has_whole_columns and (dropping := _next(editor, line, result)) and dropping[1].function is dropout:
        others, unstored, result = [*others, dropping[0]], [result], dropping[1].result
        _, seed, site, dropped_levels = dropping[1].args
    casts = casts_of(editor, line, result) if is_widened else None
    if is_widened and not (casts and casts.are_all_readers and casts.rounded.dtype is gate.dtype):
        return False
    # A ReLU's input is rounded with its bias, as stock's is, so that the same units stay at zero.
    bias = bias_in(editor, gate) if has_whole_columns and code != RELU else None
    is_ours = line.call and line.call.function is gated_activation
    if is_ours and not (is_widened or seed or bias):
        return True
    if (is_widened or not is_ours) and not editor.require_same_layout(place, gate, up or gate):
        return False
    made = casts.rounded if casts else result
    if casts:
        hand_to(editor, casts.lines, made)
        unstored.append(result)
    unbiased = take_bias(editor, gate, bias)
    op, rest = (hidden_units, (bias, seed, code, site, dropped_levels)) if seed or bias else (gated_activation, (code,))
    editor.replace(place, others, op, (gate, up, *rest), made, dict.fromkeys(unstored, made))
    editor.compare(op, (unbiased, up, *rest), result._replace(dtype=made.dtype), gate.dtype)
    return True


def apply(editor: Editor) -> None:
    for line, call in [(line, line.call) for line in editor.lines if line.call and line.allows("mlp")]:
        up, code = call.args[1:] if call.function is gated_activation else (None, activation_of(call))
        if code is None or not (gate := call.args[0]).shape or not (gate.dtype is call.result.dtype in FLOAT_TYPES):
            continue
        cast = None if up else editor.maker_of(gate, *WIDENINGS)
        narrow = cast and editor.only_reader(gate) and editor.can_fuse("mlp", cast[0], line) and widened_by(cast[1])
        if not (narrow and _fuse(editor, line, narrow, None, code, call.result)):
            _fuse(editor, line, gate, up, code, call.result)
    editor.drop_unread_lines()
