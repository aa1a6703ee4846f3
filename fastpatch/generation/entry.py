"""The `generate` that patch_model puts on a model. Imports no transformers until it is called."""

import functools
from collections import OrderedDict
from typing import Any

from torch import nn

from fastpatch.generation.owner import Owner


class Generate(Owner):
    """Pickles name this class: keep its place and its argument."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        functools.update_wrapper(self, type(model).generate, ("__name__", "__doc__"), ())  # type: ignore
        self.__wrapped__ = type(model).generate.__get__(model)  # type: ignore[attr-defined]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from fastpatch.generation.loop import generate

        return generate(self, *args, **kwargs)

    def __reduce__(self) -> Any:
        return Generate, (self.model,)  # a copy records its own graphs


def installed_on(module: nn.Module) -> Generate | None:
    found = vars(module).get("generate")
    return found if isinstance(found, Generate) else None


def install(module: nn.Module) -> None:
    if "generate" not in vars(module) and hasattr(type(module), "generate") and hasattr(type(module), "_sample"):
        vars(module)["generate"] = Generate(module)


def uninstall(module: nn.Module) -> None:
    if generate := installed_on(module):
        generate.steps = OrderedDict()
        del vars(module)["generate"]
