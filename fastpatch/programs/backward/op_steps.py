"""The step of one of our ops, from the `save` and the `gradient` that it was defined with."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fastpatch.programs.backward.steps import Expression, Step, Writer, as_tuple
from fastpatch.programs.symbolic.lines import VARIABLE, Line


class _StandIn(NamedTuple):
    """What `save` gets for a tensor."""

    name: str
    dtype: torch.dtype | None

    def __str__(self) -> str:
        return self.name


def step_of(writer: Writer, line: Line, call: Expression) -> Step | None:
    if getattr(op := call.function, "gradient", None) is None:
        return None

    def stand_in(text: str) -> Any:
        return _StandIn(text, writer.values[text].dtype if text in writer.values else None)

    tensors, settings = call.args[: op.tensor_count], call.args[op.tensor_count :]
    arguments = [None if text == "None" else stand_in(text) for text in tensors]
    arguments += [text if VARIABLE.search(text) else eval(text, dict(writer.source.constants)) for text in settings]
    results = tuple(map(stand_in, line.assigned))
    saved = op.save(arguments, results if line.targets.startswith("(") else results[0])
    gradient, needs = (
        writer.source.constant(op.gradient, f"{op._schema.name}_gradient"),
        map(writer.needs_gradient, call.args),
    )
    before, after = f"{gradient}({as_tuple(saved)}, {as_tuple(settings)}", as_tuple(list(needs))

    def backward(grads: Sequence[str]) -> str:
        return f"{before}, {as_tuple(grads)}, {after})"

    return Step(writer.as_a_call(line), writer.as_written(line), tensors, backward)
