"""From the model's logits to the scores that tokens are picked by."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpatch.compat import processors as compat
from fastpatch.generation.loops.call import Call
from fastpatch.generation.loops.equivalents import equivalent
from fastpatch.guards.snapshots import SameView, snapshot
from fastpatch.ops.core.dispatch import FLOAT_TYPES


class Filters(NamedTuple):
    """The settings of the sample op, in the order in which it applies them. Each is off by default."""

    temperature: float = 1.0
    top_k: int = 2**31 - 1
    top_p: float = 1.0
    min_p: float = 0.0


def split_filters(descriptions: list[compat.Description | None]) -> tuple[Filters, int]:
    """The filters that end a list of processors, and the count of the processors before those."""
    filters, split = Filters(), len(descriptions)
    for setting in reversed(Filters._fields):
        if split and isinstance(last := descriptions[split - 1], compat.Warper) and last.setting == setting:
            filters, split = filters._replace(**{setting: last.value}), split - 1  # type: ignore[arg-type]
    return filters, split


@dataclass(frozen=True)
class _Stage:
    stock: Any
    ours: compat.Processor | None  # None if the processor is unknown


class Scorer:
    """Runs a call's logits processors, and keeps the logits and scores that it asks for.

    The warpers that end the list come apart as `filters`, so that the sample op can take their place.
    """

    def __init__(self, call: Call, *, copies_kept: bool = False) -> None:
        """With `copies_kept`, the kept scores are safe from an unknown processor that reuses its output."""
        returns = call.config.return_dict_in_generate
        self.logits: tuple[Tensor, ...] | None = () if returns and call.config.output_logits else None
        self.scores: tuple[Tensor, ...] | None = () if returns and call.config.output_scores else None
        self.filters = Filters()
        self._processors, self._device = call.processors, call.input_ids.device
        self._copies_kept, self._has_callbacks = copies_kept, call.has_user_code
        self._stages: list[_Stage] = []
        self._warpers: list[_Stage] = []
        self._settings: list[object] | None = None
        self._shape = torch.Size()
        self._has_unknown = False

    @property
    def shows_logits(self) -> bool:
        """Whether the caller, or a processor that we do not know, gets to see them."""
        return self._has_unknown or self.logits is not None or self.scores is not None

    def receive(self, logits: Tensor) -> Tensor:
        """Brings logits to the prompt's device. They are copied to fp32, as in stock, only if anyone could tell."""
        if self._settings != self._read_settings():
            self._plan(logits.to(self._device))
            self._settings = snapshot(self._read_settings(), lambda x: SameView(x, self._version_of))
        if self.shows_logits or logits.device != self._device or logits.dtype not in FLOAT_TYPES:
            logits = logits.to(self._device, torch.float32, copy=True)
        if self.logits is not None:
            self.logits += (logits,)
        return logits

    def process(self, text: Tensor, scores: Tensor) -> Tensor:
        """Applies every processor but the filters."""
        return self._run(self._stages, text, scores)

    def finish(self, text: Tensor, scores: Tensor) -> Tensor:
        """Applies the filters, and keeps the scores if they are wanted."""
        scores = self._run(self._warpers, text, scores)
        if self.scores is not None:
            self.scores += (scores.clone() if self._copies_kept and self._has_unknown else scores,)
        return scores

    def is_ordinary(self, scores: Tensor) -> bool:
        """False if an unknown processor has changed the dtype, shape or device, which only stock's code follows."""
        expected = torch.float32, self._shape, self._device
        return not self._has_unknown or (scores.dtype, scores.shape, scores.device) == expected

    def _run(self, stages: list[_Stage], text: Tensor, scores: Tensor) -> Tensor:
        for stage in stages:
            if stage.ours is not None and self.is_ordinary(scores):
                scores = stage.ours(text, scores)
            else:
                scores = compat.call_unknown(self._processors, stage.stock, text, scores)
        return scores

    def _version_of(self, x: Tensor) -> object:
        """Inference mode counts no changes, so there a tensor that a callback could change is read anew each step."""
        if x.is_inference():
            return object() if self._has_callbacks else x.data_ptr()
        return x.data_ptr(), x._version

    def _read_settings(self) -> list[object]:
        """All that the plan rests on. A callback may change it between steps, as by setting a temperature."""
        members = compat.members(self._processors)
        known = [stage.stock for stage in self._stages + self._warpers if stage.ours is not None]
        return [*members, *map(vars, known)]

    def _plan(self, like: Tensor) -> None:
        members = compat.members(self._processors)
        descriptions = list(map(compat.describe, members))
        self._shape, self._has_unknown = like.shape, any(each is None for each in descriptions)
        if self._has_unknown and self.logits is not None:
            # One that works in place changes the returned logits, unless a processor before it has made a copy.
            descriptions = [None] * len(members)
        stages = [
            _Stage(stock, None if description is None else equivalent(description, stock, like))
            for stock, description in zip(members, descriptions, strict=True)
        ]
        self.filters, split = split_filters(descriptions)
        self._stages, self._warpers = stages[:split], stages[split:]
