"""The `generate` that patch_model puts on a model. Imports no transformers until it is called."""

from typing import Any

import torch
from torch import nn

from fastpatch.generation import routing
from fastpatch.generation.graphs import ModelGraphs
from fastpatch.generation.outcome import History, Outcome
from fastpatch.patching.methods import Method


class Generate(Method):
    """Pickles name this class: keep its place and its argument. A copy records its own graphs."""

    name = "generate"

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.graphs, self.history = ModelGraphs(), History()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        outcome = Outcome()
        try:
            return routing.generate(self.model, self.graphs, outcome, args, kwargs)
        finally:
            self.history.add(outcome)

    def release(self) -> None:
        self.graphs.clear()


def installed_on(module: nn.Module) -> Generate | None:
    found = vars(module).get("generate")
    return found if isinstance(found, Generate) else None


def install(module: nn.Module) -> None:
    if "generate" not in vars(module) and hasattr(type(module), "generate") and hasattr(type(module), "_sample"):
        Generate.install(module)
