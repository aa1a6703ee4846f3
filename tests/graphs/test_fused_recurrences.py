"""What a recurrent op's launch takes on, and that nothing around it can change a result."""

import math

import pytest
import recurrent_cases as cases
import torch
import torch.nn.functional as F
from decode_steps import fused

from calls import assert_same, generate, kernels_of_a_step, pair
from fastpatch import patch_report
from fastpatch.ops.activation.activations import GELU, SILU
from fastpatch.ops.norm.norm_kernel import GATE_AFTER, GATE_BEFORE
from fastpatch.ops.norm.variants import Recipe, gated_normalize
from fastpatch.ops.recurrent.convolution import ConvolutionStep, convolution_step
from fastpatch.ops.recurrent.delta_rule import DeltaRule, delta_rule
from fastpatch.ops.recurrent.state_space import StateSpace, state_space
from tape import as_torchs

_EXTRAS = ("in_gate", "out_gate", "rates", "beta_is_logit", "norm", "rate_is_log", "gate")


@pytest.fixture
def launches(monkeypatch):
    """What each launch took on."""
    seen = []

    @as_torchs
    def note(launch, run):
        extras = [
            name for name in _EXTRAS if getattr(launch, name, None) is not None and vars(launch)[name] is not False
        ]
        seen.append(" ".join(extras + ["in place"] * (getattr(launch, "new_state", 0) is launch.state)))
        run(launch)

    for cls in ConvolutionStep, DeltaRule, StateSpace:
        monkeypatch.setattr(cls, "run", as_torchs(lambda launch, run=cls.run: note(launch, run)))
    return seen


def compare(step, tensors, launches):
    """Gives the launches of the fused run, whose results and changes in place must be those of a plain one."""
    plain = [x.clone() for x in tensors]
    expected = step(*plain)
    launches.clear()
    with fused(tensors[0].device):
        results = step(*tensors)
    torch.testing.assert_close([results, tensors], [expected, plain], atol=2e-5, rtol=2e-5)
    return launches


DELTA_RULE = "rates beta_is_logit norm in place"


@pytest.mark.parametrize(
    ("model_type", "layer"),
    [("lfm2", ["in_gate out_gate"]), ("qwen3_5_text", ["", DELTA_RULE]), ("mamba2", ["", "rate_is_log gate in place"])],
)
def test_the_launches_of_a_layer(device, model_type, layer, launches):
    ours = pair(device, model_type, torch.bfloat16)[0]
    generate(ours, new=4)
    assert launches[-len(layer) :] == layer and patch_report(ours).replayed


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "mamba2"])
def test_a_step_that_loses_its_new_state_is_not_replayed(device, model_type, monkeypatch):
    def run_on_a_copy(launch, run):
        if launch.new_state is launch.state:
            launch.state = launch.new_state = launch.state.clone()
        run(launch)

    run_on_a_copy = as_torchs(run_on_a_copy)
    for cls in DeltaRule, StateSpace:
        monkeypatch.setattr(cls, "run", as_torchs(lambda launch, run=cls.run: run_on_a_copy(launch, run)))
    ours, stock = pair(device, model_type)
    assert_same(ours, stock, replayed=False)
    assert "does not store its token" in patch_report(ours).replay_reason


def test_a_large_state_is_fused_alike_in_a_trial_and_in_the_capture(device, launches):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 16}
    ours = pair(device, "qwen3_5_text", torch.bfloat16, linear_num_key_heads=8, **sizes)[0]
    generate(ours, new=4)
    assert patch_report(ours).replayed, patch_report(ours).replay_reason
    assert launches[-2:] == ["", DELTA_RULE]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model_type", "kernels"),
    [("lfm2", ""), ("qwen3_5_text", " delta_rule"), ("mamba2", " state_space")],
)
def test_no_other_kernel_runs_between_a_layers_projections(model_type, kernels):
    ours = pair("cuda", model_type, torch.bfloat16)[0]
    generate(ours, new=4)
    assert f"matvec convolution_step{kernels} matvec" in " ".join(kernels_of_a_step(ours))


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda run, x, a, b: run(x * a) * b, "in_gate out_gate"),
        (lambda run, x, a, b: [y := x * a, z := run(y), b.exp() * z, z * a], "in_gate out_gate"),
        (lambda run, x, a, b: run(x * a[:1]) * b[:1], ""),
        (lambda run, x, a, b: run(x * 2) * 2, ""),
        (lambda run, x, a, b: (y := run(x + a)) * y.exp(), ""),
        (lambda run, x, a, b: [y := x * a, a.zero_(), run(y), b.zero_()], ""),
        (lambda run, x, a, b: [run(x) * b, b.zero_()], "out_gate"),
    ],
)
def test_around_a_convolution(device, step, expected, launches):
    def whole(x, state, weight, bias, a, b):
        return step(lambda x: convolution_step(x, state, weight, bias, True), x, a, b), state * 2

    tensors = [*cases.convolution(device, torch.float32), *torch.randn(2, 3, 200, 1).to(device)]
    assert compare(whole, tensors, launches) == [expected]


def gates(step, logit, log_rate, bias):
    return -log_rate.exp() * F.softplus(step + bias), logit.sigmoid()


def normed(x, gate, fusion=GATE_AFTER, activation=SILU):
    return gated_normalize(
        x,
        gate.view(x.shape),
        gate.flatten()[: x.shape[-1]],
        x.dtype,
        Recipe(1e-4),
        fusion,
        activation,
    )


def repeated(x):
    return x.repeat_interleave(2, 2)


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        (lambda q, k, *rest: (q, k, *gates(*rest)), "rates beta_is_logit"),
        (lambda q, k, *rest: (repeated(q), repeated(k), *gates(*rest)), "rates beta_is_logit"),
        (lambda q, k, *rest: (repeated(q), k.repeat(1, 1, 2, 1), *gates(*rest)), "rates beta_is_logit"),
        (lambda q, k, s, b, a, c: (q, k, a.exp() * F.softplus(s + c), 2 * b.sigmoid()), ""),
        (lambda q, k, s, b, a, c: (q, k, -a.exp() * F.softplus(s + c, beta=2), (-b).sigmoid()), "beta_is_logit"),
        (lambda q, k, s, b, a, c: (q, k, -a.exp() * F.softplus(torch.add(s, c, alpha=2)), b.tanh()), ""),
        (lambda q, k, s, b, a, c: (q, k, -a[:1].exp() * F.softplus(s + c), b[:1].sigmoid().expand_as(b)), ""),
        (lambda q, k, s, b, a, c: (q, k, *(x.view(4, 1, 2).transpose(0, 2) for x in gates(s, b, a, c))), ""),
    ],
)
def test_before_the_delta_rule(device, before, expected, launches):
    def step(q, k, v, step, logit, state, log_rate, bias):
        q, k, decay, beta = before(q, k, step, logit, log_rate, bias)
        return delta_rule(q, k, v, decay, beta, state)

    tensors = [*cases.delta_rule(device, torch.float32, key_size=16, value_size=16), *torch.randn(2, 4).to(device)]
    assert compare(step, tensors, launches) == [expected]


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (lambda out, new, state, z: [state.copy_(new), normed(out, z), out, new], "norm in place"),
        (lambda out, new, state, z: [state.copy_(new), state.mul_(2), new], "in place"),
        (lambda out, new, state, z: [state.copy_(new), new.mul_(2), state + 1], "in place"),
        (lambda out, new, state, z: [state.clone(), state.copy_(new)], "in place"),
        (lambda out, new, state, z: [new + 1, state.copy_(new)], "in place"),
        (lambda out, new, state, z: [(state * 2).copy_(new)], ""),
        (lambda out, new, state, z: [state.copy_(new.mT)], ""),
        (lambda out, new, state, z: [state.mT.copy_(new)], ""),
        (lambda out, new, state, z: [state[0].copy_(new[0])], ""),
        (lambda out, new, state, z: [normed(out, z, GATE_BEFORE)], ""),
        (lambda out, new, state, z: [normed(out, z, activation=GELU)], ""),
        (lambda out, new, state, z: [normed(out.flatten(2), z)], ""),
        (lambda out, new, state, z: [normed(out, out)], ""),
    ],
)
def test_after_the_delta_rule(device, after, expected, launches):
    def step(*tensors):
        return after(*delta_rule(*tensors[:-1]), *tensors[-2:])

    tensors = [
        *cases.delta_rule(device, torch.float32, key_size=16, value_size=16),
        torch.randn(2, 1, 4, 16).to(device),
    ]
    assert compare(step, tensors, launches) == [expected]


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (lambda out, z: [normed(out, z, GATE_BEFORE), out], "gate"),
        (lambda out, z: [normed(out, z.exp(), GATE_BEFORE), normed(out, z, GATE_BEFORE), z.zero_()], "gate"),
        (lambda out, z: out * F.silu(z), "gate"),
        (lambda out, z: out * F.silu(z[:1]), ""),
        (lambda out, z: out * F.silu(out), ""),
        (lambda out, z: out * F.silu(z[..., :1].expand_as(z)), ""),
        (lambda out, z: normed(out, z), ""),
        (lambda out, z: normed(out, z, GATE_BEFORE, GELU), ""),
    ],
)
def test_after_the_state_space_model(device, after, expected, launches):
    def step(projected, *tensors):
        return after(state_space(*tensors, 0.0, math.inf, torch.float32)[0].flatten(2), projected[..., 3:259])

    tensors = [torch.randn(2, 1, 300).to(device), *cases.state_space(device, torch.float32, state_size=16)]
    assert compare(step, tensors, launches) == [expected]


@pytest.mark.parametrize("keeps_the_copy", [False, True])
def test_a_state_that_goes_through_a_copy_is_updated_in_place(device, keeps_the_copy, launches):
    def step(x, step, b, c, log_rate, bias, skip, state, *convolution):
        convolved, copy = convolution_step(*convolution, True), state.clone()
        out, new = state_space(x, step, b, c, -log_rate.exp(), bias, skip, copy, 0.0, math.inf, x.dtype)
        copy.copy_(new)
        state.copy_(copy)
        return convolved, out, copy if keeps_the_copy else None

    tensors = [*cases.state_space(device, torch.float32, heads=8), *cases.convolution(device, torch.float32)]
    assert compare(step, tensors, launches) == ["", "rate_is_log in place"]
    with fused(device) as launched:
        results = step(*tensors)
    assert (launched == ["convolution_step", "state_space+copy_"]) == (results[2] is None)
