"""Fine-tunes a pretrained seq2seq model to continue a text, stock and patched: same seed, bf16 autocast, no dropout."""

import argparse
import statistics
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import fastpatch
from tables import report

STEPS, BATCH, SOURCE, TARGET = 200, 16, 192, 64


def losses(model: Any, text: Tensor) -> list[float]:
    optimizer, found = torch.optim.AdamW(model.parameters(), 3e-4, fused=True), []
    for starts in torch.randint(len(text) - SOURCE - TARGET, (STEPS, BATCH, 1), generator=torch.manual_seed(0)):
        source, target = text[starts + torch.arange(SOURCE + TARGET)].to(model.device).split([SOURCE, TARGET], 1)
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = model(source, labels=target.contiguous()).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("text", type=Path, help="a UTF-8 file of prose")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    text = torch.tensor(tokenizer.encode(args.text.read_text(encoding="utf-8-sig"), verbose=False))
    if len(text) <= SOURCE + TARGET:
        parser.error(f"text: expected more than {SOURCE + TARGET} tokens, got {len(text)}")
    rows = {}
    for name in ("stock", "fastpatch, fused loss"):
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(
            args.model, dtype=torch.float32, dropout_rate=0.0, use_kernels=False
        )
        model = model if name == "stock" else fastpatch.patch_model(model, fused_loss=True)
        found = losses(model.to(device).train(), text)
        rows[name] = {"first step": f"{found[0]:.4f}", "last 50 steps": f"{statistics.mean(found[-50:]):.4f}"}
    report(f"Loss over {STEPS} steps", rows, on_cpu=device == "cpu")


if __name__ == "__main__":
    main()
