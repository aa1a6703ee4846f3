"""Translates with a T5 model, stock and then patched."""

from transformers import AutoModelForSeq2SeqLM

from common import argument_parser, compare, load

TEXT = "translate English to German: The house is wonderful, and the garden is full of flowers."


def main() -> None:
    args = argument_parser(__doc__, "google-t5/t5-small", TEXT).parse_args()
    model, tokenizer = load(AutoModelForSeq2SeqLM, args.model, args.dtype)
    inputs = tokenizer(args.text, return_tensors="pt").to(model.device)

    def generate() -> str:
        tokens = model.generate(**inputs, max_new_tokens=64, do_sample=False)
        return tokenizer.decode(tokens[0], skip_special_tokens=True)

    compare(model, generate)


if __name__ == "__main__":
    main()
