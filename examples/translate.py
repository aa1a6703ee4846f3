"""Translates with a T5 model, stock and then patched."""

from transformers import AutoModelForSeq2SeqLM

from common import compare, load, parse_arguments

TEXT = "translate English to German: The house is wonderful, and the garden is full of flowers."


def main() -> None:
    args = parse_arguments(__doc__, "google-t5/t5-small", TEXT)
    model, tokenizer = load(AutoModelForSeq2SeqLM, args.model, args.dtype)
    inputs = tokenizer(args.text, return_tensors="pt").to(model.device)

    def generate() -> str:
        tokens = model.generate(**inputs, max_new_tokens=64, do_sample=False)
        return tokenizer.decode(tokens[0], skip_special_tokens=True)

    compare(model, generate)


if __name__ == "__main__":
    main()
