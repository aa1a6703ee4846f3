"""A program that was traced at one size gives the function's result at any other, or fails a guard."""

import math

import pytest
import torch
import torch.nn.functional as F

from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.programs.symbolic.functions import GuardFailed, program_of
from fastpatch.programs.symbolic.tracer import Tracer, Untraceable

pytestmark = pytest.mark.usefixtures("without_gradients")
LENGTHS = 1, 2, 5, 6, 7, 12, 13


@pytest.fixture(params=[torch.no_grad, torch.inference_mode])
def without_gradients(request):
    with request.param():
        yield


def traced(function, x, weight):
    source = Tracer([x], [weight], torch._C._is_any_autocast_enabled).trace(lambda: function(x, weight))
    return program_of(source, source.lines)


def in_place(x, weight):
    y = x * 2
    y[:, x.shape[1] // 2 :] = 0
    return y.add_(weight[0])


# Each with the lengths that a trace at a length of 6 serves.
FUNCTIONS = {
    "views": (lambda x, w: F.linear(x, w).view(*x.shape[:-1], 2, -1).transpose(1, 2).flatten(2), LENGTHS),
    "sizes as numbers": (lambda x, w: x * x.size(1) + torch.arange(x.numel() // 24, device=x.device)[:, None], LENGTHS),
    "a window": (lambda x, w: x[:, -4:] if x.shape[1] > 5 else x, (6, 7, 12, 13)),
    "max": (lambda x, w: x[:, max(x.shape[1] - 8, 0) :] * 2, (1, 2, 5, 6, 7)),
    "padding to a multiple": (lambda x, w: F.pad(x, (0, 0, 0, -x.shape[1] % 4)), LENGTHS),
    "a size's truth": (lambda x, w: x + 1 if x.shape[1] % 6 else x - 1, (6, 12)),
    "a loop over tokens": (lambda x, w: sum(x[:, at] for at in range(x.shape[1])), (6,)),
    "a scale from the length": (lambda x, w: x * math.log(x.shape[1]) / x.shape[1] ** 0.5, (6,)),
    "a table by length": (lambda x, w: x * {6: 2}.get(x.shape[1], 3), (6,)),
    "len": (lambda x, w: x * len(x[0]), (6,)),
    "a comparison of shapes": (lambda x, w: x * 2 if x.shape[1:] == w.shape[1:] else x * 3, LENGTHS),
    "a copy that a length of one saves": (lambda x, w: x.transpose(0, 1).contiguous().add(1), LENGTHS),
    "a copy that only other lengths need": (lambda x, w: x[:, :6].contiguous().view(-1), (1, 2, 5, 6)),
    "a change in place": (in_place, LENGTHS),
    "one of our ops": (lambda x, w: gated_activation(*F.linear(x, w).chunk(2, -1), 0), LENGTHS),
    "several results": (lambda x, w: (x.sort().values, None, x.shape[1]), LENGTHS),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_serves_the_sizes_that_take_the_same_branches(device, name):
    (function, served), weight = FUNCTIONS[name], torch.randn(8, 8, device=device)
    program = traced(function, torch.randn(3, 6, 8, device=device), weight)
    for length in LENGTHS:
        x, y = (torch.randn(3, length, 8, device=device) for _ in range(2))
        if length in served:
            result, sizes = program.check(x, weight)
            results = result, program.run(sizes, y, weight)
            torch.testing.assert_close(results, (function(x, weight), function(y, weight)), atol=0, rtol=0)
        else:
            with pytest.raises(GuardFailed):
                program.check(x, weight)


OLDER = torch.ones(8)


def swallowing(x, weight):
    try:
        return x * x.sum().item()
    except Exception:
        return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: x + 1 if x.sum() > 0 else x, "runs _local_scalar_dense"),
        (lambda x, w: x * x[0, 0].tolist()[0], "gets a float"),
        (lambda x, w: x[x > 0], "runs index"),
        (lambda x, w: torch.where(x > 0)[0], "runs nonzero"),
        (lambda x, w: F.dropout(x, training=True), "runs bernoulli"),
        (lambda x, w: x[0].add_(1), "changes an input"),
        (lambda x, w: w.mul_(2), "changes an input or a weight"),
        (lambda x, w: x + OLDER, "not the layer's"),
        (lambda x, w: x.data_ptr(), "no operator shows"),
        (lambda x, w: torch.autocast("cpu")(F.linear)(x, w), "torch's settings"),
        (swallowing, "runs _local_scalar_dense"),
    ],
)
def test_what_no_program_can_do_is_refused_before_it_happens(function, reason):
    x, weight = torch.randn(3, 6, 8), torch.randn(8, 8)
    before = x.clone(), weight.clone(), torch.get_rng_state()
    with pytest.raises(Untraceable, match=reason):
        traced(function, x, weight)
    torch.testing.assert_close((x, weight, torch.get_rng_state()), before, atol=0, rtol=0)


def test_a_program_prints_its_guards_and_launches_and_drops_dead_values():
    def function(x, weight):
        x.exp()
        return F.linear(x, weight).view(x.shape[0], -1) if x.shape[1] > 5 else x

    listing = str(traced(function, torch.randn(3, 6, 8), torch.randn(8, 8)))
    assert "require t0.shape[1] > 5" in listing and "linear_(t0, t1)" in listing and "exp" not in listing
