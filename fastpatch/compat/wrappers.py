"""The wrappers that trainers put around a model's forward, and that do nothing which a replay would miss."""

import inspect
from types import MethodType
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


def _inside(wrapper: Any) -> Any:
    """What a known wrapper calls, or None."""
    home = getattr(wrapper, "__globals__", {"__name__": type(wrapper).__module__})["__name__"]
    if home == _TRL:
        return inspect.getclosurevars(wrapper).nonlocals.get("original_forward")
    is_known = home in _MIXED_PRECISION or getattr(type(wrapper), "only_replays", False)
    return getattr(wrapper, "__wrapped__", None) if is_known else None
