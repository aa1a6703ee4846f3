"""Methods that we put on one model, whose class must not change. Every kind of copy gets its own."""

import functools
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any, ClassVar

from torch import nn
from torch.compiler import is_compiling

from fastpatch.compat import accelerate
from fastpatch.compat.twins import twin_of
from fastpatch.pickles import pickled_as


class Method:
    """An instance attribute in place of the method `name`, which it can call as `__wrapped__`.

    A copy is made by calling the class, maybe before the model has any attributes.

    It holds its model weakly, so that `del model` frees it at once. Yet like a bound method it can be called after the
    last other reference is gone, as in `load().generate(...)`: it keeps the model's attributes, and builds it anew.
    """

    # functools.wraps copies a dictionary but no slot. In another's wrapper, guards would watch all the attributes.
    __slots__ = "__dict__", "__weakref__", "_attributes"
    name: ClassVar[str]

    def __init__(self, model: nn.Module, inner: Callable[..., Any] | None = None) -> None:
        self._class, self._attributes = type(model), vars(model)
        self._model: Callable[[], Any] = weakref.ref(
            model, functools.partial(_break_cycle, vars(model), weakref.ref(self))
        )
        self.inner = inner  # what others had put on the instance
        self.__name__, self.__doc__ = self.name, getattr(type(model), self.name).__doc__

    @property
    def model(self) -> Any:
        if (model := self._model()) is None:
            model = object.__new__(self._class)
            object.__setattr__(model, "__dict__", self._attributes)
            self._model = lambda: model
            detach_all(model)  # the copiers, which refer to the model that died
        return model

    @property
    def is_alive(self) -> bool:
        """Whether its model still exists."""
        return self._model() is not None

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The class is asked each time, as its method may have been replaced since."""
        model = self.model
        if self.inner is not None:
            return self.inner
        function = getattr(type(model), self.name)
        return functools.partial(function, model) if is_compiling() else function.__get__(model)  # Dynamo cannot bind

    @property
    def __code__(self) -> CodeType:  # torch.export reads it
        return getattr(type(self.model), self.name).__code__

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model,) if self.inner is None else (self.model, self.inner)

    def release(self) -> None:
        """Frees what the method holds, when it is taken off its model."""

    @classmethod
    def install(cls, model: nn.Module) -> None:
        """Puts a new one on `model`, around whatever the instance has under that name."""
        inner = vars(model).get(cls.name)
        attach(cls(model) if inner is None else cls(model, inner))


def _break_cycle(attributes: dict[str, Any], method: "weakref.ref[Method]", _: object) -> None:
    """Takes a method out of the attributes of its model, which has just died."""
    for name, value in list(attributes.items()):
        if value is not None and value is method():
            del attributes[name]


def _copy_with(copier: Callable[..., Any], model: "weakref.ref[nn.Module]", *args: Any) -> Any:
    return copier(model(), *args)


def _add_copiers(model: nn.Module) -> None:
    for name, copier in _COPIERS.items():
        vars(model).setdefault(name, functools.partial(_copy_with, copier, weakref.ref(model)))


def attach(method: Method) -> None:
    """Puts a method on its model."""
    vars(method.model)[method.name] = method
    _add_copiers(method.model)


def detach_all(model: nn.Module) -> list[Method]:
    """Takes our methods off `model`, and returns those that no other wrapper had covered."""
    state, detached = vars(model), []
    for name, value in list(state.items()):
        if _is_copier(name, value):
            del state[name]
        elif isinstance(value, Method) and name in accelerate.SAVED_FORWARDS:
            state[name] = value.__wrapped__
        elif isinstance(value, Method) and name == value.name:
            detached.append(value)
            if value.inner is None:
                del state[name]
            else:
                state[name] = value.inner
    return detached


def _is_copier(name: str, value: Any) -> bool:
    """A model that 0.2.0 pickled has the copier itself in a `partial`."""
    return name in _COPIERS and isinstance(value, functools.partial) and value.func in (_copy_with, _COPIERS[name])


def _reduce(model: nn.Module, protocol: int) -> Any:
    """Leaves our methods out of the state, which a shallow copy would share, and has them made anew."""
    reduced = type(model).__reduce_ex__(model, protocol)
    if isinstance(reduced, str) or len(reduced) < 3 or not isinstance(reduced[2], dict):
        return reduced
    create, arguments, state, *rest = reduced
    # One around another's wrapper stays in the state, and is bound to whichever model that wrapper is.
    own = {name: type(x) for name, x in state.items() if isinstance(x, Method) and x.name == name and x.inner is None}
    state = {name: value for name, value in state.items() if name not in own and not _is_copier(name, value)}
    return rebuild, (create, arguments, tuple(own.values())), state, *rest


@pickled_as("rebuild")
def rebuild(create: Callable[..., nn.Module], arguments: tuple[Any, ...], kinds: tuple[type[Method], ...]) -> nn.Module:
    """Makes an empty model with methods of its own."""
    model = create(*arguments)
    _add_copiers(model)
    for kind in kinds:
        attach(kind(model))
    return model


@pickled_as("replica_of")
def replica_of(model: nn.Module) -> nn.Module:
    """Makes a DataParallel replica with methods of its own."""
    replica = type(model)._replicate_for_data_parallel(model)
    for method in detach_all(replica):
        method.install(replica)
    return replica


def _scriptable(model: nn.Module) -> nn.Module:
    """TorchScript compiles the class's own forward, and so gets a twin without our methods."""
    twin = twin_of(model, keeps_wrapper=True)
    for module in twin.modules():
        detach_all(module)
    return getattr(twin, "__prepare_scriptable__", lambda: twin)()


# copy, pickle, DataParallel and TorchScript look these up on the instance.
_COPIERS: dict[str, Callable[..., Any]] = {"__reduce_ex__": _reduce, "_replicate_for_data_parallel": replica_of}
_COPIERS["__prepare_scriptable__"] = _scriptable
