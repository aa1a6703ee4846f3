"""Why something is not replayed, and whether to try again."""

import itertools
import os
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType, TracebackType

import torch
from torch import nn

from fastpatch.compat import choices
from fastpatch.guards.origins import Origin, origin_of
from fastpatch.guards.trace import is_signal_handler

BEING_CHECKED = "its graph was being checked"
_OURS, _TORCH = (str(folder) + os.sep for folder in (Path(__file__).parents[1], Path(torch.__file__).parent))
_CAPTURE = str(Path(__file__).with_name("capture.py"))
_RELAYS = ("__torch_dispatch__", "__torch_function__", "_relay", "_run_at_once")  # they only pass on another's call

Frames = Iterable[tuple[FrameType, int]]  # each with its line, the innermost first


class NotReplayable(Exception):
    """A lasting failure: this cannot be replayed until the model changes. The message is the report's reason."""


class NotNow(NotReplayable):
    """A passing failure, worth another try later."""


class OwnCode(NotReplayable):
    """Some of the user's code must run as written. A part of the model without it may still replay."""


def _is_library(frame: FrameType) -> bool:
    code = frame.f_code
    return code.co_filename.startswith((_TORCH, "<")) or code.co_name in _RELAYS


def _in_the_model(frames: Frames) -> list[tuple[FrameType, int]]:
    """Without torch's frames and ours."""
    return [pair for pair in frames if not (_is_library(pair[0]) or pair[0].f_code.co_filename.startswith(_OURS))]


def _running_frames() -> Frames:
    """The code that started the recording does not count, nor does the caller, which would hold its own frame."""
    frames = traceback.walk_stack(sys._getframe(2))
    return list(itertools.takewhile(lambda pair: pair[0].f_code.co_filename != _CAPTURE, frames))


def _place(frame: FrameType, line: int) -> str:
    return f"{Path(frame.f_code.co_filename).name}:{line}"


def calling_line() -> str:
    """Where in the model's code the running operator was called."""
    return next(itertools.starmap(_place, _in_the_model(_running_frames())), "an unknown line")


def reason_for(action: str, frames: Frames | None = None) -> str:
    """Says who does something that no graph can hold: the user's own line, or else what the user chose to run."""
    frames = list(_running_frames() if frames is None else frames)
    for frame, line in _in_the_model(frames)[:1]:
        if origin_of(frame.f_globals.get("__name__")) is Origin.USER:
            return f"it {action} at {_place(frame, line)}"
    modules = [owner for frame, _ in frames if isinstance(owner := frame.f_locals.get("self"), nn.Module)]
    return choices.reason_for(action, modules) or f"{f'its {type(modules[0]).__name__}' if modules else 'it'} {action}"


def summary(error: BaseException) -> str:
    """The type and first line of an exception."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:120]}"


def is_interruption(error: BaseException) -> bool:
    """Whether an exception came from outside the running code, as a timeout's does, and so belongs to the caller."""
    # The first frame has caught it. Reading that one's variables would put the two in a cycle, with all its tensors.
    frames = (frame for frame, _ in itertools.islice(traceback.walk_tb(error.__traceback__), 1, None))
    return isinstance(error, TimeoutError) or any(map(is_signal_handler, frames))


class explained:
    """Turns an exception into a failure with a reason. With FASTPATCH_DEBUG=1, a fault of our own code is raised.

    A generator would put each failure in a reference cycle with the caller's frame, and so keep its tensors.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if not isinstance(error, Exception) or isinstance(error, NotReplayable):
            return
        if isinstance(error, torch.OutOfMemoryError):
            raise NotNow("there was no memory for a graph") from None
        if is_interruption(error):
            return
        frames = list(traceback.walk_tb(trace))[::-1]
        culprit = next((frame.f_code.co_filename for frame, _ in frames if not _is_library(frame)), _OURS)
        if not culprit.startswith(_OURS):
            raise NotReplayable(f"{reason_for('fails on static inputs', frames)} ({summary(error)})") from None
        if os.environ.get("FASTPATCH_DEBUG") != "1":
            raise NotReplayable(f"a fault in fastpatch ({summary(error)}); FASTPATCH_DEBUG=1 raises it") from None
