"""What we know of transformers' experts, and a function for their registry that reads a decode step's in place.

Only the twin of a model that a graph is recorded on names it, and only once it has agreed with transformers' own.
"""

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from fastpatch.compat import packed_experts
from fastpatch.compat.replaced import is_replaced
from fastpatch.compat.twins import twin_of
from fastpatch.ops.core.dispatch import FLOAT_TYPES, PLAIN_TENSORS
from fastpatch.ops.core.operands import on_host_if_small
from fastpatch.ops.experts.block import ExpertWeights
from fastpatch.ops.linear import experts
from fastpatch.ops.linear.experts import expert_linear
from fastpatch.ops.linear.weights import data_of

_KEY, _REPLACED = "fastpatch", ("auto", "batched_mm", "grouped_mm")
_HOME = "transformers.integrations.moe"
_MOST_ROUNDINGS = 8
_IN_PLACE = "_fastpatch_reads_in_place"  # on the twin's experts that run our kernel
IMPLEMENTATION_SETTINGS = "_experts_implementation", "_experts_implementation_internal"  # of a config

Route = tuple[Tensor, Tensor]  # the experts that each row chose, and their weights
_reroute: ContextVar[Callable[[Tensor, Tensor], Route] | None] = ContextVar("fastpatch_reroute", default=None)


def implementation_of(module: nn.Module) -> str | None:
    """None for a module that does not use the registry."""
    return getattr(vars(module).get("config"), "_experts_implementation", None) if "has_gate" in vars(module) else None


def is_replaceable(module: nn.Module) -> bool:
    """Whether these experts run one of transformers' own functions, for which ours may stand in."""
    name = None if packed_experts.is_fp8(module) else implementation_of(module)  # which have a registry of their own
    return name in _REPLACED and _HOME in sys.modules and not is_replaced(_registry().get(name))


def _is_packed_by_us(module: nn.Module) -> bool:
    return hasattr(type(module), "_fastpatch_reads_packed_experts")


def treats_tokens_alone(module: nn.Module) -> bool:
    """Whether these experts run only transformers' code, which sorts the tokens but drops none and mixes none."""
    if _is_packed_by_us(module):
        return not packed_experts.runs_other_code(module)
    forward, cls = module.forward, type(module)
    if getattr(forward, "__func__", None) is getattr(cls, "_swapped_forward", cls):  # Our patch stands for stock's.
        forward = cls._swapped_bases[1].forward  # type: ignore[attr-defined]
    methods = forward, getattr(module, "_apply_gate", None), getattr(module, "_apply_post_expert_norm", None)
    return is_replaceable(module) and not any(map(is_replaced, methods))


def chooses_by_length(module: nn.Module) -> bool:
    """Whether such experts work out from the number of tokens which function to run, as packed ones do in our patch."""
    if _is_packed_by_us(module):
        return True
    is_choosing = implementation_of(module) == "auto" and not module.training and treats_tokens_alone(module)
    return is_choosing and (weights := weights_of(module)) is not None and not any(x.is_meta for x in weights)


def _names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def weights_of(module: nn.Module) -> list[Tensor] | None:
    """Of both products, if they are plain parameters."""
    weights: list[Any] = [module._parameters.get(name) for name in _names(module)]
    return weights if all(type(x) in PLAIN_TENSORS for x in weights) else None


def has_stacked_weights(module: nn.Module) -> bool:
    """Whether each product has one parameter of a matrix for each expert, which may be sharded but not quantised."""
    weights = map(module._parameters.get, _names(module))
    return all(x is not None and x.dim() == 3 and x.dtype in FLOAT_TYPES for x in weights)


def operands_of(module: Any) -> ExpertWeights:
    """As the module has them for this call. PEFT adds its adapters to them for as long as one lasts."""
    up, down = (
        (getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None) for name in _names(module)
    )
    return ExpertWeights(*up, *down, module.is_transposed)


def gate_of(module: Any) -> Callable[[Tensor], Tensor]:
    """The step between the two products."""
    return module._apply_gate if module.has_gate else module.act_fn


def has_default_gate(module: Any) -> bool:
    """Whether that step is `act_fn` of the first half, times the second."""
    return getattr(gate_of(module), "__func__", None) is getattr(sys.modules[_HOME], "_default_apply_gate", _HOME)


def has_other_steps(module: nn.Module) -> bool:
    """Whether these experts normalise their results, or are only some of their layer's."""
    return bool(vars(module).get("has_post_expert_norm") or vars(module).get("_is_expert_parallel"))


def miniature_of(module: Any, width: int, implementation: str) -> Any:
    """A twin on this function of transformers', with as many experts, which are this narrow and have no values."""
    twin = twin_of(module, lambda config: setattr(config, IMPLEMENTATION_SETTINGS[1], implementation))
    for name, outputs in zip(_names(module), (width * (1 + module.has_gate), width), strict=True):
        count, matrix = (
            module._parameters[name].shape[0],
            (width, outputs) if module.is_transposed else (outputs, width),
        )
        twin._parameters[name] = torch.empty(count, *matrix, device="meta")
        if f"{name}_scale_inv" in twin._parameters:
            twin._parameters[f"{name}_scale_inv"] = torch.empty(count, 1, 1, device="meta")
        if module.has_bias:
            twin._parameters[f"{name}_bias"] = torch.empty(count, outputs, device="meta")
    return twin


def _registry() -> Any:
    """A model that has such experts has imported it, which is slow, and which most models never need."""
    return sys.modules[_HOME].ALL_EXPERTS_FUNCTIONS


def register() -> None:
    """Adds our key, if any model has experts. Guards watch the registry, so this comes before they are taken."""
    if _HOME in sys.modules and _KEY not in _registry():
        _registry().register(_KEY, _forward)


def in_place(
    x: Tensor, index: Tensor, weights: Tensor, operands: ExpertWeights, gate: Callable[..., Tensor], norm: Any = None
) -> Tensor | None:
    """A few rows, in two launches that a decode step can fuse. None for a call that the kernel does not take."""
    up, down, transposed = operands[:2], operands[2:4], operands.transposed
    if not experts.beats_grouping(index, up[0], transposed) or any(
        type(y) not in PLAIN_TENSORS for y in (x, data_of(up[0]), data_of(down[0]))
    ):
        return None
    x, index, weights = x.contiguous(), index.contiguous(), weights.contiguous()
    if not (experts.takes(x, index, *up, weights, transposed) and experts.takes_layer(*down, transposed, x.dtype)):
        return None
    hidden = gate(expert_linear(x, index, *up, None, transposed)).to(x.dtype).contiguous()
    if norm is None:
        return expert_linear(hidden, index, *down, weights, transposed)
    out = norm(expert_linear(hidden, index, *down, None, transposed), index.flatten())
    return (out.unflatten(0, index.shape) * weights[..., None]).sum(1).to(x.dtype)


def _in_place(module: Any, x: Tensor, index: Tensor, weights: Tensor) -> Tensor | None:
    norm = module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None
    return in_place(x, index, weights, operands_of(module), gate_of(module), norm)


def groups_on_the_device(weight: Tensor) -> bool:
    """Whether torch has a grouped product for these experts that does not wait for the GPU."""
    return not weight.is_cuda or (
        weight.dtype is torch.bfloat16 and torch.cuda.get_device_capability(weight.device)[0] in (9, 10)
    )


def rerouted(index: Tensor, weights: Tensor) -> Route:
    """As `sharing_routes` has it."""
    return reroute(index, weights) if (reroute := _reroute.get()) else (index, weights)


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    tensors = hidden_states, *rerouted(top_k_index, top_k_weights)
    if vars(module)[_IN_PLACE]:
        if (result := _in_place(module, *tensors)) is not None:
            return result
        if hasattr(module, "_fastpatch_grouped") and (result := module._fastpatch_grouped(*tensors)) is not None:
            return result
        # In a capture, transformers' function would then copy an expert for each token.
        rows = min(experts.FEW_ROWS, experts.MOST_PAIRS // max(top_k_index.shape[-1], 1))
        if 0 < rows < len(top_k_index) and not groups_on_the_device(module.down_proj):
            parts: list[Any] = [
                _in_place(module, *part) for part in zip(*(x.split(rows) for x in tensors), strict=True)
            ]
            if all(part is not None for part in parts):
                return torch.cat(parts)
    return _registry()[module.config._replaced_experts_implementation](module, *tensors)


@contextlib.contextmanager
def sharing_routes(routes: list[Route], follows: bool) -> Iterator[None]:
    """One run of a twin notes its routes, and another follows them where a near tie has fallen the other way."""
    unfollowed = iter(routes)

    def note(index: Tensor, weights: Tensor) -> Route:
        routes.append((index, weights))
        return index, weights

    def follow(index: Tensor, weights: Tensor) -> Route:
        noted, noted_weights = next(unfollowed)
        others = (index[:, :, None] != noted[:, None]).all(-1).sum(-1, keepdim=True)
        is_tie = (others > 0) & (others <= max(index.shape[1] // 2, 1))
        return noted.where(is_tie, index), noted_weights.where(is_tie, weights)

    token = _reroute.set(follow if follows else note)
    try:
        yield
    finally:
        _reroute.reset(token)


def _agrees(module: Any) -> bool:
    """With transformers' function, on one row. A release may give experts a step that ours does not know."""
    weights = weights_of(module)
    if (
        not weights
        or getattr(module, "_is_expert_parallel", False)
        or not all(experts.takes_weight(x, x.dtype) for x in weights)
    ):
        return False
    up, width = weights[0], weights[0].shape[1 if module.is_transposed else 2]
    x = torch.randn(1, width, generator=torch.Generator().manual_seed(0), device="cpu").to(up)
    arguments = module, x, up.new_tensor([[0, len(up) - 1]], dtype=torch.int64), up.new_tensor([[0.75, 0.5]])
    with torch.no_grad():
        if (ours := _in_place(*arguments)) is None:
            return False
        expected = _registry()["batched_mm"](*arguments)
    ours, expected = on_host_if_small(ours, expected)
    allowed = _MOST_ROUNDINGS * max(torch.finfo(up.dtype).eps, 1e-4) * expected.float().norm()
    return (ours.shape, ours.dtype) == (expected.shape, expected.dtype) and bool(
        (ours - expected).float().norm() <= allowed
    )


def _kind_of(module: nn.Module) -> Hashable:
    """Equal for experts that run the same code on weights of the same layout."""
    settings = [item for item in vars(module).items() if isinstance(item[1], bool | int | float | str)]
    layouts = [(name, type(x), x.shape, x.stride(), x.dtype) for name, x in module.named_parameters()]
    return *map(type, module.modules()), *settings, *layouts


def reading_in_place(model: Any, is_chosen: Callable[[nn.Module], bool], agreements: dict[Hashable, bool]) -> Any:
    """The model itself, or a twin whose experts run our function, and the chosen ones among them our kernel.

    `agreements` has the kinds of experts that have been compared with transformers' function, and gains the others.
    """
    if not any(is_replaceable(x) or _is_packed_by_us(x) for x in model.modules()):
        return model
    register()

    def edit(config: Any) -> None:
        if config._experts_implementation in _REPLACED:
            config._replaced_experts_implementation = config._experts_implementation
            config._experts_implementation_internal = _KEY

    twin = twin_of(model, edit)
    for original, module in zip(model.modules(), twin.modules(), strict=True):
        if packed_experts.is_fp8(module):
            vars(module)["config"] = original.config
        elif implementation_of(module) == _KEY:
            if is_chosen(module) and (kind := _kind_of(module)) not in agreements:
                agreements[kind] = _agrees(module)
            vars(module)[_IN_PLACE] = is_chosen(module) and agreements[kind]
    return twin
