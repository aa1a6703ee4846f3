"""Stream text from the patched model."""

import argparse
import contextlib
import math
import sys
from pathlib import Path
from typing import Any

from fastpatch.cli import arguments, capacity, inputs, mistakes
from fastpatch.cli.greedy import shared_start
from fastpatch.cli.inputs import Inputs
from fastpatch.cli.loading import Checkpoint
from fastpatch.cli.output import Outcome, quietly
from fastpatch.compat import formats
from fastpatch.inspection import patch_report
from fastpatch.patcher import patch_model, unpatch_model


def _temperature(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number of 0 or more, got {text!r}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_for_running(parser)
    parser.add_argument(
        "prompt", metavar="PROMPT", nargs="?", type=arguments.utf8, help="default, or with -: standard input"
    )
    parser.add_argument("--file", type=Path, help="read the prompt from a UTF-8 file")
    parser.add_argument("--max-new-tokens", type=arguments.at_least(1), default=256, help="default: %(default)s")
    parser.add_argument("--sparse", action="store_true", help="approximate attention, for long prompts")
    parser.add_argument("--temperature", type=_temperature, help="0 is greedy, and more samples; default: the model's")
    parser.add_argument("--system", type=arguments.utf8, metavar="TEXT", help="a system message, for a chat model")
    parser.add_argument("--language", help="the language spoken, such as fr or french; default: Whisper detects it")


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


def _inputs(checkpoint: Checkpoint, args: argparse.Namespace, tokenizer: Any) -> Inputs:
    model = checkpoint.skeleton
    name, given = type(model).__name__, inputs.given_media(args, model)
    needs_prompt = capacity.runs_on_text_alone(model)
    has_prompt = args.prompt is not None or args.file is not None
    if not (given or needs_prompt):
        flags = " or ".join(f"--{kind}" for kind in capacity.media_of(model)) or "a model of text, images or sound"
        raise ValueError(f"expected {flags}, as {name} does not run on text alone")
    if has_prompt and not capacity.takes_text(model):
        raise ValueError(f"expected no prompt, as {name} takes no text")
    prompt = _prompt(args) if needs_prompt or has_prompt else None
    if args.system is not None and prompt is None:
        raise ValueError("--system: expected a prompt to go with it, got none")
    if given:
        made = inputs.of_media(checkpoint, args, given, prompt, is_whole=True, system=args.system).inputs
        # Whisper's kind moves through a sound longer than its window, which alone has a mask, by its timestamps.
        is_long = "attention_mask" in made and capacity.takes(model.generate, "return_timestamps")
        return made | {"return_timestamps": True} if is_long else made
    turns = inputs.chat_turns(tokenizer, prompt, args.system)
    with mistakes.prefixed("the model's tokenizer fails"):
        if turns:
            found = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        else:
            found = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False, verbose=False)
    capacity.check_tokens(model, found["input_ids"])
    return dict(found)


def _options(args: argparse.Namespace, model: Any) -> dict[str, Any]:
    """The arguments of generate that the flags ask for."""
    options: dict[str, Any] = {}
    if args.temperature is not None:
        options |= {"do_sample": True, "temperature": args.temperature} if args.temperature else {"do_sample": False}
    if args.language is not None:
        if not capacity.takes(model.generate, "language"):
            name = type(model).__name__
            raise ValueError(f"--language: expected a speech model that takes one, as Whisper does, got a {name}")
        options["language"] = args.language
    return options


def _require_a_writer(model: Any) -> None:
    if not model.can_generate() or "text" not in model.output_modalities:
        name = type(model).__name__
        raise ValueError(f"MODEL: expected a causal or seq2seq language model, got a {name}; try verify or bench")


@quietly()
def _generate(model: Any, prompt: Inputs, most: int, streamer: Any) -> list[int]:
    options = {"max_new_tokens": most, "return_dict_in_generate": False}
    try:
        return model.generate(**prompt, **options, **{"streamer": streamer} if streamer else {})[0].tolist()
    except BrokenPipeError:
        raise
    except Exception:
        with mistakes.of_stock():  # only stock can tell whether the fault is ours
            formats.self_contained(unpatch_model(model)).generate(**prompt, **options)
        raise


def run(args: argparse.Namespace) -> Outcome:
    from transformers import TextStreamer

    checkpoint = Checkpoint(args)
    skeleton = checkpoint.skeleton
    _require_a_writer(skeleton)
    tokenizer = checkpoint.tokenizer()
    prompt = _options(args, skeleton) | _inputs(checkpoint, args, tokenizer)
    given = prompt["input_ids"][0].tolist() if "input_ids" in prompt else []
    most = min(args.max_new_tokens, capacity.room_after(skeleton, len(given) or 1) or args.max_new_tokens)
    with mistakes.within_memory(args.device, "try a shorter prompt, a half --dtype or --load-in-4bit"):
        model = patch_model(checkpoint.model(), sparse_attention=args.sparse)
        # Beam search knows its text only at the end, and a speech model may go over a passage twice.
        streams = not args.json and (model.generation_config.num_beams or 1) == 1
        streams &= capacity.runs_on_text_alone(skeleton)
        streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if streams else None
        if streamer:
            streamer.on_finalized_text = lambda text, stream_end=False: print(text, end="", flush=True)
        output = _generate(model, inputs.placed(prompt, model), most, streamer)

    if skeleton.config.is_encoder_decoder and given:
        tokens = output[1:]
    else:  # a model with a generate of its own may have dropped the prompt or the start token
        tokens = output[shared_start(output, given or [model.generation_config.decoder_start_token_id]) :]
    with quietly():
        text = tokenizer.decode(tokens, skip_special_tokens=True)
    report = patch_report(model)
    facts = ("backend", "replayed", "replay_reason", "prefill_density", "decode_density")
    data = {"text": text, "prompt_tokens": len(given), "new_tokens": len(tokens)}
    return Outcome(data | {name: getattr(report, name) for name in facts}, "" if streams else text)
