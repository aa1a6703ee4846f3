"""A program computes on other inputs what the fused code would, or its draft says that it is spoiled."""

import weakref

import pytest
import torch
from decode_steps import fused

from fastpatch.ops.norm.variants import rms_norm
from fastpatch.programs.decode import tracer
from fastpatch.programs.draft import Draft


def record(function, *inputs, weights=()):
    with fused(inputs[0].device, weights):
        draft = tracer.running().backlog.draft = Draft(inputs)
        result = function(*inputs)
    program = draft.finish(result)
    return None if draft.is_spoiled else program


def run(program, *inputs):
    return program.build(program.result, [*inputs, *program.run(inputs)])


def with_an_allocation(x, y):
    (out := torch.empty_like(x))[1:] = x[1:] * 3
    return out[1:] + y[1:]


FUNCTIONS = {
    "views of inputs": lambda x, y: (x.t() @ y[:, 2:6])[1::2],
    "several results": lambda x, y: (*x.sort(), y, {"sum": x + y, "count": 3}),
    "another dtype's view": lambda x, y: (x + y).view(torch.int32)[:, 3:] + x.view(torch.int32)[:, 3:],
    "one of our ops": lambda x, y: rms_norm(x, y[0]),
    "a change in place": lambda x, y: x[1].add_(y[2]) * 2,
    "an allocation that is filled in part": with_an_allocation,
    "autocast": lambda x, y: torch.autocast(x.device.type, torch.bfloat16)(torch.mm)(x, y.t()),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_serves_inputs_at_other_offsets_in_other_storages(device, name):
    program = record(FUNCTIONS[name], *torch.randn(2, 4, 8, device=device))
    block = torch.randn(5, 4, 8, device=device)
    ours, stock = block.clone(), block.clone()
    torch.testing.assert_close(run(program, ours[3], ours[1]), FUNCTIONS[name](stock[3], stock[1]), atol=0, rtol=0)
    assert torch.equal(ours, stock)


def test_an_older_tensor_is_read_where_it_lies(device):
    table, x = torch.randn(2, 8, device=device)
    table = table.clone()
    program = record(lambda x: x + table, x)
    table.neg_()
    assert torch.equal(run(program, x), x + table)


OLDER = torch.zeros(8)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sum().item(),
        lambda x: OLDER.add_(x),
        lambda x: x.as_strided((16,), (1,), 0) + 1,
        lambda x: (x + 1).unsqueeze_(0),
        lambda x: (x + 1, object()),
        lambda x: (tracer.spoil(), x + 1),
    ],
    ids=["a read", "a write to a constant", "a view past an input", "a new shape in place", "an object", "a report"],
)
def test_code_that_does_more_than_its_launches_show_gives_no_program(function):
    assert record(function, torch.randn(2, 8)[0]) is None


def test_a_program_keeps_nothing_that_the_code_made_and_frees_each_buffer_after_its_last_use():
    made = []

    def chain(x):
        for _ in range(3):
            made.append(weakref.ref((x := x.cumsum(0)).untyped_storage()))
        return x

    program = record(chain, torch.zeros(4))
    assert [storage() for storage in made] == [None] * 3
    assert [x is not None for x in program.run([torch.zeros(4)])] == [False, False, True]


def test_values_that_nothing_reads_are_not_stored_and_the_rest_can_be_printed():
    def step(x, weight):
        _ = (x * 2).softmax(-1)
        return (x @ weight.T + x).sort().values

    x, weight = torch.randn(2, 8), torch.randn(8, 8)
    assert str(record(step, x, weight, weights=[weight])).splitlines() == [
        "t1[2, 8], t0[2, 8] = matvec+add(x0, x1)",
        "t2[2, 8], t3[2, 8] = sort(t0)",
    ]
