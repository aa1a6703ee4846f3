"""The wrappers that trainers put around a model's forward, and that do nothing which a replay would miss."""

import inspect
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

_MIXED_PRECISION = ("accelerate.utils.operations", "torch.amp.autocast_mode")
_TRL = "trl.trainer.utils"  # its forward with a fused head, which passes any ordinary call on


def leads_to_stock_forward(module: nn.Module) -> bool:
    """Whether the instance's forward is the class's, inside such wrappers."""
    layer = vars(module).get("forward")
    while layer is not None and layer is not type(module).forward:
        if getattr(layer, "is_stock_in_eval", False):
            return True
        layer = layer.__func__ if isinstance(layer, MethodType) else _inside(layer)
    return layer is not None


def _home_of(wrapper: Any) -> str:
    return getattr(wrapper, "__globals__", {"__name__": type(wrapper).__module__})["__name__"]


def _inside(wrapper: Any) -> Any:
    """What a known wrapper calls, or None."""
    if (home := _home_of(wrapper)) == _TRL:
        return inspect.getclosurevars(wrapper).nonlocals.get("original_forward")
    is_known = home in _MIXED_PRECISION or getattr(type(wrapper), "only_replays", False)
    return getattr(wrapper, "__wrapped__", None) if is_known else None


def rewrapped(wrapper: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of such a wrapper that calls a changed function. Any other value is returned as it is."""
    if not callable(wrapper) or _home_of(wrapper) not in (_TRL, *_MIXED_PRECISION):
        return wrapper
    if type(wrapper) is not FunctionType:
        copy = object.__new__(type(wrapper))
        vars(copy).update({name: change(x) for name, x in vars(wrapper).items()})
        return copy
    cells = tuple(CellType(change(cell.cell_contents)) for cell in wrapper.__closure__ or ())
    copy = FunctionType(wrapper.__code__, wrapper.__globals__, wrapper.__name__, wrapper.__defaults__, cells)
    copy.__kwdefaults__ = wrapper.__kwdefaults__
    vars(copy).update({name: change(x) for name, x in vars(wrapper).items()})
    return copy
