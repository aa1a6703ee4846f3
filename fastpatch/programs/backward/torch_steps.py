"""The steps of torch's functions that stand between our ops: views, casts, sums and products of elements."""

import ast
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.programs.backward.steps import Expression, Step, Writer, as_tuple
from fastpatch.programs.symbolic.lines import VARIABLE, Kind, Line, with_names

_RESHAPES = frozenset(["view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"])
_COPIES = frozenset(["contiguous", "clone", "to", "type_as", "float", "half", "bfloat16"])
_TRANSPOSES = frozenset(["transpose", "t", "T", "mT"])


def _placed(grad: Tensor, shape: torch.Size, index: Any) -> Tensor:
    """The gradient of a tensor of which a view has taken this index."""
    whole = grad.new_zeros(shape)
    whole[index] = grad
    return whole


def _is_number(text: str) -> bool:
    return not VARIABLE.search(text) and isinstance(ast.parse(text, mode="eval").body, ast.Constant | ast.UnaryOp)


def _of_a_view(writer: Writer, line: Line, call: Expression) -> str | None:
    """The gradient of the one tensor that the line reads, from `{0}`, or `{all}` for all of its results."""
    x, *others = call.args
    name, before, after = call.name, writer.values[x], writer.values[line.assigned[0]]
    if before.device != after.device or not after.dtype.is_floating_point:
        return None
    if name in _COPIES:
        return "{0}"
    if before.dtype is not after.dtype:
        return None
    if name in _RESHAPES:
        return f"{{0}}.reshape({writer.shape_of(x)})"
    if name in _TRANSPOSES and call.function is None:
        return with_names(line.expression, {x: "{0}"})
    if name == "permute" and not call.kwargs and not VARIABLE.search(order := ", ".join(others)):
        axes = [
            axis % len(before.shape) for axis in torch.tensor(ast.literal_eval(order), device="cpu").flatten().tolist()
        ]
        return f"{{0}}.permute({[axes.index(axis) for axis in range(len(axes))]})"
    if name == "expand":
        return f"{{0}}.sum_to_size({writer.shape_of(x)})"
    if (
        name in ("chunk", "split")
        and len(others) + len(call.kwargs) == 2
        and (axis := [*others[1:], call.kwargs.get("dim")][0])
    ):
        return f"{writer.named(torch.cat)}({{all}}, {axis})"
    if name == "getitem" and line.kind is Kind.VIEWS:
        takes_all = set(
            others[0].replace("slice(None, None, None)", "").replace("None", "").replace("Ellipsis", "")
        ) <= set("(), ")
        shape = writer.shape_of(x)
        return f"{{0}}.reshape({shape})" if takes_all else f"{writer.named(_placed)}({{0}}, {shape}, {others[0]})"
    return None


def _of_arithmetic(writer: Writer, call: Expression) -> list[str] | None:
    """The gradient of each operand from `{0}`, before it is summed to that operand's shape."""
    if call.kwargs or len(call.args) != 2 or not all(x in writer.values or _is_number(x) for x in call.args):
        return None
    a, b = call.args
    if call.name in ("add", "radd"):
        return ["{0}", "{0}"]
    if call.name in ("mul", "rmul"):
        return [f"({{0}} * {b})", f"({{0}} * {a})"]
    return [f"({{0}} / {b})", "None"] if call.name in ("div", "truediv") and _is_number(b) else None


def step_of(writer: Writer, line: Line, call: Expression) -> Step | None:
    is_torchs = call.function is None or getattr(torch, call.name, None) is call.function
    if not (is_torchs and call.args and call.args[0] in writer.values and line.assigned[0] in writer.values):
        return None
    if view := _of_a_view(writer, line, call):
        operands, texts = call.args[:1], [view]
    elif parts := _of_arithmetic(writer, call):
        pairs = [(x, part) for x, part in zip(call.args, parts, strict=True) if writer.needs_gradient(x)]
        operands, texts = [x for x, _ in pairs], [f"{part}.sum_to_size({writer.shape_of(x)})" for x, part in pairs]
    else:
        return None

    def backward(grads: Sequence[str]) -> str:
        return as_tuple([text.format(*grads, all=as_tuple(grads)) for text in texts])

    return Step(line, [line], operands, backward)
