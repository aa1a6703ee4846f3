"""Fuses some code as if it were a decode step."""

import contextlib

import torch

from fastpatch.ops.core.operands import storage_of
from fastpatch.programs.decode import tracer
from fastpatch.programs.decode.plan import Plan


@contextlib.contextmanager
def fused(device, weights=()):
    """Gives a list that gains the name of each launch. Results hold NaN until they are written."""
    plan = Plan(set(map(storage_of, weights)), torch.empty(0, device=device).device)
    with tracer.fused(plan, poisons=True):
        yield plan.launched
