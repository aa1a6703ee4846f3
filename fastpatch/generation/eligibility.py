"""What rules replay out, and what makes a recorded graph stale."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from fastpatch.compat import modeling
from fastpatch.ops.core.dispatch import PLAIN_TENSORS
from fastpatch.patching.hooks import has_global_hooks
from fastpatch.patching.swap import ENTRY, PLAN, has_foreign_forward, is_our_hook

DEVICE_TYPES = ("cuda",)
_SCALARS = frozenset({bool, int, float, str, type(None), torch.dtype})
_ATTENTIONS = ("sdpa", "eager", None)
_UNRECORDED = frozenset(vars(nn.Module())) | {"generate", "generation_config", ENTRY, PLAN}


class NotReplayable(Exception):
    """With the reason that the report will give."""


def check_model(model: Any) -> None:
    if model.device.type not in DEVICE_TYPES:
        raise NotReplayable(f"the model is on {model.device.type}, not on a CUDA GPU")
    device = model.device
    if torch.is_autocast_enabled(device.type):
        raise NotReplayable("autocast is on")
    # Graphs share cuBLAS's workspace, so they must queue behind each other.
    if device.type == "cuda" and torch.cuda.current_stream(device) != torch.cuda.default_stream(device):
        raise NotReplayable("the call is on a side stream")
    if has_global_hooks():
        raise NotReplayable("there are global module hooks")
    for module in _modules_in(model):
        if complaint := _complaint(module, device):
            name = next(name for name, other in model.named_modules() if other is module)
            raise NotReplayable(complaint.replace("{}", name or "the model"))


def _modules_in(model: nn.Module) -> list[Any]:
    """As model.modules(), whose nested generators would take milliseconds of every call."""
    found, seen = [model], {model}
    for module in found:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                found.append(child)
    return found


def _complaint(module: Any, device: torch.device) -> str | None:
    """With {} for the module's name."""
    state = vars(module)
    if module.training:
        return "{} is in training mode"
    if module._forward_pre_hooks or module._forward_hooks:
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if not all(is_our_hook(hook) or modeling.is_output_recorder(hook) for hook in hooks):
            return "{} has a hook"
    if "_hf_hook" in state:
        return "accelerate places or offloads {}"
    if has_foreign_forward(module) or state.get("_compiled_call_impl") or "_orig_mod" in module._modules:
        return "{} is compiled, or its forward was replaced"
    for tensor in (*module._parameters.values(), *module._buffers.values()):
        if tensor is not None and (type(tensor) not in PLAIN_TENSORS or tensor.device != device):
            return f"{{}} holds a {type(tensor).__name__} on {tensor.device}"
    if "config" in state and (kind := getattr(state["config"], "_attn_implementation", None)) not in _ATTENTIONS:
        return f"{{}} uses {kind}, not sdpa or eager attention"
    return None


def _summary(value: Any, seen: set[int]) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind in PLAIN_TENSORS and value.layout is torch.strided:
        # A graph reads GPU memory afresh, but holds the value that a CPU tensor had.
        frozen = value.is_cpu and kind is Tensor and value.numel() <= 64 and value.tolist()
        return value.data_ptr(), value.shape, value.stride(), value.dtype, repr(frozen)
    if kind in (tuple, list, set, frozenset):
        return [_summary(item, seen) for item in value]
    if isinstance(value, dict):
        return {name: _summary(item, seen) for name, item in value.items()}
    if isinstance(value, PreTrainedConfig) and id(value) not in seen:
        seen.add(id(value))
        return _summary(vars(value), seen)
    return id(value)


def _state(module: nn.Module, seen: set[int]) -> Any:
    own = {
        name: value if type(value) in _SCALARS else _summary(value, seen)
        for name, value in vars(module).items()
        if name not in _UNRECORDED
    }
    tensors = [_summary(held, seen) for held in (module._parameters, module._buffers) if held]
    return id(module), type(module).forward, own, tensors, list(module._modules)


def state_of(model: nn.Module) -> list[Any]:
    """All that a graph has built in: classes, settings and addresses. It reads the weights' values in place."""
    matmul = torch.backends.cuda.matmul
    flags = (
        matmul.fp32_precision,
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction,
    )
    seen: set[int] = set()
    return [
        flags,
        torch.are_deterministic_algorithms_enabled(),
        *[_state(module, seen) for module in _modules_in(model)],
    ]


def tensor_versions(model: nn.Module) -> list[int]:
    held = (
        value
        for module in _modules_in(model)
        for value in (*module._parameters.values(), *module._buffers.values(), *vars(module).values())
    )
    return [value._version for value in held if isinstance(value, Tensor) and not value.is_inference()]
