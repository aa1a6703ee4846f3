"""SDPA without cuDNN, against SDPA in fp64."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from fastpatch.ops.attention.sdpa import unplanned_sdpa
from support import assert_rounded, doubled, torch_operators, with_gradients

MASKS = {
    "none": lambda: None,
    "boolean": lambda: torch.rand(2, 1, 37, 53) < 0.7,
    "of keys": lambda: torch.rand(2, 1, 1, 53) < 0.7,
    "two axes": lambda: torch.rand(37, 53) < 0.7,
    "additive": lambda: torch.randn(1, 4, 37, 53).half(),
    "permuted": lambda: torch.randn(37, 53, 4).half().permute(2, 0, 1)[None],
}


def operands(device, kv_heads=4, size=64):
    shapes = (2, 4, 37, size), *[(2, kv_heads, 53, size)] * 2
    return [torch.randn(shape, device=device).half() for shape in shapes]


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("kv_heads", "size"), [(4, 64), (2, 128), (4, 192)])
def test_values_and_gradients(device, mask, kv_heads, size):
    tensors, mask = operands(device, kv_heads, size), MASKS[mask]()
    mask = mask if mask is None else mask.to(device)
    wide = mask.double() if mask is not None and mask.is_floating_point() else mask
    incoming = torch.randn_like(tensors[0])
    with torch_operators() as names:
        ours = with_gradients(lambda *x: unplanned_sdpa(*x, mask, scale=0.1, enable_gqa=True), tensors, incoming)
    exact = with_gradients(
        lambda *x: F.scaled_dot_product_attention(*x, wide, scale=0.1, enable_gqa=True), doubled(tensors), incoming
    )
    assert not any("cudnn" in name for name in names)
    for pair in zip(ours, exact, strict=True):
        assert_rounded(*pair, roundings=3)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
def test_a_kernel_that_the_user_chose_is_kept(backend):
    tensors = operands("cuda")
    with sdpa_kernel(backend):
        assert torch.equal(unplanned_sdpa(*tensors), F.scaled_dot_product_attention(*tensors))
