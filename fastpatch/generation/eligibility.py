"""What about a model rules replay out. Guards tell when to ask again."""

import torch
from torch import nn

from fastpatch.compat import accelerate, modeling, portable, wrappers
from fastpatch.graphs import recording
from fastpatch.graphs.failures import NotReplayable
from fastpatch.patching.hooks import has_global_hooks
from fastpatch.patching.swap import has_foreign_forward, is_our_hook


def device_obstacle(device: torch.device) -> str | None:
    return None if device.type in recording.DEVICE_TYPES else f"the model is on {device.type}, not on a CUDA GPU"


def check_model(model: nn.Module, device: torch.device) -> None:
    """A replay runs none of the model's Python, so nobody may be watching it."""
    if has_global_hooks():
        raise NotReplayable("there are global module hooks")
    for name, module in model.named_modules():
        if obstacle := _obstacle(module, device):
            raise NotReplayable(f"{name or 'the model'} {obstacle}")


def _obstacle(module: nn.Module, device: torch.device) -> str | None:
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    if not all(is_our_hook(x) or modeling.is_output_recorder(x) or modeling.only_asks_for_gradients(x) for x in hooks):
        return "has a hook"
    if not accelerate.only_places_on(module, device):
        return "is offloaded by accelerate, or placed on another device"
    if vars(module).get("_compiled_call_impl") or "_orig_mod" in module._modules:
        return "is compiled"
    if has_foreign_forward(module) and not wrappers.leads_to_stock_forward(module):
        return "has had its forward replaced"
    for tensor in (*module._parameters.values(), *module._buffers.values()):
        if tensor is not None and (tensor.device != device or hasattr(tensor, "device_mesh")):
            return f"holds a {type(tensor).__name__} on {tensor.device}"
    attention = portable.implementation_of(module)
    if attention not in portable.RECORDABLE and not portable.is_flash(attention):
        return f"uses {attention} attention, not sdpa, eager or flash attention"
    return None
