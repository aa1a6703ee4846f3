import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from fastpatch import FastLayerNorm, FastRMSNorm, FastT5LayerNorm, ops
from support import FLOATS, LAYOUTS, assert_as_accurate, assert_rounded, coarsest, doubled, laid_out, with_gradients

WIDTHS = [3, 8, 16, 40, 64, 96, 128, 257, 512, 768, 1000, 2048, 4096, 5120, 8192, 16384, 16392, 40000]
PAIRS = {
    "t5": (T5LayerNorm, FastT5LayerNorm),
    "llama": (LlamaRMSNorm, FastRMSNorm),
    "fp32": (Olmo2RMSNorm, lambda width: FastRMSNorm(width, 1e-6, rounding="fp32")),
    "1+w": (GemmaRMSNorm, lambda width: FastRMSNorm(width, rounding="fp32", weight_offset=1.0)),
}


def exact_rms(x, weight=None, offset=0.0):
    normed = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return normed if weight is None else normed * (weight + offset)


def through(module):
    return lambda x, weight: torch.func.functional_call(module, {"weight": weight}, x)


@pytest.mark.parametrize("variant", PAIRS)
@pytest.mark.parametrize("autocast", [False, True])
def test_modules_match_stock_in_every_dtype_pair(device, variant, autocast):
    stock, ours = (make(256) for make in PAIRS[variant])
    assert stock.state_dict().keys() == ours.state_dict().keys()
    assert torch.equal(stock.weight, ours.weight)
    for dtype, weight_dtype in itertools.product(FLOATS, FLOATS):
        tensors = (torch.randn(4, 9, 256) + 0.5).to(device, dtype), torch.randn(256).to(device, weight_dtype)
        incoming = torch.randn(4, 9, 256, device=device)
        exact = with_gradients(lambda x, w: exact_rms(x, w, variant == "1+w"), doubled(tensors), incoming)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            results = [with_gradients(through(module), tensors, incoming) for module in (ours, stock)]
        for triple in zip(*results, exact, strict=True):
            assert_as_accurate(*triple, coarsest(dtype, weight_dtype))


@pytest.mark.parametrize("seed", range(72))
def test_random_shapes_strides_and_dtypes(device, seed):
    draw = random.Random(seed)
    width, center = WIDTHS[seed % len(WIDTHS)], seed // len(WIDTHS) % 2
    leading = [draw.choice([1, 2, 3, 7]) for _ in range(draw.randrange(4))] + [
        draw.choice([1, 5, 37]) if width < 5000 else 2
    ]
    dtype, weight_dtype = draw.choice(FLOATS), draw.choice(FLOATS)

    def random_tensor(shape, dtype):
        layout = draw.choice(LAYOUTS) if draw.random() < 0.4 else "contiguous"
        return laid_out((torch.randn(shape) + 0.5).to(device, dtype), layout)

    x, incoming = (random_tensor([*leading, width], dtype) for _ in range(2))
    weight, bias = (random_tensor([width], weight_dtype) if draw.random() < 0.8 else None for _ in range(2))
    if center:
        tensors, ours, exact = [x, weight, bias], ops.layer_norm, lambda x, w, b: F.layer_norm(x, [width], w, b)
    else:
        options = {"rounding": draw.choice(["llama", "t5", "fp32"]), "weight_offset": draw.choice([0.0, 1.0])}
        tensors, ours = [x, weight], lambda x, w: ops.rms_norm(x, w, **options)
        exact = lambda x, w: exact_rms(x, w, options["weight_offset"])  # noqa: E731
    before = x.clone(), incoming.clone()
    results = with_gradients(ours, tensors, incoming), with_gradients(exact, doubled(tensors), incoming)
    for result, expected in zip(*results, strict=True):
        assert_rounded(result, expected, coarsest(dtype, weight_dtype), roundings=8 if width < 16 else 3)
    assert torch.equal(x, before[0]) and torch.equal(incoming, before[1])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(70001, 64), (9001, 768), (2001, 771), (1501, 4096), (701, 8192)])
@pytest.mark.parametrize("center", [False, True])
def test_many_rows_are_right_and_repeat_exactly(dtype, shape, center):
    x, incoming = torch.randn(2, *shape, device="cuda", dtype=dtype)
    tensors = [x, *torch.randn(1 + center, shape[1], device="cuda", dtype=dtype)]
    ours = ops.layer_norm if center else ops.rms_norm
    exact = (lambda x, w, b: F.layer_norm(x, shape[1:], w, b)) if center else exact_rms
    first, second = (with_gradients(ours, tensors, incoming) for _ in range(2))
    for result, again, expected in zip(first, second, with_gradients(exact, doubled(tensors), incoming), strict=True):
        assert_rounded(result, expected, roundings=3)
        assert torch.equal(result, again)


@pytest.mark.parametrize("shape", [48, (6, 8)])
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"elementwise_affine": False}])
@pytest.mark.parametrize("autocast", [False, True])
def test_layer_norm_is_a_drop_in(device, shape, options, autocast):
    stock, ours = (
        cls(shape, device=device, dtype=torch.bfloat16, **options) for cls in (torch.nn.LayerNorm, FastLayerNorm)
    )
    stock.load_state_dict({name: torch.randn_like(value) for name, value in stock.state_dict().items()})
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(100, *stock.normalized_shape, device=device, dtype=torch.bfloat16) + 3
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        results = ours(x), stock(x)
    assert_as_accurate(*results, stock.double()(x.double()))


def test_layer_norm_does_not_cancel_around_a_large_mean(device):
    x = torch.randn(16, 512, device=device) + 1e4
    assert_as_accurate(ops.layer_norm(x), F.layer_norm(x, [512]), F.layer_norm(x.double(), [512]), torch.float16)


def test_t5_in_fp16_takes_a_large_fp32_stream(device):
    x = torch.randn(8, 512, device=device) * 1e5
    out = FastT5LayerNorm(512, device=device, dtype=torch.float16)(x)
    assert out.dtype == torch.float16
    assert_rounded(out, exact_rms(x.double()))
    assert FastRMSNorm(512, device=device, dtype=torch.float16)(x).dtype == torch.float32


def test_clamp_saturates_and_keeps_nan(device):
    x = torch.tensor([[4.0, -4.0] + [0.1] * 14, [torch.nan] * 16], device=device)
    weight = torch.full([16], 6e4, device=device, dtype=torch.float16)
    clamped, stock_like = (through(FastT5LayerNorm(16, clamp=clamp)) for clamp in (True, False))
    assert stock_like(x, weight)[0, :2].tolist() == [torch.inf, -torch.inf]
    assert clamped(x, weight)[0, :2].tolist() == [65504, -65504]
    assert clamped(x, weight)[1].isnan().all()
    grad_weight = with_gradients(clamped, [x[:1], weight], torch.full_like(x[:1], 1e-3))[2]
    assert (grad_weight[:2] == 0).all() and (grad_weight[2:] > 0).all()


def test_rms_norm_keeps_the_layout_of_its_input(device):
    heads = torch.randn(2, 5, 3, 64, device=device)
    for x in (heads.transpose(1, 2), heads.transpose(1, 3), heads[:, :, :2].transpose(1, 2)):
        out = ops.rms_norm(x)
        assert out.stride() == (x * 2).stride()
        assert_rounded(out, exact_rms(x.double()))


@pytest.mark.parametrize("make", [FastT5LayerNorm, FastRMSNorm, FastLayerNorm])
def test_empty_input(device, make):
    module = make(32, device=device)
    out = module(torch.randn(3, 0, 32, device=device))
    out.sum().backward()
    assert out.shape == (3, 0, 32) and not module.weight.grad.any()
    assert module(torch.randn(2, 32, device=device)).isfinite().all()


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.randn(2**31 // 1024 + 77, 1024, device="cuda", dtype=torch.bfloat16)
    out, grad = with_gradients(ops.rms_norm, [x], x.flip(1))
    for rows in (slice(64), slice(-128, None)):
        expected = with_gradients(exact_rms, [x[rows].double()], x[rows].flip(1))
        assert_rounded(out[rows], expected[0])
        assert_rounded(grad[rows], expected[1])
