"""Flash attention with a relative position bias that is looked up, never built.

q is [batch, heads, queries, head_size]; k and v are [batch, kv_heads, keys, head_size]. The last query stands at the
last key. `key_mask` is [batch, keys], true for real keys, or [batch, queries, keys], true for those that a query sees.
`bias` is [heads, 2 * radius + 1], by key position minus query position, and its ends serve all greater distances. A
query that sees no key gives zeros and a log-sum-exp of -inf.
"""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.attention.reference import reference
from fastpatch.ops.axis.reduction import reduce_into
from fastpatch.ops.core.dispatch import (
    FLOAT_TYPES,
    HALF_TYPES,
    Gradients,
    constant_device_problem,
    define_op,
    gradients_of,
)
from fastpatch.ops.core.launch_list import launch, new_empty
from fastpatch.ops.core.layout import aligned, contiguous, with_dense_rows
from fastpatch.ops.core.library import has_tensor_cores, has_wgmma, kernels
from fastpatch.ops.core.operands import needs_gradient
from fastpatch.ops.dropout.masks import levels_of, new_seed

MAX_HEAD_SIZE = 256
MAX_BIAS_RADIUS = 1024  # the table must fit in shared memory
MAX_FP32_HEAD_SIZE = 128
MAX_TRAINED_HEAD_SIZE = 128  # of the portable backward pass, which holds a key's and a value's gradient in registers
_BACKWARD_TILE = 64  # the kernel's kBackwardTile
TEXT_TILE = 128  # the kernel's kTextTile
_FEW_KEY_VALUES = 2**20  # Their tiles are too few to fill the GPU.
_LONG_WALK = 8192  # That shows once a tile of keys meets this many queries, in all the heads of its group.
_KEY_VALUES_IN_CACHE = 2**22  # So many surely fit in L2, and fixed shares of causal tiles are then even.
_NO_TEXTS = None, None
_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor? key_mask, Tensor? bias, Tensor? seed"
_SETTINGS = "float scale, bool causal, int dropped_levels"
OPERAND_TYPES = FLOAT_TYPES | {torch.bool, torch.int32, torch.int64}


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    causal: bool,
    key_mask: Tensor | None = None,
    bias: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """The result is contiguous, [batch, queries, heads, head_size]."""
    seed = new_seed(q.device) if dropout else None
    return attention_op(q, k, v, key_mask, bias, seed, scale, causal, levels_of(dropout), False)[0]


def portable_is_forced() -> bool:
    return os.environ.get("FASTPATCH_PORTABLE_ATTENTION") == "1"


def runs_wgmma(index: int) -> bool:
    return has_wgmma(index) and not portable_is_forced()


def _largest_head(dtype: torch.dtype) -> int:
    return MAX_HEAD_SIZE if dtype in HALF_TYPES else MAX_FP32_HEAD_SIZE


def attention_fallback(dtype: torch.dtype, device: torch.device, head_size: int) -> str | None:
    """Why such attention has no kernel, by design. The ops do not warn of this: it is for a report.

    None says nothing of a device that gets no kernels at all, such as the CPU.
    """
    if dtype not in FLOAT_TYPES:
        return f"the attention kernels need float16, bfloat16 or float32, not {str(dtype).removeprefix('torch.')}"
    if head_size > (most := _largest_head(dtype)) or head_size % 8:
        return f"the attention kernels need a head size that is a multiple of 8 up to {most}, not {head_size}"
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        if not has_tensor_cores(index) and not constant_device_problem(index):
            return "the attention kernels need a GPU, and a build, of compute capability 8.0 or later"
    return None


def falls_back_by_design(q: Tensor, *_: object) -> bool:
    """fp32 has a kernel for dense inference alone."""
    return q.dtype is torch.float32 or attention_fallback(q.dtype, q.device, q.shape[3]) is not None


def kernel_limit(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, *, takes_fp32: bool = False
) -> str | None:
    """Names what keeps the kernel from taking these CUDA tensors, or returns None."""
    dtypes = FLOAT_TYPES if takes_fp32 else HALF_TYPES
    if q.dtype not in dtypes or not q.dtype == k.dtype == v.dtype:
        return str(next((x.dtype for x in (q, k, v) if x.dtype not in dtypes), "mixed dtypes"))
    if q.shape[3] % 8 or q.shape[3] > _largest_head(q.dtype) or v.shape[3] != q.shape[3]:
        return f"head sizes {q.shape[3]} and {v.shape[3]}"
    if not scale > 0 or not k.shape[2]:
        return "a scale that is not positive, or no keys"
    if bias is not None and bias.shape[1] > 2 * MAX_BIAS_RADIUS + 1:
        return f"a bias that reaches past {MAX_BIAS_RADIUS} tokens"
    return None if has_tensor_cores(q.get_device()) else "GPUs, or builds, before compute capability 8.0"


def allocate(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch, heads, queries, head_size = q.shape
    return new_empty(q, (batch, queries, heads, head_size)), new_empty(q, (batch, heads, queries), torch.float32)


def _mask_words(rows: int, keys: int) -> int:
    return (rows + 127) // 128 * 4 + rows * ((keys + 127) // 128) * 4


def allocate_packed_mask(like: Tensor, rows: int, keys: int) -> Tensor:
    """Room for the bits of a mask for each batch entry of `like`, which attention.h lays out."""
    return new_empty(like, (like.shape[0], _mask_words(rows, keys)), torch.int32)


def _kernel_operands(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    packed: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    if key_mask is not None:
        key_mask, rows = with_dense_rows(key_mask), 1 if key_mask.dim() == 2 else q.shape[2]
        packed = allocate_packed_mask(q, rows, k.shape[2])
    return aligned(q), aligned(k), aligned(v), key_mask, packed, contiguous(bias), seed


def launch_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    scale: float,
    causal: bool,
    dropped_levels: int,
    wants_log_sum_exp: bool = True,
    lists: Tensor | None = None,
    packed: Tensor | None = None,
    texts: Sequence[Tensor | None] = _NO_TEXTS,
) -> tuple[Tensor, Tensor]:
    """The kernel always writes the log-sum-exp. `lists` limits each tile of queries to some blocks of keys.

    A mask that is `packed` already takes the place of `key_mask`, and so do `texts`, as texts.py has them.
    """
    is_uneven = lists is not None or (causal and k.numel() > _KEY_VALUES_IN_CACHE)
    outputs, tile_counter = allocate(q), new_empty(q, (1,), torch.int32) if is_uneven else None
    operands = _kernel_operands(q, k, v, key_mask, bias, seed, packed)
    settings = scale, causal, dropped_levels, lists, tile_counter, portable_is_forced()
    launch(kernels.attention, *operands, *outputs, *settings, *texts)
    return outputs


def _backward_reference(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, bias: Tensor | None, seed: Tensor | None, *rest: Any
) -> Gradients:
    _, _, grad, grad_log_sum_exp, _, scale, causal, dropped_levels, trains_bias = rest
    incoming = (grad,) if grad_log_sum_exp is None else (grad, grad_log_sum_exp)

    def forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> tuple[Tensor, ...]:
        return reference(q, k, v, key_mask, bias, seed, scale, causal, dropped_levels, True)[: len(incoming)]

    return gradients_of(forward, [q, k, v, bias], incoming)[: 3 + trains_bias]


def allocate_gradients(q: Tensor, k: Tensor, *_: object) -> list[Tensor]:
    """For q, k and v, with tokens outermost in memory, as a projection's backward reads them."""
    return [_token_major(q, *q.shape), _token_major(q, *k.shape), _token_major(q, *k.shape)]


def _token_major(like: Tensor, batch: int, heads: int, tokens: int, size: int) -> Tensor:
    return new_empty(like, (batch, tokens, heads, size)).transpose(1, 2)


def _allocate_backward(q: Tensor, k: Tensor, v: Tensor, _: Tensor | None, bias: Any, *rest: Any) -> list[Tensor]:
    return allocate_gradients(q, k) + ([bias.new_empty(bias.shape)] if rest[-1] else [])


def launch_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    bias: Any,
    seed: Tensor | None,
    *rest: Any,
    texts: Sequence[Any] = _NO_TEXTS,
) -> list[Tensor]:
    """Gives the gradients of q, k and v, and that of the bias if it trains."""
    out, log_sum_exp, grad, grad_log_sum_exp, packed, *settings, trains_bias = rest
    (batch, heads, queries, size), (_, kv_heads, keys, _) = q.shape, k.shape
    on_wgmma = bias is None and runs_wgmma(q.get_device())
    has_few_tiles = batch * kv_heads * keys * max(size, 128) <= _FEW_KEY_VALUES
    is_starved = has_few_tiles and heads // kv_heads * queries >= _LONG_WALK
    sums_groups = heads != kv_heads and (is_starved or not on_wgmma)  # Each head then has its own tiles of keys.
    targets = allocate_gradients(q, k)
    grads = [targets[0], *(_token_major(q, batch, heads, keys, size) for _ in "kv")] if sums_groups else targets

    if texts is _NO_TEXTS:
        tiles, has_rows = batch * -(-queries // TEXT_TILE), key_mask is not None and key_mask.dim() == 3
        transposed_words = batch * _mask_words(keys, queries) if on_wgmma and (has_rows or packed is not None) else 0
    else:
        tiles, transposed_words = texts[1].shape[0], 2 * keys
    transposed_at = 4 + 2 * heads * tiles * TEXT_TILE  # The binding describes the scratch space.
    scratch = new_empty(log_sum_exp, (transposed_at + transposed_words,))
    tables = new_empty(scratch, (1, batch * -(-queries // _BACKWARD_TILE), bias.numel())) if trains_bias else None

    operands = _kernel_operands(q, k, v, key_mask if packed is None else None, bias, seed, packed)
    results = aligned(out), log_sum_exp.contiguous(), *settings, aligned(grad), contiguous(grad_log_sum_exp)
    launch(kernels.attention_backward, *operands, *results, scratch, transposed_at, *grads, tables, on_wgmma, *texts)
    if sums_groups:
        for target, of_each_head in zip(targets[1:], grads[1:], strict=True):
            reduce_into(target.transpose(1, 2), of_each_head.transpose(1, 2).view(-1, heads // kv_heads, size), "sum")
    if tables is None:
        return targets
    reduce_into(grad_bias := new_empty(bias, bias.shape), tables, "sum")
    return [*targets, grad_bias]


def forward_limit(
    q: Tensor, k: Tensor, v: Tensor, _: Any, bias: Tensor | None, seed: Tensor | None, scale: float, *__: object
) -> str | None:
    needs_grad = needs_gradient(q, k, v, bias)
    return kernel_limit(q, k, v, bias, scale, takes_fp32=seed is None and not needs_grad)


def backward_limit(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> str | None:
    if (size := q.shape[3]) > MAX_TRAINED_HEAD_SIZE and not (bias is None and runs_wgmma(q.get_device())):
        return f"head size {size}"
    return kernel_limit(q, k, v, bias, scale)


def _backward_limit(*arguments: Any) -> str | None:
    q, k, v, _, bias = arguments[:5]
    return backward_limit(q, k, v, bias, arguments[-4])


def _gradient(
    saved: Sequence[Any], settings: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Gradients:
    grad_log_sum_exp = grads[1] if settings[3] else None
    results = attention_backward(*saved, grads[0], grad_log_sum_exp, None, *settings[:3], needs[4])
    return *results[:3], None, results[3] if needs[4] else None, None


attention_op = define_op(
    "attention",
    f"({_OPERANDS}, {_SETTINGS}, bool wants_log_sum_exp) -> (Tensor, Tensor)",
    reference=reference,
    launch=launch_attention,
    allocate=allocate,
    dtypes=OPERAND_TYPES,
    gradient=_gradient,
    save=lambda arguments, outputs: (*arguments[:6], *outputs),
    limit=forward_limit,
    falls_back_by_design=falls_back_by_design,
    is_listed=True,
)
# `packed`, if given, has the bits of the `key_mask`.
attention_backward = define_op(
    "attention_backward",
    f"({_OPERANDS}, Tensor out, Tensor log_sum_exp, Tensor grad, Tensor? grad_log_sum_exp, Tensor? packed, "
    f"{_SETTINGS}, bool trains_bias) -> Tensor[]",
    reference=_backward_reference,
    launch=launch_backward,
    allocate=_allocate_backward,
    dtypes=OPERAND_TYPES,
    limit=_backward_limit,
    falls_back_by_design=falls_back_by_design,
)
