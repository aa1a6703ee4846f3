"""The step of `projections`. Its forward lines also serve a program without gradients."""

import itertools
from collections.abc import Sequence
from typing import Any

from fastpatch.ops.linear import adapters, projections
from fastpatch.ops.linear.adapters import filled
from fastpatch.ops.linear.casts import MOST_CASTS, casts
from fastpatch.ops.linear.linear import NO_ACTIVATION, linear, weight_limit
from fastpatch.programs.backward.steps import Expression, Step, Writer, as_tuple
from fastpatch.programs.symbolic.lines import Kind, Line, Value


def _texts(operands: Sequence[Any]) -> list[str]:
    return [x.name if isinstance(x, Value) else str(x) for x in operands]


def takes(line: Line) -> bool:
    return line.call is not None and line.call.function is projections.projections


def step_of(writer: Writer, line: Line, call: Expression) -> Step | None:
    if not (line.call and takes(line)):
        return None
    x, weights, biases, downs, ups, seed, settings = line.call.args
    x, dtype, variable = x._replace(name=call.args[0]), writer.named(settings.dtype), writer.source.variable
    seed, forward = seed and seed.name, list[Line]()

    others = [each for each in (x, *weights, *biases) if isinstance(each, Value) and each.dtype is not settings.dtype]
    cast = {each.name: variable() for each in others}
    if cast:
        forward += writer.launch(
            casts, as_tuple(list(cast.values())), [*cast, *[None] * (MOST_CASTS - len(cast)), dtype]
        )
    rows, *held = (cast.get(text, text) for text in _texts([x, *weights, *biases]))
    matrices, offsets = held[: len(weights)], held[len(weights) :]

    # The adapters' first product comes before the layers' own, as the last thing that the backward half needs.
    adapted = [variable(), variable(), seed] if settings.lora else []
    if settings.lora:
        operands = [rows, *filled(_texts(downs)), *filled(_texts(ups)), seed, *settings.lora.settings]
        forward += writer.launch(adapters.project_down, as_tuple(adapted[:2]), operands)
    is_wide = settings.result_dtype is not settings.dtype
    sums = [variable() for _ in weights] if is_wide else line.assigned
    bases = [variable() for _ in weights] if adapted else sums
    is_plain = isinstance(weights[0], Value)
    if is_plain and not (
        x.device.type == "cuda" and any(weight_limit(x.device, settings.dtype, w.shape) for w in weights)
    ):
        forward += writer.launch(
            linear, as_tuple(bases), [rows, *filled(matrices), *filled(offsets), None, NO_ACTIVATION]
        )
    else:
        text = f"{writer.named(projections.products)}({rows}, {as_tuple(matrices)}, {as_tuple(offsets)})"
        forward.append(Line(Kind.LAUNCHES if is_plain else Kind.COMPUTES, as_tuple(bases), text))
    if adapted:
        forward += writer.launch(adapters.add_updates, as_tuple(sums), [*filled(bases), *adapted[:2]])
    if is_wide:
        wide = writer.named(settings.result_dtype)
        forward += [Line(Kind.COMPUTES, a, f"{b}.to({wide})") for a, b in zip(line.assigned, sums, strict=True)]

    def dtypes_if_trained(operands: Sequence[Any]) -> list[str | None]:
        return [writer.named(w.dtype) if isinstance(w, Value) and w.requires_grad else None for w in operands]

    reads_rows = adapted or any(dtypes_if_trained(weights))
    saved: list[Sequence[object]] = [
        matrices if writer.needs_gradient(x.name) else [],
        *map(dtypes_if_trained, (weights, biases)),
        adapted,
    ]
    arguments = ", ".join([rows if reads_rows else "None", *map(as_tuple, saved), call.args[-1]])

    def backward(grads: Sequence[str]) -> str:
        return f"{writer.named(projections.gradients)}({as_tuple(grads)}, {arguments})"

    held_by = [_texts(tensors) for tensors in itertools.zip_longest(weights, biases, downs, ups)]
    return Step(line, forward, _texts([x, *weights, *biases, *downs, *ups]), backward, held_by)
