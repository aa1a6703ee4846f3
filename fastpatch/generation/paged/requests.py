"""The two ways in which a call takes part in shared steps."""

import queue
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from torch import Tensor

from fastpatch.compat import processors as compat
from fastpatch.generation.loops.call import Call
from fastpatch.generation.paged.picking import Processing, Text, processing_for
from fastpatch.generation.paged.rows import Row
from fastpatch.graphs.failures import NotReplayable
from fastpatch.ops.attention.pages import PageLayout


@dataclass(eq=False)
class Request:
    """A whole plain call of one row, which the scheduler runs from its prompt to its end while the caller sleeps."""

    text: Text  # the prompt, and then the tokens so far
    processing: Processing
    ends: frozenset[int]
    tokens_left: int
    is_streamed: bool = False
    adapter: str | None = None  # if its call names one
    row: Row | None = None  # None until its prompt has run, and again if it has had to give up its pages
    steps: int = 0  # in which it has had a row
    is_cancelled: bool = False
    is_done: bool = False
    _unsent: list[int] = field(default_factory=list)
    _news: "queue.SimpleQueue[list[int] | None]" = field(default_factory=queue.SimpleQueue)

    def add(self, token: int, burst: int) -> None:
        """Takes the next token, or -1 for a failed draw. A stream gets its first at once, then so many at a time."""
        self.text.append(token)
        self._unsent.append(token)
        self.tokens_left -= 1
        self.is_done = token < 0 or token in self.ends or self.tokens_left <= 0
        if self.is_done:
            self.release()
        elif self.is_streamed and (not self.steps or len(self._unsent) >= burst):
            self._send()

    def release(self) -> None:
        """Ends the scheduler's part. Unless the request is done, its caller goes on alone."""
        self.row = None
        self._send()
        self._news.put(None)

    def _send(self) -> None:
        self._news.put(self._unsent)
        self._unsent = []

    def bursts(self) -> Iterator[list[int]]:
        """For the caller. It waits for new tokens, until the request has been released."""
        return filter(None, iter(self._news.get, None))


def request_for(call: Call) -> Request | None:
    """It has no text yet. None unless `picking` knows its processors, and only end tokens and a length stop it."""
    criteria, descriptions = (
        compat.describe_criteria(call.criteria),
        map(compat.describe, compat.members(call.processors)),
    )
    processing = processing_for(list(descriptions), draws=bool(call.config.do_sample))
    if not processing or not criteria.are_all_known or criteria.timers or criteria.strings or not criteria.lengths:
        return None
    tokens_left = min(each.max_length for each in criteria.lengths) - call.input_ids.shape[1]
    return Request(Text("q"), processing, frozenset(criteria.ends), tokens_left, call.streamer is not None)


@dataclass(eq=False)
class Ride:
    """One step of any other call, which picks its tokens in its own thread. Its rows have room for them."""

    caller: object
    layout: PageLayout
    rows: list[Row]
    tokens: Tensor
    may_have_changed_model: bool
    logits: "Future[Tensor]" = field(default_factory=Future)


def send_back(requests: Iterable[Request], rides: Iterable[Ride]) -> None:
    """Has their calls go on alone from where they are."""
    for request in requests:
        request.release()
    for ride in (ride for ride in rides if not ride.logits.done()):
        ride.logits.set_exception(NotReplayable("its step could not be shared"))
