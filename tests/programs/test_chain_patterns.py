"""The patterns for other libraries' blocks fuse what they should, and leave what only looks alike."""

import pytest
import torch
import torch.nn.functional as F

from fastpatch import ops
from fastpatch.patching.programs.checks import require_close
from fastpatch.programs.patterns.rewrite import rewritten
from fastpatch.programs.symbolic.functions import GuardFailed, function_of, program_of
from fastpatch.programs.symbolic.tracer import Tracer
from support import assert_as_accurate


def turned(x, sign=-1):
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([-second, first] if sign < 0 else [-first, second], -1).flatten(-2)


def assigned(x, cos, sin, sine_from=1):
    heads = ops.rms_norm(x).unflatten(2, (2, -1))
    cos, sin = cos[:, None, :32][..., ::2], sin[:, None, :32][..., sine_from::2]
    first, second, out = heads[..., ::2], heads[..., 1::2], torch.empty_like(heads)
    out[..., ::2] = first * cos - second * sin
    out[..., 1::2] = first * sin + second * cos
    return out


def by_complex_numbers(x, v, cos, sin):
    turns = torch.complex(cos[:, :32].float(), sin[:, :32].float())
    return torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turns).flatten(-2).type_as(x)


def read_early(x, v, cos, sin):
    total = x + v * x.sin()
    return torch.cat([total.cos(), ops.layer_norm(total) * v + v])


def changed_between(x, v, cos, sin):
    gate = v.neg()
    gated = gate * x
    gate.neg_()
    return gated + gate


def channels(x, v, cos, sin, addend=lambda v: v[:, 0, :4, None]):
    return F.silu(F.group_norm(x[:, :4].contiguous() + addend(v), 2))


def image(x, weight):
    pixels = x[:, :32].transpose(1, 2).unflatten(2, (4, 8)).contiguous()
    return pixels + F.conv2d(pixels, weight, None, (1, 1), (1, 1), (1, 1), 1)


def attention(x, v, cos, sin, **options):
    q = x.unflatten(2, (2, -1)).transpose(1, 2)
    return F.scaled_dot_product_attention(q, q.flip(2), q, **options).transpose(1, 2)


# Each takes tokens, a vector for each batch entry and two tables. Beside it are the steps or the ops of its program.
FUNCTIONS = {
    "a conditioned norm": (lambda x, v, *_: ops.layer_norm(x) * (1 + v) + v.sin(), ["layer_norm scale add"]),
    "a gated residual in fp32": (lambda x, v, *_: (x.float() + x.sin() * v.float()).type_as(x), ["multiply add"]),
    "a sum that is needed again": (
        lambda x, v, *_: torch.cat([y := x + v * x.sin(), ops.rms_norm(y) * v]),
        ["multiply add keep rms_norm multiply"],
    ),
    "a sum that is needed early": (read_early, ["multiply add", "layer_norm multiply add"]),
    "a gate that changes": (changed_between, []),
    "a size added to a scale": (lambda x, v, *_: x * (v + v.shape[1]) + v, ["multiply add"]),
    "a rotation": (lambda x, v, cos, sin: x * cos + turned(x) * sin, ["rotate"]),
    "another turn": (lambda x, v, cos, sin: x * cos + turned(x, 1) * sin, ["multiply add"]),
    "a turn of another tensor": (lambda x, v, cos, sin: x * cos + turned(x.sin()) * sin, ["multiply add"]),
    "a rotation by assignment": (lambda x, v, cos, sin: assigned(x, cos, sin), ["rms_norm rotate_pairs"]),
    "other sines": (lambda x, v, cos, sin: assigned(x, cos, sin, 0), []),
    "a rotation by complex numbers": (by_complex_numbers, ["rotate_pairs"]),
    "an RMS norm in steps": (
        lambda x, v, *_: (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 0.5)).to(x.dtype) * v,
        ["rms_norm multiply"],
    ),
    "a mean over tokens": (lambda x, *_: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 0.5), []),
    "a group norm": (channels, ["group_norm"]),
    "a group norm of another sum": (lambda *args: channels(*args, addend=lambda v: v), ["group_norm"]),
    "attention": (attention, ["attention"]),
    "causal attention": (lambda *args: attention(*args, is_causal=True), []),
}


def operands(device, batch, length):
    shapes = (batch, length, 64), (batch, 1, 64), (length, 64), (length, 64)
    return [torch.randn(shape, device=device).bfloat16() for shape in shapes]


def program_for(function, varying, weights=()):
    tensors = *varying, *weights
    source = Tracer(varying, weights, lambda: None).trace(lambda: function(*tensors))
    fused = rewritten(source, require_close)
    assert torch.equal(function_of(source, fused.audit)(*tensors), function(*tensors))
    return program_of(source, fused.lines)


@torch.no_grad()
@pytest.mark.parametrize("name", FUNCTIONS)
def test_what_joins_a_chain(device, name):
    function, expected = FUNCTIONS[name]
    program = program_for(function, operands(device, 3, 40))
    calls = [line.partition("fused_")[2] for line in str(program).splitlines() if "= fused_" in line]
    assert [call.split("'")[1] if "'" in call else call.partition("_(")[0] for call in calls] == expected
    tensors = operands(device, 2, 37)
    result, plan = program.check(*tensors)
    assert torch.equal(program.run(plan, *map(torch.clone, tensors)), result)
    assert_as_accurate(result, function(*tensors), function(*map(torch.Tensor.float, tensors)), torch.bfloat16)


@torch.no_grad()
@pytest.mark.parametrize(
    ("function", "shape", "calls"),
    [
        (image, (64, 64, 3, 3), ["channels_first", "convolve"]),
        (lambda x, weight: F.linear(torch.cat([x[..., :24], x.sin()], -1), weight), (16, 88), ["project_parts"]),
    ],
)
def test_copies_beside_a_weight_are_spared(device, monkeypatch, function, shape, calls):
    monkeypatch.setattr("fastpatch.programs.patterns.joined_input._FEWEST_VALUES", 0)
    x, other, weight = (
        operands(device, 3, 40)[0],
        operands(device, 2, 37)[0],
        torch.randn(shape, device=device).bfloat16(),
    )
    program = program_for(function, [x], [weight])
    assert all(f"= {call}_(" in str(program) for call in calls)
    assert ".add(" not in str(program)
    assert_as_accurate(
        program.check(other, weight)[0], function(other, weight), function(other.float(), weight.float())
    )


@torch.no_grad()
def test_an_operand_that_would_widen_the_result_needs_another_program(device):
    function, (x, v, cos, sin) = FUNCTIONS["a conditioned norm"][0], operands(device, 3, 40)
    with pytest.raises(GuardFailed):
        program_for(function, [x, v, cos, sin]).check(x[:1], v, cos, sin)


@torch.no_grad()
def test_only_a_division_by_the_constant_one_is_dropped(device):
    tensors = operands(device, 1, 40)
    assert "div" not in str(program_for(lambda x, v, *_: (x + v) / 1.0, tensors))
    assert "div" in str(program_for(lambda x, v, *_: (x + v) / x.shape[0], tensors))
