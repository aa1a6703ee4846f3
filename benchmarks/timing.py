"""How every benchmark measures. Contenders take turns, and each figure is the median of their rounds."""

import argparse
import gc
import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

Call = Callable[[], Any]
Row = dict[str, Any]
Case = Callable[[], Callable[[], Row]]  # sets up and warms up, and returns what measures
Label = TypeVar("Label")
WARM_UP = 65  # calls, enough for a pass to have earned its recording, and to have been checked
_ROTATED_BYTES = 2**29  # ten times the L2 cache


def interleaved(measures: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in measures}
    names = list(measures)
    for index in range(rounds + 1):
        for name in names[index % len(names) :] + names[: index % len(names)]:
            samples[name].append(measures[name]())
    return {name: statistics.median(values[1:]) for name, values in samples.items()}  # the first round warms up


def _serve(case: Case, pipe: Any) -> None:
    torch.manual_seed(0)
    measure = case()
    torch.cuda.synchronize()
    pipe.send("ready")
    pipe.recv()
    row = measure()
    torch.cuda.empty_cache()
    pipe.send(row)
    pipe.recv()  # exiting now would disturb the next case


def in_processes(cases: Mapping[Label, Case]) -> dict[Label, Row]:
    """The cases are set up side by side, so they must fit in memory together. Then each is measured alone."""
    context, pipes, processes, rows = multiprocessing.get_context("spawn"), {}, [], {}
    try:
        for label, case in cases.items():
            pipes[label], theirs = context.Pipe()
            (process := context.Process(target=_serve, args=(case, theirs))).start()
            processes.append(process)
            theirs.close()  # so that a process that dies is noticed
        for pipe in pipes.values():
            pipe.recv()
        for label, pipe in pipes.items():
            pipe.send("go")
            rows[label] = pipe.recv()
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
    return rows


def median_seconds(call: Call, count: int) -> float:
    return statistics.median(seconds(call) for _ in range(count))


def device_ms(call: Call) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def seconds(call: Call) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def host_us(call: Call, repeats: int) -> float:
    """Time on the host alone: `repeats` must stay below what the launch queue holds."""
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    elapsed = time.perf_counter() - start
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return elapsed / repeats * 1e6


def noise(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def rotation(make: Callable[[], Sequence[torch.Tensor]]) -> list[Sequence[torch.Tensor]]:
    """Sets of inputs, enough that large ones never come from the cache."""
    first = make()
    count = min(max(_ROTATED_BYTES // sum(x.nbytes for x in first), 4), 64)
    return [first, *(make() for _ in range(count - 1))]


def replayed_us(
    contenders: Mapping[str, Callable[..., Any]], inputs: Sequence[Sequence[Any]], rounds: int = 31
) -> dict[str, float]:
    """Time for one call, from replaying a graph that calls a contender on each set of inputs."""

    def measure_of(contender: Callable[..., Any]) -> Callable[[], float]:
        graph = torch.cuda.CUDAGraph()
        contender(*inputs[0])
        with torch.cuda.graph(graph):
            outputs = [contender(*arguments) for arguments in inputs]  # kept, so that outputs rotate too

        def measure() -> float:
            graph.replay()  # keeps the GPU busy while the timed replay is queued
            return device_ms(graph.replay) * 1000 / len(outputs)

        return measure

    return interleaved({name: measure_of(contender) for name, contender in contenders.items()}, rounds)


def main(description: str | None, benchmarks: Sequence[Call]) -> None:
    by_name = {benchmark.__name__: benchmark for benchmark in benchmarks}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=by_name, default=list(by_name))
    chosen = parser.parse_args().only
    torch.manual_seed(0)
    for name in chosen:
        by_name[name]()
        gc.collect()  # or one table's models would count toward the next one's memory
