"""Writes the pickles of one release to a folder beside it. Run it with that release and transformers 5.17."""

import pickle
from pathlib import Path

import torch
import transformers

import fastpatch

TOKENS = torch.arange(1, 7)[None]


def model_with_logits(model, options, **inputs):
    inputs["input_ids"] = TOKENS
    with torch.no_grad():
        logits = model.eval()(**inputs).logits.tolist()
    return fastpatch.patch_model(model, **options), inputs, logits


torch.manual_seed(0)
config = transformers.T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
config.decoder_start_token_id = 0
t5 = model_with_logits(transformers.T5ForConditionalGeneration(config), {"fused_loss": True}, decoder_input_ids=TOKENS)
contents = {
    "t5": t5,
    "values": [
        fastpatch.SparseAttentionConfig(min_length=1024),
        fastpatch.patch_report(t5[0]),
        fastpatch.verify(torch.nn.LayerNorm(64), {"input": torch.randn(64, 64)}),
    ],
    "modules": [
        fastpatch.FastRMSNorm(8, 0.5),
        fastpatch.FastT5LayerNorm(8, 0.5),
        fastpatch.FastLayerNorm(8, 0.5),
        fastpatch.BlockMeanPool(2),
    ],
}
if fastpatch.__version__ != "0.2.0":
    config = transformers.GPT2Config(vocab_size=8, n_embd=16, n_inner=8, n_layer=1, n_head=2, n_positions=8)
    options = {"sparse_attention": True, "cuda_graphs": ["generate", "forward"]}
    contents["gpt2"] = model_with_logits(transformers.GPT2LMHeadModel(config), options)
    sizes = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.BertConfig(num_attention_heads=2, max_position_embeddings=8, **sizes)
    contents["bert"] = model_with_logits(transformers.BertForMaskedLM(config), {"cuda_graphs": "training"})

folder = Path(__file__).with_name(fastpatch.__version__)
folder.mkdir(exist_ok=True)
for name, content in contents.items():
    (folder / f"{name}.pickle").write_bytes(pickle.dumps(content, protocol=4))
