"""Ops inside torch's machinery: streams, graphs, compilers and transforms."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from fastpatch import FastT5LayerNorm, ops
from support import launched_kernels, with_gradients

# Each takes a [2, 24, 4, 64] tensor.
OPS = {
    "norm": ops.rms_norm,
    "layer_norm": ops.layer_norm,
    "block_mean_pool": lambda x: ops.block_mean_pool(x, 16),
    "reduce": lambda x: ops.reduce(x, "sum", 1),
    "cumsum": lambda x: ops.cumsum(x, 1),
}
each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def sample(device="cuda"):
    return torch.randn(2, 24, 4, 64, device=device)


def assert_follows(out, op, x):
    torch.testing.assert_close(out.cpu(), op(x.cpu()), atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_the_profiler_sees_each_kernel():
    x = sample().requires_grad_()
    with launched_kernels() as names:
        for op in OPS.values():
            op(x).sum().backward()
    assert set(names) == {"norm", "norm_backward", "block_mean_pool", "block_mean_pool_backward", "reduce", "cumsum"}


@pytest.mark.gpu
@each_op
def test_a_side_stream_is_followed(op):
    x, fresh = sample(), sample()
    op(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # a kernel on any other stream would read x too early
        out = op(x.copy_(fresh))
    torch.cuda.synchronize()
    assert_follows(out, op, fresh)


@pytest.mark.gpu
@each_op
def test_graph_replay_follows_new_input(op):
    x, graph = sample(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = op(x)
    x.copy_(sample())
    graph.replay()
    assert_follows(out, op, x)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_op
def test_a_tensor_on_another_gpu(op):
    x = sample("cuda:1")
    assert_follows(op(x), op, x)
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@torch.no_grad()
def test_memory_stays_flat():
    module, x = FastT5LayerNorm(64, device="cuda"), sample()
    before = torch.cuda.memory_allocated()
    for _ in range(1000):
        module(x)
    assert torch.cuda.memory_allocated() == before


FIRST_CALL_IS_COMPILED = """
import sys, torch, fastpatch
from torch._dynamo.testing import CompileCounterWithBackend
device, backend = sys.argv[1:]
norm, layer_norm = fastpatch.FastT5LayerNorm(64, device=device), fastpatch.FastLayerNorm(64, device=device)
pool = fastpatch.BlockMeanPool(16)
def chain(x):
    return fastpatch.ops.reduce(fastpatch.ops.cumsum(pool(layer_norm(norm(x))), 3), "sum", 2)
counter = CompileCounterWithBackend(backend)
compiled = torch.compile(chain, fullgraph=True, backend=counter)
for length in range(40, 90):
    x = torch.randn(2, length, 4, 64, device=device, requires_grad=True)
    outs = compiled(x), chain(x)
    grads = [torch.autograd.grad(out.square().sum(), [x, norm.weight]) for out in outs]
    torch.testing.assert_close((outs[0], grads[0]), (outs[1], grads[1]), atol=1e-2, rtol=1e-3)
assert counter.frame_count <= 4, counter.frame_count
assert ("fastpatch.norm" in counter.graphs[0].code) == (device == "cuda")
"""


def test_fullgraph_compile_as_the_first_call_and_over_many_lengths(device):
    backend = "inductor" if device == "cuda" else "aot_eager"
    subprocess.run([sys.executable, "-W", "error:fastpatch", "-c", FIRST_CALL_IS_COMPILED, device, backend], check=True)


@each_op
def test_make_fx_records_the_op(device, op):
    traced, x = make_fx(lambda x: op(x))(sample(device)), sample(device)
    assert_follows(traced(x), op, x)


def plain_rms(x):
    return F.rms_norm(x, [64], eps=1e-6)


def tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.flip(0)))).tangent


def second_derivative(function, x):
    def gradient(x):
        return torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)[0]

    return with_gradients(gradient, [x], x.flip(0))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning", "ignore:fastpatch")
@pytest.mark.parametrize(
    "transform",
    [
        lambda function, x: torch.vmap(function)(x),
        lambda function, x: torch.jit.trace(lambda x: function(x), torch.ones_like(x))(x),
        tangent,
        second_derivative,
    ],
)
def test_transforms_that_cannot_see_a_kernel_stay_right(device, transform):
    x = sample(device)
    exact = transform(lambda x: x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt(), x)
    torch.testing.assert_close(transform(ops.rms_norm, x), exact, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_a_missed_kernel_warns_once_with_the_reason():
    x = sample().double()
    with pytest.warns(RuntimeWarning, match="norm has none for torch.float64") as caught:
        outs = [ops.rms_norm(x) for _ in range(3)]
    assert len(caught) == 1
    torch.testing.assert_close(outs[0], plain_rms(x))
