"""Stream text from the patched model."""

import argparse
import sys
from pathlib import Path

from fastpatch.cli import loading
from fastpatch.cli.output import Outcome
from fastpatch.inspection import patch_report
from fastpatch.patcher import patch_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
    parser.add_argument("prompt", metavar="PROMPT", nargs="?", help="default, or with -: standard input")
    parser.add_argument("--file", type=Path, help="read the prompt from a UTF-8 file")
    parser.add_argument("--max-new-tokens", type=loading.at_least(1), default=256, help="default: %(default)s")
    parser.add_argument("--sparse", action="store_true", help="approximate attention, for long prompts")


def _prompt(args: argparse.Namespace) -> str:
    if args.file and args.prompt is not None:
        raise ValueError("expected either PROMPT or --file, got both")
    text = args.prompt
    if text in (None, "-"):
        if text is None and not args.file and sys.stdin.isatty():
            raise ValueError("expected PROMPT, --file or piped text, got none")
        try:
            text = (args.file.read_bytes() if args.file else sys.stdin.buffer.read()).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError(f"{args.file or 'standard input'}: expected UTF-8 text ({error})") from error
        text = text.replace("\r\n", "\n").removesuffix("\n")
    if not text.strip():
        raise ValueError("expected a prompt, got an empty one")
    return text


def run(args: argparse.Namespace) -> Outcome:
    from transformers import TextStreamer

    prompt, config, tokenizer = _prompt(args), loading.config(args), loading.tokenizer(args)
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False, verbose=False)
    length = inputs["input_ids"].shape[1]
    most = min(args.max_new_tokens, loading.room_after(config, length) or args.max_new_tokens)
    model = patch_model(loading.model(args, config), sparse_attention=args.sparse)

    # Beam search knows its text only at the end.
    streams = not args.json and (model.generation_config.num_beams or 1) == 1
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if streams else None
    if streamer:
        streamer.on_finalized_text = lambda text, stream_end=False: print(text, end="", flush=True)
    output = model.generate(
        **inputs.to(model.device), max_new_tokens=most, streamer=streamer, return_dict_in_generate=False
    )
    tokens = output[0, 1 if config.is_encoder_decoder else length :]
    text, report = tokenizer.decode(tokens, skip_special_tokens=True), patch_report(model)
    facts = ("backend", "replayed", "replay_reason", "prefill_density", "decode_density")
    data = {"text": text, "prompt_tokens": length, "new_tokens": len(tokens)}
    return Outcome(data | {name: getattr(report, name) for name in facts}, "" if streams else text)
