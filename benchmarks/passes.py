"""Whole forwards and training steps, stock and patched. Real shapes, random weights."""

import random
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import tokenizers
import torch
import transformers

import fastpatch
from tables import report
from timing import WARM_UP, Call, Case, Row, in_processes, main, median_seconds, seconds
from workloads import in_four_bits, make, text, with_lora

REPEATS = 9
FORWARDS, STEPS = "One forward, ms", "One training step, ms"


def stock_and_patched(model: Any, call: Call, **options: Any) -> Callable[[], Row]:
    def measure() -> Row:
        ours = 1000 * median_seconds(call, REPEATS)
        assert fastpatch.patch_report(model).programs.served
        fastpatch.unpatch_model(model)
        call()
        return {"stock": 1000 * median_seconds(call, REPEATS), "fastpatch": ours}

    call()
    fastpatch.patch_model(model, strict=True, **options)
    for _ in range(WARM_UP):
        call()
    return measure


def picture() -> dict[str, Any]:
    return {"pixel_values": torch.randn(1, 3, 224, 224, device="cuda", dtype=torch.bfloat16)}


def t5_encoder() -> Any:
    return make("flan-t5-base", "ForSeq2SeqLM").encoder


def forward(build: Callable[[], Any], inputs: Callable[[], Any], **others: Any) -> Callable[[], Row]:
    model, given = build(), inputs() | others
    call = torch.no_grad()(model.__call__)
    measure = stock_and_patched(model, partial(call, **given))

    def with_a_graph() -> Row:
        row, unmasked = measure(), {name: x for name, x in given.items() if name != "attention_mask"}
        call(**unmasked)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            call(**unmasked)
        return row | {"stock in a hand-made graph, without its mask": 1000 * median_seconds(graph.replay, REPEATS)}

    return with_a_graph


def forwards() -> None:
    def case(name: str, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Case:
        return partial(forward, partial(make, name, "", dtype), partial(text, *shape))

    cases = {
        "minilm, fp32, 1 x 32": case("minilm", 1, 32, dtype=torch.float32),
        **{f"bert-base, {n} x {size}": case("bert-base", n, size) for n, size in [(1, 128), (32, 128), (256, 256)]},
        "modernbert-base, 8 x 512": case("modernbert-base", 8, 512),
        "qwen3-0.6b as an encoder, 8 x 128": case("qwen3-0.6b", 8),
        "vit-base, one image": partial(forward, partial(make, "vit-base", ""), picture),
        "flan-t5-base encoder, 1 x 128": partial(forward, t5_encoder, text),
        "llama-1b, 1 x 128": partial(forward, partial(make, "llama-1b"), text, logits_to_keep=1),
    }
    report(FORWARDS, in_processes(cases))


def train_step(model: Any, inputs: dict[str, Any]) -> None:
    with torch.autocast("cuda", torch.bfloat16):
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
    model.zero_grad()


def step(build: Callable[[], Any], *shape: int, **options: Any) -> Callable[[], Row]:
    model = build().train()
    return stock_and_patched(model, partial(train_step, model, text(*shape)), **options)


def steps() -> None:
    lora, qlora = (partial(with_lora, partial(build, "llama-1b")) for build in (make, in_four_bits))
    cases = {
        "bert-base, 32 x 128": partial(step, partial(make, "bert-base", "ForMaskedLM", torch.float32), 32),
        "flan-t5-base, 8 x 128": partial(step, partial(make, "flan-t5-base", "ForSeq2SeqLM", torch.float32), 8),
        "llama-1b LoRA, 4 x 512": partial(step, lora, 4, 512, fused_loss=True),
        "llama-1b QLoRA, 4 x 512": partial(step, qlora, 4, 512, fused_loss=True),
    }
    report(STEPS, in_processes(cases))


def word_tokenizer() -> Any:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(20000)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")


def query_seconds(folder: str, prepare: Callable[[Any], Any]) -> float:
    from sentence_transformers import SentenceTransformer

    draw, model = random.Random(0), SentenceTransformer(folder, device="cuda", model_kwargs={"use_kernels": False})
    queries = [" ".join(f"w{draw.randrange(5, 20000)}" for _ in range(draw.randint(4, 64))) for _ in range(2000)]
    model.encode("w5 w6")
    return seconds(lambda: list(map(prepare(model).encode, queries)))


def trainer_seconds(folder: str, prepare: Callable[[Any], Any], count: int = 300) -> float:
    draw, model = random.Random(0), make("bert-base", "ForSequenceClassification", torch.float32)
    lengths = [min(8 + int(draw.lognormvariate(3.2, 0.5)), 128) for _ in range(32 * count)]
    examples = [{"input_ids": draw.choices(range(5, 20000), k=n), "labels": n % 2} for n in lengths]
    settings = transformers.TrainingArguments(
        folder, per_device_train_batch_size=32, max_steps=count, bf16=True, save_strategy="no", disable_tqdm=True
    )
    collator = transformers.DataCollatorWithPadding(word_tokenizer(), pad_to_multiple_of=16)
    return seconds(lambda: transformers.Trainer(prepare(model), settings, collator, examples).train())


def whole_run(run: Callable[..., float], folder: str, is_patched: bool) -> Callable[[], Row]:
    if is_patched:
        return lambda: {"fastpatch": run(folder, partial(fastpatch.patch_model, strict=True))}
    return lambda: {"stock": run(folder, lambda model: model)}


def whole_runs() -> None:
    """Patching and recording are included. Each run has a new process, and so pays for the libraries' first use."""
    runs = {
        "SentenceTransformer.encode, minilm, 2000 single queries": query_seconds,
        "Trainer, bert-base, 300 steps": trainer_seconds,
    }
    with tempfile.TemporaryDirectory() as folder:
        make("minilm", "", torch.float32).save_pretrained(folder), word_tokenizer().save_pretrained(folder)
        cases = {(name, x): partial(whole_run, run, folder, x) for name, run in runs.items() for x in (False, True)}
        rows = in_processes(cases)
    report("From start to end, s", {name: rows[name, False] | rows[name, True] for name in runs})


if __name__ == "__main__":
    main(__doc__, [forwards, steps, whole_runs])
