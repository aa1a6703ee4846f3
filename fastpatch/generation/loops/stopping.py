"""Which rows of a greedy or sampling call have stopped."""

import torch
from torch import Tensor

from fastpatch.compat import processors as compat
from fastpatch.generation.loops.call import Call
from fastpatch.generation.loops.transfer import upload


class Stopping:
    """Judges known criteria from the host's copy of the tokens, so that they never wait for the GPU."""

    def __init__(self, call: Call) -> None:
        self._stock, self._criteria = call.criteria, compat.describe_criteria(call.criteria)
        self._ends = frozenset(self._criteria.ends)
        self._pad = next(iter(compat.special_tokens(call.config, "pad")), None) if self._criteria.pads else None
        self.has_stopped = [False] * len(call.input_ids)
        self._padded_rows: Tensor | None = None
        self._host_text = call.input_ids.cpu() if self._criteria.strings or self._criteria.timers else None

    @property
    def is_done(self) -> bool:
        return all(self.has_stopped)

    @property
    def hides_stopped_rows(self) -> bool:
        """Whether a row that has stopped gets the pad token, whatever its scores are."""
        return self._pad is not None

    def allows_running_ahead(self, length: int) -> bool:
        """Whether a step on a text of this length may be queued before the criteria have seen that text."""
        return self._criteria.are_all_known and not compat.is_too_long(self._criteria, length)

    def pad(self, tokens: Tensor) -> Tensor:
        """Puts the pad token in the rows that have stopped."""
        if self._pad is None or self._padded_rows is None:
            return tokens
        return tokens.masked_fill(self._padded_rows, self._pad)

    def pad_on_host(self, tokens: list[int]) -> list[int]:
        if self._pad is None:
            return tokens
        return [self._pad if stopped else token for token, stopped in zip(tokens, self.has_stopped, strict=True)]

    def skip(self, tokens: list[int]) -> None:
        """Takes tokens of a single row that are not judged, as they came in one step with the next."""
        if self._host_text is not None and tokens:
            self._host_text = torch.cat([self._host_text, torch.tensor([tokens], device="cpu")], 1)

    def update(self, text: Tensor, tokens: list[int], scores: tuple[Tensor, ...] | None) -> bool:
        """Takes the text, and the host's copy of its last column. Returns whether another row has stopped."""
        stops = self._judge(text, tokens) if self._criteria.are_all_known else self._stock(text, scores).tolist()
        has_stopped = [before or bool(now) for before, now in zip(self.has_stopped, stops, strict=True)]
        if has_stopped == self.has_stopped:
            return False
        self.has_stopped = has_stopped
        if not self.is_done:
            self._padded_rows = upload(has_stopped, torch.bool, text.device)[:, None]
        return True

    def _judge(self, text: Tensor, tokens: list[int]) -> list[bool]:
        compat.warn_of_length(self._criteria, text)
        is_too_long = compat.is_too_long(self._criteria, text.shape[1])
        stops = [is_too_long or token in self._ends for token in tokens]
        if self._host_text is not None:
            self._host_text = torch.cat([self._host_text, torch.tensor(tokens, device="cpu")[:, None]], 1)
            for criterion in self._criteria.timers + self._criteria.strings:
                stops = [a or b for a, b in zip(stops, criterion(self._host_text, None).tolist(), strict=True)]
        return stops
