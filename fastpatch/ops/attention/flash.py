"""Flash attention with a relative position bias that is looked up, never built.

q is [batch, heads, queries, head_size]; k and v are [batch, kv_heads, keys, head_size]. The last query stands at the
last key. `key_mask` is [batch, keys], true for real keys. `bias` is [heads, 2 * radius + 1], by key position minus
query position, and its ends serve all greater distances. A query that sees no key gives zeros and a log-sum-exp of
-inf.
"""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.attention import dropout as attention_dropout
from fastpatch.ops.attention.reference import reference
from fastpatch.ops.axis.reduction import reduce_into
from fastpatch.ops.core.dispatch import HALF_TYPES, define_op, gradients_of, launches_directly
from fastpatch.ops.core.layout import aligned, contiguous
from fastpatch.ops.core.library import has_tensor_cores, kernels

MAX_BIAS_RADIUS = 1024  # the table must fit in shared memory
MAX_TRAINED_HEAD_SIZE = 128  # the gradients of a key and a value must fit in registers
_BACKWARD_TILE = 64  # the kernel's kBackwardTile
_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor? key_mask, Tensor? bias, Tensor? seed"
_SETTINGS = "float scale, bool causal, int dropped_levels"
_TYPES = HALF_TYPES | {torch.float32, torch.bool, torch.int64}
Maybe = Tensor | None


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    causal: bool,
    key_mask: Maybe = None,
    bias: Maybe = None,
    dropout: float = 0.0,
) -> Tensor:
    """The result is contiguous, [batch, queries, heads, head_size]."""
    seed = attention_dropout.new_seed(q.device) if dropout else None
    return attention_op(q, k, v, key_mask, bias, seed, scale, causal, attention_dropout.levels_of(dropout), False)[0]


def attention_with_log_sum_exp(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, key_mask: Maybe = None, bias: Maybe = None
) -> tuple[Tensor, Tensor]:
    """Also returns the log-sum-exp of each query's scores, [batch, heads, queries] in fp32."""
    return attention_op(q, k, v, key_mask, bias, None, scale, causal, 0, True)


def _portable_is_forced() -> bool:
    return os.environ.get("FASTPATCH_PORTABLE_ATTENTION") == "1"


def runs_wgmma(index: int) -> bool:
    return (
        torch.cuda.get_device_capability(index)[0] == 9
        and "sm_90a" in kernels.architectures()
        and not _portable_is_forced()
    )


def kernel_limit(q: Tensor, k: Tensor, v: Tensor, key_mask: Maybe, bias: Maybe, scale: float) -> str | None:
    """What about these CUDA tensors the kernel does not take."""
    if q.dtype not in HALF_TYPES or not q.dtype == k.dtype == v.dtype:
        return str(next((x.dtype for x in (q, k, v) if x.dtype not in HALF_TYPES), "mixed dtypes"))
    if q.shape[3] % 8 or q.shape[3] > 256 or v.shape[3] != q.shape[3]:
        return f"head sizes {q.shape[3]} and {v.shape[3]}"
    if not scale > 0 or not k.shape[2]:
        return "a scale that is not positive, or no keys"
    if bias is not None and bias.shape[1] > 2 * MAX_BIAS_RADIUS + 1:
        return f"a bias that reaches past {MAX_BIAS_RADIUS} tokens"
    return None if has_tensor_cores(q.get_device()) else "GPUs, or builds, before compute capability 8.0"


def _allocate(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, heads, queries, head_size = q.shape
    return q.new_empty(batch, queries, heads, head_size), q.new_empty(batch, heads, queries, dtype=torch.float32)


def _kernel_operands(q: Tensor, k: Tensor, v: Tensor, key_mask: Maybe, bias: Maybe, seed: Maybe) -> tuple[Maybe, ...]:
    packed = None
    if key_mask is not None:
        packed = q.new_empty(len(q), kernels.attention_mask_words(k.shape[2]), dtype=torch.int32)
    return aligned(q), aligned(k), aligned(v), contiguous(key_mask), packed, contiguous(bias), seed


def launch_attention(*arguments: Any, lists: Maybe = None) -> tuple[Tensor, Tensor]:
    q, causal = arguments[0], arguments[7]
    outputs, tile_counter = _allocate(q), q.new_empty(1, dtype=torch.int32) if causal else None
    operands = _kernel_operands(*arguments[:6])
    kernels.attention(*operands, *outputs, *arguments[6:9], lists, tile_counter, _portable_is_forced())
    return outputs


def _backward_reference(q: Tensor, k: Tensor, v: Tensor, key_mask: Maybe, bias: Maybe, seed: Maybe, *rest: Any) -> Any:
    _, _, grad, grad_log_sum_exp, *settings, trains_bias = rest
    incoming = (grad,) if grad_log_sum_exp is None else (grad, grad_log_sum_exp)

    def forward(q: Tensor, k: Tensor, v: Tensor, bias: Maybe) -> Any:
        return reference(q, k, v, key_mask, bias, seed, *settings, True)[: len(incoming)]

    return gradients_of(forward, [q, k, v, bias], incoming)[: 3 + trains_bias]


def _token_major(x: Tensor, heads: int) -> Tensor:
    """Laid out as a projection's gradient wants it."""
    return x.new_empty(len(x), x.shape[2], heads, x.shape[3]).transpose(1, 2)


def _allocate_backward(q: Tensor, k: Tensor, v: Tensor, _: Maybe, bias: Any, *rest: Any) -> list[Tensor]:
    return [_token_major(x, x.shape[1]) for x in (q, k, v)] + ([bias.new_empty(bias.shape)] if rest[-1] else [])


def _launch_into(
    targets: Sequence[Tensor], q: Tensor, k: Tensor, v: Tensor, key_mask: Maybe, bias: Any, seed: Maybe, *rest: Any
) -> Maybe:
    """Each target has q's number of heads. Returns the bias's gradient."""
    out, log_sum_exp, grad, grad_log_sum_exp, *settings, trains_bias = rest
    batch, heads, queries, _ = q.shape
    tiles = -(-queries // _BACKWARD_TILE)
    statistics = log_sum_exp.new_empty((batch, heads, tiles * _BACKWARD_TILE, 2))
    tables = log_sum_exp.new_empty((1, batch * tiles, bias.numel())) if trains_bias else None
    forward = *_kernel_operands(q, k, v, key_mask, bias, seed), aligned(out), log_sum_exp.contiguous(), *settings
    kernels.attention_backward(*forward, aligned(grad), contiguous(grad_log_sum_exp), statistics, *targets, tables)
    if tables is None:
        return None
    reduce_into(grad_bias := bias.new_empty(bias.shape), tables, "sum")
    return grad_bias


def _launch_backward(*arguments: Any) -> list[Tensor]:
    heads, groups = arguments[0].shape[1], arguments[1].shape[1]
    grads = [_token_major(x, heads) for x in arguments[:3]]
    grad_bias = _launch_into(grads, *arguments)
    if groups != heads:
        grads[1:] = [x.transpose(1, 2).unflatten(2, (groups, -1)).sum(3).transpose(1, 2) for x in grads[1:]]
    return grads if grad_bias is None else [*grads, grad_bias]


def _limit(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Maybe, bias: Maybe, _: Maybe, scale: float, *__: Any
) -> str | None:
    return kernel_limit(q, k, v, key_mask, bias, scale)


def _backward_limit(*arguments: Any) -> str | None:
    size = arguments[0].shape[3]
    return f"head size {size}" if size > MAX_TRAINED_HEAD_SIZE else _limit(*arguments[:6], arguments[10])


def attention_backward_into(targets: Sequence[Tensor], *arguments: Any) -> Maybe:
    """Writes the gradients of q, k and v, which have as many heads, to aligned `targets`. Returns the bias's."""
    if launches_directly(*arguments[:3]) and not _backward_limit(*arguments):
        return _launch_into(targets, *arguments)
    grads = _backward(*arguments)
    for target, grad in zip(targets, grads, strict=False):
        target.copy_(grad)
    return grads[3] if arguments[-1] else None


def _gradient(saved: Sequence[Any], settings: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool]) -> Any:
    results = _backward(*saved, *grads, *settings[:3], needs[4])
    return *results[:3], None, results[3] if needs[4] else None, None


attention_op = define_op(
    "attention",
    f"({_OPERANDS}, {_SETTINGS}, bool wants_log_sum_exp) -> (Tensor, Tensor)",
    reference=reference,
    launch=launch_attention,
    allocate=_allocate,
    dtypes=_TYPES,
    gradient=_gradient,
    save=lambda arguments, outputs: (*arguments[:6], *outputs),
    limit=_limit,
)
_backward = define_op(
    "attention_backward",
    f"({_OPERANDS}, Tensor out, Tensor log_sum_exp, Tensor grad, Tensor? grad_log_sum_exp, {_SETTINGS}, "
    "bool trains_bias) -> Tensor[]",
    reference=_backward_reference,
    launch=_launch_backward,
    allocate=_allocate_backward,
    dtypes=_TYPES,
    limit=_backward_limit,
)
