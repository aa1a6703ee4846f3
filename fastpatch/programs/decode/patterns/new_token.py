"""The launch of decode attention takes in the cache write of the new token, and its RoPE before that."""

from collections.abc import Iterator

from fastpatch.ops.attention.cache_write import cache_write
from fastpatch.ops.attention.decode import decode_attention, decode_limit
from fastpatch.ops.attention.new_token import NewToken, Rotation, Write
from fastpatch.ops.attention.rope import rope_op
from fastpatch.ops.core.operands import tensors_in
from fastpatch.programs.decode.trace import Node, Trace, names_of
from fastpatch.programs.decode.views import is_same_view, share_memory

KIND = "attention"


def _tokens(trace: Trace, node: Node) -> Iterator[tuple[NewToken, list[Node]]]:
    """What an attention might take in, with the nodes that this replaces. The most comes first."""
    q, k, v, *others = tensors_in(node.args)
    writer = next((x for x in trace.before(node) if x.function is cache_write and is_same_view(k, x.args[0])), None)
    if writer and (write := Write(*writer.args)).fits_kernel() and is_same_view(v, write.values):
        others += write.new_values, write.position
        if not share_memory([q, write.new_keys, *others], writer.changed):
            rope = trace.maker_of(q)
            if rope and rope.function is rope_op and Rotation.fits_kernel(rope.args[:6], rope.args[6:]):
                rotation = Rotation(rope.args[:6], rope.args[6:], (rope.results[0], rope.results[1]))
                are_rotated = map(is_same_view, (q.transpose(1, 2), write.new_keys.transpose(1, 2)), rope.results)
                if all(are_rotated) and not (share_memory(others, rope.results) or rope.conflicts_with(writer)):
                    yield NewToken(rotation, write), [rope, writer]
            yield NewToken(write=write), [writer]
    yield NewToken(), []


def apply(trace: Trace) -> None:
    for node in trace.calls_of(decode_attention):
        q, k, v, _, bias, sinks = node.args[:6]
        if decode_limit(q, k, v) or any(x is not None and x.dtype is not q.dtype for x in (bias, sinks)):
            continue
        for token, taken in _tokens(trace, node):
            outputs, changed = [x for y in taken for x in y.results], [x for y in taken for x in y.changed]
            name = names_of([*taken, node])
            fused = Node(NewToken.attend, (token, *node.args), node.returned, outputs, changed=changed, name=name)
            if trace.replace([*taken, node], fused):
                break
