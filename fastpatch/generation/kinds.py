"""Applies patch_model's `kinds`, `include` and `exclude` to the kernels of a recorded step."""

import functools
from typing import Any

from torch import nn

from fastpatch.compat.twins import twin_of
from fastpatch.graphs import fusion
from fastpatch.patching.programs.state import LIMITED_KINDS

Kinds = frozenset[str] | None  # None stands for all


def kinds_of(module: nn.Module) -> Kinds:
    """The kinds of kernel that the operators of this module's own forward may run on."""
    return vars(module).get(LIMITED_KINDS)


def allows(module: nn.Module, kind: str) -> bool:
    return (kinds := kinds_of(module)) is None or kind in kinds


def with_limits(model: nn.Module) -> Any:
    """The model itself, or a twin in which each module with other kinds than its parent's switches to its own."""
    if len(set(map(kinds_of, model.modules()))) == 1:
        return model
    twin = twin_of(model)
    for parent in twin.modules():
        for child in parent.children():
            # A list is never called, so its members cannot count on it to have switched.
            if kinds_of(child) != kinds_of(parent) or isinstance(parent, nn.ModuleList | nn.ModuleDict):
                child._compiled_call_impl = functools.partial(_call_limited, child)  # torch calls this if it is set
    return twin


def _call_limited(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with fusion.limited_to(kinds_of(module)):
        return module._call_impl(*args, **kwargs)
