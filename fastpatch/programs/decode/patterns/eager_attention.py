"""Attention that is spelled out becomes one node, with its soft-capping and sinks.

The pattern walks back from the product with the values: softmax, less the maximum, a column of sinks, an additive mask,
a tanh between two scales, and the product of queries and keys. Only the softmax is required. The scores and weights
themselves are then made only if something else reads them.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fastpatch.programs.decode.attention import attention, takes
from fastpatch.programs.decode.trace import Node, Trace, aten
from fastpatch.programs.decode.views import Layout, is_reshape_of, is_same_view, layout_of

KIND = "attention"


class _Walk:
    """`x` is the value that it has reached, which has all the rows of scores in order."""

    def __init__(self, trace: Trace, weights: Tensor) -> None:
        self.trace, self.x, self._dtypes = trace, weights, (weights.dtype, torch.float32)
        self.shapes: list[torch.Size] = []  # of the rows, in each step that it has passed
        self._skip_casts()

    def _skip_casts(self) -> None:
        while (cast := self.trace.made_by(self.x, aten._to_copy.default)) and cast.args[0].dtype in self._dtypes:
            if cast.result.shape[-2:] != self.x.shape[-2:] or not cast.result.is_contiguous():
                return
            self.x = cast.args[0]

    def peek(self, *functions: Any) -> Node | None:
        node = self.trace.made_by(self.x, *functions)
        return node if node and node.result.shape[-2:] == self.x.shape[-2:] and node.result.is_contiguous() else None

    def go_to(self, node: Node, x: Any) -> bool:
        """Passes a node, if its operand `x` has the same rows."""
        if not isinstance(x, Tensor) or x.shape[:-1] != node.result.shape[:-1] or x.dtype not in self._dtypes:
            return False
        self.x = x
        self.shapes.append(x.shape[:-1])
        self._skip_casts()
        return True

    def pass_slice(self) -> bool:
        """Whether `x` was all but the last column of a value."""
        maker, (*rows, keys) = self.trace.maker_of(self.x), self.x.shape
        if not maker or maker.result.shape[-2:] != (rows[-1], keys + 1) or maker.result.dtype is not self.x.dtype:
            return False
        whole, own = maker.result, layout_of(self.x)
        if not whole.is_contiguous() or whole.numel() != math.prod(rows) * (keys + 1):
            return False
        if (own.offset, own.axes) != (0, Layout((math.prod(rows), keys), (keys + 1, 1)).axes):
            return False
        self.x = whole
        self._skip_casts()
        return True

    def pass_shift(self) -> None:
        if node := self.peek(aten.sub.Tensor):
            x, maxima = node.args
            top = self.trace.made_by(maxima, aten.max.dim, aten.amax.default)
            is_of_rows = top and is_reshape_of(maxima, top.result) and maxima.shape == (*node.result.shape[:-1], 1)
            if top and is_of_rows and is_same_view(x, top.args[0]):
                self.go_to(node, x)

    def pass_sinks(self) -> Tensor | None:
        """Gives one for each head."""
        if not (node := self.peek(aten.cat.default)) or len(node.args[0]) != 2 or node.args[1:] not in ((3,), (-1,)):
            return None
        x, sinks = node.args[0]
        is_by_head = sinks.dim() == 4 and not any(sinks.shape[axis] > 1 and sinks.stride(axis) for axis in (0, 2))
        return sinks[0, :, 0, 0] if is_by_head and sinks.shape[3] == 1 and self.go_to(node, x) else None

    def pass_mask(self) -> Tensor | None:
        if not (node := self.peek(aten.add.Tensor)) or not all(isinstance(x, Tensor) for x in node.args):
            return None
        x, mask = node.args
        return mask if x.dim() == 4 and x.shape == node.result.shape and self.go_to(node, x) else None

    def pass_scales(self) -> float:
        factor = 1.0
        while (node := self.peek(aten.mul.Tensor, aten.div.Tensor)) and type(number := node.args[1]) in (int, float):
            if not (0 < number < math.inf and self.go_to(node, node.args[0])):
                break
            factor *= number if node.function is aten.mul.Tensor else 1 / number
        return factor


def _as_attention(trace: Trace, weights: Tensor, v: Tensor) -> tuple[Any, ...] | None:
    """The arguments of `attention`, if it gives the product of these two."""
    walk = _Walk(trace, weights)
    has_sinks = walk.pass_slice()
    if not ((softmax := walk.peek(aten._softmax.default)) and walk.go_to(softmax, softmax.args[0])):
        return None
    walk.pass_shift()
    if (sinks := walk.pass_sinks() if has_sinks else None) is None and has_sinks:
        return None
    mask, scale, cap = walk.pass_mask(), walk.pass_scales(), 0.0
    if (tanh := walk.peek(aten.tanh.default)) and walk.go_to(tanh, tanh.args[0]):
        cap, scale = scale, scale * walk.pass_scales()
    if not (product := walk.peek(aten.bmm.default)) or product.result.shape != weights.shape:
        return None
    q, columns = product.args
    shapes = {shape[:2] for shape in walk.shapes if len(shape) == 3} or {(1, len(q))}  # the batch and the heads
    if len(shapes) > 1 or columns.stride(1) != 1 or trace.run.is_weight(columns):
        return None
    q, k, v = (x.unflatten(0, *shapes) for x in (q, columns.mT, v))
    if any(x is not None and x.dtype is not q.dtype for x in (mask, sinks)) or not takes(q, k, v, mask, sinks):
        return None
    return q, k, v, mask, sinks, scale, cap


def apply(trace: Trace) -> None:
    for node in trace.calls_of(aten.bmm.default):
        if arguments := _as_attention(trace, *node.args):
            trace.replace([node], Node(attention, arguments, [node.result.view(arguments[0].shape)]))
