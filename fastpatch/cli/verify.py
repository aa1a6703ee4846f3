"""Check the patched model's answers against stock's, and against a run in higher precision."""

import argparse
import math
from dataclasses import asdict

from fastpatch.cli import arguments, capacity, inputs, mistakes
from fastpatch.cli.greedy import greedy_tokens, shared_start
from fastpatch.cli.inputs import Example, Inputs
from fastpatch.cli.loading import Checkpoint
from fastpatch.cli.output import Outcome, note, progress, table
from fastpatch.compat import formats
from fastpatch.inspection import patch_report
from fastpatch.patcher import patch_model
from fastpatch.verification import FEWEST_VALUES, count_values, verify

TEXT = (
    "The ferry left at seven, an hour before the fog lifted. On deck, two surveyors argued about whether the old "
    "lighthouse stood 41 or 43 metres above the tide, and agreed to measure it again. By noon the wind had turned "
    "north, the instruments were packed away, and neither of them would say what they had found."
)
NEW_TOKENS = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_for_running(parser)
    parser.add_argument("--text", type=arguments.utf8, help="the input; default: a short paragraph")
    parser.add_argument("--reference-on-cpu", action="store_true", help="keep the higher-precision copy off the GPU")


def _example(checkpoint: Checkpoint, args: argparse.Namespace) -> tuple[Example, Inputs]:
    """One row to generate from, and the batch for the forward."""
    model = checkpoint.skeleton
    if args.text is not None and not capacity.takes_text(model):
        note("--text is not used, as the model takes none")
    if example := inputs.best_available(checkpoint, args, args.text):
        return example, example.inputs
    example = inputs.of_text(checkpoint, TEXT if args.text is None else args.text)
    return example, inputs.padded_batch(example.inputs["input_ids"], model)


def run(args: argparse.Namespace) -> Outcome:
    checkpoint = Checkpoint(args)
    skeleton, (example, batch) = checkpoint.skeleton, _example(checkpoint, args)
    count = min(NEW_TOKENS, capacity.room_after(skeleton, example.tokens or 1) or NEW_TOKENS)
    cure = "try a shorter input or a half --dtype" + ("" if args.device.type == "cpu" else ", or --reference-on-cpu")
    with mistakes.within_memory(args.device, cure):
        model = checkpoint.model()
        prompt, batch = inputs.placed(example.inputs, model), inputs.placed(inputs.for_forward(batch, skeleton), model)
        progress("running stock, patched and in higher precision")
        with mistakes.of_stock():
            stock = formats.self_contained(model)
            copies = math.ceil(FEWEST_VALUES / count_values(model, batch))
            expected = greedy_tokens(stock, prompt, count)[0].tolist() if skeleton.can_generate() else None
        if copies > 1 and not capacity.runs_on_text_alone(skeleton):  # the user can lengthen only a text
            batch = inputs.varied(batch, copies)
        report = patch_report(patch_model(model))
        result = verify(model, batch, reference_device="cpu" if args.reference_on_cpu else None)
        generated = [] if expected is None else greedy_tokens(model, prompt, count)[0].tolist()

    data = asdict(result) | {"input": example.description, "backend": report.backend}
    data |= {"generated_tokens": None, "generated_alike": None}
    data |= {name: None for name in ("patched_error", "decode_error") if not math.isfinite(getattr(result, name) or 0)}
    rows = [
        ["model", f"{checkpoint.title} in {str(model.dtype).removeprefix('torch.')}"],
        ["input", example.description],
        ["backend", f"{report.backend} ({report.backend_reason}), {len(report.patched)} modules patched"],
        ["stock's error", f"{result.stock_error:.2e}"],
        ["patched error", f"{result.patched_error:.2e} (allowed: {result.allowed_error:.2e})"],
    ]
    if result.decode_error is not None:
        rows.append(["decode error", f"{result.decode_error:.2e} (allowed: {result.allowed_decode_error:.2e})"])
    if result.token_agreement is not None:
        rows.append(["same top token", f"{result.token_agreement:.1%} of positions"])
    if expected is not None:
        alike = shared_start(generated, expected)
        data |= {"generated_tokens": len(expected), "generated_alike": alike}
        rows.append(["same greedy text", f"the first {alike} of {len(expected)} tokens"])
    rows.append(["result", "passed" if result.passed else f"FAILED, first at {result.first_difference}"])
    return Outcome(data, table(rows), result.passed)
