"""Random weights in each format that the linear op reads."""

import contextlib
import math
from unittest import mock

import torch

from fastpatch.ops.linear import packed_tiling
from fastpatch.ops.linear.weights import E2M1, FLAT, FLOAT8, HIGH_FIRST, INT4, UINT8, Element, Nested, Packed

FORMATS = [
    *("plain", "transposed", "int8", "fp8", "nested 4-bit", "4-bit", "4-bit by 32", "nested 4-bit by 1024"),
    *("fp8 blocks", "uint8 by 32", "int4 by 128", "int4 with zeros by 64", "int4 by rows", "mxfp4"),
]
_ELEMENT = Element(HIGH_FIRST, tuple(math.sin(5 * index + 1) for index in range(16)))


@contextlib.contextmanager
def portable_tiles():
    """Has Hopper multiply packed weights as other GPUs do."""
    packed_tiling.packed_tiling.cache_clear()
    try:
        with mock.patch.object(packed_tiling, "has_wgmma", lambda _: False):
            yield
    finally:
        packed_tiling.packed_tiling.cache_clear()


def random_weight(form, outputs, inputs, dtype, device):
    """Made on the CPU: the sanitizer slows each GPU kernel, torch's too."""

    def scales(*shape, over=1, dtype=torch.float32):
        return ((torch.rand(shape) + 0.1) / inputs**0.5 / over).to(dtype).to(device)

    def random_bytes(*shape, low=0, high=256):
        return torch.randint(low, high, shape, dtype=torch.uint8).to(device)

    if form in ("plain", "transposed"):
        weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
        return weight.to(device) if form == "plain" else weight.T.contiguous().to(device).T
    if form == "int8":
        data = random_bytes(outputs, inputs).view(torch.int8)
        return Packed.per_output(data, scales(outputs, over=8, dtype=dtype), factor=0.5)
    if form == "fp8":
        values = (torch.randn(outputs, inputs) * torch.logspace(-3, 2, outputs)[:, None]).clamp(-448, 448)
        return Packed.per_output(values.to(torch.float8_e4m3fn).to(device), scales(1))
    if form == "fp8 blocks":
        values = (torch.randn(outputs, inputs) * 100).clamp(-448, 448).to(torch.float8_e4m3fn).to(device)
        return Packed(values, FLOAT8, scales(math.ceil(outputs / 16), math.ceil(inputs / 128), over=100), (16, 128))
    data = random_bytes(outputs, inputs if form.startswith("uint8") else inputs // 2)
    if form == "mxfp4":
        return Packed(data, E2M1, random_bytes(outputs, inputs // 32, low=118, high=123), (1, 32))
    width = inputs if form.endswith("rows") else int(form.partition(" by ")[2] or 64)
    if "int" in form:
        element, across = UINT8 if form.startswith("uint8") else INT4, math.ceil(inputs / width)
        zeros = random_bytes(math.ceil(outputs / 8), 4 * across).view(torch.int32) if "zeros" in form else None
        by_group = scales(outputs, across, over=2**element.bits / 4, dtype=dtype)
        return Packed(data.view(torch.int32), element, by_group, (1, width), zeros)
    blocks = math.ceil(outputs * inputs / width)
    if not form.startswith("nested"):
        return Packed(data, _ELEMENT, scales(blocks), (FLAT, width))
    nested = Nested(torch.rand(256).to(device), scales(math.ceil(blocks / 256)), scales(1).view(()))
    return Packed(data, _ELEMENT, random_bytes(blocks), (FLAT, width), nested=nested)
