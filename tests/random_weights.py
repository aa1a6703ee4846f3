"""Random weights in each format that the linear op reads."""

import math

import torch

from fastpatch.ops.linear.weights import EightBit, FourBit, Nested

FORMATS = ["plain", "transposed", "int8", "fp8", "nested 4-bit", "4-bit", "4-bit by 32", "nested 4-bit by 1024"]
_CODE = tuple(math.sin(5 * index + 1) for index in range(16))


def random_weight(form, outputs, inputs, dtype, device):
    """Made on the CPU: the sanitizer slows each GPU kernel, torch's too."""

    def scales(count):
        return ((torch.rand(count) + 0.1) / inputs**0.5).to(device)

    def random_bytes(*shape):
        return torch.randint(256, shape, dtype=torch.uint8).to(device)

    if form in ("plain", "transposed"):
        weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
        return weight.to(device) if form == "plain" else weight.T.contiguous().to(device).T
    if form == "int8":
        return EightBit(random_bytes(outputs, inputs).view(torch.int8), (scales(outputs) / 16).to(dtype))
    if form == "fp8":
        values = (torch.randn(outputs, inputs) * torch.logspace(-3, 2, outputs)[:, None]).clamp(-448, 448)
        return EightBit(values.to(torch.float8_e4m3fn).to(device), scales(1).expand(outputs))
    block_size = int(form.partition(" by ")[2] or 64)
    data, blocks = random_bytes(outputs, inputs // 2), math.ceil(outputs * inputs / block_size)
    if not form.startswith("nested"):
        return FourBit(data, _CODE, block_size, scales(blocks))
    nested = Nested(torch.rand(256).to(device), scales(math.ceil(blocks / 256)), scales(1).view(()))
    return FourBit(data, _CODE, block_size, random_bytes(blocks), nested)
