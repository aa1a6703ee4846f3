"""x + dropout(f(norm(x))) for attention and for a feed-forward network, each as one node of the autograd graph.

A model of T5's size waits for the host, which spends longer on autograd's many small nodes than on launching kernels.
x is [batch, tokens, width]. The norm is an RMS norm, and the weights are those of linear layers without a bias.
Layers that share an input have weights of one shape.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.activation.gated_activation import gated_activation, gated_backward_into
from fastpatch.ops.attention.flash import attention_backward_into, attention_op
from fastpatch.ops.dropout.masks import levels_of, new_seed
from fastpatch.ops.norm import norm_kernel
from fastpatch.ops.norm.variants import Recipe, normalize

Tensors = Sequence[Any]
_scale_kept = torch.ops.aten.native_dropout_backward.default


class Settings(NamedTuple):
    dtype: torch.dtype  # of the products
    recipe: Recipe
    dropout: float  # of what is added to x
    inner_dropout: float  # of the attention weights, or of the hidden units
    activation: int = 0
    head_size: int = 0
    scale: float = 1.0
    causal: bool = False


def _cast(x: Any, dtype: torch.dtype) -> Any:
    return x if x is None or x.dtype is dtype else x.to(dtype)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _masked(x: Tensor, kept: Tensor | None, rate: float) -> Tensor:
    return x if kept is None else _scale_kept(x, kept, 1 / (1 - rate) if rate < 1 else 0.0)


def _dropped(x: Tensor, kept: Tensor | None, rate: float) -> tuple[Tensor, Tensor | None]:
    """Applies dropout with the mask `kept`, or else with a new one. Returns the result and the mask."""
    return torch.native_dropout(x, rate, True) if rate and kept is None else (_masked(x, kept, rate), kept)


def _merged(weights: Tensors, dtype: torch.dtype) -> Tensor:
    """Concatenates the weights of layers that share an input: the copy takes less host time than another matmul."""
    return _cast(torch.cat(tuple(weights)) if len(weights) > 1 else weights[0], dtype)


def _normalized(x: Tensor, weight: Tensor, settings: Settings) -> Tensor:
    if x.dtype is weight.dtype is settings.dtype:
        return normalize(_rows(x), weight, None, settings.recipe)
    return norm_kernel.norm(_rows(x), None, weight, None, settings.dtype, *settings.recipe, norm_kernel.ALONE, 0)


def _linear_gradients(grad: Tensor, x: Tensor, weight: Tensor, needs: Sequence[bool]) -> list[Any]:
    """The gradient of the input `x`, and then that of each weight that was merged."""
    if not any(needs):
        return [grad.mm(weight), *[None] * len(needs)]
    grad_weight = grad.t().mm(x)
    return [grad.mm(weight), *(grad_weight.chunk(len(needs)) if len(needs) > 1 else [grad_weight])]


def _norm_gradients(grad_normed: Tensor, grad_sum: Tensor, tensors: Tensors, trains: bool, recipe: Recipe) -> list[Any]:
    x, weight = tensors[:2]
    operands = grad_normed.view(x.shape), x, _cast(grad_sum, x.dtype), weight, None
    found = norm_kernel.norm_backward(*operands, recipe.eps, recipe.offset, False, norm_kernel.ADD_BEFORE, 0, trains)
    return found if trains else [found[0], None]


def _attention_settings(settings: Settings) -> tuple[float, bool, int]:
    return settings.scale, settings.causal, levels_of(settings.inner_dropout)


def _heads(projected: Tensors, batch: int, head_size: int) -> list[Tensor]:
    """q, k and v, from one matrix that holds them all, or one for q and one for the others."""
    counts = (3,) if len(projected) == 1 else (1, 2)
    return [
        heads
        for x, count in zip(projected, counts, strict=True)
        for heads in x.view(batch, x.shape[0] // batch, count, -1, head_size).permute(2, 0, 3, 1, 4).unbind()
    ]


def _with_update(
    x: Tensor, hidden: Tensor, weight: Tensor, kept: Tensor | None, rate: float
) -> tuple[Tensor, Tensor | None]:
    update, kept = _dropped(F.linear(hidden, weight), kept, rate)
    return x + update.view(x.shape), kept


def _attend(settings: Settings, tensors: Tensors, randomness: Tensors) -> tuple[Tensors, Tensors, Tensors]:
    x, norm_weight, source, key_mask, bias = tensors[:5]
    dtype, (seed, kept) = settings.dtype, randomness or (None, None)
    inputs = [_normalized(x, norm_weight, settings)] + ([] if source is None else [_rows(_cast(source, dtype))])
    weights = [_merged(group, dtype) for group in ([tensors[5:8]] if source is None else [tensors[5:6], tensors[6:8]])]
    q, k, v = _heads(list(map(F.linear, inputs, weights)), x.shape[0], settings.head_size)
    if settings.inner_dropout and seed is None:
        seed = new_seed(x.device)
    out, log_sum_exp = attention_op(q, k, v, key_mask, bias, seed, *_attention_settings(settings), bool(randomness))
    last = _cast(tensors[8], dtype)
    total, kept = _with_update(x, out.view(-1, last.shape[1]), last, kept, settings.dropout)
    return (total, k, v), (seed, kept), (q, k, v, out, log_sum_exp, last, *inputs, *weights)


def _attend_backward(settings: Settings, tensors: Tensors, saved: Tensors, grads: Tensors, needs: Tensors) -> Tensors:
    seed, kept, q, k, v, out, log_sum_exp, last, *rest = saved
    inputs, weights = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    grad_update = _masked(_rows(_cast(grads[0], settings.dtype)), kept, settings.dropout)
    grad_out, grad_last = _linear_gradients(grad_update, out.view(-1, last.shape[1]), last, needs[8:])
    grad_projected = [x.new_empty((x.shape[0], weight.shape[0])) for x, weight in zip(inputs, weights, strict=True)]
    grad_heads = _heads(grad_projected, q.shape[0], settings.head_size)
    operands = q, k, v, *tensors[3:5], seed, out, log_sum_exp, grad_out.view(out.shape), None
    grad_bias = attention_backward_into(grad_heads, *operands, *_attention_settings(settings), needs[4])
    for total, grad_cached in zip(grad_heads[1:], grads[1:], strict=True):
        if grad_cached is not None:
            total += grad_cached
    is_cross = len(inputs) == 2
    grad_normed, *grad_weights = _linear_gradients(
        grad_projected[0], inputs[0], weights[0], needs[5 : 6 if is_cross else 8]
    )
    grad_source = None
    if is_cross:
        grad_source, *grad_others = _linear_gradients(grad_projected[1], inputs[1], weights[1], needs[6:8])
        grad_source, grad_weights = grad_source.view(tensors[2].shape), grad_weights + grad_others
    grad_inputs = _norm_gradients(grad_normed, grads[0], tensors, needs[1], settings.recipe)
    return *grad_inputs, grad_source, None, grad_bias, *grad_weights, grad_last


def _gate_and_up(projected: Tensor, tensors: Tensors) -> Tensors:
    return projected.chunk(2, 1) if len(tensors) == 5 else (projected, None)


def _feed_forward(settings: Settings, tensors: Tensors, randomness: Tensors) -> tuple[Tensors, Tensors, Tensors]:
    x, (inner, kept) = tensors[0], randomness or (None, None)
    first, last = _merged(tensors[2:-1], settings.dtype), _cast(tensors[-1], settings.dtype)
    normed = _normalized(x, tensors[1], settings)
    gate, up = _gate_and_up(F.linear(normed, first), tensors)
    hidden, inner = _dropped(gated_activation(gate, up, settings.activation), inner, settings.inner_dropout)
    total, kept = _with_update(x, hidden, last, kept, settings.dropout)
    return (total,), (inner, kept), (normed, gate, up, hidden, first, last)


def _feed_forward_backward(
    settings: Settings, tensors: Tensors, saved: Tensors, grads: Tensors, needs: Tensors
) -> Tensors:
    inner, kept, normed, gate, up, hidden, first, last = saved
    grad_update = _masked(_rows(_cast(grads[0], settings.dtype)), kept, settings.dropout)
    grad_hidden, grad_last = _linear_gradients(grad_update, hidden, last, needs[-1:])
    grad_hidden = _masked(grad_hidden, inner, settings.inner_dropout)
    grad_projected = gate.new_empty((gate.shape[0], first.shape[0]))
    gated_backward_into(_gate_and_up(grad_projected, tensors), grad_hidden, gate, up, settings.activation)
    grad_normed, *grad_weights = _linear_gradients(grad_projected, normed, first, needs[2:-1])
    return *_norm_gradients(grad_normed, grads[0], tensors, needs[1], settings.recipe), *grad_weights, grad_last


def _as_one_node(name: str, run: Callable[..., Any], run_backward: Callable[..., Any]) -> Callable[..., Tensors]:
    """Makes one autograd node. `run` returns its results, its dropout seeds and masks, and the tensors to save."""

    def forward(ctx: Any, settings: Settings, *tensors: Any) -> Any:
        results, randomness, kept = run(settings, tensors, ())
        ctx.settings = settings
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *randomness, *kept)
        return results

    def backward(ctx: Any, *grads: Any) -> Any:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        tensors, saved = saved[: len(needs)], saved[len(needs) :]
        if grads[0] is None:  # only the cached keys or values were used
            grads = torch.zeros_like(tensors[0]), *grads[1:]
        if not torch.is_grad_enabled():
            return None, *run_backward(ctx.settings, tensors, saved, grads, needs)
        # For create_graph=True, autograd follows a second run. Aliases hide how the inputs depend on each other.
        tensors = [x.view_as(x) if need else x for x, need in zip(tensors, needs, strict=True)]
        pairs = zip(run(ctx.settings, tensors, saved[:2])[0], grads, strict=True)
        results, grads = zip(*[(x, grad) for x, grad in pairs if grad is not None and x.requires_grad], strict=True)
        wanted = [x for x, need in zip(tensors, needs, strict=True) if need]
        found = iter(torch.autograd.grad(results, wanted, grads, create_graph=True))
        return None, *[next(found) if need else None for need in needs]

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    node: Any = type(f"fastpatch_{name}", (torch.autograd.Function,), methods)
    return lambda settings, *x: node.apply(settings, *x) if torch.is_grad_enabled() else run(settings, x, ())[0]


# (settings, x, norm's weight, source of the keys or None, key mask, bias table, the weights of q, k, v and the output)
# gives the new x, the keys and the values.
attention_sublayer = _as_one_node("attention_sublayer", _attend, _attend_backward)
# (settings, x, norm's weight, the weights of the gate, of `up` if there is one, and of the output) gives (the new x,).
feed_forward_sublayer = _as_one_node("feed_forward_sublayer", _feed_forward, _feed_forward_backward)
