"""What sparse attention costs in quality, on any causal LM or encoder, beside dense attention and a local window.

For a causal LM, each prompt is a stretch of the text with passkeys hidden in it. Every question about one is a second
turn on the prompt's cache, and its answer is decoded. Perplexity is over the last 2048 tokens of each prompt.
sparse_encoders.py says what is measured with --encoder.
"""

import argparse
import math
import random
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import fastpatch
import sparse_encoders
from tables import report

PLACES = ["lighthouse", "orchard", "library", "harbour", "garden", "museum", "bakery", "castle"]
SCORED_TOKENS, SINK = 2048, 64


def prompt_and_questions(tokenizer: Any, text: list[int], length: int, seed: int) -> tuple[Tensor, dict[str, Tensor]]:
    """The prompt, and the question for each passkey."""

    def encode(words: str) -> list[int]:
        return tokenizer.encode(words, add_special_tokens=False)

    draw = random.Random(seed)
    keys = map(str, draw.sample(range(10**4, 10**5), len(PLACES)))
    questions = {next(keys): f"\n\nThe passkey is hidden here. {place} =" for place in draw.sample(PLACES, len(PLACES))}
    notes = [encode(f"{question} {key}.\n\n") for key, question in questions.items()]
    opening = tokenizer.encode("")
    size, start = length - len(opening) - sum(map(len, notes)), draw.randrange(len(text) - length)
    prose = text[start : start + size]
    for index, note in reversed(list(enumerate(notes))):
        place = int(size * (0.05 + 0.85 * (index + draw.random()) / len(notes)))
        prose[place:place] = note
    return torch.tensor([opening + prose]), {key: torch.tensor([encode(x)]) for key, x in questions.items()}


def use_window(model: Any, prefill_density: float, decode_density: float) -> None:
    """The control: the first tokens, and as many of the latest as the density allows."""

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, scaling: float, **__: Any) -> Any:
        queries, keys = q.shape[2], k.shape[2]
        key = torch.arange(keys, device=q.device)
        own = key[keys - queries :, None]
        # As in sparse attention, a question sees everything.
        density = decode_density if queries == 1 else prefill_density if queries == keys else 1
        seen = (key <= own) & ((key < SINK) | (own - key < (density * own - SINK).clamp(min=SINK)))
        return F.scaled_dot_product_attention(q, k, v, seen, scale=scaling, enable_gqa=True).transpose(1, 2), None

    transformers.AttentionInterface.register("sink_and_window", attend)
    model.set_attn_implementation("sink_and_window")


@torch.no_grad()
def measure(model: Any, tokenizer: Any, cases: list[Any]) -> dict[str, Any]:
    losses, found, densities = [], 0, []
    for prompt, questions in cases:
        prompt, cache = prompt.to(model.device), transformers.DynamicCache(config=model.config)
        logits = model(prompt, past_key_values=cache, logits_to_keep=SCORED_TOKENS + 1).logits[0, :-1]
        losses.append(F.cross_entropy(logits.float(), prompt[0, -len(logits) :]).item())
        prefill_density = fastpatch.patch_report(model).prefill_density
        for key, question in questions.items():
            turn = torch.cat([prompt, question.to(model.device)], 1)
            options = {"max_new_tokens": 7, "do_sample": False, "past_key_values": cache}
            answer = model.generate(turn, attention_mask=torch.ones_like(turn), **options)[0, turn.shape[1] :]
            found += key in tokenizer.decode(answer)
            cache.crop(prompt.shape[1] - cache.get_seq_length())
        densities.append([prefill_density or 1.0, fastpatch.patch_report(model).decode_density or 1.0])
    prefill, decode = torch.tensor(densities).mean(0).tolist()
    return {"prefill": prefill, "decode": decode, "perplexity": math.exp(sum(losses) / len(losses)), "found": found}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("files", type=Path, nargs="+", help="UTF-8 prose; for an encoder, that or images or WAV files")
    parser.add_argument("--encoder", action="store_true", help="the model's attention is not causal")
    parser.add_argument("--lengths", type=int, nargs="+", default=[4096, 8192])
    parser.add_argument("--prompts", type=int, default=8, help=f"with {len(PLACES)} questions each")
    parser.add_argument("--threshold", type=float, default=fastpatch.SparseAttentionConfig().threshold)
    args = parser.parse_args()
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    if args.encoder:
        return sparse_encoders.measure(args.model, args.files, args.lengths, args.threshold, device, dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    prose = "".join(path.read_text(encoding="utf-8-sig") for path in args.files)
    text = tokenizer.encode(prose, add_special_tokens=False, verbose=False)
    if not 512 <= min(args.lengths) <= max(args.lengths) < len(text):
        parser.error(f"--lengths: expected from 512 to the text's {len(text)} tokens, got {args.lengths}")
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, use_kernels=False).to(device)
    config = fastpatch.SparseAttentionConfig(threshold=args.threshold, min_length=0)

    for length in args.lengths:
        cases = [prompt_and_questions(tokenizer, text, length, seed) for seed in range(args.prompts)]
        model.set_attn_implementation("sdpa")
        results = {"dense": measure(model, tokenizer, cases)}
        sparse = results["sparse"] = measure(fastpatch.patch_model(model, sparse_attention=config), tokenizer, cases)
        use_window(fastpatch.unpatch_model(model), sparse["prefill"], sparse["decode"])
        results["sink + window"] = measure(model, tokenizer, cases) | {x: sparse[x] for x in ("prefill", "decode")}
        rows = {
            name: {
                "prefill density": f"{result['prefill']:.3f}",
                "decode density": f"{result['decode']:.3f}",
                "perplexity ÷ dense": f"{result['perplexity'] / results['dense']['perplexity']:.3f}",
                "passkeys": f"{result['found']} of {len(cases) * len(PLACES)}",
            }
            for name, result in results.items()
        }
        report(f"Quality at {length} tokens", rows, on_cpu=device == "cpu")


if __name__ == "__main__":
    main()
