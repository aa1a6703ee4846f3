"""Swaps a module's class in place, and back."""

import contextlib
import functools
import importlib.metadata
import inspect
import pickle
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any, ClassVar

from torch import Tensor, nn

from fastpatch.compat import accelerate, kernels, modeling, other_libraries
from fastpatch.compat.formats import compressed
from fastpatch.guards.patches import GUARDS, Guards
from fastpatch.guards.snapshots import ABSENT, differs, is_plain_data
from fastpatch.patching.programs.entry import histories, with_programs
from fastpatch.pickles import pickled_as
from fastpatch.version import __version__

ENTRY = "_fastpatch_entry"  # (kind, reason or None) on every module that the report lists
PLAN = "_fastpatch_plan"
SWITCHES = ("training", "gradient_checkpointing")  # probes run with either value
_PLAIN_VALUES = (bool, int, float, str, tuple, type(None))


def is_setting(name: str, value: Any) -> bool:
    """Whether an attribute may be part of what a probe verified."""
    return isinstance(value, _PLAIN_VALUES) and not name.startswith("_") and name not in SWITCHES


class Patched(nn.Module):
    """Base of the mixins that rules put in front of a stock class. `super().forward` is the stock forward."""

    label: ClassVar[str]
    _swapped_bases: ClassVar[tuple[type, type]]
    _fastpatch_plan: Any  # what the rule learned about this module: immutable plain data
    _fastpatch_guards: Guards
    _fastpatch_has_programs: ClassVar[bool] = False
    _fastpatch_may_skip_padding: Any = False
    _fastpatch_reads_afresh: ClassVar[bool] = False  # whether no attribute of the module's is built into the patch
    _fastpatch_never_skipped: ClassVar[str | None] = None  # why no program may stand for a layer that has this patch

    def __init_subclass__(cls, **options: Any) -> None:
        if "_swapped_bases" in vars(cls):  # a hook of the stock class may want arguments, or register the class
            modeling.prepare_subclass(cls)
        else:
            super().__init_subclass__(**options)

    def obstacle(self) -> str | None:
        """Why calls take the stock path for now, if they do."""
        name = self._fastpatch_guards.broken(self)
        return name and _changed(name)

    def _fastpatch_release(self) -> None:
        """Drops what the patch has cached for this module, when it is undone."""

    def _get_name(self) -> str:
        return self.label

    def __setattr__(self, name: str, value: Any) -> None:
        if name in SWITCHES:  # Trainer and sentence-transformers set the mode for every call
            return super().__setattr__(name, value)
        if name == "forward" and kernels.is_hub_forward(self, value):  # train() and eval() choose hub kernels anew
            use_class_forward(self)
            return
        before = getattr(self, name, ABSENT)
        super().__setattr__(name, value)
        _after_change(self, name, before)

    def __delattr__(self, name: str) -> None:
        before = getattr(self, name, ABSENT)
        super().__delattr__(name)
        _after_change(self, name, before)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        before = getattr(self, name, ABSENT)
        super().register_parameter(name, param)
        _after_change(self, name, before)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        before = getattr(self, name, ABSENT)
        super().register_buffer(name, tensor, persistent)
        _after_change(self, name, before)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        before = getattr(self, name, ABSENT)
        super().add_module(name, module)
        _after_change(self, name, before)

    def __reduce_ex__(self, protocol: Any) -> Any:
        mixin, stock = self._swapped_bases
        if type(self) is not swapped_class(mixin, stock):  # someone swapped again, and has their own rules
            return super().__reduce_ex__(protocol)
        state = dict(self.__getstate__())
        patch = pickle.dumps((mixin, state.pop(PLAN)))
        return revive, (stock, _stamp(), state.pop(ENTRY)[0], patch, state.pop(GUARDS)), state


def _changed(name: str) -> str:
    return f"its {name} changed after patching; call patch_model again"


def _after_change(module: nn.Module, name: str, before: object) -> None:
    """Undoes the patch if an attribute that it was verified with now has another value."""
    guards = vars(module).get(GUARDS)
    if guards is None or name in SWITCHES or name == "forward" or getattr(module, "_fastpatch_reads_afresh", False):
        return
    value = getattr(module, name, ABSENT)
    if name in guards.tensors:  # its values are read on each call; FSDP and pruning delete it and put another
        has_changed = name in guards.names and value is None
    elif isinstance(before, nn.Module) and isinstance(value, nn.Module):  # called as it is, or guarded on each call
        has_changed = False
    else:
        is_same = value is before or (is_plain_data(before) and is_plain_data(value) and not differs(value, before))
        has_changed = not is_same and (name in guards.names or is_setting(name, before))
    if has_changed:
        kind = vars(module)[ENTRY][0]
        restore(module)
        vars(module)[ENTRY] = kind, _changed(name)


@functools.cache
def _stamp() -> str:
    return f"fastpatch {__version__} and transformers {importlib.metadata.version('transformers')}"


@pickled_as("revive")
def revive(stock: type[nn.Module], stamp: str, kind: str, patch: bytes, guards: Guards | bytes = b"") -> nn.Module:
    """Makes an empty module with its patch, unless that was verified against other code."""
    module = object.__new__(stock)
    if stamp != _stamp():
        vars(module)[ENTRY] = kind, f"it was pickled with {stamp}; call patch_model again"
    elif loaded := Guards.load(guards) if isinstance(guards, bytes) else guards:
        mixin, plan = pickle.loads(patch)
        swap(module, mixin, plan=plan, kind=kind, guards=loaded)
    else:
        vars(module)[ENTRY] = kind, _changed("code")
    return module


@functools.cache
def swapped_class(mixin: type[Patched], stock: type[nn.Module]) -> type:
    # Weight decay, _no_split_modules, FSDP wrapping and output capturing all go by the stock name.
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "_swapped_bases": (mixin, stock)}
    forward = with_programs(mixin.forward) if mixin._fastpatch_has_programs else mixin.forward
    cls: Any = type(stock.__name__, (mixin, stock), {**names, "forward": _with_signature(forward, stock.forward)})
    cls._swapped_forward = cls.forward
    return cls


def can_swap(module: nn.Module) -> bool:
    """CPython lays an object out by its first bases, and changes its class only to one with the same layout."""
    cls: Any = type(module)
    while cls is not nn.Module and cls.__base__ is not object:
        cls = cls.__base__
    return cls is nn.Module or "__slots__" not in vars(cls)  # which abc.ABC has


def has_edited_class(module: nn.Module) -> bool:
    """Whether someone has replaced our forward, as `type(module).forward = ...` does on a patched module."""
    cls: Any = type(module)
    return isinstance(module, Patched) and cls.forward is not cls._swapped_forward


def _with_signature(ours: Any, stock: Any) -> Any:
    """A copy of `ours` that shows stock's parameters, by which the kernels library checks a layer."""
    copy: Any = FunctionType(ours.__code__, ours.__globals__, ours.__name__, ours.__defaults__, ours.__closure__)
    copy.__signature__ = inspect.signature(stock)
    return copy


@functools.cache
def _unswapped_class(cls: type) -> Any:
    """`cls` without our swap. One made on top of ours, such as FSDP2's, is rebuilt on the stock class."""
    if not issubclass(cls, Patched):
        return cls
    if "_swapped_bases" in vars(cls):
        return cls._swapped_bases[1]
    members = dict(vars(cls))
    if getattr(members.get("forward"), "__wrapped__", None) is getattr(super(cls, cls), "forward"):  # noqa: B009
        del members["forward"]  # a wrapper of our forward, which __init_subclass__ will make anew
    return type(cls.__name__, tuple(map(_unswapped_class, cls.__bases__)), members)


def stock_class(module: nn.Module) -> Any:
    """The class that the module has without our patch."""
    cls: Any = type(module)
    return _unswapped_class(cls)


def _is_own_forward(module: nn.Module, value: Any) -> bool:
    return isinstance(value, MethodType) and value.__self__ is module and value.__func__ is type(module).forward


def _instance_forward(module: nn.Module) -> Any:
    return vars(module).get(accelerate.forward_slot(module))


def has_hub_forward(module: nn.Module) -> bool:
    """Whether the instance runs a hub kernel in place of its class's forward."""
    return kernels.is_hub_forward(module, _instance_forward(module))


def has_foreign_hook(module: nn.Module) -> bool:
    """Whether it has a forward hook other than ours and the harmless ones of transformers'."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return not all(
        is_our_hook(x) or modeling.is_output_recorder(x) or modeling.only_asks_for_gradients(x) for x in hooks
    )


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether the instance runs something other than its class's forward, or a hub kernel that stands for it."""
    forward = _instance_forward(module)
    return not (
        forward is None
        or _is_own_forward(module, forward)
        or getattr(forward, "is_stock_in_eval", False)
        or kernels.is_hub_forward(module, forward)
    )


def use_class_forward(module: nn.Module) -> None:
    """Drops the forward that the instance has, from beneath accelerate's wrapper if there is one."""
    if (slot := accelerate.forward_slot(module)) == "forward":
        vars(module).pop(slot, None)
    else:
        vars(module)[slot] = MethodType(type(module).forward, module)


def _set_class(module: nn.Module, cls: type) -> None:
    # accelerate and diffusers keep forward as a bound method, which a new class alone would not reach.
    slots = (
        (vars(module), "forward"),
        (vars(module), accelerate.HOOKED_FORWARD),
        *other_libraries.saved_forwards(module),
    )
    bound = [(table, name) for table, name in slots if _is_own_forward(module, table.get(name))]
    if vars(module).get(compressed.WRAPPED_FORWARD) is type(module).forward:  # which keeps the plain function
        vars(module)[compressed.WRAPPED_FORWARD] = cls.forward  # type: ignore[attr-defined]
    object.__setattr__(module, "__class__", cls)
    for table, name in bound:
        table[name] = MethodType(type(module).forward, module)


def swap(module: nn.Module, mixin: type[Patched], *, plan: object, kind: str, guards: Guards) -> None:
    """Puts `mixin` in front of the module's class, and in the place of any hub kernel."""
    vars(module).update({PLAN: plan, GUARDS: guards, ENTRY: (kind, None)})
    _set_class(module, swapped_class(mixin, type(module)))  # type: ignore[arg-type]
    if has_hub_forward(module):
        use_class_forward(module)


def is_our_hook(hook: Any) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("fastpatch.")


def restore(module: nn.Module) -> None:
    """Undoes any patch of this one module."""
    if isinstance(module, Patched):
        module._fastpatch_release()
        histories.pop(module, None)
        _set_class(module, stock_class(module))
        if (hub_forward := kernels.chosen_forward(module)) and not has_foreign_forward(module):
            vars(module)[accelerate.forward_slot(module)] = hub_forward
    for key, hook in list(module._forward_pre_hooks.items()):
        if is_our_hook(hook):
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
    for name in (PLAN, GUARDS, ENTRY):
        vars(module).pop(name, None)


@contextlib.contextmanager
def all_or_nothing(model: nn.Module) -> Iterator[None]:
    """Puts every module's class, attributes and pre-hooks back if the block is left by an exception, or by Ctrl-C."""
    classes = [(module, type(module)) for module in model.modules()]
    tables = (x for m, _ in classes for x in (vars(m), m._forward_pre_hooks, m._forward_pre_hooks_with_kwargs))
    saved: list[tuple[Any, Any]] = [(table, table.copy()) for table in tables]
    try:
        yield
    except BaseException:
        for module, cls in classes:
            object.__setattr__(module, "__class__", cls)
        for table, content in saved:
            table.clear()
            table.update(content)
        raise
