"""x + dropout(f(norm(x))) for attention and for a feed-forward network, each as one node of the autograd graph.

A model of T5's size waits for the host, which spends longer on autograd's many small nodes than on launching kernels.
x is [batch, tokens, width]. The norm is an RMS norm, and the weights are those of linear layers without a bias.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops import attention_dropout, gated_activation, norm_kernel
from fastpatch.ops.attention import attention_backward, attention_op
from fastpatch.ops.norm import Recipe

Tensors = Sequence[Any]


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
    return x if kept is None else torch.ops.aten.native_dropout_backward.default(x, kept, rate < 1 and 1 / (1 - rate))


def _dropped(x: Tensor, kept: Tensor | None, rate: float) -> tuple[Tensor, Tensor | None]:
    """Draws which values are kept, unless that is given."""
    return torch.native_dropout(x, rate, True) if rate and kept is None else (_masked(x, kept, rate), kept)


def _normalized(x: Tensor, weight: Tensor, settings: Settings) -> Tensor:
    return norm_kernel.norm(x, None, weight, None, settings.dtype, *settings.recipe, norm_kernel.ALONE, 0)


def _linear_gradients(grads: Tensors, x: Tensor, weights: Tensors, needs: Sequence[bool]) -> list[Any]:
    """Of layers that share the matrix `x`: its gradient, and then their weights'."""
    total = grads[0].mm(weights[0])
    for grad, weight in zip(grads[1:], weights[1:], strict=True):
        total.addmm_(grad, weight)
    return [total, *[grad.t().mm(x) if need else None for grad, need in zip(grads, needs, strict=True)]]


def _norm_gradients(of_normed: Tensor, of_sum: Tensor, tensors: Tensors, trains: bool, recipe: Recipe) -> list[Any]:
    x, weight = tensors[:2]
    operands = of_normed.view(x.shape), x, _cast(of_sum, x.dtype), weight, None
    found = norm_kernel.norm_backward(*operands, recipe.eps, recipe.offset, False, norm_kernel.ADD_BEFORE, 0, trains)
    return found if trains else [found[0], None]


def _attention_settings(settings: Settings) -> tuple[float, bool, int]:
    return settings.scale, settings.causal, attention_dropout.levels_of(settings.inner_dropout)


def _attend(settings: Settings, tensors: Tensors, drawn: Tensors) -> tuple[Tensors, Tensors, Tensors]:
    x, norm_weight, source, key_mask, bias = tensors[:5]
    weights, (seed, kept) = [_cast(weight, settings.dtype) for weight in tensors[5:]], drawn or (None, None)
    normed = _normalized(x, norm_weight, settings)
    source = normed if source is None else _cast(source, settings.dtype)
    q, k, v = [
        F.linear(tokens, weight).view(*tokens.shape[:2], -1, settings.head_size).transpose(1, 2)
        for tokens, weight in zip((normed, source, source), weights, strict=False)
    ]
    if settings.inner_dropout and seed is None:
        seed = attention_dropout.new_seed(x.device)
    out, log_sum_exp = attention_op(q, k, v, key_mask, bias, seed, *_attention_settings(settings), bool(drawn))
    update, kept = _dropped(F.linear(out.flatten(2), weights[3]), kept, settings.dropout)
    return (x + update, k, v), (seed, kept), (normed, source, q, k, v, out, log_sum_exp, *weights)


def _attend_backward(settings: Settings, tensors: Tensors, saved: Tensors, grads: Tensors, needs: Tensors) -> Tensors:
    seed, kept, normed, source, q, k, v, out, log_sum_exp, *weights = saved
    of_update = _rows(_masked(_cast(grads[0], settings.dtype), kept, settings.dropout))
    of_out, of_last = _linear_gradients([of_update], out.view(len(of_update), -1), weights[3:], needs[8:])
    operands = q, k, v, *tensors[3:5], seed, out, log_sum_exp, of_out.view(out.shape), None
    found = attention_backward(*operands, *_attention_settings(settings), needs[4])
    heads = [x if cached is None else x + cached for x, cached in zip(found, (None, *grads[1:]), strict=False)]
    heads = [x.transpose(1, 2).reshape(-1, len(weights[0])) for x in heads]
    if tensors[2] is None:
        of_source, (of_normed, *of_weights) = None, _linear_gradients(heads, _rows(normed), weights[:3], needs[5:8])
    else:
        of_normed, of_first = _linear_gradients(heads[:1], _rows(normed), weights[:1], needs[5:6])
        of_source, *of_others = _linear_gradients(heads[1:], _rows(source), weights[1:3], needs[6:8])
        of_source, of_weights = of_source.view(source.shape), [of_first, *of_others]
    of_inputs = _norm_gradients(of_normed, grads[0], tensors, needs[1], settings.recipe)
    return *of_inputs, of_source, None, found[3] if needs[4] else None, *of_weights, of_last


def _feed(settings: Settings, tensors: Tensors, drawn: Tensors) -> tuple[Tensors, Tensors, Tensors]:
    x, norm_weight = tensors[:2]
    weights, (inner, kept) = [_cast(weight, settings.dtype) for weight in tensors[2:]], drawn or (None, None)
    normed = _normalized(x, norm_weight, settings)
    gate, up = F.linear(normed, weights[0]), F.linear(normed, weights[1]) if len(weights) == 3 else None
    hidden = gated_activation.gated_activation(gate, up, settings.activation)
    hidden, inner = _dropped(hidden, inner, settings.inner_dropout)
    update, kept = _dropped(F.linear(hidden, weights[-1]), kept, settings.dropout)
    return (x + update,), (inner, kept), (normed, gate, up, hidden, *weights)


def _feed_backward(settings: Settings, tensors: Tensors, saved: Tensors, grads: Tensors, needs: Tensors) -> Tensors:
    inner, kept, normed, gate, up, hidden, *weights = saved
    of_update = _rows(_masked(_cast(grads[0], settings.dtype), kept, settings.dropout))
    of_hidden, of_last = _linear_gradients([of_update], _rows(hidden), weights[-1:], needs[-1:])
    of_hidden = _masked(of_hidden.view(gate.shape), inner, settings.inner_dropout)
    found = list(map(_rows, gated_activation.backward(of_hidden, gate, up, settings.activation, False)))
    of_normed, *of_weights = _linear_gradients(found, _rows(normed), weights[:-1], needs[2:-1])
    return *_norm_gradients(of_normed, grads[0], tensors, needs[1], settings.recipe), *of_weights, of_last


def _as_one_node(name: str, run: Callable[..., Any], run_backward: Callable[..., Any]) -> Callable[..., Tensors]:
    """`run` gives its results, what it drew at random, and what else `run_backward` needs."""

    def forward(ctx: Any, settings: Settings, *tensors: Any) -> Any:
        results, drawn, kept = run(settings, tensors, ())
        ctx.settings = settings
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *drawn, *kept)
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
feed_forward_sublayer = _as_one_node("feed_forward_sublayer", _feed, _feed_backward)
