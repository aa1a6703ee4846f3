"""Tiny random-weight models of the causal-LM and seq2seq architectures in transformers, built without the hub."""

import copy
import dataclasses

import torch
import transformers
from transformers.models.auto import modeling_auto

TASKS = {
    "causal": (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM),
    "seq2seq": (modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForSeq2SeqLM),
}
MAX_PARAMETERS = 20_000_000
VOCAB = 256
FIRST_TOKEN, LAST_TOKEN = 8, 200  # inputs avoid both ends of the vocabulary, where the special tokens live

_DEPTHS = """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_encoder_layers
    num_decoder_layers num_blocks depth conf_num_hidden_layers speech_encoder_layers"""
DEPTHS = _DEPTHS.split()

# Small value -> the config fields that take it, where the default config has them switched on.
_FIELDS = {
    1: """n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers
        num_sparse_encoder_layers num_sparse_decoder_layers""",
    2: """num_key_value_heads num_kv_heads swa_num_key_value_heads linear_num_key_heads zero_expert_num
        index_n_heads o_groups index_num_heads""",
    # Every token takes every expert: a routing choice that one rounding flips would drown the error being measured.
    4: """num_experts_per_tok num_experts_per_token moe_k moe_topk
        num_attention_heads num_heads n_head n_heads attention_heads encoder_attention_heads decoder_attention_heads
        num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads linear_num_value_heads
        linear_num_heads num_experts num_local_experts n_routed_experts moe_num_experts local_radius
        global_block_size""",
    8: """sliding_window sliding_window_size attention_window attention_window_size attention_chunk_size window_size
        chunk_size mamba_chunk_size mamba_n_heads mamba_num_heads time_step_rank mamba_dt_rank""",
    16: """qk_rope_head_dim qk_nope_head_dim rotary_dim state_size ssm_state_size mamba_d_state laurel_rank
        adapter_rank hc_lowrank""",
    32: """head_dim d_kv d_head dim_head kv_channels attention_head_size swa_head_dim v_head_dim qk_head_dim
        linear_head_dim linear_key_head_dim linear_value_head_dim index_head_dim mamba_d_head mamba_head_dim
        query_pre_attn_scalar kv_lora_rank hidden_size_per_layer_input router_hidden_size""",
    64: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size shared_experts_intermediate_size q_lora_rank o_lora_rank global_head_dim""",
    128: """hidden_size d_model n_embd emb_dim embed_dim embedding_dim embedding_size hidden_dim word_embed_proj_dim
        input_embedding_size output_embedding_size cross_attention_hidden_size attention_hidden_size lru_width
        out_hidden_size encoder_hidden_size ple_embed_dim hidden_size_global audio_hidden_size adapter_in_dim
        adapter_out_dim adapter_input_size""",
    192: """intermediate_size intermediate_size_mlp dense_intermediate_size d_ff dff dim_ff d_inner ffn_dim mlp_dim
        ffn_hidden_size encoder_ffn_dim decoder_ffn_dim feed_forward_size first_dense_intermediate_size
        mlp_only_intermediate_size""",
    512: "max_position_embeddings n_positions max_seq_len",
    VOCAB: """vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input
        shape_vocab_size pronunciation_vocab_size encoder_hash_byte_group_vocab ngram_vocab_size_base
        unpadded_vocab_size""",
}
SMALL = {name: value for value, names in _FIELDS.items() for name in names.split()}
# These are also set where they default to None, which some models cannot run with.
REQUIRED = {"head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"}

_LATENT = ["num_attention_heads", "q_lora_rank", "kv_lora_rank", "head_dim", "qk_nope_head_dim", "v_head_dim"]
# What the tables get wrong, by the model type of a config or sub-config.
OVERRIDES = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"use_cache": False},  # its cache cannot be made from the top-level config
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]}},
        "layer_types": ["full_attention"] * 2,
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 128, "ffn_hidden_size": 128, "moe_top_k": 2},
    },
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {f"swa_{name}": SMALL[name] for name in _LATENT} | {"swa_num_key_value_heads": 4},
    "falcon_h1": {"mamba_d_ssm": 256},
    "flint": {"mlp_only_layers": [0]},
    "fsmt": {"use_cache": False},  # with a cache, some versions decode only the last token
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "inkling2_loop_text": {
        "num_hidden_layers": 3,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "n_layers_per_attn_res_block": 1,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "modernbert-decoder": {"local_attention": 16},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "hash_seed": 0},
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 4, "depths": [1, 1], "downsampling_ratios": [2]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {  # its weight tying needs two hybrid layers
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_hidden_size": 256,
    },
    "zaya": {"num_experts_per_tok": 1},
}


class CannotShrink(Exception):
    """No working tiny model could be made; the message says why."""


def architectures():
    """Every (task, model_type) of the installed transformers, whether or not it can be shrunk."""
    return sorted((task, model_type) for task, (names, _) in TASKS.items() for model_type in names)


def skeleton(task, model_type, **config_overrides):
    """The tiny model on the meta device, or raise CannotShrink."""
    try:
        default = transformers.CONFIG_MAPPING[model_type]()
        if task == "causal" and "is_decoder" in vars(default):  # BERT and its kin are bidirectional otherwise
            config_overrides = {"is_decoder": True} | config_overrides
        config = _shrink(default, config_overrides)
        with torch.device("meta"):
            model = TASKS[task][1].from_config(config)
        if (size := sum(p.numel() for p in model.parameters())) > MAX_PARAMETERS:
            raise ValueError(f"still has {size:,} parameters")
    except Exception as error:
        raise CannotShrink(f"{task} {model_type}: {type(error).__name__}: {error}") from error
    return model


def build(task, model_type, **config_overrides):
    """A seeded fp32 CPU model in eval mode that gives finite logits on `inputs()`, or raise CannotShrink.

    `config_overrides` go to the constructor of the top-level config.
    """
    config = skeleton(task, model_type, **config_overrides).config
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            model = TASKS[task][1].from_config(config, dtype=torch.float32).eval()
            _redraw(model)
            if model.config.is_encoder_decoder and model.generation_config.decoder_start_token_id is None:
                model.generation_config.decoder_start_token_id = 0
            if not model(**inputs(model)).logits.isfinite().all():
                raise ValueError("logits are not finite")
    except Exception as error:
        raise CannotShrink(f"{task} {model_type}: {type(error).__name__}: {error}") from error
    return model


def inputs(model, padded=False, rows=2):
    """Seeded forward kwargs on the model's device. `padded` masks 5 tokens of the second row."""
    generator = torch.Generator().manual_seed(0)
    seq2seq = model.config.is_encoder_decoder  # some audio models listed as seq2seq are decoder-only

    def tokens(length):
        return torch.randint(FIRST_TOKEN, LAST_TOKEN, (rows, length), generator=generator)

    kwargs = {"input_ids": tokens(16)}
    if seq2seq:
        kwargs["decoder_input_ids"] = tokens(12)
    if padded:
        kwargs["attention_mask"] = torch.ones_like(kwargs["input_ids"])
        kwargs["attention_mask"][1, slice(-5, None) if seq2seq else slice(5)] = 0
    return {name: tensor.to(model.device) for name, tensor in kwargs.items()}


def _shrink(default, overrides):
    """A small config of the same class, made through its constructor so that derived values follow."""
    cls = type(default)
    overrides = OVERRIDES.get(cls.model_type, {}) | overrides
    names = [field.name for field in dataclasses.fields(cls) if field.init]
    values = {name: vars(default).get(cls.attribute_map.get(name, name)) for name in names}
    depth = next((values[name] for name in DEPTHS if type(values.get(name)) is int), None)
    per_layer = {name: v for name, v in values.items() if isinstance(v, list | tuple) and len(v) == depth}
    keep = _representative_layers(per_layer.values(), depth) if per_layer else [0, 1]
    keep = [keep[i % len(keep)] for i in range(overrides.get("num_hidden_layers", len(keep)))]

    kwargs = {}
    spare_tokens = list(range(LAST_TOKEN, VOCAB))
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            kwargs[name] = _shrink(value, {})
        elif name in per_layer:
            kwargs[name] = [SMALL.get(name, value[i]) for i in keep]
        elif type(value) is bool:  # a parent config may have switched it, such as cross-attention in a decoder
            kwargs[name] = value
        elif (type(value) is int and value > 0) or (value is None and name in REQUIRED):
            if name in DEPTHS:
                kwargs[name] = len(keep)
            elif name in SMALL:
                kwargs[name] = SMALL[name]
        if name.endswith(("_token_id", "_token_index")) and torch.tensor(value or 0).max() >= FIRST_TOKEN:
            kwargs[name] = spare_tokens.pop()
    if "kv_lora_rank" in kwargs:  # latent attention has no GQA, and its head_dim is the rotary part alone
        kwargs |= {name: v for name, v in [("num_key_value_heads", 4), ("head_dim", 16)] if name in kwargs}
    return cls(**copy.deepcopy(kwargs | overrides))


def _representative_layers(per_layer_lists, depth):
    """Indices of the first layer of each kind: at least two, at most four."""
    kinds = list(zip(*per_layer_lists, strict=True))
    keep = [i for i, kind in enumerate(kinds) if kind not in kinds[:i]][:4]
    return keep if len(keep) > 1 else [0, depth - 1]


def _redraw(model):
    """Replace the stock initialisation, whose ones, zeros and tiny projections would hide faults."""
    for name, parameter in model.named_parameters():
        owner, _, leaf = name.rpartition(".")
        noise = torch.randn(parameter.shape)
        if "norm" in type(model.get_submodule(owner)).__name__.lower() and parameter.ndim == 1:
            parameter.add_(0.25 * noise)
        elif leaf == "D":  # a state space model's skip; near zero, it leaves a sum that rounding swamps
            parameter.copy_(1 + 0.25 * noise)
        elif parameter.ndim > 1 and leaf != "A_log":
            # The T5 family folds the attention scale into the initialisation of q.
            gain = SMALL["head_dim"] ** -0.5 if owner.endswith(".q") else 1.0
            parameter.copy_(gain * parameter.shape[-1] ** -0.5 * noise)
        elif not parameter.any():
            parameter.copy_(0.1 * noise)
