"""The `generate` that patch_model puts on a model. Imports no transformers until it is called."""

from collections import OrderedDict
from typing import Any

from torch import nn

from fastpatch.generation.owner import Owner
from fastpatch.patching.methods import Method


class Generate(Method, Owner):
    """Pickles name this class: keep its place and its argument."""

    name = "generate"

    def __init__(self, model: nn.Module) -> None:
        Method.__init__(self, model)
        Owner.__init__(self, model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from fastpatch.generation.loop import generate

        return generate(self, *args, **kwargs)

    def release(self) -> None:
        self.steps = OrderedDict()


def installed_on(module: nn.Module) -> Generate | None:
    found = vars(module).get("generate")
    return found if isinstance(found, Generate) else None


def install(module: nn.Module) -> None:
    if "generate" not in vars(module) and hasattr(type(module), "generate") and hasattr(type(module), "_sample"):
        Generate.install(module)
