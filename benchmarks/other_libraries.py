"""One forward of models from diffusers and timm, with random weights: stock, patched, and under torch.compile."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import diffusers
import timm
import torch

import fastpatch
from tables import report
from timing import WARM_UP, Call, Row, in_processes, main, median_seconds, noise, seconds

TITLE = "One forward of another library's model, ms"


class Model(NamedTuple):
    make: Callable[[], torch.nn.Module]
    shapes: dict[str, tuple[int, ...]]  # of its inputs
    waits_for_the_host: bool  # and so needs many calls to earn a graph
    dtype: torch.dtype = torch.bfloat16

    def build(self) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
        with torch.device("cuda"):
            model = torch.nn.Module.to(self.make(), self.dtype).eval()
        return model, {name: noise(*shape, dtype=self.dtype) for name, shape in self.shapes.items()}

    def warm_up(self, call: Call) -> None:
        median_seconds(call, WARM_UP if self.waits_for_the_host else 1)

    def ms(self, call: Call) -> float:
        return 1000 * median_seconds(call, 21 if self.waits_for_the_host else 3)


VIDEO = "wan-1.3b, 81 frames"
MODELS = {
    "sd-1.5 unet, fp16, batch 2": Model(
        partial(diffusers.UNet2DConditionModel, cross_attention_dim=768),
        {"sample": (2, 4, 64, 64), "timestep": (1,), "encoder_hidden_states": (2, 77, 768)},
        waits_for_the_host=True,
        dtype=torch.float16,
    ),
    "timm vit-base, batch 1": Model(
        partial(timm.create_model, "vit_base_patch16_224"), {"x": (1, 3, 224, 224)}, waits_for_the_host=True
    ),
    "flux, a quarter of its layers": Model(
        partial(diffusers.FluxTransformer2DModel, num_layers=5, num_single_layers=10),
        {"hidden_states": (1, 4096, 64), "encoder_hidden_states": (1, 512, 4096), "pooled_projections": (1, 768)}
        | {"timestep": (1,), "img_ids": (4096, 3), "txt_ids": (512, 3)},
        waits_for_the_host=False,
    ),
    VIDEO: Model(
        partial(diffusers.WanTransformer3DModel, num_attention_heads=12, ffn_dim=8960, num_layers=30),
        {"hidden_states": (1, 16, 21, 60, 104), "timestep": (1,), "encoder_hidden_states": (1, 512, 4096)},
        waits_for_the_host=False,
    ),
}


def call_of(model: Any, inputs: dict[str, torch.Tensor]) -> Call:
    return torch.no_grad()(partial(model, **inputs))


def with_fastpatch(name: str) -> Callable[[], Row]:
    model, inputs = (case := MODELS[name]).build()
    (call := call_of(model, inputs))()

    def measure() -> Row:
        stock = case.ms(call)
        fastpatch.patch_model(model, strict=True)
        first = 1000 * seconds(call)
        case.warm_up(call)
        row = {"stock": stock, "fastpatch": case.ms(call), "its first call": first}
        if name == VIDEO:
            fastpatch.patch_model(model, sparse_attention=fastpatch.SparseAttentionConfig(max_density=0.3))
            case.warm_up(call)
            row["at max_density 0.3"] = case.ms(call)
        return row

    return measure


def with_torch_compile(name: str) -> Callable[[], Row]:
    """A model that waits for the host gets CUDA graphs here too."""
    model, inputs = (case := MODELS[name]).build()
    call_of(model, inputs)()
    call = call_of(torch.compile(model, mode="reduce-overhead" if case.waits_for_the_host else None), inputs)
    first = seconds(call)
    case.warm_up(call)

    def measure() -> Row:
        later = case.ms(call)
        return {"torch.compile": later, "its compiling, s": first - later / 1000}

    return measure


def patched() -> None:
    report(TITLE, in_processes({name: partial(with_fastpatch, name) for name in MODELS}))


def compiled() -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:  # so that nothing has been compiled before
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = cache
        report(TITLE, in_processes({name: partial(with_torch_compile, name) for name in MODELS}), extends=True)


if __name__ == "__main__":
    main(__doc__, [patched, compiled])
