"""Plain greedy decoding and sampling, as a rule that a graph can hold and a transcript that the host keeps."""

import math
from typing import Any

import torch
import transformers
from torch import Tensor

from fastpatch.ops.core.dispatch import HALF_TYPES, launches_directly
from fastpatch.ops.sampling.sample import sample

# They keep no state, read no earlier tokens, and never wait for the GPU. Each has its setting, and a value for "off".
_WARPERS = {
    transformers.TemperatureLogitsWarper: ("temperature", 1.0),
    transformers.TopKLogitsWarper: ("top_k", 2**31 - 1),
    transformers.TopPLogitsWarper: ("top_p", 1.0),
    transformers.MinPLogitsWarper: ("min_p", 0.0),
}
_LENGTH, _END = transformers.MaxLengthCriteria, transformers.EosTokenCriteria


def is_plain(arguments: dict[str, Any]) -> bool:
    """Whether the arguments of transformers' sampling loop ask for no more than is here."""
    return all(type(processor) in _WARPERS for processor in arguments["logits_processor"]) and [
        type(criterion) for criterion in arguments["stopping_criteria"]
    ] in ([_LENGTH], [_LENGTH, _END])


def _kernel_settings(warpers: list[Any]) -> list[Any] | None:
    """None unless the warpers come in the kernel's order, and with its defaults."""
    given = {type(warper): vars(warper) for warper in warpers}
    if list(map(type, warpers)) != [kind for kind in _WARPERS if kind in given] or any(
        (state.get("filter_value", -math.inf), state.get("min_tokens_to_keep", 1)) != (-math.inf, 1)
        for state in given.values()
    ):
        return None
    return [given[kind][name] if kind in given else off for kind, (name, off) in _WARPERS.items()]


class Choice:
    """From logits to [batch, 1] tokens. It draws the random numbers that stock does, so seeds give the same text."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._warpers, self._samples = list(arguments["logits_processor"]), arguments["generation_config"].do_sample
        self.settings = self._samples, [(type(warper), dict(vars(warper))) for warper in self._warpers]

    def __call__(self, logits: Tensor) -> Tensor:
        scores = logits[:, -1]
        if not (self._samples or self._warpers):
            return scores.argmax(-1, keepdim=True)
        has_kernel = self._samples and scores.dtype in HALF_TYPES and launches_directly(scores, scores, None)
        if has_kernel and (settings := _kernel_settings(self._warpers)):
            noise = scores.new_empty(scores.shape, dtype=torch.float32).exponential_()
            return sample(scores, noise, *settings)
        scores = scores.float()
        for warper in self._warpers:
            scores = warper(None, scores)
        return torch.multinomial(scores.softmax(-1), 1) if self._samples else scores.argmax(-1, keepdim=True)


class Transcript:
    """The text so far. Rows are independent, so one that has ended may run on: its padding is added here."""

    def __init__(self, text: Tensor, prompt_length: int, arguments: dict[str, Any]) -> None:
        self._text, self._streamer = text, arguments.get("streamer")
        self._length, *end = arguments["stopping_criteria"]
        self._ends = set(end[0].eos_token_id.flatten().tolist()) if end else set()
        self._pad = int(arguments["generation_config"]._pad_token_tensor) if end else 0
        self._has_ended = [not self._ends.isdisjoint(row) for row in text[:, prompt_length:].tolist()]
        self._columns: list[list[int]] = []

    @property
    def room(self) -> int:
        """How many more tokens it takes."""
        return 0 if all(self._has_ended) else self._length.max_length - self._text.shape[1] - len(self._columns)

    def add(self, tokens: Tensor) -> None:
        rows = zip(chosen := tokens.tolist(), self._has_ended, strict=True)
        column = [self._pad if ended else token for (token,), ended in rows]
        if any(token < 0 for (token,) in chosen):
            raise RuntimeError("generate cannot sample a token: the model's logits hold NaN or inf")
        self._has_ended = [ended or token in self._ends for token, ended in zip(column, self._has_ended, strict=True)]
        self._columns.append(column)
        if self._streamer is not None:
            self._streamer.put(torch.tensor(column, device="cpu"))

    def close(self) -> Tensor:
        text = torch.cat([self._text, self._text.new_tensor(self._columns).T], 1)
        self._length(text[:, :-1], None)  # for its warning about the model's longest text
        if self._streamer is not None:
            self._streamer.end()
        return text
