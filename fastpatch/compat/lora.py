"""What we rely on in PEFT: how a call names an adapter for each row, and what a LoRA layer consists of.

PEFT is never imported here. A model that has none of its classes has no need of it.
"""

import functools
import sys
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

NAMES, NO_ADAPTER = "adapter_names", "__base__"  # the keyword, and the name of none
ASKED_WHEN_WRAPPED = "get_submodule"  # a method of the model's, which PEFT calls as it adds its layers
_HOME = "peft.tuners.lora"


class Lora(NamedTuple):
    """One adapter of one layer."""

    down: Tensor
    up: Tensor
    scale: float
    dropout: float  # the rate, or 0 outside training mode


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, ())


def is_wrapper(module: object) -> bool:
    return isinstance(module, _loaded("peft.peft_model", "PeftModel"))


def calling_wrapper(frame: FrameType | None) -> nn.Module | None:
    """The wrapper whose code has led to this frame, through nothing but PEFT's."""
    while frame and frame.f_globals.get("__name__", "").startswith("peft."):
        if is_wrapper(found := frame.f_locals.get("self")):
            return found
        frame = frame.f_back
    return None


def model_within(wrapper: nn.Module) -> nn.Module | None:
    """None unless it is LoRA that wraps it."""
    tuner = wrapper._modules.get("base_model")
    return tuner._modules["model"] if tuner is not None and type(tuner) is _loaded(_HOME, "LoraModel") else None


def layer_classes() -> Any:
    """Those that PEFT hands a call's names, with a hook on each."""
    return _loaded(_HOME, "LoraLayer"), _loaded("peft.utils.other", "AuxiliaryTrainingWrapper")


def _hook() -> Any:
    return _loaded(f"{_HOME}.model", "_adapter_names_pre_forward_hook")


def names_in(hook: Any) -> list[str] | None:
    """None unless this is such a hook."""
    return list(hook.keywords[NAMES]) if type(hook) is functools.partial and hook.func is _hook() else None


def give_names(layer: nn.Module, names: list[str]) -> None:
    layer.register_forward_pre_hook(functools.partial(_hook(), **{NAMES: names}), with_kwargs=True)


def dropouts_of(layer: Any) -> list[nn.Module]:
    return list(layer._modules["lora_dropout"].values()) if "lora_dropout" in layer._modules else []


def adapters_of(layer: Any, *, are_named: bool) -> dict[str, Lora] | None:
    """Those that a call may name, or else the active ones. None unless it is a linear layer with plain LoRA."""
    is_known = type(layer).__module__.startswith(_HOME) and hasattr(layer, "_mixed_batch_forward")
    if not is_known or layer.lora_embedding_A or layer.merged:
        return None
    found = {}
    for name in () if layer.disable_adapters else layer.lora_A if are_named else layer.active_adapters:
        if name in layer.lora_A:
            down, up, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
            is_plain = all(type(x) is nn.Linear and x.bias is None for x in (down, up))
            if not is_plain or type(dropout) not in (nn.Dropout, nn.Identity) or name in layer.lora_variant:
                return None
            rate = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
            found[name] = Lora(down.weight, up.weight, float(layer.scaling[name]), rate)
    return found
