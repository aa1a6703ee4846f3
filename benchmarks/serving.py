"""Many requests of varied lengths: through generate from many threads, and through generate_batch."""

import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers

import fastpatch
from tables import report
from timing import Row, in_processes, main, seconds
from workloads import make

THREADS = 256


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int


def requests(count: int, longest_prompt: int, longest_answer: int) -> list[Request]:
    """Each length is drawn evenly from an eighth of the longest on."""
    rng = random.Random(count)
    lengths = ([rng.randint(x // 8, x) for x in (longest_prompt, longest_answer)] for _ in range(count))
    return [Request(rng.choices(range(5, 20000), k=length), new) for length, new in lengths]


class FirstToken:
    """A streamer that notes when the first new token comes. Its first call is for the prompt."""

    def __init__(self) -> None:
        self.start, self.calls, self.wait = time.perf_counter(), 0, 0.0

    def put(self, _: torch.Tensor) -> None:
        self.calls += 1
        if self.calls == 2:
            self.wait = time.perf_counter() - self.start

    def end(self) -> None:
        """Nothing is left to note."""


def from_threads(model: Any, load: list[Request]) -> Row:
    """Each thread sends its next request once its last is done."""

    def serve(request: Request) -> float:
        streamer, tokens = FirstToken(), torch.tensor([request.prompt], device="cuda")
        model.generate(tokens, max_new_tokens=request.new_tokens, streamer=streamer).tolist()
        return 1000 * streamer.wait

    waits: list[float] = []
    with ThreadPoolExecutor(THREADS) as threads:
        taken = seconds(lambda: waits.extend(threads.map(serve, load)))
    return {
        "tokens/s": sum(request.new_tokens for request in load) / taken,
        "first token, median, ms": statistics.median(waits),
        "99th percentile, ms": statistics.quantiles(waits, n=100)[-1],
    }


def as_a_batch(model: Any, load: list[Request], **settings: Any) -> Row:
    """generate_batch takes one length for all answers, so each gets the mean."""
    new = round(statistics.mean(request.new_tokens for request in load))
    config = transformers.GenerationConfig(max_new_tokens=new, eos_token_id=-1, do_sample=False)
    sizes = transformers.ContinuousBatchingConfig(max_requests_per_batch=THREADS, **settings)
    results: dict[str, Any] = {}
    taken = seconds(lambda: results.update(model.generate_batch([x.prompt for x in load], config, sizes)))
    return {"tokens/s": sum(len(result.generated_tokens) for result in results.values()) / taken}


AS_STOCK = partial(as_a_batch, auto_switch_to_flash=False, num_blocks=256)


def case(run: Callable[[Any, list[Request]], Row], count: int, *, is_patched: bool = True) -> Callable[[], Row]:
    """It is timed from a cold start, but for patch_model."""
    model = make("llama-8b")
    model = fastpatch.patch_model(model, strict=True) if is_patched else model
    return lambda: run(model, requests(count, 256, 512))


def patched() -> None:
    cases = {"fastpatch, generate from 256 threads": from_threads, "fastpatch, generate_batch": as_a_batch}
    report("llama-8b, 1000 requests", in_processes({name: partial(case, run, 1000) for name, run in cases.items()}))


def stock() -> None:
    """Flash attention comes from the hub. On SDPA each query meets the keys of all requests, so it gets few."""
    cases = {"stock, generate_batch on sdpa": partial(case, AS_STOCK, 64, is_patched=False)}
    report("llama-8b, 64 requests", in_processes(cases))


def memory() -> None:
    model, rows = fastpatch.patch_model(make("llama-1b"), strict=True), {}
    for done in range(2000, 10001, 2000):
        from_threads(model, requests(2000, 256, 16))
        rows[str(done)] = {"reserved, MB": torch.cuda.memory_reserved() / 1e6}
    report("llama-1b from 256 threads, after requests", rows)


if __name__ == "__main__":
    main(__doc__, [patched, stock, memory])
