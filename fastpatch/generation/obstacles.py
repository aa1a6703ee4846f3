"""What rules replay out, about the moment of a call or about the model. Guards tell when to ask again."""

import torch
from torch import nn

from fastpatch.compat import accelerate, modeling, portable, wrappers
from fastpatch.graphs.failures import NotReplayable, OwnCode
from fastpatch.guards.switches import has_global_hooks
from fastpatch.ops.core.dispatch import is_transformed
from fastpatch.patching.programs.watchers import is_under_a_mode
from fastpatch.patching.swap import has_foreign_forward, has_foreign_hook

_HOOKED, _WRAPPED = "has a hook", "has had its forward replaced"
OBSERVED = "a tracer, a mode of torch's, hooks on saved tensors or a CUDA graph of your own is watching the call"


def is_observed(*, with_gradients: bool) -> bool:
    """Whether something is watching each operator, layer or saved tensor, or is recording or recomputing the model."""
    return bool(
        is_under_a_mode()
        or is_transformed()
        or modeling.may_be_collecting()
        or torch._C._current_graph_task_id() != -1
        or (
            with_gradients and (torch.is_anomaly_enabled() or torch._C._autograd._top_saved_tensors_default_hooks(True))
        )
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def check_model(model: nn.Module, device: torch.device) -> None:
    """A replay runs none of the model's Python, so nobody may be watching it."""
    if has_global_hooks():
        raise NotReplayable("there are global module hooks")
    for name, module in model.named_modules():
        if obstacle := _obstacle(module, device):
            kind = OwnCode if obstacle in (_HOOKED, _WRAPPED) else NotReplayable
            raise kind(f"{name or 'the model'} {obstacle}")


def _obstacle(module: nn.Module, device: torch.device) -> str | None:
    if has_foreign_hook(module):
        return _HOOKED
    if not accelerate.only_places_on(module, device):
        return "is offloaded by accelerate, or placed on another device"
    if vars(module).get("_compiled_call_impl") or "_orig_mod" in module._modules:
        return "is compiled"
    if has_foreign_forward(module) and not wrappers.leads_to_stock_forward(module):
        return _WRAPPED
    for tensor in (*module._parameters.values(), *module._buffers.values()):
        if tensor is not None and (tensor.device != device or hasattr(tensor, "device_mesh")):
            return f"holds a {type(tensor).__name__} on {tensor.device}"
    attention = portable.implementation_of(module)
    if attention not in portable.RECORDABLE and not portable.is_flash(attention):
        return f"uses {attention} attention, not sdpa, eager or flash attention"
    return None
