"""Why something is not replayed, and whether to try again."""

import contextlib
import itertools
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType

import torch

_OURS, _TORCH = (str(folder) + os.sep for folder in (Path(__file__).parents[1], Path(torch.__file__).parent))
_CAPTURE = str(Path(__file__).with_name("capture.py"))
_RELAYS = ("__torch_dispatch__", "__torch_function__", "_relay")  # they only pass on another's call


class NotReplayable(Exception):
    """A lasting failure: this cannot be replayed until the model changes. The message is the report's reason."""


class NotNow(NotReplayable):
    """A passing failure, worth another try later."""

    first_wait = 4  # attempts that are turned down before that


def _is_library(frame: FrameType) -> bool:
    code = frame.f_code
    return code.co_filename.startswith(_TORCH) or code.co_name in _RELAYS or code.co_filename.startswith("<")


def _place(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The file and line of the first frame that is neither torch's nor ours."""
    for frame, line in frames:
        if not (_is_library(frame) or frame.f_code.co_filename.startswith(_OURS)):
            return f"{Path(frame.f_code.co_filename).name}:{line}"
    return "an unknown line"


def calling_line() -> str:
    """Where in the model's code the running operator was called. The code that started the recording does not count."""
    frames = traceback.walk_stack(sys._getframe(1))
    return _place(itertools.takewhile(lambda pair: pair[0].f_code.co_filename != _CAPTURE, frames))


def summary(error: BaseException) -> str:
    """The type and first line of an exception."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:120]}"


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turns any exception into a failure with a reason. With FASTPATCH_DEBUG=1, a fault of our own code is raised."""
    try:
        yield
    except NotReplayable:
        raise
    except torch.OutOfMemoryError:
        raise NotNow("there was no memory for a graph") from None
    except Exception as error:
        frames = list(traceback.walk_tb(error.__traceback__))[::-1]
        culprit = next(frame for frame, _ in frames if not _is_library(frame))
        if not culprit.f_code.co_filename.startswith(_OURS):
            raise NotReplayable(f"it fails on static inputs at {_place(frames)} ({summary(error)})") from None
        if os.environ.get("FASTPATCH_DEBUG") == "1":
            raise
        raise NotReplayable(f"a fault in fastpatch ({summary(error)}); FASTPATCH_DEBUG=1 raises it") from None
