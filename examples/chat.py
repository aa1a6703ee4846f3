"""Asks a chat model one question, stock and then patched."""

import sys

from transformers import AutoModelForCausalLM

from common import argument_parser, compare, load


def main() -> None:
    args = argument_parser(
        __doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    ).parse_args()
    model, tokenizer = load(AutoModelForCausalLM, args.model, args.dtype)
    if tokenizer.chat_template is None:
        sys.exit(f"error: expected a model with a chat template, got {args.model!r}")
    messages = [{"role": "user", "content": args.text}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(model.device)

    def generate() -> str:
        tokens = model.generate(**inputs, max_new_tokens=64, do_sample=False)
        return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    compare(model, generate)


if __name__ == "__main__":
    main()
