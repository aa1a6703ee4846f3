"""Against transformers' own functions, and against the references in fp64."""

import math

import pytest
import recurrent_cases as cases
import torch
import torch.nn.functional as F
from transformers.models.mamba2 import modeling_mamba2 as mamba2
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from fastpatch.compat import recurrences
from fastpatch.ops.activation.activations import ACTIVATIONS, SIGMOID, SILU
from fastpatch.ops.recurrent import convolution
from fastpatch.ops.recurrent.convolution import ConvolutionStep, convolution_step
from fastpatch.ops.recurrent.delta_rule import DeltaRule, HeadNorm, delta_rule
from fastpatch.ops.recurrent.delta_rule import takes as delta_rule_takes
from fastpatch.ops.recurrent.state_space import StateSpace, state_space
from fastpatch.ops.recurrent.state_space import takes as state_space_takes
from support import FLOATS, assert_as_accurate, assert_rounded, doubled

pytestmark = pytest.mark.filterwarnings("error:fastpatch is using PyTorch")
floats = pytest.mark.parametrize("dtype", FLOATS)


def unwritten(like):
    return like.new_full(like.shape, math.nan)


@floats
@pytest.mark.parametrize(
    ("taps", "has_bias", "silu"), [(4, False, True), (3, True, False), (1, True, True), (8, True, True)]
)
def test_a_convolution_follows_the_whole_text(device, dtype, taps, has_bias, silu):
    _, state, weight, bias = cases.convolution(device, dtype, taps=taps)
    text, bias = torch.randn(3, 200, 6).to(device, dtype), bias if has_bias else None
    whole = torch.cat([state, text], -1)
    exact = F.conv1d(*doubled([whole[..., 1:], weight[:, None], bias]), groups=200)
    out = torch.cat([convolution_step(x, state, weight, bias, silu) for x in text.split(1, -1)], -1)
    assert_rounded(out, F.silu(exact) if silu else exact, roundings=4)
    assert torch.equal(state, whole[..., -taps:])


@floats
def test_a_convolution_between_two_gates(device, dtype):
    x, state, weight, bias = cases.convolution(device, dtype, taps=3)
    in_gate, out_gate = (cases.convolution(device, dtype)[0] for _ in range(2))
    exact_state = state.double()
    exact = convolution_step.reference((x * in_gate).double(), exact_state, *doubled([weight, bias]), False)
    ConvolutionStep(x, state, weight, bias, False, out := unwritten(x), in_gate, out_gate, gated := unwritten(x)).run()
    assert_rounded(out, exact)
    assert_rounded(gated, exact * out_gate)
    assert torch.equal(state.double(), exact_state)


@floats
@pytest.mark.parametrize(
    ("tokens", "key_size", "value_size", "has_state"),
    [(1, 128, 128, True), (4, 96, 192, False), (23, 20, 36, True), (9, 1, 4, True)],
)
def test_the_delta_rule(device, dtype, tokens, key_size, value_size, has_state):
    *inputs, state = cases.delta_rule(device, dtype, tokens=tokens, key_size=key_size, value_size=value_size)
    inputs.append(state if has_state else None)
    exact = delta_rule.reference(*doubled(inputs))
    for ours, expected in zip(delta_rule(*inputs), exact, strict=True):
        assert_rounded(ours, expected, roundings=2 if ours.element_size() == 2 else 16)


@floats
@pytest.mark.parametrize(("size", "activation", "offset"), [(128, SILU, 0.0), (36, SIGMOID, 1.0)])
def test_the_delta_rule_in_place_with_its_gates_and_norm(device, dtype, size, activation, offset):
    q, k, v, _, _, state = cases.delta_rule(device, dtype, key_size=size, value_size=size)
    step, logit = (10 * torch.randn(2, 1, 4, 2)).to(device, dtype).unbind(-1)
    (log_rate, step_bias), weight = torch.randn(2, 4).to(device, dtype), torch.randn(size).to(device, dtype)
    gate = cases.delta_rule(device, dtype, value_size=size)[2]
    decay = -log_rate.double().exp() * F.softplus(step.double() + step_bias)
    exact, exact_state = delta_rule.reference(*doubled([q, k, v, decay, logit.double().sigmoid(), state]))
    norm = HeadNorm(gate, weight, unwritten(v), 1e-3, offset, activation)
    DeltaRule(q, k, v, step, logit, state, out := unwritten(v), state, (log_rate, step_bias), True, norm).run()
    roundings = 16 if dtype is torch.float32 else 2
    assert_rounded(out, exact, roundings=roundings)
    assert_rounded(state, exact_state, roundings=16)
    normed = F.rms_norm(exact, [size], weight.double() + offset, 1e-3) * ACTIVATIONS[activation](gate.double())
    assert_rounded(norm.out, normed, roundings=roundings)


@floats
@pytest.mark.parametrize(
    ("tokens", "head_size", "state_size", "has_state"),
    [(1, 64, 128, True), (8, 80, 256, False), (21, 7, 20, True), (3, 33, 132, True)],
)
def test_the_state_space_model(device, dtype, tokens, head_size, state_size, has_state):
    *inputs, state = cases.state_space(device, dtype, tokens=tokens, head_size=head_size, state_size=state_size)
    inputs.append(state if has_state else None)
    exact = state_space.reference(*doubled(inputs), 0.2, 1.5, torch.float64)
    for ours, expected in zip(state_space(*inputs, 0.2, 1.5, dtype), exact, strict=True):
        assert_rounded(ours, expected, roundings=2 if ours.element_size() == 2 else 16)


@floats
def test_the_state_space_model_in_place_with_its_rate_and_gate(device, dtype):
    x, step, b, c, log_rate, *others, state = cases.state_space(device, dtype)
    log_rate = log_rate.to(dtype)
    inputs = doubled([x, step, b, c, -log_rate.double().exp(), *others, state])
    exact, exact_state = state_space.reference(*inputs, 0.0, math.inf, torch.float64)
    gate, out, gated = cases.state_space(device, dtype)[0], unwritten(x), unwritten(x)
    StateSpace(x, step, b, c, log_rate, *others, state, 0.0, math.inf, out, state, True, gate, gated).run()
    assert_rounded(gated, exact * F.silu(gate.double()), roundings=16 if dtype is torch.float32 else 3)
    assert_rounded(out, exact, roundings=16 if dtype is torch.float32 else 2)
    assert_rounded(state, exact_state, roundings=16)


def in_pytorch(function):
    return recurrences.in_pytorch(recurrences.without_module(function))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_prompt_is_as_accurate_as_in_chunks(device, dtype):
    tokens = 700 if device == "cuda" else 70
    *inputs, state = cases.delta_rule(device, dtype, 1, tokens, 2, 2, 64, 64)
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    stock = in_pytorch(qwen.torch_chunk_gated_delta_rule)(*inputs, **options)
    exact = delta_rule.reference(*doubled([*inputs, state]))
    for results in zip(recurrences.chunked_delta_rule(*inputs, **options), stock, exact, strict=True):
        assert_as_accurate(*results)

    x, step, b, c, rate, step_bias, skip, state = inputs = cases.state_space(device, dtype, 1, tokens, state_size=16)
    arguments = x, step, rate, b, c, 32, skip, step_bias, state, True, (0.0, math.inf), True
    stock = in_pytorch(mamba2.mamba2_chunk_scan)(*arguments)
    exact = state_space.reference(*doubled(inputs), 0.0, math.inf, torch.float64)
    for results in zip(recurrences.chunked_state_space(*arguments), stock, exact, strict=True):
        assert_as_accurate(*results)


@pytest.mark.parametrize(
    ("make", "takes", "too_large"),
    [
        (cases.convolution, convolution.takes, {"taps": 9}),
        (cases.delta_rule, delta_rule_takes, {"key_size": 132}),
        (cases.delta_rule, delta_rule_takes, {"value_size": 6}),
        (cases.state_space, state_space_takes, {"state_size": 260}),
        (cases.state_space, state_space_takes, {"groups": 3}),
    ],
)
def test_what_the_kernels_do_not_take(device, make, takes, too_large):
    inputs = make(device, torch.bfloat16)
    assert takes(*inputs) and not takes(*make(device, torch.bfloat16, **too_large))
    for index, x in enumerate(inputs):
        for wrong in x.double(), x[1:], x.to("meta"):
            assert not takes(*inputs[:index], wrong, *inputs[index + 1 :])
