"""What verify and the commands know of bitsandbytes' 4-bit layers. bitsandbytes is optional, and imported on use."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def layers_of(model: nn.Module) -> dict[str, Any]:
    """The 4-bit linear layers, by name."""
    kind = getattr(sys.modules.get("bitsandbytes.nn"), "Linear4bit", ())  # what was never imported has no instances
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def state_of(layer: Any) -> tuple[nn.Parameter, Any]:
    """The packed weight and its scales. A copy must share both or neither, as a forward may repack them in place."""
    return layer.weight, layer.weight.quant_state


def scales_of(layer: Any) -> Tensor:
    return layer.weight.quant_state.absmax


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
