"""Whatever operators a step has, in whatever order, fusing them gives its own results and changes in place."""

import random

import pytest
import torch
import torch.nn.functional as F
from decode_steps import fused

from fastpatch import ops
from fastpatch.programs.decode import tracer

WIDTH = 16


def routed(x, y, w):
    """The CPU's topk would break a tie otherwise than a GPU's."""
    values, index = (x.clamp(-3, 3) + w[2]).softmax(1).topk(4)
    return y.gather(1, index).mul_(values.div_(values.sum(1, keepdim=True))).repeat(1, 4)


def attended(x, y, w):
    q, keys = x.view(-1, 2, 1, 8), y.view(-1, 1, 2, 8)
    return F.scaled_dot_product_attention(q, keys, keys, enable_gqa=True).reshape(x.shape)


def spelled_out(x, y, w):
    q, keys = x.view(-1, 1, 2, 8)[:, :, :1], y.view(-1, 1, 2, 8)
    return ((q @ keys.mT * 0.3 + x[:, None, None, :2]).softmax(-1) @ keys).flatten(1).repeat(1, 2)


def in_part(x, y, w):
    x[:, :4] = y[:, 4:8].clone()
    return x


def allocated(x, y, w):
    return x.new_empty(x.shape).copy_(y)


def at_a_border(x, y, w):
    tracer.end_stretch()
    return x


# Each takes two values and a linear layer's weight, whose rows also serve as a bias and as a norm's weight.
OPERATORS = [
    *3 * [lambda x, y, w: F.linear(x, w), lambda x, y, w: x + y, lambda x, y, w: ops.rms_norm(x, w[0])],
    lambda x, y, w: F.linear(x, w, w[1]),
    lambda x, y, w: F.linear(x, w) + y,
    lambda x, y, w: F.linear(x, w).add_(w[1]),
    lambda x, y, w: y + F.linear(F.linear(x, w[:8]), w.view(-1, 8)[:WIDTH]) * 0.5,
    lambda x, y, w: y + ops.rms_norm(x, w[0]),
    lambda x, y, w: F.silu(x) * y.tanh(),
    lambda x, y, w: F.gelu(x),
    lambda x, y, w: F.relu(x) * y,
    lambda x, y, w: x * 0.5,
    lambda x, y, w: x + w[1],
    lambda x, y, w: x.clone(),
    lambda x, y, w: x.view(-1, 2, 8).flatten(1),
    lambda x, y, w: torch.cat([y[:, 8:], x[:, :8]], 1),
    lambda x, y, w: x.flip(1),
    lambda x, y, w: x.add_(y),
    lambda x, y, w: x.mul_(0.5),
    lambda x, y, w: x.copy_(y),
    lambda x, y, w: x.sin_(),
    lambda x, y, w: x.atan_(),
    lambda x, y, w: x.softmax(1),
    *(routed, attended, spelled_out, in_part, allocated, at_a_border),
]


def run(seed, older, weights):
    """It keeps a few values, and lets go of the others as it goes."""
    choices, values = random.Random(seed), list(older)
    for _ in range(14):
        x, y = (values[-1] if choices.random() < 0.4 else choices.choice(values) for _ in range(2))
        values.append(choices.choice(OPERATORS)(x, y, choices.choice(weights)))
        if choices.random() < 0.7:
            del values[choices.randrange(len(values) - 1)]
    return values


@pytest.mark.parametrize("rows", [2, 18])
@pytest.mark.parametrize("first_seed", [0, 2000, 3400, 4800])
@torch.no_grad()
def test_random_operators_give_their_own_results(device, rows, first_seed):
    weights = [torch.randn(WIDTH, WIDTH, device=device) / 4 for _ in range(3)]
    for seed in range(first_seed, first_seed + 100):
        ours = torch.randn(2, rows, WIDTH, device=device)
        stock = ours.clone()
        with fused(device, weights):
            results = run(seed, ours, weights)
        expected = run(seed, stock, weights)
        torch.testing.assert_close((results, ours), (expected, stock), atol=1e-3, rtol=1e-3, msg=f"seed {seed}")
