"""What a forward tells its layers about padding that they may skip, and when that is worth it."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fastpatch.graphs import recording
from fastpatch.ops.attention.packed_tokens import PackedTokens
from fastpatch.ops.core.dispatch import is_transformed

# Of skipped positions times the square of the width. Less saves the GPU no more time than packing takes the host.
LEAST_WORK = 2**33
# Packing moves each token twice in each layer. That costs as much as this many features of the layer's own work.
_FEATURES_FOR_MOVING, _LEAST_SHARE = 64, 1 / 16


@dataclass(eq=False)
class Padding:
    shape: tuple[int, ...]  # the batch and the length
    real: Tensor | None = None  # true for real tokens; None if all are, as in texts that come packed
    is_unwatched: Callable[[], bool] = lambda: True  # whether only the libraries' code runs between the layers
    # The caller has not asked for this, so no result may change. A layer then skips only if all the others do.
    must_not_show: bool = False
    fill: float = 0.0  # of the skipped positions
    has_been_skipped: bool = False
    is_withdrawn: bool = False  # A layer has run on it, and so the later ones must too.
    tokens: dict[torch.device, PackedTokens] = field(default_factory=dict)  # which the layers of all masks share

    def is_of(self, states: Tensor) -> bool:
        """Whether these are [batch, length, width] for its positions. Rows that come packed may share those."""
        has_its_rows = self.real is None or states.shape[:1] == self.shape[:1]
        return states.dim() == 3 and states.shape[1:2] == self.shape[1:] and has_its_rows


class PaddingNeeded(Exception):
    """Padding that must not show has been skipped, and a later layer needs it."""


FORBIDDEN = Padding(())  # for a forward in which no model may skip any
current: ContextVar[Padding | None] = ContextVar("fastpatch_padding", default=None)


@contextlib.contextmanager
def skipping(padding: Padding) -> Iterator[None]:
    token = current.set(padding)
    try:
        yield
    finally:
        current.reset(token)


def _width_of(model: nn.Module) -> int:
    config = vars(model).get("config")
    width = getattr(getattr(config, "text_config", config), "hidden_size", 0)
    return width if type(width) is int else 0


def is_large(model: nn.Module, tokens: object) -> bool:
    """Whether this tensor, with a value for each token, is of a call that could have enough padding."""
    if type(tokens) is not Tensor or tokens.dim() < 2 or tokens.shape[-1] < 2:
        return False
    return tokens.numel() * _width_of(model) ** 2 >= LEAST_WORK


def can_read(x: Tensor) -> bool:
    """Whether the host may read this tensor now, and layers on its device could run as programs."""
    if x.device.type not in recording.DEVICE_TYPES or torch._C._len_torch_dispatch_stack() or is_transformed():
        return False
    return not torch.cuda.is_current_stream_capturing()


def has_enough_padding(model: nn.Module, mask: Tensor, real_tokens: int, host_cost: float = 1) -> bool:
    """`host_cost` is that of packing this call, as a multiple of a plain forward's."""
    skipped, width = mask.numel() - real_tokens, _width_of(model)
    least_share = _LEAST_SHARE + _FEATURES_FOR_MOVING / max(width, 4 * _FEATURES_FOR_MOVING)
    return real_tokens > 0 and skipped >= least_share * mask.numel() and skipped * width**2 >= host_cost * LEAST_WORK
