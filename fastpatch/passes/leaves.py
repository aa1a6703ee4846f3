"""The tensors that a training step differentiates by."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from fastpatch.graphs.guards import Slots
from fastpatch.graphs.operands import distinct


class Weights:
    """A model's places for weights and backward hooks. It holds no module, and reads the weights anew each time."""

    def __init__(self, model: nn.Module) -> None:
        modules: list[Any] = list(model.modules())
        self._tables = [module._parameters for module in modules if module._parameters]
        self._slots = Slots()
        for table in self._tables:
            for name in (name for name, x in table.items() if x is not None):
                self._slots.add(table, name)
        self._hooks = [hooks for module in modules for hooks in (module._backward_hooks, module._backward_pre_hooks)]

    @property
    def has_backward_hooks(self) -> bool:
        return any(self._hooks)

    def all(self) -> list[Tensor]:
        """Tied ones once."""
        return distinct(self._slots.values())

    def trained(self) -> list[Tensor]:
        return [x for x in self.all() if x.requires_grad]

    @contextlib.contextmanager
    def replaced(self, weights: Sequence[Tensor], aliases: Sequence[Tensor]) -> Iterator[None]:
        """Gradients by an alias fire none of the weight's hooks, and do not wait for the stream of its earlier uses."""
        alias_of = dict(zip(map(id, weights), aliases, strict=True))
        places = [(table, name, x) for table in self._tables for name, x in table.items() if id(x) in alias_of]
        try:
            for table, name, x in places:
                table[name] = alias_of[id(x)]
            yield
        finally:
            for table, name, x in places:
                table[name] = x


def leaves_under(outputs: Iterable[Tensor]) -> list[Tensor]:
    """The tensors in which a backward pass from `outputs` would end."""
    found, seen = [], set()
    pending: list[Any] = [x.view_as(x).grad_fn for x in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
            if type(node).__name__ == "AccumulateGrad":
                found.append(node.variable)
    return found
