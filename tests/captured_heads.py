"""A pretrained model's q, k and v. `python tests/captured_heads.py FOLDER` saves them for FASTPATCH_MODELS."""

import functools
import os
import sys
from pathlib import Path

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

NAME, FILE, LAYERS = "HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2-heads.pt", (3, 12)


@torch.no_grad()
def capture():
    heads = []

    def note(module, q, k, v, *args, **kwargs):
        if module.layer_idx in LAYERS:
            heads.append([x.bfloat16() for x in (q, k, v)])
        return sdpa_attention_forward(module, q, k, v, *args, **kwargs)

    transformers.AttentionInterface.register("noting", note)
    model = transformers.AutoModel.from_pretrained(NAME, dtype=torch.float32, attn_implementation="noting")
    del model.layers[max(LAYERS) + 1 :]
    text = "".join(page.read_text("utf-8") for page in sorted(Path(__file__).parents[1].glob("docs/*.md")))
    model(transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids[:, :4096])
    return heads


@functools.cache
def captured():
    folder = os.environ.get("FASTPATCH_MODELS")
    return torch.load(Path(folder, FILE)) if folder else capture()


if __name__ == "__main__":
    torch.save(capture(), Path(sys.argv[1], FILE))
