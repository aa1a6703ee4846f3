import pytest
import torch
import torch.nn.functional as F

from fastpatch.ops.norm.group_norm import group_norm
from support import FLOATS, assert_as_accurate, laid_out, launched_kernels


def stock(x, addend, weight, bias, groups, applies_silu):
    y = F.group_norm(x if addend is None else x + addend, groups, weight, bias, 1e-5)
    return F.silu(y) if applies_silu else y


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("shape", "groups"), [((3, 40, 8, 8), 5), ((2, 6, 3, 40, 41), 2), ((2, 32, 9, 9), 4)])
def test_group_norm(device, dtype, shape, groups):
    x = (torch.randn(shape, device=device) + 3).to(dtype)
    addend, weight, bias = (torch.randn(n).to(x) for n in ((*shape[:2], *[1] * (len(shape) - 2)), shape[1], shape[1]))
    others = laid_out(x, "offset"), x.movedim(1, -1).contiguous().movedim(-1, 1)
    for tensors, applies_silu in ((x, addend, weight, bias), True), *(((y, None, None, None), False) for y in others):
        exact = stock(*(t if t is None else t.double() for t in tensors), groups, applies_silu)
        assert_as_accurate(
            group_norm(*tensors, groups, 1e-5, applies_silu), stock(*tensors, groups, applies_silu), exact
        )


@pytest.mark.gpu
def test_groups_of_many_chunks_far_from_zero():
    x = torch.randn(1, 8, 1024, 1024, device="cuda") + torch.arange(1000, 1008, device="cuda").view(8, 1, 1)
    with launched_kernels() as kernels:
        ours = group_norm(x, None, None, None, 2, 1e-5, False)
    assert kernels == ["group_norm"] * 2
    assert (ours - stock(x.double(), None, None, None, 2, False)).abs().max() < 2e-4
