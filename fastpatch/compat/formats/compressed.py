"""compressed-tensors' layers: an nn.Linear with a scheme, the tensors of the checkpoint, and a forward of its own.

Stock has no kernel for them. A hook on the loaded model unpacks all of them at its first call, for good. We take that
hook off while they are patched. So it is all of them or none: a checkpoint cannot say that only some are packed.
"""

import copy
import functools
from collections.abc import Iterator
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from fastpatch.compat import accelerate
from fastpatch.compat.formats.base import Format, UnknownLayout, in_blocks, stored
from fastpatch.ops.linear.weights import E2M1, FLOAT8, INT4, INT8, UINT8, Element, Packed
from fastpatch.pickles import pickled_as

WRAPPED_FORWARD = "_original_forward_func"  # Unpacking also wraps the forward of every module that has tensors.
_HOOK = "ct_decompress_hook"  # the attribute of a model that holds its hook's handle
_COMPRESSOR = "_fastpatch_compressor"  # on a model whose hook is off: the object that can put it back
_FORWARD_HOME = "compressed_tensors.quantization.lifecycle.forward"
# By a scheme's format, type and bits: the name of the values, their dtype, and what they mean.
_LAYOUTS: dict[tuple[str, str, int], tuple[str, torch.dtype, Element]] = {
    ("pack-quantized", "int", 4): ("weight_packed", torch.int32, INT4),
    ("pack-quantized", "int", 8): ("weight_packed", torch.int32, UINT8),
    ("mxfp4-pack-quantized", "float", 4): ("weight_packed", torch.uint8, E2M1),
    ("mxfp8-quantized", "float", 8): ("weight", torch.float8_e4m3fn, FLOAT8),
    ("float-quantized", "float", 8): ("weight", torch.float8_e4m3fn, FLOAT8),
    ("naive-quantized", "float", 8): ("weight", torch.float8_e4m3fn, FLOAT8),
    ("naive-quantized", "int", 8): ("weight", torch.int8, INT8),
    ("int-quantized", "int", 8): ("weight", torch.int8, INT8),
    ("int-quantized", "int", 4): ("weight", torch.int8, INT8),
}
_OF_THE_WEIGHT = "weight", "weight_packed", "weight_scale", "weight_zero_point", "weight_shape"
_KNOWN_TENSORS = frozenset({*_OF_THE_WEIGHT, "bias", "input_scale", "input_zero_point"})


def _text(value: Any) -> Any:
    """A scheme holds some enums as their values, and others as they are."""
    return getattr(value, "value", value)


def _has_status(module: nn.Module, status: str) -> bool:
    """An attention has a scheme too, if its cache is rounded, but none for weights."""
    scheme, found = module.__dict__.get("quantization_scheme"), module.__dict__.get("quantization_status")
    return scheme is not None and _text(found) == status and scheme.weights is not None


def is_packed(module: nn.Module) -> bool:
    """Whether the hook would unpack a weight of this module."""
    return _has_status(module, "compressed")


def was_unpacked(module: nn.Module) -> bool:
    return _has_status(module, "decompressed")


def _block_of(layer: Any, weights: Any) -> tuple[int, int]:
    strategy = _text(weights.strategy)
    if strategy == "block":
        return weights.block_structure[0], weights.block_structure[1]
    if strategy not in ("tensor", "channel", "group"):
        raise UnknownLayout(f"it has a scale for each {strategy}")
    width = weights.group_size if strategy == "group" else layer.in_features
    return layer.out_features if strategy == "tensor" else 1, width


def _require_no_more_than_a_product(layer: Any, scheme: Any) -> None:
    """We leave inputs unrounded. From 8 bits up, that is within what any kernel for the scheme may do."""
    if scheme.output_activations or (scheme.input_activations and scheme.input_activations.num_bits < 8):
        raise UnknownLayout("its scheme rounds its outputs, or its inputs to fewer than 8 bits")
    if type(layer._parameters) is not dict or accelerate.moves_weights(layer):
        raise UnknownLayout("it is offloaded")
    for name in (*layer._parameters, *layer._buffers):
        if name not in _KNOWN_TENSORS:
            raise UnknownLayout(f"it has a {name}, which our kernels do not read")


def _unpacked_twin(layer: Any, scale_dtype: torch.dtype | None = None) -> Any:
    """A stock layer with the weight that the hook would give this one, which stays as it is."""
    from compressed_tensors.compressors import decompress_module

    twin: Any = object.__new__(nn.Linear)
    vars(twin).update(vars(layer), _parameters=dict(layer._parameters), _buffers=dict(layer._buffers))
    vars(twin).pop("weight", None)
    if is_packed(twin):
        if scale_dtype and twin.weight_scale.element_size() > 1:  # The weight gets the dtype of its scales.
            twin._parameters["weight_scale"] = twin.weight_scale.to(scale_dtype)
        with torch.no_grad():
            decompress_module(twin)
    return twin


def _librarys_forward(layer: nn.Module) -> MethodType:
    from compressed_tensors.quantization.lifecycle.forward import set_forward_quantized

    holder = SimpleNamespace(forward=MethodType(nn.Linear.forward, layer))
    set_forward_quantized(holder)
    return MethodType(holder.forward.__func__, layer)


@pickled_as("call_unpacked")
def call_unpacked(layer: nn.Module, input: Tensor) -> Tensor:
    """What stock computes, on a weight that is unpacked for this call alone."""
    return _librarys_forward(_unpacked_twin(layer))(input)


def _is_unpacking(forward: Any) -> bool:
    return type(forward) is functools.partial and forward.func is call_unpacked


def has_known_forward(layer: nn.Module) -> bool:
    """Whether this is a packed layer with the forward that its library gave it, or the one that `release` did."""
    forward = vars(layer).get(accelerate.forward_slot(layer))
    scope = getattr(getattr(forward, "__func__", None), "__globals__", {})
    return is_packed(layer) and (scope.get("__name__") == _FORWARD_HOME or _is_unpacking(forward))


class Compressed(Format):
    home, class_names = nn.Linear.__module__, ("Linear",)
    has_instance_forward = True

    def holds(self, module: nn.Module) -> bool:
        return super().holds(module) and is_packed(module)

    def weight_of(self, layer: Any) -> Packed:
        if not is_packed(layer):
            raise UnknownLayout("compressed-tensors has unpacked it")
        scheme, weights = layer.quantization_scheme, layer.quantization_scheme.weights
        form, kind, bits = _text(scheme.format), _text(weights.type), weights.num_bits
        if (form, kind, bits) not in _LAYOUTS:
            raise UnknownLayout(f"our kernels do not read {bits}-bit {kind} values in the format {form}")
        _require_no_more_than_a_product(layer, scheme)
        (name, dtype, element), block = _LAYOUTS[form, kind, bits], _block_of(layer, weights)
        if not weights.symmetric and (element is not INT4 or block[0] != 1):
            raise UnknownLayout("our kernels read zero points only for int4, by group or by channel")
        zeros = None if weights.symmetric else stored(layer, "weight_zero_point", torch.int32)
        scales = in_blocks(layer, stored(layer, "weight_scale"), block)
        return Packed(stored(layer, name, dtype), element, scales, block, zeros)

    def dequantize(self, layer: Any) -> Tensor:
        return _unpacked_twin(layer, torch.float32).weight.detach().float()

    def result_dtype(self, given: torch.dtype, product: torch.dtype) -> torch.dtype:
        return product

    def release(self, layer: Any) -> None:
        """The layer must work without its model's hook, which comes back only if the whole model is unpatched."""
        if WRAPPED_FORWARD in vars(layer):
            vars(layer)[WRAPPED_FORWARD] = _librarys_forward(layer).__func__
        else:
            vars(layer)[accelerate.forward_slot(layer)] = functools.partial(call_unpacked, layer)


def unpacked_dtype(layer: nn.Module) -> torch.dtype | None:
    """That of the weight which the hook would give the layer. None unless it is packed, and has all its parts."""
    if not is_packed(layer) or type(held := layer._parameters) is not dict or accelerate.moves_weights(layer):
        return None
    if (scales := held.get("weight_scale")) is None or held.keys().isdisjoint(("weight", "weight_packed")):
        return None
    return scales.dtype if scales.element_size() > 1 else torch.bfloat16


def owners_in(model: nn.Module) -> Iterator[nn.Module]:
    """The modules that have the hook, or have had it taken off."""
    return (module for module in model.modules() if _HOOK in vars(module) or _COMPRESSOR in vars(module))


def _compressor_of(owner: Any) -> Any:
    hook = owner._forward_pre_hooks[vars(owner)[_HOOK].id]
    return hook.__closure__[hook.__code__.co_freevars.index("self")].cell_contents


def take_hook_off(owner: nn.Module) -> None:
    if _HOOK in vars(owner):
        compressor = vars(owner)[_COMPRESSOR] = _compressor_of(owner)
        compressor.remove_decompression_hook(owner)


def leave_hook_out(twin: nn.Module) -> None:
    """For an owner that shares its table of hooks with the original."""
    if handle := vars(twin).pop(_HOOK, None):
        twin._forward_pre_hooks = {key: hook for key, hook in twin._forward_pre_hooks.items() if key != handle.id}


def put_hooks_back(model: nn.Module) -> None:
    """For a model that has just lost all its patches."""
    for owner in owners_in(model):
        if compressor := vars(owner).pop(_COMPRESSOR, None):
            for layer in owner.modules():
                if _is_unpacking(vars(layer).get(slot := accelerate.forward_slot(layer))):
                    vars(layer)[slot] = _librarys_forward(layer)
            if any(map(is_packed, owner.modules())):
                compressor.add_decompress_hook(owner)


def part_from_original(twin: nn.Module) -> None:
    """The hook of a deep copy would mark the original's config as unpacked, and so spoil what that model saves."""
    for owner in owners_in(twin):
        if _HOOK in vars(owner):
            copy.deepcopy(_compressor_of(owner)).add_decompress_hook(owner)
