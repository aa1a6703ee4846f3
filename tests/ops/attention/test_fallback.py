"""Attention that has no kernel by design is named for the report, and gives no warning."""

import warnings

import pytest
import torch
import torch.nn.functional as F

from fastpatch import SparseAttentionConfig, ops
from fastpatch.ops.attention import flash
from fastpatch.ops.attention.decode import decode_attention
from fastpatch.ops.attention.flash import attention, attention_fallback
from support import assert_rounded

CASES = [(torch.float32, 136, "up to 128, not 136"), (torch.float16, 20, "not 20"), (torch.bfloat16, 264, "not 264")]


@pytest.mark.parametrize(("dtype", "head_size", "reason"), CASES)
def test_it_has_a_reason_and_no_warning(device, dtype, head_size, reason):
    assert reason in attention_fallback(dtype, torch.device(device), head_size)
    q, k, v = torch.randn(3, 1, 2, 200, head_size, device=device, dtype=dtype)
    exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True, scale=0.1)
    last, real = q[:, :, -1:], torch.ones(1, 200, dtype=torch.bool, device=device)
    keeps_all = SparseAttentionConfig(threshold=0, min_length=0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        stepped = decode_attention(last, k, v, real, None, None, 0.1, 0.0)
        assert_rounded(stepped.transpose(1, 2), exact[:, :, -1:], roundings=8)
        assert_rounded(ops.sparse_attention(last, k, v, keeps_all, scale=0.1), exact[:, :, -1:], roundings=8)
        assert_rounded(ops.sparse_attention(q, k, v, keeps_all, scale=0.1), exact, roundings=8)
        out = attention(q.requires_grad_(), k, v, 0.1, True)
        out.sum().backward()
    assert_rounded(out.transpose(1, 2), exact, roundings=8)


@pytest.mark.parametrize(
    ("tensor_cores", "problem", "falls_back"), [(True, None, False), (False, None, True), (False, "no library", False)]
)
def test_an_old_gpu_is_a_reason_but_a_broken_library_is_not(monkeypatch, tensor_cores, problem, falls_back):
    monkeypatch.setattr(flash, "has_tensor_cores", lambda index: tensor_cores)
    monkeypatch.setattr(flash, "constant_device_problem", lambda index: problem)
    reason = attention_fallback(torch.float16, torch.device("cuda", 0), 64)
    assert "compute capability 8.0" in reason if falls_back else reason is None


@pytest.mark.gpu
@pytest.mark.tensor_cores
def test_any_other_miss_still_warns():
    q = torch.randn(1, 2, 8, 64, device="cuda", dtype=torch.float16)
    with pytest.warns(RuntimeWarning, match="attention has none for a scale that is not positive"):
        attention(q, q, q, -1.0, True)
