"""residual + dropout(update) becomes one launch, with the bias before it, and the norm and the cast after it."""

from fastpatch.ops.core.dispatch import FLOAT_TYPES
from fastpatch.ops.dropout.dropout import dropout
from fastpatch.ops.linear.projections import projections
from fastpatch.ops.norm.norm_kernel import ALONE, NormCall, norm
from fastpatch.ops.norm.residual import WIDTHS, ResidualCall, residual_add, residual_norm, residual_norm_and_cast
from fastpatch.programs.patterns.editor import Editor
from fastpatch.programs.patterns.spellings import ADDS, operands_of
from fastpatch.programs.patterns.training.neighbours import bias_in, casts_of, hand_to, take_bias
from fastpatch.programs.symbolic.lines import Line, Value


def _residual_and_update(editor: Editor, addends: tuple[Value, ...], total: Value) -> list[Value] | None:
    """The residual has the sum's dtype. Where both have, the update is the one that brings more to the launch."""
    if not (total.shape and total.shape[-1] in WIDTHS):
        return None
    if any(x.dtype not in FLOAT_TYPES or x.device != total.device for x in addends):
        return None

    def rank(x: Value) -> tuple[bool, ...]:
        return x.dtype is not total.dtype, *(bool(editor.maker_of(x, maker)) for maker in (dropout, projections))

    pair = sorted(addends, key=rank)
    return pair if pair[0].dtype is total.dtype else None


def _norm_of(editor: Editor, total: Value, first: Line) -> tuple[Line, NormCall, Value] | None:
    """A norm of the sum that could be taken at the `first` line, and its result."""
    for line, call in editor.calls_of(norm):
        its = NormCall(*call.args)
        if its.x == total and its.fusion == ALONE and not its.clamp and editor.can_fuse("residual", first, line):
            return (line, its, call.result) if editor.are_known_before(first, its.weight, its.bias) else None
    return None


def _fuse(editor: Editor, add: Line, residual: Value, update: Value, total: Value) -> None:
    lines, renamed, fused = [add], {}, ResidualCall(residual)
    maker = editor.maker_of(update, dropout) if editor.only_reader(update) else None
    if maker and editor.can_fuse("residual", maker[0], add) and editor.are_known_before(maker[0], residual):
        lines, renamed = [maker[0], add], {update: total}
        update, seed, site, dropped_levels = maker[1].args
        fused = fused._replace(seed=seed, site=site, dropped_levels=dropped_levels)
    first, bias = lines[0], bias_in(editor, update)
    following = _norm_of(editor, total, first)
    if not ((following or bias or fused.seed) and editor.require_same_layout(first, residual, update)):
        return
    fused = fused._replace(update=update, update_bias=bias, update_dtype=update.dtype)
    op, results, expected = residual_add, [total], [total]
    if following:
        line, its, normed = following
        fused = fused._replace(**{name: x for name, x in its._asdict().items() if name in ResidualCall._fields})
        op, results, expected = residual_norm, [normed, total], [normed, total]
        lines.append(line)
        if casts := casts_of(editor, first, normed):
            hand_to(editor, casts.lines, rounded := casts.rounded)
            if casts.are_all_readers:
                fused, results[0], renamed[normed] = fused._replace(dtype=rounded.dtype), rounded, rounded
            else:
                op, fused = residual_norm_and_cast, fused._replace(rounded_dtype=rounded.dtype)
                results, expected = [*results, rounded], [*expected, normed]
    unbiased = take_bias(editor, update, bias)
    editor.replace(first, lines[1:], op, fused, results if following else total, renamed)
    expected = [x._replace(dtype=made.dtype) for x, made in zip(expected, results, strict=True)]
    precision = min([update, *results], key=lambda x: x.dtype.itemsize).dtype
    editor.compare(op, fused._replace(update=unbiased), expected, precision, addend=residual)


def apply(editor: Editor) -> None:
    for add, call in editor.calls_of(*ADDS):
        addends = operands_of(call) if add.allows("residual") else None
        if addends and (pair := _residual_and_update(editor, addends, call.result)):
            _fuse(editor, add, pair[0], pair[1], call.result)
