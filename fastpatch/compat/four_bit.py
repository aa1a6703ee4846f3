"""What we know of bitsandbytes' 4-bit layers. bitsandbytes is optional, and imported on use."""

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastpatch.ops.linear.weights import FLAT, HIGH_FIRST, NESTED_BLOCK_SIZE, Element, Nested, Packed

_STATE_TENSORS = ("absmax", "code", "offset")
_GEMM_ARGUMENTS = "A B shapeB absmax blocksize quant_type bias absmax_8bit absmax_code absmax_offset"


def _layer_class() -> Any:
    return getattr(sys.modules.get("bitsandbytes.nn"), "Linear4bit", ())  # what was never imported has no instances


def is_layer(module: nn.Module) -> bool:
    """Whether it is a 4-bit linear layer, and of no subclass."""
    return type(module) is _layer_class()


def layers_of(model: nn.Module) -> dict[str, Any]:
    """The 4-bit linear layers, by name."""
    kind = _layer_class()
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def state_of(layer: Any) -> tuple[nn.Parameter, Any]:
    """The packed weight and its scales. A copy must share both or neither, as a forward may repack them in place."""
    return layer.weight, layer.weight.quant_state


def scales_of(layer: Any) -> Tensor:
    return layer.weight.quant_state.absmax


def state_tensors(weight: Tensor) -> list[Tensor]:
    """What a packed weight is read with. Any other has none."""
    state = getattr(weight, "quant_state", None)
    parts = [getattr(x, name, None) for x in (state, getattr(state, "state2", None)) for name in _STATE_TENSORS]
    return [part for part in parts if isinstance(part, Tensor)]


@functools.cache
def _element(quant_type: str) -> Element:
    from bitsandbytes.functional import get_4bit_type

    return Element(HIGH_FIRST, tuple(get_4bit_type(quant_type, device="cpu").tolist()))


def described(
    x: Tensor,
    packed: Tensor,
    shape: Sequence[int],
    absmax: Tensor,
    block_size: int,
    quant_type: str,
    bias: Tensor | None = None,
    *nested: Any,
) -> tuple[Packed, Tensor | None] | None:
    """The weight and the bias, from the arguments of gemm_4bit."""
    outputs, inputs = shape
    if quant_type not in ("nf4", "fp4") or not packed.is_contiguous() or 2 * packed.nbytes != outputs * inputs:
        return None
    if inputs % 2 or sum(part is not None for part in nested) not in (0, 3):
        return None
    data = packed.view(-1).view(torch.uint8).view(outputs, -1)
    if not nested or nested[0] is None:
        return Packed(data, _element(quant_type), absmax, (FLAT, block_size)), bias
    indices, code, offset = nested
    return Packed(data, _element(quant_type), indices, (FLAT, block_size), nested=Nested(code, absmax, offset)), bias


def weight_of(layer: Any) -> Packed:
    """Of a layer that has a `product_dtype`."""
    state = layer.weight.quant_state
    data, inner = layer.weight.data.view(torch.uint8).view(state.shape[0], -1), state.state2
    nested = Nested(inner.code, inner.absmax, state.offset) if state.nested else None
    return Packed(data, _element(state.quant_type), state.absmax, (FLAT, state.blocksize), nested=nested)


def settings_of(module: Any) -> Hashable:
    """All that decides a module's `product_dtype`, beside its input and the values that no program could change."""
    if not is_layer(module):
        return None
    state, bias = vars(module._parameters["weight"]).get("quant_state"), module._parameters["bias"]
    is_plain = state is not None and not ("forward" in vars(module) or getattr(state, "packing_format_for_cpu", False))
    is_frozen = bias is None or not bias.requires_grad
    return (
        is_plain and is_frozen and (module.compute_dtype, state.shape, state.blocksize, state.quant_type, state.nested)
    )


def product_dtype(module: Any, x: Tensor) -> torch.dtype | None:
    """The dtype in which it multiplies `x` by `weight_of(module)`, and adds a frozen bias. None if it does more."""
    if not settings_of(module) or (state := module.weight.quant_state).quant_type not in ("nf4", "fp4"):
        return None
    is_known = tuple(state.shape) == (module.out_features, x.shape[-1]) and x.shape[-1] % 64 == 0
    if not is_known or (state.nested and state.state2.blocksize != NESTED_BLOCK_SIZE) or weight_of(module).problem():
        return None
    dtype, kind = module.compute_dtype or x.dtype, x.device.type
    return None if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) is not dtype else dtype


def product_operator() -> Any:
    """The operator that multiplies by a 4-bit weight. None unless bitsandbytes is loaded, and has the one we know."""
    operator = getattr(torch.ops.bitsandbytes, "gemm_4bit", None)
    is_known = operator is not None and [x.name for x in operator.default._schema.arguments] == _GEMM_ARGUMENTS.split()
    return operator.default if is_known else None  # type: ignore[union-attr]


def dequantized(layer: Any, convert: Callable[[Tensor], Tensor]) -> nn.Linear:
    """A plain layer that computes the same, with `convert` applied to its weights."""
    import bitsandbytes

    # A product with the identity, since dequantize_4bit misreads a weight that was repacked for the CPU.
    identity = torch.eye(layer.in_features, dtype=torch.float32, device=layer.weight.device)
    weight = bitsandbytes.matmul_4bit(identity, layer.weight, quant_state=layer.weight.quant_state).T
    plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    plain.weight = nn.Parameter(convert(weight.contiguous()), requires_grad=False)
    plain.bias = layer.bias
    return plain


def products() -> dict[Any, Callable[..., int]]:
    """Formulas for FlopCounterMode, which does not know the operators that multiply by a packed weight."""

    def flops(x: torch.Size, packed: torch.Size, shape: list[int], *_: Any, **__: Any) -> int:
        return 2 * x.numel() * shape[0]

    known = (getattr(torch.ops.bitsandbytes, name, None) for name in ("gemm_4bit", "gemv_4bit"))
    return {operator: flops for operator in known if operator is not None}


def settings_for(skeleton: Any, kept: Sequence[str]) -> Any:
    """NF4, computing in the model's dtype. The output layer stays plain, as do modules whose names end in `kept`."""
    from transformers import BitsAndBytesConfig
    from transformers.quantizers.base import get_keys_to_not_convert

    plain = [name for name, _ in skeleton.named_modules() if name.endswith(tuple(kept))]
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=skeleton.dtype,
        llm_int8_skip_modules=[*plain, *get_keys_to_not_convert(skeleton)] if plain else None,
    )


def swap_in_layers(skeleton: Any, settings: Any) -> None:
    """Gives a model on the meta device the 4-bit layers that from_pretrained would."""
    from transformers.quantizers import AutoHfQuantizer

    quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=False)
    quantizer.validate_environment()
    quantizer.preprocess_model(skeleton, device_map=None)
