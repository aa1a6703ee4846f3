"""Guards on a plain module: each change that a graph would miss, and those that it would not."""

import functools
import gc
import weakref
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from fastpatch.guards.model import ModelGuards
from fastpatch.guards.trace import Trace
from fastpatch.guards.walk import Walk
from fastpatch.ops.core.operands import storage_of

SETTINGS = {"gain": 2}


def helper(x):
    return x * SETTINGS["gain"]


@dataclass(slots=True)
class Options:
    gains: list


class Block(nn.Module):
    def __init__(self, place):
        super().__init__()
        self.linear, self.options = nn.Linear(8, 8, device=place), Options([1.0])
        self.register_buffer("shift", torch.zeros(8, device=place))
        self.read, self.unread = torch.ones(2, 8, device=place).clone(), torch.ones(8, device=place)
        self.finish = functools.partial(torch.clamp, max=3.0)

    def scaled(self, x):
        return helper(x) * self.options.gains[0]

    def forward(self, x):
        return self.finish(self.scaled(self.linear(x)) + self.shift + self.read)


CHANGES = {
    "a setting": lambda m, _: setattr(m.linear, "in_features", 9),
    "training mode": lambda m, _: m.eval(),
    "an item in a slot": lambda m, _: m.options.gains.__setitem__(0, 2.0),
    "a keyword of a partial": lambda m, _: m.finish.keywords.update(max=1.0),
    "a new parameter": lambda m, _: setattr(m.linear, "weight", nn.Parameter(m.linear.weight + 1)),
    "new data": lambda m, _: setattr(m.linear.weight, "data", m.linear.weight.data.clone()),
    "the same data transposed": lambda m, _: setattr(m.linear.weight, "data", m.linear.weight.data.T),
    "a dropped bias": lambda m, _: m.linear.register_parameter("bias", None),
    "a buffer": lambda m, _: setattr(m, "shift", m.shift + 1),
    "a tensor that is read": lambda m, _: setattr(m, "read", m.read.clone()),
    "a cast": lambda m, _: m.half(),
    "a child": lambda m, _: setattr(m, "linear", nn.Identity()),
    "a class": lambda m, _: setattr(m.linear, "__class__", type("Other", (nn.Linear,), {})),
    "a hook": lambda m, _: m.linear.register_forward_hook(lambda *_: None),
    "an instance's forward": lambda m, _: setattr(m.linear, "forward", torch.tanh),
    "torch's forward": lambda _, patch: patch.setattr(nn.Linear, "forward", lambda self, x: x),
    "a method": lambda _, patch: patch.setattr(Block, "scaled", lambda self, x: x),
    "a global function": lambda _, patch: patch.setitem(globals(), "helper", torch.neg),
    "a global's item": lambda _, patch: patch.setitem(SETTINGS, "gain", 3),
    "a flag of torch's": lambda _, patch: patch.setattr(torch.backends.cudnn, "deterministic", True),
    "a function of torch's": lambda _, patch: patch.setattr(torch.nn.functional, "linear", torch.matmul),
    "a function's code": lambda _, patch: patch.setattr(helper, "__code__", (lambda x: x).__code__),
    "the size of a tensor that no graph reads": lambda m, _: setattr(m, "unread", m.unread[:3]),
}
HARMLESS = {
    "weights in place": lambda m: m.linear.weight.data.normal_(),
    "a change that is taken back": lambda m: m.eval().train(),
    "a tensor that no graph reads": lambda m: setattr(m, "unread", m.unread + 1),
    "a hook that came and went": lambda m: m.linear.register_forward_hook(lambda *_: None).remove(),
}


@pytest.fixture
def place(device):
    return torch.empty(0, device=device).device


def guards_of(model, place, *on_freed):
    with Trace() as trace:
        model(torch.ones(2, 8, device=place))
    return ModelGuards(Walk([model], trace.functions.values(), descends=True), place, *on_freed)


@pytest.fixture
def guarded(place):
    model = nn.Sequential(Block(place))
    model.notes = {"calls": 0}
    guards = guards_of(model, place)
    guards.depend_on({storage_of(model[0].read)})
    assert guards.hold()
    return model, guards


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_seen(guarded, change, monkeypatch):
    model, guards = guarded
    change(model[0], monkeypatch)
    assert not guards.hold()


@pytest.mark.parametrize("change", HARMLESS.values(), ids=HARMLESS)
def test_what_a_replay_follows_or_never_reads_is_no_change(guarded, change):
    model, guards = guarded
    change(model[0])
    model.notes["calls"] += 1
    assert guards.hold()


def test_guards_keep_no_weight_alive_and_tell_when_one_goes(place):
    model, freed = nn.Sequential(Block(place)), []
    guards, weight = guards_of(model, place, lambda: freed.append(True)), weakref.ref(model[0].linear.weight)
    model[0].linear.weight = nn.Parameter(torch.ones(8, 8, device=place))
    gc.collect()
    assert weight() is None and freed and guards.pin() is None
