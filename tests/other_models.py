"""Tiny models of diffusers and timm, each with a function that makes its inputs."""

import functools
import importlib.util
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import CLIPTextConfig, CLIPTextModel
from transformers.utils import is_timm_available, is_torchvision_available

from support import word_tokenizer

# scripts/setup puts timm here, where transformers does not find it.
TIMM_FOLDER = Path(sys.prefix) / "timm"


@functools.cache
def timm():
    """PyPI's torchvision does not load beside torch's CPU build. timm imports it, but these models use none of it."""
    is_timm_available(), is_torchvision_available()  # transformers keeps its answers, which this must not change
    parts = "", ".ops", ".ops.misc", ".datasets", ".transforms", ".transforms.functional"
    stand_in = mock.MagicMock(FrozenBatchNorm2d=type("FrozenBatchNorm2d", (torch.nn.Module,), {}))
    stand_in.transforms = stand_in
    missing = [] if importlib.util.find_spec("torchvision") else [f"torchvision{part}" for part in parts]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(TIMM_FOLDER)])
        for name in missing:
            patch.setitem(sys.modules, name, stand_in)
        return pytest.importorskip("timm", exc_type=ModuleNotFoundError)


def _diffusers(name, **config):
    return lambda: getattr(importlib.import_module("diffusers"), name)(**config)


def _timm(name, side=32, **config):
    return lambda: timm().create_model(name, **config), lambda rand: {"x": rand(2, 3, side, side)}


def _text(rand, width=32):
    return {"encoder_hidden_states": rand(2, 40, width), "timestep": rand(2).abs()}


_UNET = {"block_out_channels": (32, 64), "layers_per_block": 1, "cross_attention_dim": 32, "norm_num_groups": 8}
_UNET |= {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "attention_head_dim": 2, "sample_size": 8}
_UNET |= {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")}
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}

MODELS = {
    "unet": (_diffusers("UNet2DConditionModel", **_UNET), lambda rand: {"sample": rand(2, 4, 8, 8), **_text(rand)}),
    "flux": (
        _diffusers(
            "FluxTransformer2DModel",
            **_HEADS,
            num_single_layers=2,
            joint_attention_dim=32,
            pooled_projection_dim=32,
            axes_dims_rope=(4, 4, 8),
        ),
        lambda rand: {
            "hidden_states": rand(2, 36, 64),
            "pooled_projections": rand(2, 32),
            "img_ids": rand(36, 3),
            "txt_ids": rand(40, 3),
            "joint_attention_kwargs": {},
            **_text(rand),
        },
    ),
    "wan": (
        _diffusers("WanTransformer3DModel", **_HEADS, ffn_dim=64, text_dim=32, rope_max_seq_len=32),
        lambda rand: {"hidden_states": rand(2, 16, 3, 8, 8), **_text(rand)},
    ),
    "vit": _timm("vit_tiny_patch16_224", img_size=32, patch_size=4, depth=2, embed_dim=48, init_values=0.5),
}
MORE_MODELS = {
    "sdxl": (
        _diffusers("UNet2DConditionModel", **_UNET, transformer_layers_per_block=2, use_linear_projection=True),
        MODELS["unet"][1],
    ),
    "sd3": (
        _diffusers(
            "SD3Transformer2DModel",
            **_HEADS,
            sample_size=16,
            joint_attention_dim=32,
            caption_projection_dim=32,
            pooled_projection_dim=32,
            qk_norm="rms_norm",
        ),
        lambda rand: {"hidden_states": rand(2, 16, 16, 16), "pooled_projections": rand(2, 32), **_text(rand)},
    ),
    "dit": (
        _diffusers("DiTTransformer2DModel", **_HEADS, sample_size=16),
        lambda rand: {
            "hidden_states": rand(2, 4, 16, 16),
            "timestep": rand(2).abs(),
            "class_labels": rand(2).abs().long(),
        },
    ),
    "vae": (
        _diffusers("AutoencoderKL", block_out_channels=(32,), norm_num_groups=8),
        lambda rand: {"sample": rand(2, 3, 8, 8)},
    ),
    "convnext": _timm("convnext_atto", depths=(1, 2, 1, 1), dims=(16, 16, 32, 32), conv_mlp=False, ls_init_value=0.5),
    "swin": _timm(
        "swin_tiny_patch4_window7_224", img_size=32, window_size=4, embed_dim=24, depths=(2, 2), num_heads=(3, 3)
    ),
    "resnet": _timm("resnet10t", channels=(8, 8, 16, 16)),
    "eva": _timm("eva02_tiny_patch14_224", img_size=32, patch_size=4, depth=2, embed_dim=48),
}


def build(name, device="cpu", dtype=torch.float32):
    """Gives the model, and a function that makes new inputs. Vectors that start as zeros or ones are made random."""
    make, inputs = (MODELS | MORE_MODELS)[name]
    model = make().eval()
    for vector in (x.data for x in model.parameters() if x.dim() == 1):
        vector += 0.2 * torch.randn_like(vector)
    return torch.nn.Module.to(model, device, dtype), lambda: inputs(lambda *shape: torch.randn(shape).to(device, dtype))


def stable_diffusion():
    """A whole pipeline, whose images have 32 x 32 pixels."""
    import diffusers

    tokenizer = word_tokenizer()
    tokenizer.model_max_length = 16
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 3, "up_block_types": ("UpDecoderBlock2D",) * 3}
    pipeline = diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(**blocks, block_out_channels=(8, 8, 8), norm_num_groups=2).eval(),
        text_encoder=CLIPTextModel(
            CLIPTextConfig(**sizes, vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=1)
        ).eval(),
        tokenizer=tokenizer,
        unet=build("unet")[0],
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
