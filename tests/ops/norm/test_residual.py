"""The residual add with dropout, bias and norm, against torch's operators in fp64."""

import pytest
import torch
import torch.nn.functional as F

from fastpatch.ops.dropout.masks import factors, levels_of, new_seed
from fastpatch.ops.norm.norm_kernel import TO_INPUT, TO_WEIGHT
from fastpatch.ops.norm.residual import ResidualCall, residual_add, residual_norm, residual_norm_and_cast
from support import assert_rounded, coarsest, laid_out

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DROPS = {"site": 3, "dropped_levels": levels_of(0.2)}
# The dtypes of the residual, update, update_bias, weight and bias, and then the settings.
CASES = {
    "BERT's": ((FP32, BF16, FP32, FP32, FP32), DROPS | {"dtype": FP32, "rounded_dtype": BF16, "center": True}),
    "BERT's in fp16": ((FP32, FP16, FP32, FP32, FP32), {"dtype": FP32, "rounded_dtype": FP16, "center": True}),
    "T5's": ((FP32, BF16, None, FP32, None), DROPS | {"dtype": BF16, "rounding": TO_WEIGHT}),
    "all in bf16": ((BF16,) * 5, {"dtype": BF16, "center": True}),
    "all in fp32": ((FP32,) * 5, DROPS | {"dtype": FP32, "center": True}),
    "with an offset": ((FP16, FP16, None, FP16, None), DROPS | {"dtype": FP16, "offset": 1.0, "rounding": TO_INPUT}),
    "no update or weight": ((FP32, None, None, None, None), {"dtype": FP32}),
    "no norm": ((FP32, BF16, FP32, None, None), DROPS),
    "only an add": ((BF16, BF16, None, None, None), {}),
}


def call_of(case, rows, width, device):
    dtypes, settings = CASES[case]
    shapes = [(rows, 3, width)] * 2 + [(width,)] * 3
    tensors = [t and (torch.randn(shape, device=device) + 0.5).to(t) for t, shape in zip(dtypes, shapes, strict=True)]
    seed = new_seed(device) if "site" in settings else None
    return ResidualCall(*tensors[:3], seed, *tensors[3:], dtypes[1], eps=1e-6, **settings)


def ours(call):
    if call.dtype is None:
        return (residual_add(*call),)
    return (residual_norm_and_cast if call.rounded_dtype else residual_norm)(*call)


def exact(call):
    update = sum(x for x in (call.update, call.update_bias) if x is not None)
    if call.seed is not None:
        update = update * factors(call.seed, call.site, call.dropped_levels, update.shape)
    total, weight = call.residual + update, None if call.weight is None else call.weight + call.offset
    if call.dtype is None:
        return (total,)
    width = total.shape[-1:]
    normed = (
        F.layer_norm(total, width, weight, call.bias, 1e-6) if call.center else F.rms_norm(total, width, weight, 1e-6)
    )
    return (normed, total, normed.clone()) if call.rounded_dtype else (normed, total)


def with_leaves(call, convert, frozen=()):
    floats = {name: x for name, x in call._asdict().items() if torch.is_tensor(x) and x.is_floating_point()}
    leaves = {name: convert(x).detach().requires_grad_(name not in frozen) for name, x in floats.items()}
    return call._replace(**leaves), [x for x in leaves.values() if x.requires_grad]


def check(call, convert=torch.clone, frozen=()):
    (call, leaves), (wide, wide_leaves) = (with_leaves(call, f, frozen) for f in (convert, torch.Tensor.double))
    results, expected = ours(call), exact(wide)
    assert [x.dtype for x in results] == [t for t in (call.dtype, call.residual.dtype, call.rounded_dtype) if t]
    incoming = [convert(torch.randn_like(x) + 0.5) for x in results]
    grads = torch.autograd.grad(results, leaves, incoming, retain_graph=True)
    assert all(map(torch.equal, grads, torch.autograd.grad(results, leaves, incoming)))
    expected += torch.autograd.grad(expected, wide_leaves, [x.double() for x in incoming])
    for x, wanted in zip((*results, *grads), expected, strict=True):
        assert_rounded(x, wanted, coarsest(x.dtype, call.residual.dtype), roundings=3)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("rows", "width"), [(3001, 8), (1001, 264), (701, 768), (1, 1024), (101, 2056), (99, 4096)])
def test_values_and_gradients(device, case, rows, width):
    check(call_of(case, rows if device == "cuda" else 1, width, device))


@pytest.mark.parametrize("layout", ["offset", "padded rows", "every other", "transposed"])
def test_any_layout(device, layout):
    check(call_of("BERT's", 5, 72, device), lambda x: laid_out(x, layout))


@pytest.mark.parametrize("frozen", ["residual", "update", "update_bias", "weight", "bias", "update_bias weight bias"])
@pytest.mark.parametrize("case", ["BERT's", "all in bf16", "no norm"])
def test_frozen_operands(device, case, frozen):
    check(call_of(case, 5, 72, device), frozen=frozen.split())


@pytest.mark.filterwarnings("ignore:fastpatch is using PyTorch")
def test_second_derivatives(device):
    call, found = call_of("all in fp32", 2, 16, device), []
    for function, convert in ((ours, torch.clone), (exact, torch.Tensor.double)):
        given, leaves = with_leaves(call, convert)
        grads = torch.autograd.grad(sum(x.sin().sum() for x in function(given)), leaves, create_graph=True)
        found.append(torch.autograd.grad(sum(x.square().sum() for x in grads), leaves))
    for x, wanted in zip(*found, strict=True):
        assert_rounded(x, wanted, roundings=30)
