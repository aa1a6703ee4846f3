"""Random packed experts, and a stand-in for the hub's Triton package that can hold gpt-oss's weights but not run."""

import types
from dataclasses import dataclass, replace

import torch
from random_weights import random_weight

from fastpatch.ops.experts.weights import SWIZZLED

FORMS = ["mxfp4", "fp8 blocks", "swizzled", "int4 with zeros by 64", "int8"]


def swizzled(pairs):
    """[experts, outputs, inputs / 2] bytes, as the lanes of a warp take them for one mma after the other."""
    experts, outputs, width = pairs.shape
    # band, upper or lower eight outputs, g / 2, g % 2, 64 inputs, mma, early or late eight inputs, t
    by_lane = pairs.view(experts, -1, 2, 4, 2, width // 32, 4, 2, 4).permute(0, 1, 3, 5, 4, 8, 6, 7, 2).flatten(-2)
    halves = torch.stack([by_lane & 15, by_lane >> 4], -2).short()
    as_bf16 = (halves & 8) << 12 | (halves & 7) << 6
    last = halves[..., 3]
    words = (last & 8) << 11 | (last & 6) << 9 | (last & 1) << 13
    for at in range(3):
        words |= as_bf16[..., at] >> 3 * at & (0xFFFF >> 3 * at if at else -1)
    return words.contiguous().view(torch.uint8).view(experts, outputs // 4, 4 * width)


def random_experts(form, count, outputs, inputs, dtype, device):
    """The description, and the matrices in fp64 that the same bytes have as one linear layer's weight."""
    tall = random_weight("mxfp4" if form == "swizzled" else form, count * outputs, inputs, dtype, device)
    parts = {
        name: x.unflatten(0, (count, -1))
        for name in ("data", "scales", "zeros")
        if (x := getattr(tall, name)) is not None
    }
    weight = replace(tall, **parts)
    if form == "swizzled":
        weight = replace(weight, data=swizzled(weight.data.cpu()).view_as(weight.data).to(device), element=SWIZZLED)
    return weight, tall.dequantize().double().view(count, outputs, inputs)


class Strided:
    name = None

    def swizzle_data(self, data):
        return data

    unswizzle_data = swizzle_data


class Hopper:
    name = "HOPPER_VALUE"

    def __init__(self):
        self.mma_version = 3

    def swizzle_data(self, data):
        return swizzled(data.mT).mT

    def unswizzle_data(self, data):
        """Finds where each bit went, by swizzling the bits of its number."""
        experts, width, bands = data.shape
        shape, count = (experts, 4 * bands, width // 4), 8 * data.numel()
        numbers, shifts = torch.arange(count, device=data.device), torch.arange(8, device=data.device)

        def bits_of(x):
            return (x.flatten()[:, None] >> shifts & 1).flatten()

        def bytes_of(bits):
            return (bits.view(-1, 8) << shifts).sum(1).byte().view(shape)

        sources = sum(bits_of(swizzled(bytes_of(numbers >> at & 1))) << at for at in range(count.bit_length()))
        return bytes_of(bits_of(data.mT)[sources.argsort()]).mT


@dataclass
class Storage:
    data: torch.Tensor
    layout: object


@dataclass
class Wrapped:
    storage: Storage


def hub_package(layout):
    def converted(x, kind):
        return Wrapped(Storage(kind().swizzle_data(x.storage.data), kind()))

    space = types.SimpleNamespace
    layouts = space(StridedLayout=Strided, make_default_matmul_mxfp4_w_layout=lambda mx_axis: (layout, {}))
    return space(
        tensor=space(
            FP4=None, convert_layout=converted, wrap_torch_tensor=lambda x, **_: Wrapped(Storage(x, Strided()))
        ),
        tensor_details=space(layout=layouts),
        matmul_ogs=space(PrecisionConfig=space, FlexCtx=space, InFlexData=space),
    )
