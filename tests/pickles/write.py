"""Wrote the pickles beside it. Run it with release 0.2.0 of fastpatch and transformers 5.17 on the path."""

import pickle
from pathlib import Path

import torch
import transformers

import fastpatch

TOKENS = torch.arange(1, 7)[None]


def model_with_logits(model, **inputs):
    inputs["input_ids"] = TOKENS
    with torch.no_grad():
        logits = model.eval()(**inputs).logits.tolist()
    return fastpatch.patch_model(model, fused_loss=True), inputs, logits


assert fastpatch.__version__ == "0.2.0"
torch.manual_seed(0)
config = transformers.T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
config.decoder_start_token_id = 0
t5 = model_with_logits(transformers.T5ForConditionalGeneration(config), decoder_input_ids=TOKENS)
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
for name, content in contents.items():
    Path(__file__).with_name(f"{name}.pickle").write_bytes(pickle.dumps(content, protocol=4))
