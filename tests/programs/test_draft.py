"""A recorded program computes on other inputs what the code would, or there is no program."""

import weakref
from dataclasses import dataclass

import pytest
import torch

from fastpatch.ops.norm.variants import rms_norm
from fastpatch.programs import recorder
from fastpatch.programs.recorder import Draft, Recorder


def record(function, *inputs):
    draft = Draft(inputs)
    with Recorder([]), recorder.adding_to(draft):
        return draft.finish(function(*inputs))


def run(program, *inputs):
    return program.build(program.result, [*inputs, *program.run(inputs)])


@dataclass
class Scaled:
    source: torch.Tensor
    out: torch.Tensor
    factor: float

    def run(self):
        self.out.copy_(self.source * self.factor)


def with_a_launch(x, y):
    recorder.launch(Scaled.run, Scaled(x[1:], (out := torch.empty_like(x))[1:], 3.0))
    return out[1:] + y[1:]


FUNCTIONS = {
    "views of inputs": lambda x, y: (x.t() @ y[:, 2:6])[1::2],
    "several results": lambda x, y: (*x.sort(), y, {"sum": x + y, "count": 3}),
    "another dtype's view": lambda x, y: (x + y).view(torch.int32)[:, 3:] + x.view(torch.int32)[:, 3:],
    "one of our ops": lambda x, y: rms_norm(x, y[0]),
    "a change in place": lambda x, y: x[1].add_(y[2]) * 2,
    "a launch that writes its output": with_a_launch,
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
        lambda x: (recorder.spoil(), x + 1),
    ],
    ids=["a read", "a write to a constant", "a view past an input", "a new shape in place", "an object", "a report"],
)
def test_code_that_does_more_than_its_launches_show_gives_no_program(function):
    assert record(function, torch.randn(2, 8)[0]) is None


def test_a_program_keeps_nothing_that_the_code_made_and_frees_each_buffer_after_its_last_use():
    made = []

    def chain(x):
        for _ in range(3):
            made.append(weakref.ref((x := x + 1).untyped_storage()))
        return x

    program = record(chain, torch.zeros(4))
    assert [storage() for storage in made] == [None] * 3
    assert [x is not None for x in program.run([torch.zeros(4)])] == [False, False, True]
