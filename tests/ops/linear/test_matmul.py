from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastpatch.ops.core.launch_list import LaunchList
from fastpatch.ops.linear.matmul import matmul
from support import HALVES, assert_rounded, laid_out

pytestmark = pytest.mark.tensor_cores
LAYOUTS = ["contiguous", "transposed", "padded rows", "offset", "every other"]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("rows", "depth", "columns"), [(40, 64, 72), (1, 32, 16), (24, 37, 48), (19, 16, 10)])
@pytest.mark.parametrize(("extra", "is_wide"), [(None, True), ("bias", False), ("addend", False), ("addend", True)])
def test_any_layouts_against_fp64(device, dtype, rows, depth, columns, extra, is_wide):
    a, b = (torch.randn(shape, device=device).to(dtype) for shape in ((rows, depth), (depth, columns)))
    out_dtype = torch.float32 if is_wide else dtype
    term = torch.randn((columns,) if extra == "bias" else (rows, columns), device=device).to(out_dtype) * bool(extra)
    terms = [term if extra == name else None for name in ("bias", "addend")]
    for first, second in zip(LAYOUTS * 2, [*LAYOUTS, *LAYOUTS[1::-1], *LAYOUTS[:3]], strict=True):
        found = matmul(laid_out(a, first), laid_out(b, second), *terms, out_dtype)
        assert found.dtype is out_dtype
        assert_rounded(found, a.double() @ b.double() + term, dtype)


@pytest.mark.gpu
@torch.no_grad()
def test_a_list_and_a_graph_repeat_it_on_other_values_and_in_another_thread():
    """So deep a product is split, and needs its workspace."""
    first, second = (torch.randn(2, 30001, 64, device="cuda").bfloat16().unbind() for _ in range(2))

    def product(a, b):
        return matmul(a.T, b, None, None, torch.float32)

    with LaunchList(*first) as launches:
        launches.finish(product(*first))
    with ThreadPoolExecutor(1) as thread:
        (listed,) = thread.submit(launches.run, *second).result()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = product(*first)
    torch._foreach_copy_(first, second)
    graph.replay()
    assert torch.equal(listed, captured)
    assert_rounded(listed, second[0].double().T @ second[1].double(), roundings=200)
