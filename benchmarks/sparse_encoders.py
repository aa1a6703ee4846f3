"""The part of sparse_quality.py for encoders: the error of their last hidden states, against dense attention's.

Images are resized to a square of about as many patches as the length. Speech is cut to the encoder's own length, and
its predictions are each next token of the dense transcript. A text has every seventh token masked, and predicted.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import fastpatch
from tables import report

MIN_LENGTH, CAP = 1024, 0.3
SINK, DENSE_QUERIES = 64, 128  # The control keeps what sparse attention always keeps.
Run = Callable[[], tuple[Tensor, Tensor | None]]  # gives hidden states, [tokens, width], and any predictions


def on_image(model: Any, path: Path, length: int) -> Run:
    from PIL import Image

    side = math.isqrt(length) * model.config.patch_size
    settings = transformers.ImageProcessingMixin.get_image_processor_dict(model.name_or_path)[0]
    pixels = np.asarray(Image.open(path).convert("RGB").resize((side, side))) / 255
    pixels = torch.tensor((pixels - settings["image_mean"]) / settings["image_std"]).permute(2, 0, 1)[None]
    pixels = pixels.to(model.device, model.dtype)
    return lambda: (model(pixels, interpolate_pos_encoding=True).last_hidden_state[0], None)


def on_speech(model: Any, path: Path, length: int) -> Run:
    from scipy import io, signal

    extractor, (rate, samples) = (
        transformers.AutoFeatureExtractor.from_pretrained(model.name_or_path),
        io.wavfile.read(path),
    )
    samples = signal.resample_poly(samples / np.abs(samples).max(), extractor.sampling_rate, rate)
    features = extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="pt").input_features
    features = features.to(model.device, model.dtype)
    transcript = model.generate(features, return_dict_in_generate=True).sequences

    def run() -> tuple[Tensor, Tensor]:
        result = model(features, decoder_input_ids=transcript[:, :-1])
        return result.encoder_last_hidden_state[0], result.logits[0].argmax(-1)

    return run


def on_text(model: Any, path: Path, length: int) -> Run:
    tokenizer, prose = transformers.AutoTokenizer.from_pretrained(model.name_or_path), path.read_text("utf-8-sig")
    tokens = tokenizer(prose, truncation=True, max_length=length, return_tensors="pt").input_ids.to(model.device)
    tokens[0, 3::7] = tokenizer.mask_token_id

    def run() -> tuple[Tensor, Tensor]:
        result = model(tokens, output_hidden_states=True)
        return result.hidden_states[-1][0], result.logits[0, 3::7].argmax(-1)

    return run


def use_window(model: Any, density: float) -> None:
    """The control: the first keys, and as many of the nearest as the density allows."""

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Any:
        if MIN_LENGTH <= (length := q.shape[2]) == k.shape[2] and not options.get("sliding_window"):
            width = round((density * length - DENSE_QUERIES) * length / (length - DENSE_QUERIES)) - SINK
            key = torch.arange(length, device=q.device)
            first = (key[:, None] - width // 2).clamp(SINK, length - width)
            mask = ((key < SINK) | (key[:, None] < DENSE_QUERIES) | ((key >= first) & (key < first + width)))[
                None, None
            ]
        return sdpa_attention_forward(module, q, k, v, mask, **options)

    transformers.AttentionInterface.register("local_window", attend)
    transformers.AttentionMaskInterface.register("local_window", sdpa_mask)
    model.set_attn_implementation("local_window")


def compared(results: Sequence[Any], dense: Sequence[Any], density: float) -> dict[str, str]:
    def error(tokens: slice) -> str:
        ours, exact = (torch.cat([states[tokens].float() for states, _ in x]) for x in (results, dense))
        return f"{(ours - exact).norm() / exact.norm():.3f}"

    row = {"density": f"{density:.3f}", "error": error(slice(None))}
    if dense[0][1] is None:
        return row | {"error of the class token": error(slice(1))}
    same = torch.cat([ours[1] == exact[1] for ours, exact in zip(results, dense, strict=True)])
    return row | {"same predictions": f"{same.sum()} of {len(same)}"}


@torch.no_grad()
def measure(
    name: str, files: Sequence[Path], lengths: Sequence[int], threshold: float, device: str, dtype: Any
) -> None:
    kinds: dict[str, Any] = {".wav": ("ForSpeechSeq2Seq", on_speech), ".txt": ("ForMaskedLM", on_text)}
    head, prepare = kinds.get(files[0].suffix.lower(), ("", on_image))
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(name, dtype=dtype, use_kernels=False).to(device)
    for length in lengths[:1] if prepare is on_speech else lengths:
        runs, rows = [prepare(model, path, length) for path in files], {}
        dense = [run() for run in runs]
        for label, cap in ("sparse", None), (f"sparse, max_density {CAP}", CAP):
            config = fastpatch.SparseAttentionConfig(threshold=threshold, max_density=cap, min_length=MIN_LENGTH)
            fastpatch.patch_model(model, sparse_attention=config)
            results, density = [run() for run in runs], fastpatch.patch_report(model).prefill_density or 1.0
            rows[label] = compared(results, dense, density)
            use_window(fastpatch.unpatch_model(model), density)
            rows[label.replace("sparse", "local window")] = compared([run() for run in runs], dense, density)
            model.set_attn_implementation("sdpa")
        report(f"{Path(name).name}, {len(dense[0][0])} tokens", rows, on_cpu=device == "cpu")
