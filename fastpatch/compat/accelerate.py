"""What we rely on in accelerate: the attributes that its wrappers leave on a module."""

from torch import nn

HOOK = "_hf_hook"
HOOKED_FORWARD = "_old_forward"  # what the hook's wrapper calls
SAVED_FORWARDS = (HOOKED_FORWARD, "_original_forward")  # the second is kept by its autocast wrapper


def forward_slot(module: nn.Module) -> str:
    """The instance attribute for the module's own forward, which is inside the hook's wrapper if there is one."""
    return HOOKED_FORWARD if HOOK in module.__dict__ else "forward"
