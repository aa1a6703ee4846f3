"""Continues a long document, stock and then with sparse attention. By default it recalls a passkey from the middle."""

import sys
from pathlib import Path

from transformers import AutoModelForCausalLM

import fastpatch
from common import argument_parser, compare, load

CUE = "The passkey is hidden here. lighthouse ="


def logbook() -> str:
    skies = ["clear", "grey", "stormy", "misty", "golden"]
    ships = ["a trawler", "two ferries", "a schooner", "no ship", "a tanker", "three yachts", "a barge"]
    days = [f"The sky was {skies[day % 5]}, and {ships[day % 7]} came in." for day in range(120)]
    return "\n".join([*days[:40], f"{CUE} 48213.", *days[40:]])


def main() -> None:
    parser = argument_parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", CUE)
    parser.add_argument("--document", type=Path, help="a UTF-8 file, which --text follows")
    parser.add_argument("--min-length", type=int, default=1024, help="low, so that a small model has room to show it")
    args = parser.parse_args()
    try:
        document = args.document.read_text(encoding="utf-8-sig") if args.document else logbook()
        config = fastpatch.SparseAttentionConfig(min_length=args.min_length)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    model, tokenizer = load(AutoModelForCausalLM, args.model, args.dtype)
    inputs = tokenizer(f"{document}\n{args.text}", return_tensors="pt").to(model.device)
    length, limit = inputs.input_ids.shape[1], getattr(model.config, "max_position_embeddings", None)
    if limit and length + 8 > limit:
        sys.exit(f"error: expected a text that fits the model's {limit} tokens with 8 to spare, got {length}")
    print(f"{length} tokens")

    def generate() -> str:
        tokens = model.generate(**inputs, max_new_tokens=8, do_sample=False)
        return tokenizer.decode(tokens[0, length:], skip_special_tokens=True)

    compare(model, generate, runs=1, sparse_attention=config)


if __name__ == "__main__":
    main()
