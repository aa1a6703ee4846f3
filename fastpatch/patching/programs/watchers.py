"""Whether a layer may run as a program while something watches its operators or its Python."""

import contextlib
import enum
from collections.abc import Iterator
from contextvars import ContextVar

from torch import overrides
from torch._C import _len_torch_dispatch_stack, _len_torch_function_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes


class ProgramUse(enum.Enum):
    UNWATCHED = enum.auto()  # They run unless something watches, which is the default.
    WATCHED = enum.auto()  # The watchers are a graph's, which must hold the launches of an eager call.
    ANYWHERE = enum.auto()  # They are wanted for their own sake, even on a device where they gain nothing.
    OFF = enum.auto()  # The call is the reference for something else.


setting = ContextVar("fastpatch_programs", default=ProgramUse.UNWATCHED)


@contextlib.contextmanager
def programs(value: ProgramUse) -> Iterator[None]:
    token = setting.set(value)
    try:
        yield
    finally:
        setting.reset(token)


def is_under_a_mode() -> bool:
    """Whether a mode of torch's must see each operator. The one that sets the default device has no such need."""
    function_modes = overrides._get_current_function_mode_stack() if _len_torch_function_stack() else ()
    return bool(_len_torch_dispatch_stack()) or any(type(mode) is not DeviceContext for mode in function_modes)


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """For guards and traces, which are no part of the call that torch's modes are watching."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        while _len_torch_function_stack():
            stack.enter_context(overrides._pop_mode_temporarily())
        yield
