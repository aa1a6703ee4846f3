"""What we rely on in accelerate: the attributes that its wrappers leave on a module."""

import torch
from torch import nn

HOOK = "_hf_hook"
HOOKED_FORWARD = "_old_forward"  # what the hook's wrapper calls
SAVED_FORWARDS = (HOOKED_FORWARD, "_original_forward")  # the second is kept by its autocast wrapper


def forward_slot(module: nn.Module) -> str:
    """The instance attribute for the module's own forward, which is inside the hook's wrapper if there is one."""
    return HOOKED_FORWARD if HOOK in module.__dict__ else "forward"


def moves_weights(module: nn.Module) -> bool:
    """Whether the module is offloaded, or is just getting its hook. accelerate then fetches its weights by name."""
    state = module.__dict__
    return getattr(state[HOOK], "offload", False) if HOOK in state else HOOKED_FORWARD in state


def only_places_on(module: nn.Module, device: torch.device) -> bool:
    """Whether the module's hook, if it has one, does no more than send inputs to `device`."""
    if (hook := vars(module).get(HOOK)) is None:
        return True
    if (type(hook).__module__, type(hook).__name__) != ("accelerate.hooks", "AlignDevicesHook"):
        return False
    target = getattr(hook, "execution_device", "meta")
    return not getattr(hook, "offload", True) and (target is None or torch.empty(0, device=target).device == device)
