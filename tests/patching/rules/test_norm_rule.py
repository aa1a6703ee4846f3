"""Behaviour decides: look-alikes stay stock, and unfamiliar spellings are swapped."""

import copy
import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.bamba.modeling_bamba import BambaRMSNormGated
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated
from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

from fastpatch import FastRMSNorm, patch_model, patch_report
from support import FLOATS, assert_as_accurate, coarsest, laid_out


def rms(x, eps=1e-6):
    return x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()


class Norm(nn.Module):
    def __init__(self, body, **settings):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(64))
        self.body = body
        vars(self).update({"variance_epsilon": 1e-6, **settings})

    def forward(self, x):
        return self.body(self, x)


class Doubles(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: 2 * grad)


def plain(self, x):
    return self.weight * rms(x).to(x.dtype)


def doubled_beyond_512(x, length):
    is_long = length // 512 == 1
    if is_long:
        x = 2 * x
    return x


def checks_its_input(self, x):
    if x.shape[-1] != 64 or not x.is_floating_point():
        raise ValueError("not for this norm")
    if self.variance_epsilon > 1:
        return x if x.is_cuda else -x
    return plain(self, x)


def remembers(self, x):
    self.last = x
    return self.weight * rms(x).to(x.dtype)


def grouped(self, x):
    return self.weight * rms(x.unflatten(-1, (-1, self.group_size))).flatten(-2).to(x.dtype)


LOOK_ALIKES = {
    "clamps": lambda self, x: self.weight * rms(x).clamp(-50, 50).to(x.dtype),
    "drops out": lambda self, x: F.dropout(self.weight * rms(x).to(x.dtype), 1e-4, self.training),
    "scales": lambda self, x: 1.001 * self.weight * rms(x).to(x.dtype),
    "eps outside the root": lambda self, x: (
        self.weight * (x / (x.float().square().mean(-1, True).sqrt() + 1e-6)).to(x.dtype)
    ),
    "squares in half": lambda self, x: self.weight * x * (x.square().mean(-1, True) + 1e-6).rsqrt(),
    "other gradient": lambda self, x: Doubles.apply(self.weight * rms(x).to(x.dtype)),
    "branches on rank": lambda self, x: self.weight * rms(x).to(x.dtype) * (2 if x.dim() == 4 else 1),
    "branches on data": lambda self, x: x if x.abs().max() > 1e30 else self.weight * rms(x).to(x.dtype),
    "returns a pair": lambda self, x: (self.weight * rms(x).to(x.dtype), x),
    "works in place": lambda self, x: x.mul_(1) * 0 + self.weight * rms(x).to(x.dtype),
    "keeps state": remembers,
    "branches on length": lambda self, x: plain(self, x) * (2 if 512 < x.shape[-2] < 1024 else 1),
    "branches in a helper": lambda self, x: doubled_beyond_512(plain(self, x), x.shape[-2]),
    "grows with length": lambda self, x: plain(self, x) * max(1.0, math.log(x.shape[-2], 512)),
    "slices by length": lambda self, x: torch.cat([(y := plain(self, x))[..., :512, :], 2 * y[..., 512:, :]], -2),
    "branches on device": lambda self, x: plain(self, x) * (2 if self.weight.is_cuda else 1),
    "branches on a mode": lambda self, x: plain(self, x) * (2 if torch.is_inference_mode_enabled() else 1),
    "clamps in fp16": lambda self, x: plain(self, x).clamp(-99, 99) if x.dtype == torch.float16 else plain(self, x),
}
SPELLINGS = {
    "divides": (
        "rms_norm",
        lambda self, x: (x / (x.float().pow(2).mean(-1, True) + 3e-4).sqrt()).to(x.dtype) * self.weight,
    ),
    "has branches that cannot matter": ("rms_norm", checks_its_input),
    "1 + w": ("rms_norm", lambda self, x: (rms(x) * (1 + self.weight.float())).to(x.dtype)),
    "ignores its weight": ("rms_norm", lambda self, x: rms(x).to(x.dtype)),
    "calls torch": ("rms_norm", lambda self, x: F.rms_norm(x, [64], self.weight, 1e-5)),
    "centres": ("layer_norm", lambda self, x: (self.weight * rms(x.float() - x.float().mean(-1, True))).to(x.dtype)),
    "centres, 1 + w": (
        "layer_norm",
        lambda self, x: F.layer_norm(x.float(), [64], self.weight.float() + 1).to(x.dtype),
    ),
}


@pytest.mark.parametrize("body", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_a_look_alike_stays_stock_and_is_reported(body):
    module = patch_model(Norm(body))
    assert type(module) is Norm and len(patch_report(module).skipped) == 1


@pytest.mark.parametrize(("kind", "body"), SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize("autocast", [False, True])
def test_any_spelling_of_a_norm_is_swapped(device, kind, body, autocast):
    stock = Norm(body).to(device, torch.bfloat16)
    ours = patch_model(copy.deepcopy(stock))
    assert [entry.kind for entry in patch_report(ours).patched] == [kind]
    x = (torch.randn(4, 8, 3, 64, device=device) * 0.02 + 0.01).bfloat16().transpose(1, 2)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        out, expected = ours(x=x), stock(x)
    assert_as_accurate(out, expected, stock.double()(x.double()), torch.bfloat16)
    assert out.is_contiguous() or not expected.is_contiguous()


def test_the_verdict_is_for_the_instance_not_the_class():
    model = patch_model(nn.Sequential(*(Norm(grouped, group_size=size) for size in (64, 16, 64))))
    assert [isinstance(module, FastRMSNorm) for module in model] == [True, False, True]


def test_a_norm_that_goes_by_its_layers_number():
    stock = nn.Sequential(*(Norm(lambda self, x: plain(self, x) * (self.layer_idx + 1), layer_idx=i) for i in range(3)))
    ours, x = patch_model(copy.deepcopy(stock)), torch.randn(5, 64)
    torch.testing.assert_close(ours(x), stock(x))
    assert [isinstance(module, FastRMSNorm) for module in ours] == [True, False, False]


def test_channels_first_and_replaced_forwards_stay_stock():
    class ChannelsFirst(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.transpose(1, -1)).transpose(1, -1)

    replaced = nn.LayerNorm(8)
    replaced.forward = lambda x: x
    parametrized = nn.utils.parametrizations.weight_norm(nn.LayerNorm(8))
    report = patch_report(patch_model(nn.ModuleList([ChannelsFirst(8), replaced, parametrized])))
    assert not report.patched and [entry.name for entry in report.skipped][:2] == ["0", "1"]


def test_a_patched_norm_refuses_a_wrong_width(device):
    with pytest.raises(ValueError, match=r"x: expected width 8.*\(2, 9\)"):
        patch_model(nn.LayerNorm(8, device=device))(torch.randn(2, 9, device=device))


@pytest.mark.parametrize(
    ("cls", "groups"), [(BambaRMSNormGated, 1), (Qwen3NextRMSNormGated, 1), (Zamba2RMSNormGated, 4)]
)
@pytest.mark.parametrize("width", [128, 100, 5120])
@pytest.mark.parametrize(("dtype", "gate_dtype"), [*zip(FLOATS, FLOATS, strict=True), (torch.float32, torch.bfloat16)])
def test_gated_norms_forward_and_backward(device, cls, groups, width, dtype, gate_dtype):
    options = {"group_size": width // groups} if "group_size" in inspect.signature(cls).parameters else {}
    stock = cls(width, **options).to(device, gate_dtype)
    nn.init.normal_(stock.weight)
    ours, exact = patch_model(copy.deepcopy(stock)), copy.deepcopy(stock).double()
    assert patch_report(ours).patched
    x, gate, incoming = torch.randn(3, 2, 40, width, device=device)
    x, gate = x.to(dtype), laid_out(gate.to(gate_dtype), "padded rows")

    def results(module, *inputs):
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        out = module(inputs[0], gate=inputs[1])
        return [out, *torch.autograd.grad(out, [*inputs, module.weight], incoming.to(out.dtype))]

    for triple in zip(
        results(ours, x, gate), results(stock, x, gate), results(exact, x.double(), gate.double()), strict=True
    ):
        assert_as_accurate(*triple, coarsest(dtype, gate_dtype))
