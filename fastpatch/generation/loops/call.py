"""What a decoding loop is given, and what it returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList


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

    @property
    def can_run_ahead(self) -> bool:
        """Whether the next step may be queued before it is known to be wanted."""

    def prefill(self, input_ids: Tensor) -> Tensor: ...

    def prepare_step(self, text: Tensor) -> None:
        """Does the host's work for the first step while the GPU runs the prompt, so that it too may run ahead.

        Not for beams: only a first `reorder` of the whole stock cache makes sure that a prompt's rows are alike.
        """

    def step(self, text: Tensor) -> Tensor:
        """`text` is [rows, length], and ends in the newest token."""

    def reorder(self, rows: Tensor) -> None:
        """Makes each row of the cache a copy of the row that `rows` names, which has the same prompt."""

    def discard(self) -> None:
        """Forgets the last step, which ran ahead."""
