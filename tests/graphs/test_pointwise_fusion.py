"""Small pointwise operators give torch's results, from one launch."""

import pytest
import torch
import torch.nn.functional as F
from decode_steps import fused
from transformers.models.t5.modeling_t5 import T5Attention

from fastpatch.ops.core.dispatch import Interceptor
from fastpatch.ops.pointwise import program
from fastpatch.programs.decode import tracer
from fastpatch.programs.decode.plan import Plan
from support import FLOATS


class Operators(Interceptor):
    """Those that reach torch, but for the interpreter's own."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.names, run = [], program.run

        def note(programs):
            before = list(self.names)
            run(programs)
            self.names[:] = [*before, f"{len(programs)} programs"]

        monkeypatch.setattr(program, "run", note)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and "empty" not in func.__name__ and "_unsafe_view" not in func.__name__:
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def compare(monkeypatch, step, *tensors):
    """Gives the operators that ran. A GPU must give torch's own bits, where a CPU's kernels round more often."""
    expected = step(*(x.clone() for x in tensors))
    copies = [x.clone() for x in tensors]
    with Operators(monkeypatch) as operators, fused(tensors[0].device):
        results = step(*copies)
    for ours, theirs in zip(results, expected, strict=True):
        eps = torch.finfo(ours.dtype).eps * 2 if ours.is_floating_point() and ours.is_cpu else 0
        torch.testing.assert_close(ours, theirs, atol=eps, rtol=eps, equal_nan=True)
        assert ours.is_contiguous() == theirs.is_contiguous()
    return operators.names


STEPS = {
    "arithmetic": lambda x, y, i: [x + y, x - 0.3, 2 - x, x * y * 1.7, x / y, x / 0.7, -x, x * i[:, None], x + y[0, 0]],
    "functions": lambda x, y, i: [f(x) for f in (torch.exp, torch.log, torch.log1p, torch.sin, torch.cos, torch.tanh)],
    "activations": lambda x, y, i: [x.rsqrt(), x.sigmoid(), F.silu(x), F.softplus(x), F.softplus(x, 2, 3), x.isinf()],
    "comparisons": lambda x, y, i: [x < y, x <= x, x > 0.1, x >= y, x == x, x != x, i > 0.5, i == 2, x < i[:, None]],
    "bounds": lambda x, y, i: [x.minimum(y), y.maximum(x), x.clamp(-0.3, 0.7), x.clamp(max=y), i.clamp(min=0)],
    "choices": lambda x, y, i: [x.where(y > 0, y), x.masked_fill(y > 0, -1e4), torch.where(y > 0, 1.5, i[:, None])],
    "integers": lambda x, y, i: [i * i - 2**40, -i, ~i, i & 6, i | (i > 0), ~(i > 0) ^ (i < 2), 3 - i, i.minimum(-i)],
    "casts": lambda x, y, i: [(y * 9).long(), x.bool(), i.bool(), (i * 999).to(x.dtype), (x > 0).half(), x.bfloat16()],
    "fills": lambda x, y, i: [x.new_ones(3) * 0.1, torch.full_like(i, 7), torch.zeros_like(x), x.new_full((), 0.1)],
    "ranges": lambda x, y, i: [torch.arange(9, -4, -2, device=i.device)[:, None] + i, torch.arange(1, device=i.device)],
    "lookups": lambda x, y, i: [x[i], (x * 2)[:, i], y[0, i], x[i[:, None], i]],
    "selections": lambda x, y, i: [F.embedding(i & 3, x), x.index_select(-1, i & 3)],
    "joins": lambda x, y, i: [torch.cat([x, y * 2]), torch.cat([x[:, :3], x + 1, x[:, :1]], -1), (y + 1).repeat(2, 3)],
    "outer products": lambda x, y, i: [x[1:, :, None] @ y[None].expand(4, 1, 7), (y * 2)[:, :, None] @ x[None, 1:2]],
    "views": lambda x, y, i: [(x + 1)[1:, 2::3] * 2, (x + 1).T.contiguous(), (x * y).view(7, 5)[3] + (x - 1)[2, 4]],
}  # fmt: skip


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", STEPS)
def test_each_operator(device, name, dtype, monkeypatch):
    x, y = (2 * torch.randn(5, 7)).to(device, dtype), torch.randn(1, 7).to(device, dtype)
    x[0, :4] = torch.tensor([torch.nan, torch.inf, 0, 30])
    names = compare(monkeypatch, STEPS[name], x, y, torch.tensor([2, -1, 0, 4, -5], device=device))
    assert len(names) == 1 and names[0].endswith("programs")


def test_t5s_buckets_and_rotary_angles_at_every_distance(device, monkeypatch):
    def step(positions, frequencies):
        angles = positions[::50, None].float() * 40 * frequencies
        buckets = [
            T5Attention._relative_position_bucket(-positions, False, n, most) for n, most in [(32, 128), (64, 256)]
        ]
        return [*buckets, angles.cos().bfloat16(), angles.sin()]

    names = compare(monkeypatch, step, torch.arange(3000, device=device), torch.rand(33, device=device))
    assert names == ["4 programs"]


def chain(x, length):
    for _ in range(length):
        x = torch.cat([x[:, 1:], x[:, :1]], 1) * 0.99 if length < 20 else x * 0.99
    return x


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda x: [(x + 1, (x > 0).all(), x * 2)[2]], ["1 programs"]),
        (lambda x: [(x > -9).all() & (x > 0)], ["1 programs", "all", "1 programs"]),
        (lambda x: [x + 1, x.mul_(2), x + 1], ["1 programs", "mul_", "1 programs"]),
        (lambda x: [(y := x + 1) * 2, y[0].zero_(), y * 2], ["2 programs", "zero_", "1 programs"]),
        (lambda x: [(x + 1).sum(0) + 1], ["1 programs", "sum", "1 programs"]),
        (lambda x: [(x + 1).view(torch.int64) & 7], ["1 programs", "1 programs"]),
        (lambda x: [x.T * 2, torch.add(x, x, alpha=2), x.double() + 1], ["mul", "add", "_to_copy", "add"]),
        (lambda x: [x.expand(3000, 4, 6) + 1, x[:0] + 1], ["add", "add"]),
        (lambda x: [x + i for i in range(70)], ["70 programs"]),
        (lambda x: [chain(x, 120)], 2 * ["1 programs"]),
        (lambda x: [chain(x, 6)], None),
    ],
)
def test_any_order_of_operators(device, step, expected, monkeypatch):
    names = compare(monkeypatch, step, torch.randn(4, 6, device=device))
    assert (names if expected else set(names)) == (expected or {"1 programs"})


def test_code_that_allocates_may_read_without_an_operator(device):
    x = torch.arange(4, device=device)
    with fused(device):
        y, out = x + 1, torch.empty_like(x)
        with torch._C._DisableTorchDispatch():
            out.copy_(y)
    assert out.tolist() == [1, 2, 3, 4]


def test_tensors_on_the_host_are_written_at_once():
    with tracer.fused(Plan((), torch.device("meta")), poisons=True):
        assert (torch.arange(3) + 1).tolist() == [1, 2, 3]


def test_a_lookup_past_the_end_is_still_an_error():
    with pytest.raises((IndexError, RuntimeError), match="out of"), fused("cpu"):
        torch.randn(4, 3)[:, torch.arange(2) + 2].sum()
