"""One call of a layer whose padding may be skipped. It runs on its real tokens if its trace and its mask allow that.

The tokens and their texts follow from the mask alone, in which a real token is one that sees itself. So a checkpoint's
second run finds them again, although its forward has ended by then.
"""

import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastpatch.compat import caches
from fastpatch.ops.attention.packed_tokens import PackedTokens
from fastpatch.ops.attention.texts import Texts, find_texts
from fastpatch.patching.padding.context import FORBIDDEN, Padding, PaddingNeeded, current
from fastpatch.patching.programs.attempts import Attempt, RandomState, saving_hooks
from fastpatch.patching.programs.call import LayerCall
from fastpatch.patching.programs.history import LayerHistory
from fastpatch.patching.programs.kind import NO_RESULT, LayerKind
from fastpatch.patching.programs.tracing import Subject

Packing = tuple[PackedTokens, Texts]


class _Reading(NamedTuple):
    padding: Padding | None
    view: Hashable  # of the mask's memory, with its version
    packing: Packing | None


_readings: "weakref.WeakKeyDictionary[torch.UntypedStorage, _Reading]" = weakref.WeakKeyDictionary()


def _read(mask: Tensor, padding: Padding | None) -> Packing | None:
    if padding is FORBIDDEN:
        return None
    real = mask.diagonal(0, 1, 2)
    if padding and not (real.all() if padding.real is None else torch.equal(real, padding.real.to(real.device))):
        return None
    tokens: PackedTokens | None
    if padding is None:
        tokens = PackedTokens(real)
    elif (tokens := padding.tokens.get(mask.device)) is None:
        tokens = padding.tokens[mask.device] = PackedTokens(real, padding.fill, padding.is_unwatched)
    texts = find_texts(mask, tokens) if tokens.count else None
    return texts and (tokens, texts)


def _packing_of(mask: Tensor, padding: Padding | None) -> Packing | None:
    """Only the first layer to get a mask reads it, and waits for the GPU."""
    view = mask.shape, mask.stride(), mask.storage_offset(), mask.is_inference() or mask._version
    known = _readings.get(storage := mask.untyped_storage())
    if known is None or known.view != view or padding not in (None, known.padding):
        known = _readings[storage] = _Reading(padding, view, _read(mask[:, 0], padding))
    return known.packing


class SkippingCall:
    """It runs and traces in the place of the layer's kind. Without `padding`, it is a checkpoint's second run."""

    def __init__(self, history: LayerHistory, padding: Padding | None) -> None:
        self._history, self._padding = history, padding
        self._kind: LayerKind | None = None
        self._packed: LayerCall | None = None
        self._sizes: tuple[int, ...] = ()  # its batch, its length and its real tokens
        self._has_run_packed = False

    @classmethod
    def of(cls, layer: nn.Module, history: LayerHistory, x: Tensor, *, is_repeat: bool) -> "SkippingCall | None":
        """`x` is the call's first argument."""
        if is_repeat:
            return cls(history, None) if history.packed_in_checkpoints else None
        if (padding := current.get() or FORBIDDEN) is FORBIDDEN:  # A second run must then find its mask noted as such.
            return cls(history, FORBIDDEN) if history.packed_in_checkpoints and saving_hooks() else None
        may_skip = padding.is_of(x) and not padding.is_withdrawn and layer._fastpatch_may_skip_padding
        return cls(history, padding) if may_skip else None

    def on(self, kind: LayerKind) -> "SkippingCall":
        self._kind = kind
        return self

    def _packed_call(self, call: LayerCall) -> LayerCall | None:
        assert self._kind
        history, mask_at = self._history, call.mask_at
        reason = "has no boolean mask, as with eager attention" if mask_at is None else self._kind.why_padded(call)
        if self._padding not in (None, FORBIDDEN):
            history.why_padded = reason
        if reason or mask_at is None:
            return None
        mask = call.given[mask_at]
        if not (packing := _packing_of(mask, self._padding)):
            return None
        self._sizes = *packing[0].shape, packing[0].count
        return call.packed(*packing) if self._padding or self._sizes in history.packed_in_checkpoints else None

    def run(self, call: LayerCall, held: list[Any], cache_index: int | None) -> Any:
        assert self._kind
        self._packed = self._packed_call(call)
        if self._packed and (result := self._kind.run(self._packed, held, cache_index)) is not NO_RESULT:
            self._has_run_packed = True
            return result
        return self._kind.run(call, held, cache_index)

    def run_and_trace(
        self, subject: Subject, call: LayerCall, is_unchanged: Callable[[], bool]
    ) -> tuple[Any, str | None]:
        """The trace is of the padded call. The caller then gets the packed result, as all later callers will."""
        assert self._kind
        if not (self._packed and self._padding):
            return self._kind.run_and_trace(subject, call, is_unchanged)
        if math.isnan(self._padding.fill) and self._padding.has_been_skipped:  # The trace's checks would fail on NaN.
            call.inputs[0].masked_fill_(self._packed.inputs[0].ranks[..., None] < 0, 0)
        draws = RandomState(call.device, may_draw=self._kind.may_draw)
        undo = caches.undoing(call.cache, subject.cache_index)
        with Attempt() as attempt:
            result, reason = self._kind.run_and_trace(subject, call, is_unchanged)
        self._history.why_padded = self._kind.why_padded(call)
        if reason or self._history.why_padded:
            attempt.commit()
            return result, reason
        del result, attempt
        undo()
        draws.restore()
        return self.run(call, subject.held, subject.cache_index), None

    def finish(self) -> None:
        """Raises PaddingNeeded if the layer has run on skipped padding that must not show."""
        history, padding = self._history, self._padding
        if padding is None or padding is FORBIDDEN:
            return
        if self._has_run_packed:
            history.packed, padding.has_been_skipped = history.packed + 1, True
            if saving_hooks():
                history.note_packed(self._sizes)
            return
        if self._kind is None:
            history.why_padded = history.reason
        if padding.must_not_show and padding.has_been_skipped:
            if history.why_padded:
                history.note_padding_needed(history.why_padded)
            raise PaddingNeeded
        padding.is_withdrawn = padding.must_not_show
