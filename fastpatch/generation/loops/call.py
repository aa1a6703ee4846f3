"""What a decoding loop is given, and what it returns."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from types import MethodType
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from fastpatch.guards.origins import Origin, home_of, origin_of

if TYPE_CHECKING:
    from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList


def is_users(callback: object) -> bool:
    """Whether an object, or a function, is neither Python's nor a known library's."""
    is_wrapper = isinstance(callback, functools.partial | MethodType)
    return is_wrapper or origin_of(home_of(callback)) is Origin.USER


class Streamer(Protocol):
    def put(self, value: Tensor) -> None: ...

    def end(self) -> None: ...


@dataclass(frozen=True)
class Call:
    """One generate call, as transformers has prepared it. The streamer has had the prompt."""

    input_ids: Tensor
    processors: "LogitsProcessorList"
    criteria: "StoppingCriteriaList"
    config: "GenerationConfig"
    streamer: Streamer | None = None

    @functools.cached_property
    def has_user_code(self) -> bool:
        """Whether any code of the user's runs between two steps."""
        callbacks = [self.processors, *self.processors, self.criteria, *self.criteria, self.streamer]
        # A library's processor may call a function that it was given, as for prefix_allowed_tokens_fn.
        given = (x for each in self.processors for x in getattr(each, "__dict__", {}).values() if callable(x))
        return any(map(is_users, (*callbacks, *given)))


@dataclass(frozen=True)
class Result:
    """All but `sequences` are None unless the config asks for them."""

    sequences: Tensor
    scores: tuple[Tensor, ...] | None = None
    logits: tuple[Tensor, ...] | None = None
    sequences_scores: Tensor | None = None
    beam_indices: Tensor | None = None


class Decoder(Protocol):
    """The model and its cache. Logits are [rows, vocabulary] in the model's dtype, and last until the next step."""

    def prefill(self, input_ids: Tensor) -> Tensor: ...

    def prepare_step(self, text: Tensor) -> None:
        """Does the host's work for the first step while the GPU runs the prompt, so that it too may run ahead.

        Not for beams: only a first `reorder` of the whole stock cache makes sure that a prompt's rows are alike.
        """

    def step(self, text: Tensor) -> Tensor:
        """`text` is [rows, length], and ends in the newest token."""

    def reorder(self, rows: Tensor) -> None:
        """Makes each row of the cache a copy of the row that `rows` names, which has the same prompt."""

    def step_ahead(self, text: Tensor) -> Tensor | None:
        """Like `step`, but None if no step may be queued before it is known to be wanted.

        The step is forgotten when the call ends, unless `keep` follows.
        """

    def retire(self, has_stopped: Sequence[bool]) -> None:
        """Says that nobody will look at the logits of these rows again."""

    def is_step_outdated(self) -> bool:
        """Whether the streamer has changed the model, or used the cache, since the step that ran ahead."""

    def keep(self) -> None:
        """Says that the step which ran ahead is wanted."""

    def discard(self) -> None:
        """Forgets the step which ran ahead."""
