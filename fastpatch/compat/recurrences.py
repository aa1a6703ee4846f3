"""The functions through which transformers' recurrent layers compute, and substitutes for them that call our ops.

A substitute has the parameters of the function that it stands for, and gives None for a call that it does not take.
Stock's function is PyTorch code inside up to two wrappers: one that prefers a package such as fla, and a module of the
kernels library.
"""

import inspect
import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from fastpatch.compat import caches, kernels, modeling
from fastpatch.ops.core.operands import needs_gradient
from fastpatch.ops.recurrent import convolution, delta_chunks, delta_rule, state_space, text_convolution

# What these functions may branch on, beside their settings. No patch runs while it holds.
EXPORTING = "is_torchdynamo_exporting"
_PACKING = ("cu_seqlens", "seq_idx")
_TOKEN_COUNT = "cumulative_length_linear"
_ACTIVATIONS = (None, "silu", "swish")


def _enclosed(function: Any, variable: str) -> Any:
    names = function.__code__.co_freevars if isinstance(function, FunctionType) else ()
    return function.__closure__[names.index(variable)].cell_contents if variable in names else None


def without_module(value: Any) -> FunctionType | None:
    """The function that a global is, or that the kernels library has wrapped in it."""
    function = _enclosed(type(value).forward, "func") if isinstance(value, nn.Module) else value
    return function if isinstance(function, FunctionType) else None


def in_pytorch(function: FunctionType) -> FunctionType:
    """The code that runs where no package is installed."""
    return _enclosed(function, "torch_function") or function


def has_package(function: FunctionType) -> bool:
    return bool(_enclosed(function, "is_new_implementation"))


def wrappers_of(module: nn.Module, value: Any) -> list[nn.Module]:
    """The modules that a call of a global passes through. They can have hooks, and a hub kernel for a forward."""
    if not isinstance(value, nn.Module):
        return []
    return [value, *(x for x in kernels.functions_of(module).values() if type(x) is type(value))]


def move_token_count(module: nn.Module, arguments: dict[str, Any], device: torch.device) -> None:
    """A new cache counts a layer's tokens on the host. Its first update moves the count with a copy that waits for
    the GPU, which would then idle in each layer of a prompt. A fill does not wait.
    """
    keyword, index = caches.keyword_in(arguments), vars(module).get(modeling.LAYER_INDEX)
    if keyword and type(index) is int and caches.is_known(cache := arguments[keyword]) and not caches.is_paired(cache):
        state = caches.attributes_at(cache, index)
        if type(count := state.get(_TOKEN_COUNT)) is Tensor and count.is_cpu:
            state[_TOKEN_COUNT] = torch.full_like(count, int(count), device=device)


def _is_packed(options: dict[str, Any]) -> bool:
    return any(options.get(name) is not None for name in _PACKING)


def convolution_update(
    hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor | None:
    if activation not in _ACTIVATIONS or not convolution.takes(hidden_states, conv_state, weight, bias):
        return None
    return convolution.convolution_step(hidden_states, conv_state, weight, bias, activation is not None)


def whole_convolution(
    hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **kwargs: Any
) -> Tensor | None:
    """It keeps a token's channels together, as the causal_conv1d package does, and so takes no other layout."""
    if activation not in _ACTIVATIONS or _is_packed(kwargs) or hidden_states.dim() != 3 or hidden_states.stride(1) != 1:
        return None
    operands = hidden_states.transpose(1, 2), weight, bias
    if not text_convolution.takes(*operands):
        return None
    return text_convolution.text_convolution(*operands, activation is not None).transpose(1, 2)


def dilated_convolution(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **kwargs: Any,
) -> Tensor | None:
    return whole_convolution(hidden_states, weight, bias, activation, **kwargs) if dilation == 1 else None


def recurrent_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None] | None:
    operands = query, key, value, g, beta, initial_state
    if not use_qk_l2norm_in_kernel or _is_packed(kwargs) or not delta_rule.takes(*operands):
        return None
    out, state = delta_rule.delta_rule(*operands)
    return out, state if output_final_state else None


def chunked_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None] | None:
    if needs_gradient(query, key, value, g, beta, initial_state) and not delta_chunks.takes(query, value):
        return None
    settings = output_final_state, use_qk_l2norm_in_kernel
    return recurrent_delta_rule(query, key, value, g, beta, initial_state, *settings, **kwargs)


def _for_heads(x: Tensor | None, shape: tuple[int, ...], axes: int) -> Tensor | None:
    """What `x` was before it was expanded to `shape` by that many more axes. None if it was not."""
    if x is None or x.shape != shape or any(x.stride()[-axes:]):
        return None
    return x[(slice(None),) * (x.dim() - axes) + (0,) * axes]


def state_space_update(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **kwargs: Any,
) -> Tensor | None:
    x, dtype = hidden_states, hidden_states.dtype
    if z is not None or not dt_softplus or _is_packed(kwargs) or {x.dim(), B.dim(), C.dim()} != {3}:
        return None
    step, rate = _for_heads(dt, x.shape, 1), _for_heads(A, state.shape[1:], 2)
    step_bias, skip = _for_heads(dt_bias, x.shape[1:], 1), _for_heads(D, x.shape[1:], 1)
    if step is None or rate is None or step_bias is None or skip is None:
        return None
    operands = x[:, None], step[:, None], B[:, None], C[:, None], rate, step_bias, skip, state
    if not state_space.takes(*operands):
        return None
    out, new_state = state_space.state_space(*operands, 0.0, math.inf, dtype)
    state.copy_(new_state)
    return out[:, 0]


def chunked_state_space(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **kwargs: Any,
) -> Tensor | tuple[Tensor, Tensor] | None:
    if D is None or dt_bias is None or not dt_softplus or _is_packed(kwargs):
        return None
    operands = hidden_states, dt, B, C, A, dt_bias, D, initial_states
    if not state_space.takes(*operands):
        return None
    out, state = state_space.state_space(*operands, float(dt_limit[0]), float(dt_limit[1]), torch.float32)
    return (out, state) if return_final_states else out


FOR_STEPS = (convolution_update, recurrent_delta_rule, state_space_update)
FOR_TRAINING = (whole_convolution, dilated_convolution, chunked_delta_rule)  # They take gradients and autocast.
FOR_PROMPTS = (*FOR_TRAINING, chunked_state_space)


def _parameters(function: Callable[..., Any]) -> list[tuple[object, ...]]:
    return [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]


def substitute_for(function: FunctionType) -> Callable[..., Any] | None:
    """The one that has its parameters. Whether the two compute the same remains to be shown."""
    parameters = _parameters(function)
    return next((x for x in (*FOR_STEPS, *FOR_PROMPTS) if _parameters(x) == parameters), None)
