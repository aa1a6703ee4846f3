"""Each pattern fuses what it should and nothing else, and the program gives the function's result at any size."""

import pytest
import torch
import torch.nn.functional as F

from fastpatch import ops
from fastpatch.ops.activation.activations import SILU
from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.core.library import has_wgmma
from fastpatch.patching.programs.checks import require_close
from fastpatch.programs.patterns.rewrite import rewritten
from fastpatch.programs.symbolic.functions import GuardFailed, function_of, program_of
from fastpatch.programs.symbolic.tracer import Tracer
from support import assert_as_accurate


@pytest.fixture(autouse=True)
def where_patterns_apply(device):
    if device == "cuda" and not has_wgmma(0):
        pytest.skip("only Hopper has the linear kernel")
    with torch.no_grad():
        yield


def changed_between(x, a, b, bias):
    y = x * 2
    first = F.linear(y, a)
    y.neg_()
    return first * F.linear(y, b)


def read_twice(x, a, b, bias):
    y = F.linear(x, a)
    return F.gelu(y) * y


def shape_read_after(x, a, b, bias):
    y = F.linear(x, a)
    return F.gelu(y).view(y.shape[0], -1)


def residual_changed(x, a, b, bias):
    residual = x * 2
    y = F.linear(x, a)
    residual.neg_()
    return y + residual


# Each with the functions that its program calls, in order.
FUNCTIONS = {
    "four projections": (lambda x, a, b, bias: torch.cat([F.linear(x, w, bias) for w in (a, b, b, a)]), "op op cat"),
    "a gate": (lambda x, a, b, bias: gated_activation(F.linear(x, a), F.linear(x, b, bias), SILU), "op"),
    "a gate after its partner": (
        lambda x, a, b, bias: gated_activation(*[F.linear(x, a, bias), F.linear(x, b)][::-1], SILU),
        "op",
    ),
    "a gate on another input": (
        lambda x, a, b, bias: gated_activation(F.linear(x, a), F.linear(x.neg(), b), SILU),
        "op neg op gated_activation",
    ),
    "a gate in halves": (lambda x, a, b, bias: gated_activation(*F.linear(x, a, bias).chunk(2, dim=-1), SILU), "op"),
    "a gate in the second half": (
        lambda x, a, b, bias: gated_activation(*F.linear(x, a).chunk(2, -1)[::-1], SILU),
        "op",
    ),
    "a half that is read again": (
        lambda x, a, b, bias: gated_activation(*(y := F.linear(x, a).chunk(2, -1)), SILU) + y[1],
        "op chunk gated_activation add",
    ),
    "an mlp": (lambda x, a, b, bias: x + F.linear(F.gelu(F.linear(x, a, bias), approximate="tanh"), b), "op op"),
    "other activations": (lambda x, a, b, bias: F.relu(F.linear(F.silu(F.linear(x, a)), b)), "op op"),
    "an unknown activation": (lambda x, a, b, bias: F.linear(x, a).tanh(), "op tanh"),
    "two projections added": (lambda x, a, b, bias: F.linear(x, a) + F.linear(x, b), "op op"),
    "a sum with itself": (lambda x, a, b, bias: (y := F.linear(x, a)) + y, "op add"),
    "a scaled sum": (lambda x, a, b, bias: torch.add(F.linear(x, a), x, alpha=2), "op add"),
    "a number added": (lambda x, a, b, bias: F.linear(x, a) + x.shape[1], "op add"),
    "a broadcast sum": (lambda x, a, b, bias: F.linear(x, a) + bias, "op add"),
    "a wider sum": (lambda x, a, b, bias: x.float() + F.linear(x, a), "float op add"),
    "a later residual": (lambda x, a, b, bias: F.linear(x, a) + x.neg(), "op neg add"),
    "a weight that is computed": (lambda x, a, b, bias: F.linear(F.linear(x, a), b.neg()), "op neg linear"),
    "a value that is read twice": (read_twice, "op fused_gated_activation"),
    "a shape that is read later": (shape_read_after, "op view"),
    "an input that changes": (changed_between, "mul op neg op mul"),
    "a residual that changes": (residual_changed, "mul op neg add"),
}


def weights(device):
    return [(torch.randn(shape, device=device) / 8).bfloat16() for shape in ((64, 64), (64, 64), 64)]


def rows(device, *shape):
    return torch.randn(*shape, 64, device=device).bfloat16()


def traced(function, varying, fixed):
    source = Tracer(varying, fixed, lambda: None).trace(lambda: function(*varying, *fixed))
    return source, rewritten(source, require_close)


def functions_in(program):
    calls = (line.split(" = ")[-1].partition("(")[0] for line in str(program).partition("return")[0].splitlines())
    return " ".join(call.split(".")[-1].rstrip("_") for call in calls).replace("fused_linear", "op")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_what_fuses(device, name):
    (function, expected), fixed, x = FUNCTIONS[name], weights(device), rows(device, 3, 20)
    source, fused = traced(function, [x], fixed)
    assert torch.equal(function_of(source, fused.audit)(x, *fixed), function(x, *fixed))
    program = program_of(source, fused.lines)
    assert functions_in(program) == expected
    for shape in (2, 33), (5, 70):
        x = rows(device, *shape)
        result, plan = program.check(x, *fixed)
        assert torch.equal(program.run(plan, x.clone(), *fixed), result)
        exact = function(x.float(), *(weight.float() for weight in fixed))
        assert_as_accurate(result, function(x, *fixed), exact, torch.bfloat16)


def test_a_residual_with_another_layout_needs_another_program(device):
    fixed, x = weights(device), rows(device, 4, 4)
    residuals = rows(device, 4, 4), rows(device, 4, 4).transpose(0, 1), rows(device, 1, 4)
    for seen in residuals:
        source, fused = traced(lambda x, residual, a, b, bias: residual + F.linear(x, a), [x, seen], fixed)
        program = program_of(source, fused.lines)
        for residual in residuals:
            if (residual is residuals[0]) == (seen is residuals[0]):
                expected = residual + F.linear(x, fixed[0])
                result = program.check(x, residual, *fixed)[0]
                torch.testing.assert_close(result, expected, atol=0.04, rtol=0.02, check_stride=True)
            else:
                with pytest.raises(GuardFailed):
                    program.check(x, residual, *fixed)


def rms(x, weight):
    return ops.rms_norm(x, weight)


def changed_after_its_norm(x, a, b, bias):
    y = x * 2
    out = rms(x + y, bias)
    y.neg_()
    return out * y


NORMS = {
    "a sum that is read once": (lambda x, a, b, bias: rms(x + x.sin(), bias), "sin fused_norm"),
    "a sum that is read again": (lambda x, a, b, bias: rms(y := x + x.sin(), bias) * y, "sin fused_add_then_norm mul"),
    "an addend that changes later": (changed_after_its_norm, "mul fused_add_then_norm neg mul"),
    "a weight that is made later": (lambda x, a, b, bias: rms(x + x.sin(), bias.neg()), "sin add neg norm"),
    "a broadcast addend": (lambda x, a, b, bias: rms(x + x[:1], bias), "__getitem add norm"),
    "an add after it": (lambda x, a, b, bias: x + rms(x.sin(), bias), "sin fused_norm_then_add"),
    "an add after a layer norm": (lambda x, a, b, bias: x + ops.layer_norm(x.sin(), bias), "sin norm add"),
    "a result that is read twice": (lambda x, a, b, bias: (x + (y := rms(x, bias))) * y, "norm add mul"),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms_with_their_gradients(device, name):
    (function, expected), fixed = NORMS[name], [x.float().requires_grad_() for x in weights(device)]
    with torch.enable_grad():
        source, fused = traced(function, [rows(device, 3, 20).float().requires_grad_()], fixed)
        program, x = program_of(source, fused.lines), rows(device, 2, 33).float().requires_grad_()
        results = [program.check(x, *fixed)[0], function(x, *fixed)]
        torch.testing.assert_close(
            *([y, *torch.autograd.grad(y.sin().sum(), [x, fixed[2]])] for y in results), atol=1e-4, rtol=1e-4
        )
    assert functions_in(program) == expected
