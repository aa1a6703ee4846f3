"""Quantised linear layers, a file for each format. A new one is a subclass of `Format`, and its place in FORMATS."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastpatch.compat import accelerate, packed_experts
from fastpatch.compat.formats import bnb_eight_bit, bnb_four_bit, compressed, fp8, gptq_awq
from fastpatch.compat.formats.base import Format, UnknownLayout
from fastpatch.compat.formats.lazy_weight import LazyWeight
from fastpatch.compat.twins import twin_of

__all__ = ["FORMATS", "Format", "UnknownLayout"]

FORMATS: dict[str, Format] = {
    "bitsandbytes' 4 bits": bnb_four_bit.FourBit(),
    "bitsandbytes' int8": bnb_eight_bit.EightBit(),
    "FP8 in blocks": fp8.BlockFloat8(),
    "FP8 by output": fp8.RowFloat8(),
    "compressed-tensors": compressed.Compressed(),
    "GPTQ": gptq_awq.Gptq(),
    "AWQ": gptq_awq.Awq(),
}


def name_of(module: nn.Module) -> str | None:
    """The name of a quantised layer's format. None for any other module."""
    return next((name for name, known in FORMATS.items() if known.holds(module)), None)


def layers_of(model: nn.Module) -> Iterator[tuple[Any, Format]]:
    """The quantised layers, patched or not, each with its format."""
    return ((module, FORMATS[name]) for module in model.modules() if (name := name_of(module)))


def stored_tensors(model: nn.Module) -> Iterator[Tensor]:
    """All that the quantised weights consist of, whether or not it is a parameter."""
    yield from packed_experts.loose_tensors(model)
    for layer, known in layers_of(model):
        with contextlib.suppress(UnknownLayout):
            yield from (x for x in known.weight_of(layer).tensors if x is not None)


def lazy_weight(layer: Any, known: Format) -> Tensor | None:
    """What model code must get for `layer.weight`, if stock would have unpacked that before the code ran."""
    dtype = compressed.unpacked_dtype(layer)
    return None if dtype is None else LazyWeight(layer, known, dtype)


def _call_dequantized(layer: Any, known: Format, input: Tensor) -> Tensor:
    bias, dtype = known.bias_of(layer), input.dtype
    result = F.linear(input, known.dequantize(layer).to(dtype), None if bias is None else bias.to(dtype))
    return result.to(known.result_dtype(dtype, result.dtype))


def run_dequantized(layer: Any, known: Format) -> None:
    """Has an unpatched copy of a layer dequantise its weight for each call, and multiply as a plain layer does."""
    vars(layer)[accelerate.forward_slot(layer)] = functools.partial(_call_dequantized, layer, known)
    if (weight := lazy_weight(layer, known)) is not None:
        vars(layer)["weight"] = weight


def has_own_kernels(model: nn.Module) -> bool:
    """Whether stock runs all its quantised layers and experts as they are, with no kernel from the hub."""
    has_experts = any(map(packed_experts.is_packed, model.modules()))
    return not has_experts and all(known.has_own_kernel for _, known in layers_of(model))


def self_contained(model: nn.Module, *, keeps_kernels: bool = True) -> Any:
    """An unpatched model, or else a twin of it, that needs no kernel from the hub and does not unpack itself for good.

    With `keeps_kernels`, the layers that are so anyway stay as they are.
    """
    if has_own_kernels(model) and (keeps_kernels or not any(layers_of(model))):
        return model
    twin = twin_of(model, keeps_wrapper=True)
    packed_experts.run_dequantized(twin)
    for layer, known in layers_of(twin):
        if not (keeps_kernels and known.has_own_kernel):
            run_dequantized(layer, known)
    for owner in compressed.owners_in(twin):
        if all(map(name_of, filter(compressed.is_packed, owner.modules()))):
            compressed.leave_hook_out(owner)
    return twin


def plain_layer(layer: Any, known: Format, dtype: torch.dtype, device: torch.device | str | None) -> nn.Linear:
    """A layer that holds the dequantised weight, and shares the bias."""
    plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    plain.weight = nn.Parameter(known.dequantize(layer).to(device, dtype), requires_grad=False)
    if (bias := known.bias_of(layer)) is not None:
        plain.bias = nn.Parameter(bias.detach(), requires_grad=False)
    return plain
