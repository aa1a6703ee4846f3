"""The pooling, element-wise and attention kernels, each beside the limit or the peer that bounds it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch import ops
from fastpatch.ops.activation import activations
from fastpatch.ops.activation import gated_activation as gated
from fastpatch.ops.attention import rope
from fastpatch.ops.attention.flash import attention as our_attention
from fastpatch.ops.norm import norm_kernel
from fastpatch.ops.norm import variants as norm
from tables import report
from timing import main, noise, replayed_us, rotation

Shapes = list[tuple[int, ...]]


def pool() -> None:
    rows = {}
    for shape in [(1, 32768, 8, 128), (1, 131072, 32, 128)]:
        calls = {f"block {size}": partial(ops.block_mean_pool, block_size=size) for size in (8, 16, 64, 128)}
        calls |= {"torch.sum": torch.sum, "view + mean, block 64": lambda x: x.unflatten(1, (-1, 64)).mean(2)}
        rows[" x ".join(map(str, shape))] = replayed_us(calls, rotation(lambda shape=shape: [noise(*shape)]))
    report("Block mean pool, µs", rows)


def _elementwise_cases() -> Iterator[tuple[str, Callable[..., Any], Shapes]]:
    wide, hidden = (8192, 14336), (32768, 4096)
    for name in ("SILU", "GELU", "GELU_TANH", "RELU"):
        code = getattr(activations, name)
        yield f"gated {name.lower()}", lambda *x, code=code: gated.gated_activation(*x, code), [wide] * 2
        yield f"gated {name.lower()}, backward", lambda *x, code=code: gated.backward(*x, code, False), [wide] * 3
    yield "gated silu, merged", lambda x: gated.gated_activation(*x.chunk(2, -1), activations.SILU), [(8192, 28672)]
    yield "gelu_new", lambda x: gated.gated_activation(x, None, activations.GELU_TANH), [wide]
    yield "gelu_new, backward", lambda *x: gated.backward(*x, None, activations.GELU_TANH, False), [wide] * 2

    weight, recipe = noise(hidden[1]), norm.Recipe(1e-6, 0.0, norm_kernel.TO_INPUT)
    yield "layer norm", lambda x: ops.layer_norm(x, weight, weight), [hidden]
    added = weight, None, torch.bfloat16, *recipe
    yield "add, then norm", lambda *x: norm_kernel.add_then_norm(*x, *added, norm_kernel.ADD_BEFORE, 0), [hidden] * 2
    yield "norm, then add", lambda *x: norm_kernel.norm_then_add(*x, *added, norm_kernel.ADD_AFTER, 0), [hidden] * 2
    gates = [("gate, then norm", norm_kernel.GATE_BEFORE), ("norm, then gate", norm_kernel.GATE_AFTER)]
    for name, fusion in gates:
        settings = weight, torch.bfloat16, recipe, fusion, activations.SILU
        yield name, lambda *x, settings=settings: norm.gated_normalize(*x, *settings), [hidden] * 2
    for name, fusion in [("add, then norm", norm_kernel.ADD_BEFORE), *gates]:
        settings = weight, None, 1e-6, 0.0, False, fusion, activations.SILU, True
        yield f"{name}, backward", lambda *x, settings=settings: norm_kernel.norm_backward(*x, *settings), [hidden] * 3
    centred = None, weight, weight, 1e-6, 0.0, True, norm_kernel.ALONE, 0, True
    yield "layer norm, backward", lambda *x: norm_kernel.norm_backward(*x, *centred), [hidden] * 2

    for name, size, rotated, interleaved, span in [
        ("RoPE", 128, 128, False, rope.NO_NORM),
        ("RoPE, head size 64", 64, 64, False, rope.NO_NORM),
        ("RoPE, interleaved and partial", 128, 64, True, rope.NO_NORM),
        ("RoPE after a norm of each head", 128, 128, False, rope.EACH_HEAD),
        ("RoPE after a norm of all heads", 128, 128, False, rope.ALL_HEADS),
    ]:
        weights = [noise(size * (n if span == rope.ALL_HEADS else 1)) if span else None for n in (32, 8)]
        settings = *weights, torch.bfloat16, interleaved, False, span, recipe.eps, recipe.offset, True
        shapes = [(1, 32768, 32, size), (1, 32768, 8, size), *[(1, 32768, rotated)] * 2]
        yield name, lambda *x, settings=settings: rope.rope_op(*x, *settings), shapes


@torch.no_grad()
def elementwise() -> None:
    """Bytes are those of the inputs and outputs. The copy is of 256 MiB, scaled to as many."""
    rows = {}
    for name, call, shapes in _elementwise_cases():
        tensors = [noise(*shape) for shape in shapes]
        outputs = call(*tensors)
        moved = sum(x.nbytes for x in (*tensors, *([outputs] if isinstance(outputs, Tensor) else outputs)))
        inputs = rotation(lambda shapes=shapes: [noise(2**27), *(noise(*shape) for shape in shapes)])
        calls = {"fastpatch": lambda _, *x, call=call: call(*x), "copy": lambda source, *_: source.clone()}
        times = replayed_us(calls, inputs, rounds=11)
        times["copy"] *= moved / 2**29
        rows[name] = {**times, "of copy speed": f"{times['copy'] / times['fastpatch']:.1%}"}
    report("Element-wise kernels, µs", rows)


@torch.no_grad()
def attention() -> None:
    rows = {}
    for batch, heads, length, size, causal in [
        (8, 12, 2048, 64, False),
        (1, 12, 32768, 64, False),
        (32, 12, 512, 64, False),
        (8, 12, 2048, 64, True),
        (8, 32, 2048, 128, False),
        (8, 32, 1024, 128, True),
        (1, 32, 8192, 128, True),
        (1, 32, 8192, 64, True),
    ]:
        shape, scale = (batch, length, heads, size), size**-0.5
        calls = {
            "fastpatch, T5 bias": partial(our_attention, scale=scale, causal=causal, bias=noise(heads, 2 * 93 + 1)),
            "fastpatch, no bias": partial(our_attention, scale=scale, causal=causal),
            "SDPA, no bias": partial(F.scaled_dot_product_attention, is_causal=causal),
        }
        inputs = rotation(lambda shape=shape: [noise(*shape).transpose(1, 2) for _ in range(3)])
        times = replayed_us(calls, inputs, rounds=11)
        ratio = times["fastpatch, T5 bias"] / times["SDPA, no bias"]
        rows[f"{batch} x {length}, {heads} heads of {size}{', causal' * causal}"] = {**times, "biased ÷ SDPA": ratio}
    report("Attention, µs", rows)


@torch.no_grad()
def crossover() -> None:
    """Where an unpadded causal prompt should leave SDPA."""
    rows: dict[str, dict[str, float | str]] = {}
    layouts = [(1, 9, 3, 64), (1, 32, 8, 64), (1, 32, 32, 96), (1, 32, 8, 128), (4, 32, 32, 128), (1, 16, 8, 256)]
    for batch, heads, kv_heads, size in layouts:
        calls = {
            "fastpatch": partial(our_attention, scale=size**-0.5, causal=True),
            "SDPA": partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=heads != kv_heads),
        }
        row = rows[f"batch {batch}, {heads} heads and {kv_heads} KV heads of {size}"] = {}
        for length in (512, 1024, 2048, 4096, 8192):
            shapes = [(batch, length, count, size) for count in (heads, kv_heads, kv_heads)]
            inputs = rotation(lambda shapes=shapes: [noise(*shape).transpose(1, 2) for shape in shapes])
            times = replayed_us(calls, inputs, rounds=7)
            row[f"{length} tokens"] = times["fastpatch"] / times["SDPA"]
    report("Causal attention without a bias, our time ÷ SDPA's", rows)


if __name__ == "__main__":
    main(__doc__, [pool, elementwise, attention, crossover])
