"""RMS norm beside its peers: forward, backward and host time. Liger takes part if it is installed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import fastpatch
from tables import installed, report
from timing import host_us, interleaved, main, noise, replayed_us, rotation

SHAPES = [(8, 4096), (1048576, 128), (131072, 768), (32768, 4096), (16384, 8192)]
EPS = 1e-6


def contenders(width: int) -> dict[str, Callable[[Tensor], Tensor]]:
    stock = LlamaRMSNorm(width, EPS).to("cuda", torch.bfloat16)
    weight = torch.nn.init.normal_(stock.weight)
    torch.compiler.reset()
    found: dict[str, Any] = {
        "fastpatch": fastpatch.FastRMSNorm(width, EPS),
        "stock": stock,
        "F.rms_norm": lambda x: F.rms_norm(x, (width,), weight, EPS),
        "torch.compile": torch.compile(stock, dynamic=False),
    }
    found["fastpatch"].weight = weight
    if installed("liger-kernel"):
        from liger_kernel.transformers import LigerRMSNorm

        found["Liger"] = LigerRMSNorm(width, EPS)
        found["Liger"].weight = weight
    return found


@torch.no_grad()
def forward() -> None:
    rows = {}
    for shape in SHAPES:
        inputs = rotation(lambda shape=shape: [noise(*shape)])
        times = replayed_us({"copy": torch.clone, **contenders(shape[1])}, inputs)
        rows["{} x {}".format(*shape)] = {**times, "of copy speed": f"{times['copy'] / times['fastpatch']:.1%}"}
    report("RMS norm, µs", rows)


@torch.enable_grad()
def backward() -> None:
    """A graph cannot hold a backward pass alone, so the forward pass is timed apart and subtracted."""

    def both(norm: Any, x: Tensor, incoming: Tensor) -> tuple[Tensor, ...]:
        x, weight = x.detach().requires_grad_(), norm.weight.detach().requires_grad_()
        return torch.autograd.grad(torch.func.functional_call(norm, {"weight": weight}, x), [x, weight], incoming)

    rows = {}
    for shape in SHAPES:
        norms = {name: norm for name, norm in contenders(shape[1]).items() if name in ("fastpatch", "stock", "Liger")}
        calls = {name: partial(both, norm) for name, norm in norms.items()}
        calls |= {f"{name} forward": lambda x, _, norm=norm: norm(x).detach() for name, norm in norms.items()}
        times = replayed_us(calls, rotation(lambda shape=shape: [noise(*shape), noise(*shape)]), rounds=11)
        rows["{} x {}".format(*shape)] = {name: times[name] - times[f"{name} forward"] for name in norms}
    report("RMS norm backward, µs", rows)


@torch.no_grad()
def host_time() -> None:
    x = noise(8, 4096)
    norms = contenders(4096)
    weight = norms["stock"].weight
    norms["patched stock"] = fastpatch.patch_model(LlamaRMSNorm(4096, EPS).to(x))
    calls = {name: partial(norm, x) for name, norm in norms.items()}
    calls["F.rms_norm"] = partial(F.rms_norm, x, (4096,), weight, EPS)
    times = interleaved({name: partial(host_us, call, 100) for name, call in calls.items()}, rounds=51)
    ratios = {name: f"{time / times['F.rms_norm']:.2f}" for name, time in times.items()}
    report("Host time of a call", {"µs": times, "÷ F.rms_norm": ratios})


if __name__ == "__main__":
    main(__doc__, [forward, backward, host_time])
