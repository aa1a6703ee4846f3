"""The ops that take whole texts in training, in both directions."""

import functools

import pytest
import recurrent_cases as cases
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from fastpatch.compat import recurrences
from fastpatch.ops.recurrent import delta_chunks, text_convolution
from fastpatch.ops.recurrent.delta_rule import delta_rule
from support import FLOATS, assert_as_accurate, assert_rounded, doubled, launched_kernels

pytestmark = pytest.mark.filterwarnings("error:fastpatch is using PyTorch")


def both_ways(function, inputs, grads, create_graph=False):
    """The outputs, then the gradient of each input that is not None."""
    inputs = [None if x is None else x.detach().requires_grad_() for x in inputs]
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    given = [x for x in inputs if x is not None]
    found = torch.autograd.grad(
        outputs, given, [g.to(x.dtype) for g, x in zip(grads, outputs, strict=True)], None, create_graph
    )
    return [*outputs, *(torch.autograd.grad(sum(x.square().sum() for x in found), given) if create_graph else found)]


def stock_delta_rule(q, k, v, decay, beta, state):
    function = recurrences.in_pytorch(recurrences.without_module(qwen.torch_chunk_gated_delta_rule))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    return function(q, k, v, decay, beta, 64, state, True, True)


def delta_case(device, sizes, has_state=True):
    *inputs, state = cases.delta_rule(device, torch.bfloat16, *sizes)
    return [*inputs, state if has_state else None], [torch.randn_like(inputs[2]), torch.randn_like(state)]


def assert_delta_rule_as_accurate(inputs, grads, **options):
    """As under autocast, an fp32 gradient is judged by the precision of the products that it comes from."""
    exact = both_ways(delta_chunks.in_pytorch, doubled(inputs), grads, **options)
    ours, stock = (both_ways(function, inputs, grads, **options) for function in (delta_rule, stock_delta_rule))
    for index, results in enumerate(zip(ours, stock, exact, strict=True)):
        assert_as_accurate(*results, torch.bfloat16 if index >= 2 else None)


@pytest.mark.parametrize("has_state", [False, True])
def test_chunks_give_what_single_tokens_do(has_state):
    inputs, grads = delta_case("cpu", (1, delta_chunks.CHUNK + 3, 1, 2, 8, 4), has_state)
    inputs, grads = doubled(inputs), doubled(grads)
    exact = both_ways(delta_rule.reference, inputs, grads)
    ours = [*delta_chunks.in_pytorch(*inputs), *delta_chunks.backward(*grads, *inputs)]
    torch.testing.assert_close(ours, exact)
    without_state = delta_chunks.backward(grads[0], None, *inputs)
    torch.testing.assert_close(without_state, delta_chunks.backward(grads[0], 0 * grads[1], *inputs))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "has_state"),
    [  # batch, tokens, key heads, heads, key size and value size
        ((1, 1000, 2, 4, 128, 128), False),
        ((2, 128, 2, 2, 96, 192), True),
        ((3, 65, 1, 3, 24, 40), True),
        ((2, 5, 2, 8, 64, 64), True),
        ((9, 200, 8, 16, 32, 72), True),  # more blocks than multiprocessors
    ],
)
@pytest.mark.tensor_cores
def test_the_delta_rule_in_chunks(sizes, has_state):
    inputs, grads = delta_case("cuda", sizes, has_state)
    with launched_kernels() as names:
        first = both_ways(delta_rule, inputs, grads)
    assert {"delta_scan" if sizes[1] > 5 else "delta_rule", "delta_scan_backward", "delta_gradients"} <= set(names)
    assert all(map(torch.equal, first, both_ways(delta_rule, inputs, grads)))
    assert_delta_rule_as_accurate(inputs, grads)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kind", ["no decay", "steep decay", "similar keys", "repeats", "padding", "large beta", "zero beta"]
)
@pytest.mark.tensor_cores
def test_the_delta_rule_on_hard_inputs(kind):
    inputs, grads = delta_case("cuda", (1, 1024, 2, 4, 128, 128))
    q, k, v, decay, beta, _ = inputs
    decay.mul_(0.01 if kind != "no decay" else 0)
    if kind == "steep decay":
        decay.sub_(6)
    elif kind == "similar keys":
        k.mul_(0.3).add_(torch.randn_like(k[:, :1]))
    elif kind == "repeats":
        for x, spread in (k, 0.03), (v, 0.1):
            x.mul_(spread).add_(torch.randn_like(x[:, :1]))
        beta.mul_(0.1).add_(0.9)
    elif kind == "zero beta":
        beta[:, ::2] = 0
    elif kind == "padding":
        q[:, :100] = k[:, :100] = v[:, :100] = 0
    elif kind == "large beta":
        beta.mul_(2)
    assert_delta_rule_as_accurate(inputs, grads)


@pytest.mark.gpu
def test_the_delta_rule_has_second_derivatives():
    with pytest.warns(RuntimeWarning, match="has none for its gradient"):
        assert_delta_rule_as_accurate(*delta_case("cuda", (1, 100, 2, 4, 32, 32)), create_graph=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("tokens", "taps", "has_bias", "silu"),
    [(70, 4, False, True), (32, 3, True, False), (2, 4, True, True), (33, 1, True, True)],
)
def test_a_convolution_of_whole_texts(device, dtype, tokens, taps, has_bias, silu):
    def stock(x, weight, bias):
        out = F.conv1d(x.mT, weight[:, None], bias, padding=taps - 1, groups=len(weight))[..., :tokens].mT
        return F.silu(out) if silu else out

    x, weight, bias = cases.text_convolution(device, dtype, tokens=tokens, taps=taps)
    if taps == 3:  # as under autocast
        weight, bias = weight.float(), bias.float()
    inputs, grad = [x, weight, bias if has_bias else None], torch.randn_like(x)
    exact = both_ways(stock, doubled(inputs), [grad])
    ours = both_ways(lambda *given: text_convolution.text_convolution(*given, silu), inputs, [grad])
    backward = functools.partial(text_convolution.backward, grad, *inputs, silu)
    for result, expected in zip(
        [*ours, *backward(True), *backward(False)], [*exact, *exact[1:], exact[1]], strict=True
    ):
        assert_rounded(result, expected, roundings=4)
