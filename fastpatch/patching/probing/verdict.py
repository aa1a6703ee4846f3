"""What a rule concludes about a module."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, TypeVar

from torch import nn
from torch.jit import ScriptModule

from fastpatch.compat import accelerate, formats, kernels, modeling
from fastpatch.guards.patches import Guards
from fastpatch.patching.swap import Patched, is_setting, stock_class, swap

Result = TypeVar("Result")


class Unrecognised(Exception):
    """Raised inside a rule, with the reason that the report will give."""


@dataclass(frozen=True)
class Verdict:
    kind: str
    mixin: type[Patched] | None = None
    plan: Any = None
    reason: str | None = None  # why the module stays stock
    pre_hook: Callable[..., Any] | None = None  # for a model, whose class must not change
    guards: Guards | None = None  # which every mixin comes with

    def swap(self, module: nn.Module) -> None:
        """Gives the patch to the module that was judged, to one that is alike, or to a stand-in."""
        assert self.mixin and self.guards
        swap(module, self.mixin, plan=self.plan, kind=self.kind, guards=self.guards)


@dataclass
class Findings:
    """The verdicts of one patch_model call."""

    verdicts: dict[nn.Module, Verdict] = field(default_factory=dict)
    _likenesses: dict[nn.Module, Hashable] = field(default_factory=dict)
    _by_likeness: dict[Hashable, Any] = field(default_factory=dict)

    def remember(self, module: nn.Module, probe: Callable[..., Result], *context: object) -> Result:
        """Gives `probe(module, *context)`, which runs only for the first of the modules that are alike."""
        key = probe, self._likeness(module)
        if key not in self._by_likeness:
            self._by_likeness[key] = probe(module, *context)
        return self._by_likeness[key]

    def _likeness(self, module: nn.Module) -> Hashable:
        """Equal for modules that behave alike: same class, attributes, tensor shapes and children."""
        if module not in self._likenesses:
            tensors, state = dict((*module._parameters.items(), *module._buffers.items())), own_state(module)
            # Around children with weights, stock's code keeps running, or the rule shows that it ignores this number.
            if any(tensor_names(inner) for child in module.children() for inner in child.modules()):
                state.pop(modeling.LAYER_INDEX, None)
            state.pop(modeling.unread_attribute(module), None)
            if formats.name_of(module):  # The objects that hold its scales are its own, as a weight is.
                state = settings(module)
            self._likenesses[module] = (
                stock_class(module),
                tuple((name, _identity(value)) for name, value in state.items()),
                tuple((name, None if tensor is None else tuple(tensor.shape)) for name, tensor in tensors.items()),
                tuple((name, self._likeness(child)) for name, child in module._modules.items() if child is not None),
            )
        return self._likenesses[module]


_TORCH_STATE = frozenset(vars(nn.Module()))
_FOREIGN_STATE = frozenset(
    {"forward", "_compiled_call_impl", "gradient_checkpointing"}
    | {accelerate.HOOK, *accelerate.SAVED_FORWARDS, kernels.REPOSITORY, kernels.FUNCTIONS}
)


def own_state(module: nn.Module) -> dict[str, Any]:
    """The attributes that the module's own class gave it."""
    return {
        name: value
        for name, value in vars(module).items()
        if name not in _TORCH_STATE and name not in _FOREIGN_STATE and not name.startswith(("_fastpatch", "_is_hf_"))
    }


def is_scripted(module: nn.Module) -> bool:
    """Whether TorchScript runs the module, which then has no Python forward to probe or to swap."""
    return isinstance(module, ScriptModule)


def tensor_names(module: nn.Module) -> list[str]:
    """The module's own parameters and buffers that are not None."""
    return [name for name, x in (*module._parameters.items(), *module._buffers.items()) if x is not None]


def settings(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in own_state(module).items() if is_setting(name, value)}


def _identity(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_identity, value))
    if type(value) is dict:  # each of PEFT's layers has several
        return dict, _identity(list(value.items()))
    if type(value) is set:
        return set, frozenset(map(_identity, value))
    if isinstance(value, bool | int | float | str):
        return type(value), value
    if isinstance(value, MethodType):  # one that is bound to a module counts as part of that module
        return value.__func__, isinstance(value.__self__, nn.Module) or id(value.__self__)
    return id(value)
