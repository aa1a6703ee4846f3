"""The host's side of beam search: the finished hypotheses, and whether better ones can still come."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastpatch.compat import processors as compat
from fastpatch.ops.sampling.beams import UNREACHABLE


class Candidates(NamedTuple):
    """One prompt's part of the summary that `advance_beams` gives."""

    scores: list[float]
    beams: list[float]
    tokens: list[float]
    stops: list[float]
    kept: list[float]


@dataclass(frozen=True)
class _Hypothesis:
    score: float
    length: int  # in new tokens
    place: int  # among the candidates of its last step


class _Search:
    """The search for one prompt."""

    def __init__(self, config: Any, room: int) -> None:
        self._config, self._room = config, room
        self._steps: list[Candidates] = []
        self.finished: list[_Hypothesis] = []  # best first
        self.can_improve = True

    @property
    def stops_early(self) -> bool:
        return self._config.early_stopping is True and len(self.finished) == self._config.num_beams

    def add(self, candidates: Candidates, is_last: bool) -> None:
        if self.stops_early or not self.can_improve:
            return
        self._steps.append(candidates)
        width, length = self._config.num_beams, len(self._steps)
        # The other candidates are only there to refill the beams.
        for place in range(width):
            if is_last or candidates.stops[place]:
                score = self._normalize(candidates.scores[place], length)
                if score > self._score_to_beat():
                    self.finished.append(_Hypothesis(score, length, place))
                    self.finished.sort(key=lambda hypothesis: -hypothesis.score)
                    del self.finished[width:]

        leader = int(candidates.kept[0])
        best = candidates.scores[leader] + candidates.stops[leader] * UNREACHABLE
        gains_by_length = self._config.early_stopping == "never" and self._config.length_penalty > 0
        self.can_improve = self._normalize(best, self._room if gains_by_length else length) > self._score_to_beat()

    def trace(self, hypothesis: _Hypothesis) -> tuple[list[int], list[int]]:
        """Its tokens, and the beam that each one extended."""
        tokens, beams, place = [], [], hypothesis.place
        for step in reversed(range(hypothesis.length)):
            tokens.append(int(self._steps[step].tokens[place]))
            beams.append(int(self._steps[step].beams[place]))
            place = int(self._steps[step - 1].kept[beams[-1]])
        return tokens[::-1], beams[::-1]

    def _normalize(self, score: float, length: int) -> float:
        with np.errstate(all="ignore"):
            return float(np.float32(score) / np.float32(length**self._config.length_penalty))

    def _score_to_beat(self) -> float:
        return self.finished[-1].score if len(self.finished) == self._config.num_beams else UNREACHABLE


@dataclass(frozen=True)
class Winners:
    sequences: Tensor
    scores: Tensor
    beam_indices: Tensor


class Hypotheses:
    """The searches of all prompts. It keeps each step's candidates, and spells out only the winners, at the end."""

    def __init__(self, input_ids: Tensor, config: Any) -> None:
        self._input_ids, self._config = input_ids, config
        room = config.max_length - input_ids.shape[1]
        self._searches = [_Search(config, room) for _ in range(len(input_ids) // config.num_beams)]
        self.is_done = False

    def add(self, step: list[Candidates], is_last: bool) -> None:
        """With `is_last`, every candidate stops."""
        for search, candidates in zip(self._searches, step, strict=True):
            search.add(candidates, is_last)
        self.is_done = (
            is_last
            or all(all(candidates.stops) for candidates in step)
            or all(search.stops_early or not search.can_improve for search in self._searches)
        )

    def winners(self) -> Winners:
        """A prompt that has too few hypotheses, as when all its scores are -inf, gets empty ones."""
        width, count = self._config.num_beams, self._config.num_return_sequences
        scores, roots, texts, paths = [], [], [], []
        for prompt, search in enumerate(self._searches):
            for hypothesis in (search.finished + [_Hypothesis(UNREACHABLE, 0, 0)] * count)[:count]:
                tokens, beams = search.trace(hypothesis)
                rows = [prompt * width + beam for beam in beams]
                scores.append(hypothesis.score)
                roots.append(rows[0] if rows else prompt * width)
                texts.append(tokens)
                paths.append(rows)

        def table(rows: list[list[int]], filler: int, dtype: torch.dtype) -> Tensor:
            longest = max(map(len, rows))
            return self._input_ids.new_tensor([row + [filler] * (longest - len(row)) for row in rows], dtype=dtype)

        sequences = torch.cat([self._input_ids[roots], table(texts, self._filler(), torch.long)], 1)
        return Winners(sequences, sequences.new_tensor(scores, dtype=torch.float32), table(paths, -1, torch.int32))

    def _filler(self) -> int:
        """What transformers puts after a short hypothesis. It passes over a pad token of zero."""
        ends, pads = (compat.special_tokens(self._config, kind) for kind in ("eos", "pad"))
        return (pads[0] or ends[0]) if ends else -1
