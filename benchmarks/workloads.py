"""Popular models at their real shapes, with random weights, and the inputs that their model cards give them."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from models import LLAMAS, T5_BASE

CHAT = {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 20}
_NAMES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size".split()  # noqa: SIM905


def _decoder(kind: str, *sizes: int, **others: Any) -> tuple[str, dict[str, Any]]:
    return kind, dict(zip(_NAMES, sizes, strict=True)) | others


def _paired(kind: str, width: int, heads: int) -> tuple[str, dict[str, Any]]:
    sides = {"layers": 12, "attention_heads": heads, "ffn_dim": 4 * width}
    return kind, {"d_model": width} | {f"{side}_{x}": n for x, n in sides.items() for side in ("encoder", "decoder")}


# A model type and its settings.
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: ("llama", sizes) for name, sizes in LLAMAS.items()},
    "gpt2": ("gpt2", {}),
    "qwen2.5-0.5b": _decoder("qwen2", 896, 4864, 24, 14, 2, 151936, tie_word_embeddings=True),
    "qwen3-0.6b": _decoder("qwen3", 1024, 3072, 28, 16, 8, 151936, head_dim=128, tie_word_embeddings=True),
    "qwen3-8b": _decoder("qwen3", 4096, 12288, 36, 32, 8, 151936, head_dim=128),
    "gemma3-1b": _decoder("gemma3_text", 1152, 6912, 26, 4, 1, 262144, head_dim=256, sliding_window=512),
    "qwen3.5-4b": _decoder("qwen3_5_text", 2560, 9216, 32, 16, 4, 248320, tie_word_embeddings=True),
    "lfm2-1.2b": _decoder("lfm2", 2048, 12288, 16, 32, 8, 65536, full_attn_idxs=[2, 5, 8, 10, 12, 14]),
    "qwen3-30b-a3b": _decoder("qwen3_moe", 2048, 6144, 48, 32, 4, 151936, head_dim=128, num_experts=128),
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "flan-t5-base": ("t5", T5_BASE | {"tie_word_embeddings": False, "decoder_start_token_id": 0}),
    "bart-large": _paired("bart", 1024, 16),
    "whisper-small": _paired("whisper", 768, 12),
    "minilm": ("bert", {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}),
    "bert-base": ("bert", {}),
    "modernbert-base": ("modernbert", {}),
    "vit-base": ("vit", {}),
}


def make(name: str, head: str = "ForCausalLM", dtype: torch.dtype = torch.bfloat16, **overrides: Any) -> Any:
    """`head` ends the name of an AutoModel class. Generation never stops early."""
    kind, settings = SHAPES[name]
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(kind, **settings | overrides)
        model = getattr(transformers, f"AutoModel{head}").from_config(config, dtype=dtype).eval()
    if model.can_generate() and kind == "whisper":
        model.generation_config.suppress_tokens = [model.generation_config.eos_token_id]
    elif model.can_generate():
        model.generation_config.update(eos_token_id=None, forced_eos_token_id=None, pad_token_id=0)
    return model


def _as_loaded(name: str, settings: Any, **overrides: Any) -> Any:
    """Quantised by from_pretrained."""
    plain = make(name, **overrides)
    model = type(plain).from_pretrained(
        None,
        config=plain.config,
        state_dict=plain.state_dict(),
        device_map="cuda",
        use_kernels=False,
        quantization_config=settings,
    )
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    return model


def in_four_bits(name: str, **overrides: Any) -> Any:
    """NF4 with double quantisation."""
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    return _as_loaded(name, settings, **overrides)


def in_llm_int8(name: str, **overrides: Any) -> Any:
    return _as_loaded(name, transformers.BitsAndBytesConfig(load_in_8bit=True), **overrides)


def in_block_fp8(name: str, **overrides: Any) -> Any:
    return _as_loaded(name, transformers.FineGrainedFP8Config(), **overrides)


def in_int4_groups(name: str, **overrides: Any) -> Any:
    """compressed-tensors' W4A16. An unpatched call would unpack it."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = make(name, **overrides)
    apply_quantization_config(model, QuantizationConfig(config_groups={"W4A16": ["Linear"]}, ignore=["lm_head"]))
    for layer in (module for module in model.modules() if hasattr(module, "weight_scale")):
        layer.weight_scale.data = layer.weight.data.unflatten(1, (layer.weight_scale.shape[1], -1)).abs().amax(2) / 7.5
    ModelCompressor.from_pretrained_model(model).compress_model(model)
    return model.to("cuda")  # as from_pretrained would have the shapes that it has noted


def in_fp8(name: str) -> Any:
    from torchao import quantization

    model = make(name)
    quantization.quantize_(model.base_model, quantization.Float8WeightOnlyConfig())
    return model


def with_lora(build: Callable[[], Any]) -> Any:
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(build(), config).eval()


def text(rows: int = 1, length: int = 128) -> dict[str, Tensor]:
    """In every row but the first, the last quarter is padding."""
    tokens = torch.randint(5, 20000, (rows, length), device="cuda")
    mask = torch.ones_like(tokens)
    mask[1:, length * 3 // 4 :] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def speech() -> dict[str, Tensor]:
    return {"input_features": torch.randn(1, 80, 3000, device="cuda", dtype=torch.float16)}
