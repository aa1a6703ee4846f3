"""A function for transformers' registry of experts' functions, which reads a decode step's experts in place.

Only the twin of a model that a graph is recorded on names it, and only once it has agreed with transformers' own.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fastpatch.compat import portable
from fastpatch.ops.core.dispatch import PLAIN_TENSORS
from fastpatch.ops.linear import experts
from fastpatch.ops.linear.experts import expert_linear

_KEY, _REPLACED = "fastpatch", ("auto", "batched_mm", "grouped_mm")
_MOST_ROUNDINGS = 8


def implementation_of(module: nn.Module) -> str | None:
    """None for a module that does not use the registry."""
    return getattr(vars(module).get("config"), "_experts_implementation", None) if "has_gate" in vars(module) else None


def is_replaceable(module: nn.Module) -> bool:
    return implementation_of(module) in _REPLACED


def _names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def weights_of(module: nn.Module) -> list[Tensor] | None:
    """Of both products, if they are plain parameters."""
    weights: list[Any] = [module._parameters.get(name) for name in _names(module)]
    return weights if all(type(x) in PLAIN_TENSORS for x in weights) else None


def _registry() -> Any:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS  # slow, and most models never need it

    return ALL_EXPERTS_FUNCTIONS


def _in_place(module: Any, x: Tensor, index: Tensor, weights: Tensor) -> Tensor | None:
    """None for a call that the kernel does not take."""
    up, down = (
        (getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None) for name in _names(module)
    )
    if any(type(y) not in PLAIN_TENSORS for y in (x, up[0], down[0])) or not experts.takes_weight(down[0]):
        return None
    x, index, weights = x.contiguous(), index.contiguous(), weights.contiguous()
    if not experts.takes(x, index, *up, weights, module.is_transposed):
        return None
    product = expert_linear(x, index, *up, None, module.is_transposed)
    hidden = (module._apply_gate(product) if module.has_gate else module.act_fn(product)).to(x.dtype).contiguous()
    if not getattr(module, "has_post_expert_norm", False):
        return expert_linear(hidden, index, *down, weights, module.is_transposed)
    out = module._apply_post_expert_norm(
        expert_linear(hidden, index, *down, None, module.is_transposed), index.flatten()
    )
    return (out.unflatten(0, index.shape) * weights[..., None]).sum(1).to(x.dtype)


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    arguments = module, hidden_states, top_k_index, top_k_weights
    result = _in_place(*arguments)
    return _registry()[module.config._replaced_experts_implementation](*arguments) if result is None else result


def _agrees(module: Any) -> bool:
    """With transformers' function, on one row. A release may give experts a step that ours does not know."""
    weights = weights_of(module)
    if not weights or getattr(module, "_is_expert_parallel", False) or not all(map(experts.takes_weight, weights)):
        return False
    up, width = weights[0], weights[0].shape[1 if module.is_transposed else 2]
    x = torch.randn(1, width, generator=torch.Generator().manual_seed(0), device="cpu").to(up)
    arguments = module, x, up.new_tensor([[0, len(up) - 1]], dtype=torch.int64), up.new_tensor([[0.75, 0.5]])
    with torch.no_grad():
        if (ours := _in_place(*arguments)) is None:
            return False
        expected = _registry()["batched_mm"](*arguments)
    allowed = _MOST_ROUNDINGS * max(torch.finfo(up.dtype).eps, 1e-4) * expected.float().norm()
    return (ours.shape, ours.dtype) == (expected.shape, expected.dtype) and bool(
        (ours - expected).float().norm() <= allowed
    )


def reading_in_place(model: Any) -> Any:
    """The model itself, or a twin that shares its weights and whose experts run our function."""
    found = [module for module in model.modules() if is_replaceable(module)]
    if not found or not all(map(_agrees, found)):
        return model
    _registry().register(_KEY, _forward)

    def edit(config: Any) -> None:
        if config._experts_implementation in _REPLACED:
            config._replaced_experts_implementation = config._experts_implementation
            config._experts_implementation_internal = _KEY

    return portable.with_configs(model, edit)
