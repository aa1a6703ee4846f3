"""Writes quantised checkpoints with each library's own code, and loads them as from_pretrained does on a GPU."""

import contextlib
import copy
import functools
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from support import tiny

BF16 = torch.bfloat16
_INT4 = {"num_bits": 4, "strategy": "group", "group_size": 64}
_FP8 = {"num_bits": 8, "type": "float"}
_BY_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
_BY_POWERS = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}

# The schemes of compressed-tensors that our kernels read, and then some that they do not.
SCHEMES = {
    "int4": {"weights": _INT4},
    "int4 with zero points": {"weights": _INT4 | {"symmetric": False, "group_size": 32}},
    "int4 by channel with zero points": {"weights": {"num_bits": 4, "strategy": "channel", "symmetric": False}},
    "int8": {"weights": _INT4 | {"num_bits": 8}},
    "w8a8": {"weights": {"num_bits": 8, "strategy": "channel"}, "input_activations": _BY_TOKEN},
    "fp8": {"weights": _FP8 | {"strategy": "tensor"}, "input_activations": _FP8 | {"strategy": "tensor"}},
    "fp8 dynamic": {"weights": _FP8 | {"strategy": "channel"}, "input_activations": _BY_TOKEN | _FP8},
    "fp8 in blocks": {"weights": _FP8 | {"strategy": "block", "block_structure": [128, 128]}},
    "mxfp8": {"weights": _BY_POWERS | {"num_bits": 8}},
    "mxfp4": {"weights": _BY_POWERS | {"num_bits": 4}},
}
OTHER_SCHEMES = {
    "int3": {"weights": _INT4 | {"num_bits": 3}},
    "groups of 16": {"weights": _INT4 | {"group_size": 16}},
    "int8 with zero points": {"weights": _INT4 | {"num_bits": 8, "symmetric": False}},
    "w4a4": {"weights": _INT4, "input_activations": _BY_TOKEN | {"num_bits": 4}},
    "rounded outputs": {"weights": _INT4, "output_activations": _BY_TOKEN},
}
CONFIGS = {
    "FP8Linear": lambda: transformers.FineGrainedFP8Config(weight_block_size=(32, 64)),
    "FP8Linear, ue8m0": lambda: transformers.FineGrainedFP8Config(weight_block_size=(1, 32), scale_fmt="ue8m0"),
    "LLM.int8": lambda: transformers.BitsAndBytesConfig(load_in_8bit=True),
}
_folders = tempfile.TemporaryDirectory()


def _ranges(weight, weights):
    """The least and the greatest value under each scale."""
    outputs, inputs = weight.shape
    height, width = weights.block_structure or (outputs if weights.strategy == "tensor" else 1, weights.group_size)
    pool = functools.partial(nn.functional.max_pool2d, kernel_size=(height, width or inputs), ceil_mode=True)
    return -pool(-weight[None])[0], pool(weight[None])[0]


def compress(model, scheme, ignore=("lm_head",), targets=("Linear",), **options):
    """Rounds to the nearest value, in place. Returns the compressor."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    groups = {"group_0": quantization.QuantizationScheme(targets=list(targets), **scheme)}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=list(ignore), **options)
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        found = {"input_scale": 0.05, "k_scale": 0.1, "v_scale": 0.1}
        if hasattr(module, "weight_scale"):
            weights = module.quantization_scheme.weights
            scales, zeros = calculate_qparams(*_ranges(module.weight.data, weights), weights)
            found |= {"weight_scale": scales, "weight_zero_point": zeros}
        for name in found.keys() & module._parameters.keys():
            x = module._parameters[name]
            x.data.copy_(found[name].reshape(x.shape) if name.startswith("weight") else found[name])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


def write_compressed(folder, model, scheme, **options):
    pytest.importorskip("compressed_tensors")
    compressor = compress(model, scheme, **options)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


def keeping_fp8():
    """Without a GPU, transformers refuses to quantise to FP8, and dequantises what it loads."""
    return mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)


def load(folder, device="cpu", dtype=BF16, **options):
    config = transformers.AutoConfig.from_pretrained(folder)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    with keeping_fp8() if device == "cpu" else contextlib.nullcontext():
        model = auto.from_pretrained(folder, dtype=dtype, device_map=device, use_kernels=False, **options)
    for x in model.parameters():
        if x.data_ptr() % 16:  # It is mapped from the file, and not aligned as on a GPU.
            x.data = x.data.clone()
    return model


@functools.cache
def checkpoint(name, model_type="qwen2"):
    """The folder of a tiny model in one of the SCHEMES, OTHER_SCHEMES or CONFIGS."""
    folder, model = Path(_folders.name, f"{name} {model_type}"), tiny(model_type, dtype=BF16)
    if name not in CONFIGS:
        return write_compressed(folder, model, (SCHEMES | OTHER_SCHEMES)[name])
    model.save_pretrained(folder / "plain")
    load(folder / "plain", quantization_config=CONFIGS[name]()).save_pretrained(folder)
    return folder


def dequantized(name, device="cpu", model_type="qwen2"):
    """A plain model in fp32, with the weights that the library makes of that checkpoint."""
    return copy.deepcopy(_dequantized(name, model_type)).to(device)


@functools.cache
def _dequantized(name, model_type):
    folder, plain = checkpoint(name, model_type), tiny(model_type)
    if name == "LLM.int8":
        from bitsandbytes.functional import int8_vectorwise_dequant

        weights = load(folder).state_dict()
        for key in [key for key in weights if key.endswith(".SCB")]:
            values = key.replace(".SCB", ".weight")
            weights[values] = int8_vectorwise_dequant(weights[values], weights[key])
    elif name in CONFIGS:
        config = transformers.FineGrainedFP8Config(dequantize=True)
        weights = load(folder, dtype=torch.float32, quantization_config=config).state_dict()
    else:
        model = load(folder, dtype=torch.float32)
        model.hf_quantizer.compressor.decompress_model(model)
        weights = model.state_dict()
    assert not plain.load_state_dict(weights, strict=False).missing_keys
    return plain
