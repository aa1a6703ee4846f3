"""Keeps the adapters that a call names from all other calls.

PEFT tells its layers a call's names with hooks, which every thread would see. So such a call runs on a twin of the
model that has hooks of its own. No graph is recorded for a twin: only steps on pages serve it, with the names as data.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from fastpatch.compat import lora
from fastpatch.compat.generation import Model
from fastpatch.compat.twins import twin_of
from fastpatch.compat.wrappers import leads_to_stock_forward
from fastpatch.patching.methods import detach_all
from fastpatch.patching.programs.watchers import ProgramUse, programs

NOT_IN_PAGES = "its rows name their adapters, and could not use pages"


class NamedAdapters(NamedTuple):
    model: Model  # of which the call runs a twin
    names: list[str]  # one for each row, or none if only that twin can run the call


class Twin:
    """It has copies of PEFT's layers and of the modules around those, and shares all others with the model."""

    def __init__(self, model: nn.Module) -> None:
        classes, shared = lora.layer_classes(), dict[nn.Module, nn.Module]()
        _find_shared(model, classes, shared)
        self.model = twin_of(model, given=shared, keeps_wrapper=True)
        self.pairs = list(_copies(model, self.model))
        self.layers = [copy for _, copy in self.pairs if isinstance(copy, classes)]
        for _, copy in self.pairs:
            detach_all(copy)  # Our methods would run the original.
            hooks = (item for item in copy._forward_pre_hooks.items() if lora.names_in(item[1]) is None)
            copy._forward_pre_hooks = OrderedDict(hooks)
            copy._forward_pre_hooks_with_kwargs = copy._forward_pre_hooks_with_kwargs.copy()

    @property
    def names(self) -> list[str] | None:
        """Those that it has been given. They are withheld if another hook says more, as aLoRA's does."""
        found = list(map(lora.names_in, self.layers[-1]._forward_pre_hooks.values()))
        return [] if len(found) > 1 else next(iter(found), None)

    def has_unknown_wrappers(self, root: nn.Module) -> bool:
        """Whether this copy, or one within it, has an unknown wrapper, which may run the original."""
        start = [copy for _, copy in self.pairs].index(root)
        return any("forward" in vars(copy) and not leads_to_stock_forward(x) for x, copy in self.pairs[start:])

    @contextlib.contextmanager
    def in_use(self) -> Iterator[Any]:
        """What the model's code assigns to a copy, as some models keep an offset for the next call, is handed back."""
        before = [dict(vars(copy)) for _, copy in self.pairs]
        try:
            with programs(ProgramUse.OFF):
                yield self.model
        finally:
            for (module, copy), old in zip(self.pairs, before, strict=True):
                vars(module).update({name: x for name, x in vars(copy).items() if x is not old.get(name, old)})


def _find_shared(module: nn.Module, classes: Any, shared: dict[nn.Module, nn.Module]) -> bool:
    are_shared = [_find_shared(child, classes, shared) for child in module._modules.values() if child is not None]
    if all(are_shared) and not isinstance(module, classes):
        shared[module] = module
    return module in shared


def _copies(module: Any, twin: Any) -> Iterator[tuple[nn.Module, nn.Module]]:
    if twin is not module:
        yield module, twin
        for name, child in module._modules.items():
            yield from _copies(child, twin._modules[name])


def with_names(model: Model, names: list[str] | None) -> contextlib.AbstractContextManager[Any]:
    """Gives a model on which each row of a batch has its adapter. Without names, that is the model itself."""
    if names is None:
        return contextlib.nullcontext(model)
    twin = Twin(model)
    for layer in twin.layers:
        lora.give_names(layer, names)
    return twin.in_use()
