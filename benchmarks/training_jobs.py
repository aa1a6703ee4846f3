"""Fine-tuning with the trainers' defaults, on batches that are padded only to their longest text."""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
import transformers

from inference_jobs import Job
from traffic import Traffic, word_tokenizer
from workloads import make


class _Laps(transformers.TrainerCallback):
    def __init__(self, lap: Callable[[], None]) -> None:
        self.on_step_end = lambda *_, **__: lap()


def _settings(kind: Any, steps: int, rows: int, **others: Any) -> Any:
    quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
    return kind(tempfile.gettempdir(), max_steps=steps, per_device_train_batch_size=rows, bf16=True, **quiet, **others)


def _job_of(trainer: Any) -> Job:
    def run(lap: Callable[[], None]) -> None:
        trainer.add_callback(_Laps(lap))
        trainer.train()

    trainer.remove_callback(transformers.PrinterCallback)
    return Job(trainer.model, run)


def classifier(traffic: Traffic) -> Job:
    model = make("bert-base", "ForSequenceClassification", torch.float32)
    examples = [{"input_ids": traffic.tokens(10, 200), "labels": traffic.randrange(2)} for _ in range(32 * 120)]
    collator = transformers.DataCollatorWithPadding(word_tokenizer(model))
    return _job_of(transformers.Trainer(model, _settings(transformers.TrainingArguments, 120, 32), collator, examples))


def _with_trl(
    method: str, name: str, examples: list[Any], steps: int, rows: int, settings: dict[str, Any], **others: Any
) -> Job:
    """TRL compiles Triton kernels once for a machine, so a model of one layer first takes a step, untimed."""
    import datasets
    import peft
    import pyarrow
    import trl

    def job_for(model: Any, steps: int) -> Job:
        trainer = getattr(trl, f"{method}Trainer")(
            model,
            args=_settings(getattr(trl, f"{method}Config"), steps, rows, **settings),
            train_dataset=datasets.Dataset(pyarrow.Table.from_pylist(examples), fingerprint=method),
            processing_class=word_tokenizer(model),
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear", lora_dropout=0.05),
            **others,
        )
        return _job_of(trainer)

    datasets.disable_progress_bars()
    job_for(make(name, num_hidden_layers=1), 1).run(lambda: None)
    return job_for(make(name), steps)


def supervised(traffic: Traffic) -> Job:
    examples = [{"messages": [traffic.turn(20, 200), traffic.turn(40, 500, "assistant")]} for _ in range(128)]
    return _with_trl("SFT", "llama-1b", examples, 8, 4, {"gradient_accumulation_steps": 4})


def preferences(traffic: Traffic) -> Job:
    def example() -> dict[str, Any]:
        answers = {side: [traffic.turn(40, 320, "assistant")] for side in ("chosen", "rejected")}
        return {"prompt": [traffic.turn(20, 200)], **answers}

    return _with_trl("DPO", "llama-1b", [example() for _ in range(80)], 20, 4, {})


def rollouts(traffic: Traffic) -> Job:
    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [float(tokens[0] % 2) for tokens in completion_ids]

    examples = [{"prompt": [traffic.turn(40, 160)]} for _ in range(16)]
    return _with_trl("GRPO", "qwen2.5-0.5b", examples, 4, 16, {"max_completion_length": 32}, reward_funcs=reward)
