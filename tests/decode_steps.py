"""Fuses some code as if it were a decode step."""

import torch

from fastpatch.ops.core.operands import storage_of
from fastpatch.programs.decode import tracer
from fastpatch.programs.decode.plan import Plan


def fused(device, weights=()):
    """Results hold NaN until they are written."""
    return tracer.fused(Plan(set(map(storage_of, weights)), torch.empty(0, device=device).device), poisons=True)
