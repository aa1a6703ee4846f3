"""Whether anyone would notice a module being stepped over."""

from torch import nn

from fastpatch.compat import accelerate, modeling
from fastpatch.guards.switches import has_global_hooks
from fastpatch.patching.swap import has_edited_class, has_foreign_forward, has_hub_forward

TWIN = "_fastpatch_twin"  # marks a probe's stand-in, which global hooks do not see


def is_watched(module: nn.Module, *, counts_global_hooks: bool = True) -> bool:
    """Whether a hook of the user's sees the module's inputs or outputs."""
    return bool(
        module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or (module._forward_hooks and not all(map(modeling.is_output_recorder, module._forward_hooks.values())))
        or (counts_global_hooks and has_global_hooks() and TWIN not in module.__dict__)
    )


def is_unhooked(module: nn.Module, *, is_verified: bool = False, counts_global_hooks: bool = True) -> bool:
    """Whether calling the module would run its class's forward and nothing else.

    With `is_verified`, the caller computes that forward itself, and so takes over from a hub kernel too.
    """
    state = module.__dict__
    if "forward" in state and (
        accelerate.HOOK in state or has_foreign_forward(module) or (not is_verified and has_hub_forward(module))
    ):
        return False
    if is_watched(module, counts_global_hooks=counts_global_hooks) or has_edited_class(module):
        return False
    return all(map(modeling.is_idle, module._forward_hooks.values()))
