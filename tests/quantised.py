"""Quantises the linear layers of a tiny model, as bitsandbytes and torchao do."""

import bitsandbytes
import pytest
import torch
from torch import nn


def layers_of(model):
    return [(name, x) for name, x in model.named_modules() if isinstance(x, nn.Linear) and "layers" in name]


def four_bit(model, exact, quant_type="nf4", nested=True, compute_dtype=torch.bfloat16, **options):
    """Quantises `model`, and gives `exact` the dequantised weights."""
    for name, plain in layers_of(model):
        sizes = plain.in_features, plain.out_features, plain.bias is not None
        layer = bitsandbytes.nn.Linear4bit(*sizes, compute_dtype, nested, quant_type, **options)
        layer.load_state_dict(plain.state_dict())
        layer.bias = plain.bias
        model.set_submodule(name, layer.to(plain.weight.device).eval())
        layer.support_avx512bf16_for_cpu = False  # which would repack the weight, for a kernel that GPUs do not have
        exact.get_submodule(name).weight.data = bitsandbytes.functional.dequantize_4bit(
            layer.weight.data, layer.weight.quant_state
        ).float()
    model.is_loaded_in_4bit = True


def eight_bit(model, exact, config, **options):
    torchao = pytest.importorskip("torchao.quantization")
    options = {name: getattr(torchao, kind)(*args) for name, (kind, *args) in options.items()}
    torchao.quantize_(model.base_model.layers, getattr(torchao, config)(**options))
    for name, layer in layers_of(model):
        exact.get_submodule(name).weight.data = layer.weight.dequantize().float()
