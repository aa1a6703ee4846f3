"""Whether any code but the libraries' own can see, or change, what passes between a model's modules."""

import functools
from typing import Any

from torch import nn

from fastpatch.compat import accelerate, wrappers
from fastpatch.guards.origins import Origin, home_of, origin_of
from fastpatch.guards.switches import has_global_hooks
from fastpatch.patching.swap import has_edited_class, has_foreign_forward, has_foreign_hook, stock_class


def is_users(function: Any) -> bool:
    """Whether it is, or wraps, a function or a class of the user's."""
    function = function.func if type(function) is functools.partial else getattr(function, "__func__", function)
    return function is not None and (
        origin_of(home_of(function)) is Origin.USER or is_users(getattr(function, "__wrapped__", None))
    )


def _is_hooked(module: nn.Module) -> bool:
    if has_foreign_hook(module):
        return True
    return accelerate.HOOK in vars(module) or (
        has_foreign_forward(module) and not wrappers.leads_to_stock_forward(module)
    )


def has_watchers(model: nn.Module) -> bool:
    """It runs while the GPU waits, so it asks little of each module."""
    modules, by_class = [model], {}
    for module in modules:
        state, by_class[type(module)] = vars(module), module
        if (state["_forward_pre_hooks"] or state["_forward_hooks"] or "forward" in state) and _is_hooked(module):
            return True
        modules += filter(lambda child: child is not None, state["_modules"].values())
    return has_global_hooks() or any(
        has_edited_class(x) or is_users(cls := stock_class(x)) or is_users(cls.forward) for x in by_class.values()
    )
