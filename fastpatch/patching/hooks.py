"""Whether anyone would notice a module being stepped over."""

from torch import nn
from torch.nn.modules import module as torch_module

from fastpatch.compat import modeling
from fastpatch.patching.swap import has_foreign_forward

TWIN = "_fastpatch_twin"  # marks a probe's stand-in, which global hooks do not see


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def is_watched(module: nn.Module) -> bool:
    """Whether a hook of the user's sees the module's inputs or outputs."""
    return bool(
        module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or (module._forward_hooks and not all(map(modeling.is_output_recorder, module._forward_hooks.values())))
        or (has_global_hooks() and TWIN not in module.__dict__)
    )


def is_bare(module: nn.Module) -> bool:
    """Whether calling the module would run its class's forward and nothing else."""
    state = module.__dict__
    if "forward" in state and ("_hf_hook" in state or has_foreign_forward(module)):
        return False
    return not is_watched(module) and all(map(modeling.is_idle, module._forward_hooks.values()))
