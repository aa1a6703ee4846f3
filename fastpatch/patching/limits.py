"""What patch_model's `kinds`, `include` and `exclude` allow the operators of each module, in a program or a graph."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

LIMITED_KINDS = "_fastpatch_limited_kinds"  # the attribute of a module that the options limit

Kinds = frozenset[str] | None  # None stands for all
Switch = Callable[[Kinds], AbstractContextManager[None]]


def kinds_of(module: nn.Module) -> Kinds:
    """The kinds of kernel that the operators of this module's own forward may run on."""
    return vars(module).get(LIMITED_KINDS)


def allows(module: nn.Module, kind: str) -> bool:
    return (kinds := kinds_of(module)) is None or kind in kinds


def has_mixed_kinds(model: nn.Module) -> bool:
    return len(set(map(kinds_of, model.modules()))) > 1


def add_switches(twin: nn.Module, switch: Switch) -> Any:
    """Has each module with other kinds than its parent's run inside `switch` of its own. Returns the twin."""
    for parent in twin.modules():
        for child in parent.children():
            # A list is never called, so its members cannot count on it to have switched.
            if kinds_of(child) != kinds_of(parent) or isinstance(parent, nn.ModuleList | nn.ModuleDict):
                child._compiled_call_impl = functools.partial(_call_limited, switch, child)  # torch calls this if set
    return twin


def _call_limited(switch: Switch, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with switch(kinds_of(module)):
        return module._call_impl(*args, **kwargs)
