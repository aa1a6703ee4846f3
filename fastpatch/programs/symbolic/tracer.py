"""Runs a function on real tensors, and writes down each of torch's functions and of our ops that it calls.

The function sees symbolic sizes, so the trace holds wherever its guards do. All that it learns from a tensor is a
layout: it may not read values, change a tensor that it was given, or tell autograd anything.
"""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fastpatch.ops.core.dispatch import PLAIN_TENSORS, Interceptor
from fastpatch.ops.core.layout import is_packed
from fastpatch.ops.core.operands import argument, device_of, storage_of, tensors_in, updates_statistics, written_by
from fastpatch.programs.symbolic.lines import Call, Kind, Line, Value
from fastpatch.programs.symbolic.sizes import NUMBERS, Real, Shape, Size, symbolic, take_back
from fastpatch.programs.symbolic.source import Source, TokenwisePart

# What a function may ask of a tensor. The first answers are the same at every size, and a guard repeats the last.
_FIXED = """dtype device layout dim ndim ndimension is_cuda is_cpu is_meta is_nested is_sparse is_mps is_xpu itemsize
    element_size get_device is_floating_point is_complex requires_grad is_inference _version promote_types"""
_FIXED_FACTS = frozenset(_FIXED.split())
_SIZES = frozenset({"shape", "size", "stride", "numel", "nelement", "nbytes", "storage_offset", "data_ptr"})
_GUARDED_FACTS = frozenset({"is_contiguous", "dim_order", "__len__"})
_AUTOGRAD_SWITCHES = frozenset({"requires_grad_", "detach_"})
# Whether these give their operand back goes by dtypes and settings, and so is the same at every size.
_BY_DTYPE = frozenset({"to", "type_as", "float", "half", "bfloat16", "dropout"})
_IS_CONSTANT = "_fastpatch_is_constant"
_LITERALS = (bool, int, str, type(None), type(Ellipsis))
_NAMED = (float, torch.dtype, torch.device, torch.layout, torch.memory_format)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Untraceable(Exception):
    """The function does something that no program can. The message says what."""


def as_constant(x: Tensor) -> Tensor:
    """Marks a tensor that nothing will ever change, so that a program may keep it."""
    setattr(x, _IS_CONSTANT, True)
    return x


def _concrete(value: Any) -> Any:
    kind = type(value)
    if kind in NUMBERS:
        return value.number
    if kind is slice:
        return slice(*map(_concrete, (value.start, value.stop, value.step)))
    if kind is dict:
        return {name: _concrete(item) for name, item in value.items()}
    if kind in (tuple, list, Shape, torch.Size):
        return (list if kind is list else tuple)(map(_concrete, value))
    return value


def _depends_on_values(func: OpOverload, args: Any) -> bool:
    if func is torch.ops.aten.index.Tensor:
        return any(x.dtype in (torch.bool, torch.uint8) for x in tensors_in(args[1]))
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


def _are_views(result: Any, args: Any) -> bool:
    given = set(map(storage_of, tensors_in(args)))
    return all(x.layout is torch.strided and storage_of(x) in given for x in tensors_in([result]))


class Tracer:
    """`fixed` tensors keep their layouts, as weights do. `settings` gives all else that decides what an op does.

    A function that `may_draw` can take random numbers from the default generator of its first tensor's device.
    """

    def __init__(
        self,
        varying: Sequence[Tensor],
        fixed: Sequence[Tensor],
        settings: Callable[[], object],
        *,
        may_draw: bool = False,
    ) -> None:
        self._draws_on = varying[0].device if may_draw else None
        self._kinds: frozenset[str] | None = None
        self._source, self._settings, self._entry_settings = Source(), settings, settings()
        self._source.parameters += [self._source.variable() for _ in (*varying, *fixed)]
        self._names = WeakIdKeyDictionary()  # so that a trace needs no more memory than a call
        self._names.update(zip((*varying, *fixed), self._source.parameters, strict=True))
        self._stand_ins: dict[int, str] = {}  # by id
        self._fixed, self._given = set(map(id, fixed)), {storage_of(x) for x in (*varying, *fixed)}
        self._is_in_a_call = self._has_written = False
        self._operands: set[int] = set()  # the storages of the call that is under way
        self._refusal: str | None = None
        if not self._fixed.isdisjoint(map(id, varying)):
            self.refuse("is handed one of its own buffers")

    def parameter(self, name: str, stand_in: object) -> None:
        """Adds a parameter, for which the function is handed this object. The caller keeps that alive."""
        self._source.parameters.append(name)
        self._stand_ins[id(stand_in)] = name

    def number(self, value: float, *, is_setting: bool) -> Size | Real:
        """Adds a parameter, and gives its stand-in. One that `is_setting` is expected to have few values."""
        self._source.parameters.append(name := f"number{len(self._source.parameters)}")
        return symbolic(self._source, name, value, is_width=is_setting, is_given=True)

    def take_back_numbers(self) -> None:
        """For the end of a run, when the caller holds none of their stand-ins any longer."""
        if take_back(self._source):
            self.refuse("keeps state")

    def knows(self, x: Tensor) -> bool:
        return x in self._names

    @contextlib.contextmanager
    def limited_to(self, kinds: frozenset[str] | None) -> Iterator[None]:
        """Marks the lines that are traced inside with the kinds of kernel that they may get."""
        outer, self._kinds = self._kinds, kinds
        yield
        self._kinds = outer

    def tokenwise(self, module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a module that is known to treat each token alone, although its lines may not show that."""
        start, result = len(self._source.lines), module(*args, **kwargs)
        if isinstance(result, Tensor) and result in self._names:
            operands = [self._text_of(x) for x in tensors_in([*args, *kwargs.values()])]
            with self._in_a_call():
                part = TokenwisePart(self._source.lines[start:], operands, self._value_of(result))
            self._source.tokenwise_parts.append(part)
        return result

    def refuse(self, what: str) -> NoReturn:
        self._refusal = self._refusal or what  # in case the function catches this
        raise Untraceable(what)

    def trace(self, function: Callable[[], Any]) -> Source:
        with _Operators(self), _Functions(self):
            result = function()
        if self._refusal:
            raise Untraceable(self._refusal)
        self._source.result = self._text_of(result)
        return self._source

    def _text_of(self, value: Any) -> str:
        kind = type(value)
        if kind in NUMBERS:
            return value.name
        if kind in _LITERALS or (kind is float and math.isfinite(value)):
            return repr(value)
        if kind in _NAMED:
            return self._source.constant(value, str(value).removeprefix("torch."))
        if kind is slice:
            return f"slice({', '.join(map(self._text_of, (value.start, value.stop, value.step)))})"
        if kind in (tuple, Shape, torch.Size, list):
            items = ", ".join(map(self._text_of, value))
            return f"[{items}]" if kind is list else f"({items}{',' * (len(value) == 1)})"
        if kind is dict:
            return "{" + ", ".join(f"{self._text_of(key)}: {self._text_of(x)}" for key, x in value.items()) + "}"
        if name := self._names.get(value) if isinstance(value, Tensor) else self._stand_ins.get(id(value)):
            return name
        if getattr(value, _IS_CONSTANT, False):
            return self._names.setdefault(value, self._source.constant(value, f"constant{len(self._source.constants)}"))
        self.refuse(
            "reads a tensor that is not the layer's" if isinstance(value, Tensor) else f"uses a {kind.__name__}"
        )

    def _arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        return ", ".join([*map(self._text_of, args), *(f"{name}={self._text_of(x)}" for name, x in kwargs.items())])

    def _targets(self, result: Any, guards: list[str]) -> str:
        """Names the tensors in a result. For one that has a name already, it adds to the `guards`."""
        if type(result) in PLAIN_TENSORS and result.layout is torch.strided:
            name = self._source.variable()
            if (known := self._names.setdefault(result, name)) != name:
                guards.append(f"{name} is {known}")
            return name
        if isinstance(result, tuple | list) and result:
            return "(" + "".join(f"{self._targets(x, guards)}, " for x in result).rstrip() + ")"
        self.refuse(f"gets a {type(result).__name__} from a tensor")

    @contextlib.contextmanager
    def _in_a_call(self) -> Iterator[None]:
        self._is_in_a_call, self._has_written = True, False
        try:
            with torch._C.DisableTorchFunction():
                yield
        finally:
            self._is_in_a_call = False

    def _value_of(self, x: Any) -> Any:
        if type(x) in NUMBERS:  # No pattern may go by its value, as that would not be guarded.
            return x.name
        if type(x) is slice:
            return slice(*self._value_of((x.start, x.stop, x.step)))
        if type(x) in (list, tuple, Shape):
            return (list if type(x) is list else tuple)(map(self._value_of, x))
        if not isinstance(x, Tensor):
            return x
        is_weight = id(x) in self._fixed
        is_contiguous = is_packed(x) if is_weight else x.is_contiguous()
        facts = x.dtype, x.device, tuple(x.shape), is_contiguous, is_weight, x.requires_grad, x.stride()
        return Value(self._names[x], *facts)

    def _described(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Call | None:
        results = (result,) if isinstance(result, Tensor) else result
        if not all(isinstance(x, Tensor) for x in results):
            return None
        keywords = {name: self._value_of(x) for name, x in kwargs.items()}
        return Call(function, tuple(map(self._value_of, args)), keywords, tuple(map(self._value_of, results)))

    def call(self, text: str, function: Callable[..., Any], args: Any, kwargs: Any, kind: Kind = Kind.COMPUTES) -> Any:
        """Makes a call that gives tensors, and adds its `text` to the trace."""
        if self._settings() != self._entry_settings or kwargs.get("out") is not None:
            self.refuse("switches one of torch's settings, has an autograd function, or passes `out`")
        with self._in_a_call():
            operands = tensors_in([*args, *kwargs.values()])
            self._operands = {storage_of(x) for x in operands if x.layout is torch.strided}
            self._note_writes(function, args, kwargs)
            result = function(*_concrete(args), **_concrete(kwargs))
            if self._has_written:
                kind = Kind.CHANGES
            elif kind is Kind.COMPUTES and _are_views(result, args):
                kind = Kind.VIEWS
            is_operand = isinstance(result, Tensor) and result in self._names
            if is_operand and not kind.has_effect:  # at another size, `contiguous` may have to copy
                if getattr(function, "__name__", "") not in _BY_DTYPE or "memory_format" in kwargs:
                    self._source.guard(f"{text} is {self._text_of(result)}")
                return result
            guards: list[str] = []
            targets = "" if kind.has_effect and (is_operand or result is None) else self._targets(result, guards)
            call = None if kind.has_effect else self._described(function, args, kwargs, result)
            self._source.lines.append(Line(kind, targets, text, call, self._kinds))
            for condition in guards:
                self._source.guard(condition)
        return result

    def call_parameter(
        self, owner: object, attribute: str, function: Callable[..., Any], args: Any, kwargs: Any, kind: Kind
    ) -> Any:
        """Adds a call of a parameter, or of its method if `attribute` is a dot and that method's name."""
        return self.call(
            f"{self._text_of(owner)}{attribute}({self._arguments(args, kwargs)})", function, args, kwargs, kind
        )

    def add_effect(self, function: Callable[..., None], *args: Any) -> None:
        """Adds a call that changes one of the program's parameters, and does not make it."""
        text = f"{self._source.constant(function, function.__name__)}({self._arguments(args, {})})"
        self._source.lines.append(Line(Kind.UPDATES, "", text))

    def function(self, func: Any, args: Any, kwargs: dict[str, Any], caller: str) -> Any:
        """Takes one of torch's functions, methods or properties."""
        is_property = func.__name__ == "__get__"
        name = func.__self__.__name__ if is_property else func.__name__
        if name in _FIXED_FACTS or func is torch._C._set_grad_enabled:  # A call in the other grad mode is refused.
            return func(*args, **kwargs)
        if func is torch._assert and type(args[0]) is bool:  # It has guarded any sizes that it compares.
            return func(*args, **kwargs)
        if name in _AUTOGRAD_SWITCHES and torch.is_grad_enabled():
            self.refuse(f"calls {name}")
        if is_property:
            text = f"{self._text_of(args[0])}.{name}"
        elif getattr(Tensor, name, None) is func:
            text = f"{self._text_of(args[0])}.{name}({self._arguments(args[1:], kwargs)})"
        else:
            text = f"{self._source.constant(func, name)}({self._arguments(args, kwargs)})"
        if name not in _SIZES | _GUARDED_FACTS:
            return self.call(text, func, args, kwargs)
        if name == "data_ptr" and not caller.startswith("fastpatch."):
            self.refuse("launches a kernel that no operator shows")
        with self._in_a_call():
            answer = func(*_concrete(args), **_concrete(kwargs))
        if id(args[0]) in self._fixed:
            return answer
        if name in _GUARDED_FACTS:
            self._source.guard(f"{text} == {answer!r}")
            self._source.fixes_a_length |= name == "__len__"
            return answer
        widths = (args[0].dim() - 1, -1) if name in ("shape", "size") and args[0].is_floating_point() else ()
        if type(answer) is int:
            return Size(self._source, text, answer, is_width=len(args) == 2 and args[1] in widths)
        whole = self._source.size(text)
        return Shape(Size(self._source, f"{whole}[{at}]", x, is_width=at in widths) for at, x in enumerate(answer))

    def _note_writes(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        written = written_by(func, args, kwargs)
        self._has_written |= not self._operands.isdisjoint(map(storage_of, written))
        if not self._given.isdisjoint(map(storage_of, written)):
            self.refuse("changes an input or a weight in place")

    def operator(self, mode: Interceptor, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Takes one of our ops, or an operator beneath one of torch's functions."""
        if func is torch.ops.aten.promote_types.default:
            return func(*args)
        if not self._is_in_a_call:
            if not hasattr(func, "choose"):
                self.refuse(f"runs {func.__name__}, which none of torch's functions shows")
            arguments, op = self._arguments(args, {}), self._source.constant(func, func._schema.name)
            text = f"{self._source.size(f'{op}.choose({arguments})', 'k')}({arguments})"
            return self.call(text, func, args, {}, Kind.LAUNCHES if func.is_listed else Kind.COMPUTES)
        self._note_writes(func, args, kwargs)
        if not isinstance(func, OpOverload):
            return func(*args)
        # Inference mode leaves composites whole. The operator's own test also counts those that exist in Python alone.
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
            with mode:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        is_random = torch.Tag.nondeterministic_seeded in func.tags and argument(func, args, kwargs, "dropout_p", 1)
        is_random = is_random and device_of(args, kwargs) != self._draws_on
        is_reshaping = torch.Tag.inplace_view in func.tags and func is not torch.ops.aten.detach_.default
        if is_random or is_reshaping or updates_statistics(func, args, kwargs) or _depends_on_values(func, args):
            self.refuse(f"runs {func.overloadpacket.__name__}")
        return func(*args, **kwargs)


class _Functions(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._tracer.function(func, args, kwargs or {}, _calling_module())


def _calling_module() -> str:
    """It is a function of its own, as a frame that holds its caller is taken for a signal's handler."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name == "__torch_function__":  # A mode has only passed the call on.
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")


class _Operators(Interceptor):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._tracer.operator(self, func, args, kwargs or {})
