"""Counts the fused ops that programs run."""

import collections

import pytest

from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.activation.hidden_units import hidden_units
from fastpatch.ops.attention import rope
from fastpatch.ops.core import launch_list
from fastpatch.ops.linear.linear import NO_ACTIVATION, linear
from fastpatch.ops.norm import norm_kernel, residual

SPANS = {rope.NO_NORM: "rope", rope.EACH_HEAD: "rope, each head", rope.ALL_HEADS: "rope, all heads"}
LABELS = {
    gated_activation: lambda args: args[1] is not None and "gate",
    hidden_units: lambda args: args[1] is not None and "gate",
    linear: lambda args: args[2] is not None and args[-1] != NO_ACTIVATION and "gate",
    norm_kernel.norm: lambda args: args[-2] == norm_kernel.OF_SUM and "norm of sum",
    norm_kernel.add_then_norm: lambda _: "add, norm",
    residual.residual_norm: lambda _: "add, norm",
    norm_kernel.norm_then_add: lambda _: "norm, add",
    rope.rope_op: lambda args: SPANS[args[9]],
}


class Counts(collections.Counter):
    def of(self, call):
        """Of a second call, as the first runs one layer several times to trace it."""
        call()
        self.clear()
        call()
        return dict(self)


@pytest.fixture
def fused(monkeypatch, replay_on_cpu):
    counts = Counts()

    def spy(choose, label_of):
        def counting(*args):
            chosen, label = choose(*args), label_of(args)
            return (lambda *args: counts.update([label]) or chosen(*args)) if label else chosen

        return counting

    for op, label_of in LABELS.items():
        monkeypatch.setattr(op, "choose", spy(op.choose, label_of))
    monkeypatch.setattr(launch_list, "MOST_BYTES", -1)  # A list would repeat the launches without any Python.
    return counts
