"""What rules replay out, and what makes a recorded graph stale."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from fastpatch.ops.dispatch import PLAIN_TENSORS
from fastpatch.patching import compat
from fastpatch.patching.hooks import has_global_hooks
from fastpatch.patching.swap import has_foreign_forward, is_our_hook

DEVICE_TYPES = ("cuda",)
_SCALARS = frozenset({bool, int, float, str, type(None), torch.dtype})
_TORCH_STATE = frozenset(vars(nn.Module())) | {"generate", "generation_config"}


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
    for name, module in model.named_modules():
        name, state = name or "the model", vars(module)
        if module.training:
            raise NotReplayable(f"{name} is in training mode")
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if not all(is_our_hook(hook) or compat.is_output_recorder(hook) for hook in hooks):
            raise NotReplayable(f"{name} has a hook")
        if "_hf_hook" in state:
            raise NotReplayable(f"accelerate places or offloads {name}")
        if has_foreign_forward(module) or state.get("_compiled_call_impl") or "_orig_mod" in module._modules:
            raise NotReplayable(f"{name} is compiled, or its forward was replaced")
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None and (type(tensor) not in PLAIN_TENSORS or tensor.device != device):
                raise NotReplayable(f"{name} holds a {type(tensor).__name__} on {tensor.device}")
        if getattr(state.get("config"), "_attn_implementation", None) not in ("sdpa", "eager", None):
            raise NotReplayable(f"{name} uses {module.config._attn_implementation}, not sdpa or eager attention")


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


def _states(model: nn.Module, seen: set[int]) -> Iterator[Any]:
    for module in model.modules():
        yield id(module), type(module).forward
        for name, value in vars(module).items():
            if name not in _TORCH_STATE and not name.startswith("_fastpatch"):
                yield name, _summary(value, seen)
        for tensors in (module._parameters, module._buffers):
            if tensors:
                yield _summary(tensors, seen)


def state_of(model: nn.Module) -> list[Any]:
    """All that a graph has built in: classes, settings and addresses. It reads the weights' values in place."""
    matmul = torch.backends.cuda.matmul
    flags = (
        matmul.fp32_precision,
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction,
    )
    return [flags, torch.are_deterministic_algorithms_enabled(), *_states(model, set())]


def tensor_versions(model: nn.Module) -> list[int]:
    held = (
        value
        for module in model.modules()
        for value in (*module._parameters.values(), *module._buffers.values(), *vars(module).values())
    )
    return [value._version for value in held if isinstance(value, Tensor) and not value.is_inference()]
