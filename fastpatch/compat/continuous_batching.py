"""What we rely on in transformers' generate_batch: how it reads its arguments, and what it returns."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch

from fastpatch.compat import processors
from fastpatch.compat.generation import Config, Inputs, Model
from fastpatch.compat.replaced import is_replaced

METHOD = "generate_batch"
_PARTS = METHOD, "continuous_batching_context_manager", "init_continuous_batching"
_PLAIN_ARGUMENTS = {"inputs", "generation_config", "continuous_batching_config", "warmup", "max_new_tokens"}
_SIZE_SETTINGS = {"num_blocks", "page_size", "block_size", "max_requests_per_batch"}  # which we follow
# These only tune transformers' own engine.
_SPEED_SETTINGS = {
    *("max_batch_tokens", "allow_block_sharing", "use_async_batching", "use_cuda_graph", "auto_switch_to_flash"),
    *("q_padding_interval_size", "kv_padding_interval_size", "scheduler_type", "safety_margin"),
    *("varlen_compile_config", "decode_compile_config", "default_compile_level", "max_cached_graphs"),
}


class Batch(NamedTuple):
    """A call of generate_batch that asks for nothing but each prompt's tokens."""

    prompts: list[list[int]]
    new_tokens: int
    ends: frozenset[int]
    draws: bool
    processors: list[processors.Description | None]
    most_requests: float  # at once, as its cache or its own limit allows


def plain_batch(model: Model, args: tuple[Any, ...], kwargs: Inputs) -> Batch | None:
    """None for a call that asks for more, or that transformers would refuse."""
    import transformers

    given = dict(zip(("inputs", "generation_config", "continuous_batching_config"), args, strict=False))
    if len(given) < len(args) or given.keys() & kwargs.keys() or not _is_stock(model):
        return None
    given |= {name: x for name, x in kwargs.items() if x is not None and x is not False}
    config, prompts = given.get("generation_config") or model.generation_config, given.get("inputs")
    usual = transformers.ContinuousBatchingConfig()
    sizes = given.get("continuous_batching_config") or getattr(config, "continuous_batching_config", None) or usual
    new_tokens = given.get("max_new_tokens", config.max_new_tokens)
    if not given.keys() <= _PLAIN_ARGUMENTS or type(sizes) is not type(usual) or not _are_texts(prompts, model):
        return None
    changed = {x.name for x in dataclasses.fields(usual) if getattr(sizes, x.name) != getattr(usual, x.name)}
    if changed - _SIZE_SETTINGS - _SPEED_SETTINGS or (config.num_return_sequences or 1) > 1:
        return None
    if type(new_tokens) is not int or new_tokens < 1:
        return None
    assert prompts
    block_tokens = getattr(sizes, "page_size", sizes.block_size)  # renamed after 5.17
    room = (sizes.num_blocks or math.inf) * block_tokens / (max(map(len, prompts)) + new_tokens)
    ends = [] if config.eos_token_id is None else torch.tensor(config.eos_token_id, device="cpu").flatten().tolist()
    descriptions = list(map(processors.describe, processors.members(model._get_logits_processor(config))))
    most = min(room, sizes.max_requests_per_batch or math.inf)
    return (
        Batch(prompts, new_tokens, frozenset(ends), bool(config.do_sample), descriptions, most) if most >= 1 else None
    )


def _is_stock(model: Model) -> bool:
    from transformers.generation import ContinuousMixin

    if getattr(model, "_cached_continuous_batching_manager", None) or vars(model).keys() & set(_PARTS[1:]):
        return False
    found = [getattr(type(model), name) for name in _PARTS]
    return found == [getattr(ContinuousMixin, name) for name in _PARTS] and not any(map(is_replaced, found))


def _are_texts(prompts: Any, model: Model) -> bool:
    if type(prompts) is not list or not prompts or not all(type(x) is list and x for x in prompts):
        return False
    words = range(model.config.get_text_config(decoder=True).vocab_size)
    return all(set(map(type, x)) == {int} and min(x) in words and max(x) in words for x in prompts)


def arguments_of_generate(model: Model) -> tuple[torch.Tensor, Config, Inputs]:
    """The text, the config and the model's arguments that generate would hand its loop, for a prompt of one token."""

    def loop(
        _: Model,
        input_ids: torch.Tensor,
        *,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Config,
        **model_kwargs: Any,
    ) -> Any:
        return input_ids, generation_config, model_kwargs

    token = torch.ones(1, 1, dtype=torch.long, device=model.device)
    plain = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True, "stop_strings": None, "pad_token_id": 0}
    lengths = {"max_length": 2, "max_new_tokens": None, "min_length": 0, "min_new_tokens": None}
    return type(model).generate(model, token, attention_mask=token, custom_generate=loop, **plain, **lengths)


def outputs(prompts: list[list[int]], answers: list[list[int]], start: float, end: float) -> dict[str, Any]:
    """`start` and `end` are readings of time.perf_counter."""
    from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

    times: dict[str, Any] = {"status": RequestStatus.FINISHED, "created_time": start, "lifespan": (start, end)}
    return {
        f"req_{number}": GenerationOutput(f"req_{number}", list(prompt), answer, **times)
        for number, (prompt, answer) in enumerate(zip(prompts, answers, strict=True))
    }
