"""Launches every kernel variant on small, ragged inputs, for compute-sanitizer. docs/development.md has the command."""

import itertools
import os
import sys

import torch

from fastpatch import SparseAttentionConfig, ops
from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.attention import rope
from fastpatch.ops.attention.cache_write import cache_write
from fastpatch.ops.attention.decode import decode_attention
from fastpatch.ops.attention.flash import attention
from fastpatch.ops.linear import matvec
from fastpatch.ops.linear.gated_projection import gated_projection
from fastpatch.ops.loss.cross_entropy import logit_gradient, summarize_logits
from fastpatch.ops.norm import norm_kernel
from fastpatch.ops.norm import variants as norm
from fastpatch.ops.sampling.beams import advance_beams
from fastpatch.ops.sampling.candidates import top_candidates
from fastpatch.ops.sampling.repeats import penalize_repeats
from fastpatch.ops.sampling.sample import sample
from fastpatch.ops.sampling.timestamps import constrain_timestamps


def noise(*shape, dtype=torch.bfloat16):
    # Made on the CPU: the sanitizer slows each GPU kernel, torch's too.
    return torch.randn(shape).to(dtype).cuda().requires_grad_()


def both_ways(result):
    outputs = result if isinstance(result, tuple) else (result,)
    torch.autograd.backward(outputs, [output.detach() for output in outputs])


def norms():
    recipe = norm.Recipe(1e-6)
    for (rows, width), dtype in itertools.product(
        [(5, 72), (3, 1001), (7, 768), (3, 5120), (2, 12288), (2, 20000), (1400, 776)], [torch.bfloat16, torch.float32]
    ):
        x, other, weight = noise(rows, width), noise(rows, width), noise(width, dtype=dtype)
        both_ways(ops.rms_norm(x, weight))
        both_ways(ops.layer_norm(x, weight, weight))
        both_ways(norm.add_then_normalize(x, other, weight, recipe))
        both_ways(norm.normalize_then_add(x, other, weight, recipe))
        for fusion in (norm_kernel.GATE_BEFORE, norm_kernel.GATE_AFTER):
            both_ways(norm.gated_normalize(x, other, weight, x.dtype, recipe, fusion, 0))


def axes_and_pools():
    for shape, dim in itertools.product([(3, 1001, 5), (2, 70, 136), (1, 9, 20001)], range(3)):
        both_ways(ops.reduce(noise(*shape), "sum", dim))
        both_ways(ops.cumsum(noise(*shape), dim))
    for size, block, masked in itertools.product([20, 96], [8, 48, 128], [False, True]):
        mask = (torch.rand(2, 301) < 0.8).cuda() if masked else None
        both_ways(ops.block_mean_pool(noise(2, 301, 3, size), block, noise(2, 3, size), mask))


def elementwise():
    for width in (33, 264):
        both_ways(gated_activation(*noise(7, 2 * width).chunk(2, -1), 0))
        both_ways(gated_activation(noise(7, width), None, 3))
        both_ways(gated_projection(noise(7, width), noise(7, width), noise(5, width), None, 0))
    for (size, rotated), interleaved, span in itertools.product(
        [(128, 128), (72, 32), (22, 6)], [False, True], range(3)
    ):
        if rope.fits_kernel(size, rotated, span, 9, 2):
            weights = [noise(size * (heads if span == rope.ALL_HEADS else 1)) if span else None for heads in (7, 2)]
            q, k, tables = noise(2, 5, 7, size), noise(2, 5, 2, size), noise(2, 1, 5, rotated).detach()
            both_ways(rope.rope(q, k, *tables, q.dtype, interleaved, span, weights, norm.Recipe(1e-6)))
    operands, weights = [*noise(2, 1, 400, 2, 64), *noise(2, 1, 400, 64).detach()], list(noise(2, 128))
    rope.rope(*operands, torch.bfloat16, False, rope.ALL_HEADS, weights, norm.Recipe(1e-6))  # long enough to prefetch


@torch.no_grad()
def matvecs():
    for (rows, inputs, outputs), normed in itertools.product(
        [(1, 72, 9000), (2, 2056, 24), (13, 5000, 72)], [False, True]
    ):
        x, other, tables = noise(rows, inputs), noise(rows, outputs), tuple(noise(2, rows, 12))
        before = matvec.Norm(noise(inputs), noise(rows, inputs), 1e-6, 0.0, 0) if normed else None
        layers = [matvec.Layer(noise(outputs, inputs), noise(outputs), *noise(2, rows, outputs)) for _ in range(3)]
        matvec.Matvec(x, before, layers[:1], matvec.ADD, other).run()
        layers[1].result = None
        matvec.Matvec(x, before, layers[:2], matvec.GATE).run()
        layers[2].cache = noise(rows, outputs // 24, 5, 24)
        rotation = {"tables": tables, "head_size": 24, "position": torch.tensor(4).cuda()}
        matvec.Matvec(x, before, layers, matvec.ROTATE, **rotation).run()


@torch.no_grad()
def samples():
    for tokens in (97, 9001):
        sample(noise(3, tokens).round(), noise(3, tokens, dtype=torch.float32).abs(), 0.8, 50, 0.9, 0.01)
        text = torch.randint(tokens, (6, 5)).cuda()
        scores = penalize_repeats(noise(6, tokens), text, text.unfold(1, 2, 1), text[:, 0] % 3, 1.2)
        for top_k in (20, tokens):
            sample(scores, scores.abs(), 0.8, top_k, 0.9, 0.01)
        constrain_timestamps(noise(6, tokens), text, 2, tokens // 2, 9, tokens, True)
        advance_beams(*top_candidates(scores, noise(2, 3, dtype=torch.float32), 6), text, text[0], None, tokens)


@torch.no_grad()
def decode_steps():
    for size, keys in itertools.product([40, 128, 256], [77, 601]):
        k, v = noise(2, 3, 2, keys, size)
        cache_write(k, v, *noise(2, 3, 2, 1, size), torch.tensor(keys - 1).cuda())
        mask = (torch.arange(keys) >= torch.tensor([[0], [50], [keys]])).cuda()
        decode_attention(noise(3, 18, 1, size), k, v, mask, noise(1, 18, 1, keys), 0.1)


@torch.no_grad()
def attentions():
    for portable, size, causal in itertools.product("01", [40, 128, 256], [False, True]):
        os.environ["FASTPATCH_PORTABLE_ATTENTION"] = portable
        mask = (torch.arange(333) >= torch.tensor([[0], [150], [333]])).cuda()
        attention(
            noise(3, 2, 201, size), noise(3, 1, 333, size), noise(3, 1, 333, size), 0.1, causal, mask, noise(2, 41)
        )
    os.environ["FASTPATCH_PORTABLE_ATTENTION"] = "0"
    # More tiles than multiprocessors, so that each block takes several: fixed ones, then by the counter.
    attention(*noise(3, 1, 420, 130, 64), 0.1, False, None, noise(420, 41))
    attention(*noise(3, 1, 700, 130, 128), 0.1, True, None, noise(700, 41))


def attention_gradients():
    for size, causal, (queries, keys) in itertools.product([40, 128], [False, True], [(201, 333), (130, 70)]):
        mask = (torch.arange(keys) >= torch.tensor([[0], [65], [keys]])).cuda()
        q, k, v = noise(3, 2, queries, size), noise(3, 1, keys, size), noise(3, 1, keys, size)
        both_ways(attention(q, k, v, 0.1, causal, mask, noise(2, 41), dropout=0.1))


@torch.no_grad()
def losses():
    """Without the projection: racecheck crashes in cuBLAS's kernel for a few rows of 9000 outputs."""
    for classes in (97, 9000):
        logits, target = noise(5, classes).detach(), torch.randint(classes, (5,)).cuda()
        logit_gradient(logits, target, summarize_logits(logits, target, 0)[:2], torch.ones(()).cuda(), 0)


@torch.no_grad()
def sparse_attentions():
    config = SparseAttentionConfig(max_density=0.7, min_length=0)
    for portable, size, queries in itertools.product("01", [40, 128, 256], [1, 301]):
        os.environ["FASTPATCH_PORTABLE_ATTENTION"] = portable
        mask = (torch.arange(901) >= torch.tensor([[0], [150], [901]])).cuda()
        heads = 9 if queries == 1 else 1
        ops.sparse_attention(noise(3, heads, queries, size), *noise(2, 3, 1, 901, size), config, mask=mask)
    os.environ["FASTPATCH_PORTABLE_ATTENTION"] = "0"
    ops.sparse_attention(*noise(3, 1, 80, 401, 64), config)  # more tiles than multiprocessors


LAUNCHES = [matvecs, samples, decode_steps, norms, axes_and_pools, elementwise]
LAUNCHES += [attention_gradients, attentions, losses, sparse_attentions]

if __name__ == "__main__":
    for launch in LAUNCHES:
        if launch.__name__ not in (sys.argv[1:] or [launch.__name__]):
            continue
        launch()
        torch.cuda.synchronize()
        print(launch.__name__, "done", flush=True)
