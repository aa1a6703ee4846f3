"""Fine-tunes a patched T5 to write dates in ISO form. Run it with python, or with accelerate launch."""

import argparse
import datetime
import random
import tempfile

from transformers import AutoModelForSeq2SeqLM, DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments

import fastpatch
from common import load

BATCH, HELD_OUT = 8, 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", nargs="?", default="google-t5/t5-small", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=200, help=f"of {BATCH} dates on each process")
    parser.add_argument("--output", help="a folder for the result, a plain transformers checkpoint")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps: expected at least 1, got {args.steps}")

    model, tokenizer = load(AutoModelForSeq2SeqLM, args.model, "float32", move=False)  # Trainer places it
    fastpatch.patch_model(model, fused_loss=True)

    days = [datetime.date(1950, 1, 1) + datetime.timedelta(n) for n in random.Random(0).sample(range(30_000), 2000)]
    pairs = [tokenizer(f"date: {day.day} {day:%B %Y}", text_target=day.isoformat()) for day in days]
    with tempfile.TemporaryDirectory() as scratch:
        settings = Seq2SeqTrainingArguments(
            scratch,
            max_steps=args.steps,
            per_device_train_batch_size=BATCH,
            learning_rate=5e-4,
            logging_steps=20,
            save_strategy="no",
        )
        trainer = Seq2SeqTrainer(
            model,
            settings,
            data_collator=DataCollatorForSeq2Seq(tokenizer),
            train_dataset=pairs[HELD_OUT:],
            eval_dataset=pairs[:HELD_OUT],
            processing_class=tokenizer,
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]
    if args.output:
        trainer.save_model(args.output)
    trainer.accelerator.print(f"\n{fastpatch.patch_report(model)}\n\nheld-out loss: {before:.3f} -> {after:.3f}")


if __name__ == "__main__":
    main()
