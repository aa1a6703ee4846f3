"""The steps of torch's functions that stand between our ops: views, casts, joins and arithmetic on elements."""

import ast
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.linear.casts import add
from fastpatch.programs.backward.steps import Expression, Step, Writer, as_tuple
from fastpatch.programs.symbolic.lines import VARIABLE, Kind, Line, with_names

_RESHAPES = frozenset(["view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"])
_COPIES = frozenset(["contiguous", "clone", "to", "type_as", "float", "half", "bfloat16"])
_TRANSPOSES = frozenset(["transpose", "t", "T", "mT"])
_OF_ONE_OPERAND = {  # the gradient, from `{0}`, the operand `x` and the result `y`
    "neg": "-{0}",
    "exp": "{0} * {y}",
    "sigmoid": "{aten}.sigmoid_backward({0}, {y})",
    "tanh": "{aten}.tanh_backward({0}, {y})",
    "softplus": "{0} * {x}.float().sigmoid()",
}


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
        name in ("chunk", "split", "tensor_split")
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


def _of_a_join(writer: Writer, line: Line, call: Expression) -> Step | None:
    operands, axes = VARIABLE.findall(call.args[0]), [*call.args[1:], *call.kwargs.values()]
    ranks = {len(writer.values[x].shape) if x in writer.values else None for x in (*operands, *line.assigned)}
    if len(axes) != 1 or len(ranks) != 1 or None in ranks:
        return None
    sizes = as_tuple([f"{writer.shape_of(x)}[{axes[0]}]" for x in operands])
    return Step(line, [line], operands, lambda grads: f"{grads[0]}.split({sizes}, {axes[0]})")


def step_of(writer: Writer, line: Line, call: Expression) -> Step | None:
    if call.function is torch.cat and call.args:
        return _of_a_join(writer, line, call)
    is_torchs = call.function in (None, getattr(torch, call.name, None), F.softplus)
    if not (is_torchs and call.args and call.args[0] in writer.values and line.assigned[0] in writer.values):
        return None
    if view := _of_a_view(writer, line, call):
        operands, texts = call.args[:1], [view]
    elif call.name in _OF_ONE_OPERAND and len(call.args) == 1 and not call.kwargs:
        names = {"x": call.args[0], "y": line.assigned[0], "aten": writer.source.constant(torch.ops.aten, "aten")}
        operands, texts = call.args, [_OF_ONE_OPERAND[call.name].format("{0}", **names)]
    elif parts := _of_arithmetic(writer, call):
        pairs = [(x, part) for x, part in zip(call.args, parts, strict=True) if writer.needs_gradient(x)]
        operands, texts = [x for x, _ in pairs], [f"{part}.sum_to_size({writer.shape_of(x)})" for x, part in pairs]
    else:
        return None

    def backward(grads: Sequence[str]) -> str:
        return as_tuple([text.format(*grads, all=as_tuple(grads)) for text in texts])

    is_sum = call.name == "add" and all(x in writer.values for x in call.args)
    dtype = writer.named(writer.values[line.assigned[0]].dtype)
    return Step(line, writer.launch(add, line.targets, [*call.args, dtype]) if is_sum else [line], operands, backward)
