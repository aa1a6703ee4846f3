"""Runs a module's own forward on made-up data, leaving the module, its hooks and the RNG alone.

A probe compares numbers and also lists the operators that ran. Random inputs expose any other formula built from smooth
operators, and the list exposes what they would not: a clamp, a dropout, a detach, a branch on a value.
"""

import contextlib
import inspect
import traceback
import warnings
from collections.abc import Callable, Iterator, Set
from typing import Any

import torch
from torch import Tensor, nn

from fastpatch.graphs.failures import summary
from fastpatch.guards.origins import is_plumbing
from fastpatch.guards.trace import Trace
from fastpatch.ops.core.dispatch import EagerDispatchMode
from fastpatch.patching.probing.draws import PrivateDraws
from fastpatch.patching.probing.stand_in import EFFECT, remembering_effects, state_of
from fastpatch.patching.probing.verdict import Unrecognised
from fastpatch.patching.swap import stock_class

MOVES = frozenset(
    {"_to_copy", "_unsafe_view", "alias", "cat", "clone", "expand", "flatten", "permute", "reshape", "select", "slice"}
    | {"split", "split_with_sizes", "squeeze", "stack", "t", "transpose", "unbind", "unsqueeze", "view"}
)
ARITHMETIC = MOVES | {"add", "sub", "rsub", "mul", "div", "neg"}
_SIZE_READERS = ("shape", "size", "numel", "nelement", "len", "stride", "nbytes")
_RELAYS = (".overlay", ".probing.probe", ".probing.twin", ".probing.draws")
_TO_THE_END = 2**62  # an open slice ends beyond this


@contextlib.contextmanager
def sandbox() -> Iterator[None]:
    """Plain, seeded CPU execution, whatever modes the caller is in."""
    with (
        PrivateDraws(),
        remembering_effects(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu") if torch.get_default_device().type != "cpu" else contextlib.nullcontext(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


class OpLog(EagerDispatchMode):
    """Notes which operators run, and the constants that they get."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()
        self.constants: set[float] = set()
        self.steps: list[tuple[object, ...]] = []  # each operator's name, and the numbers among its arguments

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        self.names.add("a slice past the probe's length" if name == "slice" and _overshoots(*args) else name)
        self.steps.append((name, *(x for x in (*args, *(kwargs or {}).values()) if isinstance(x, int | float))))
        self.constants.update(value for value in args if isinstance(value, float))
        return func(*args, **(kwargs or {}))

    def require_only(self, allowed: Set[str]) -> None:
        if extra := sorted(self.names - allowed):
            raise Unrecognised(f"its forward also uses {', '.join(extra[:4])}")


def _overshoots(x: Tensor, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> bool:
    """Whether a slice has a bound that only a longer input would feel."""
    return any(x.shape[axis] < abs(bound or 0) < _TO_THE_END for bound in (start, end))


class ProbeFailed(Unrecognised):
    """The stock forward raised."""


def run(twin: nn.Module, /, *args: Any, through: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """Calls forward, or `through`, directly, so that not even global hooks fire. Refuses side effects."""
    for part in twin.modules():
        if effect := vars(part).get(EFFECT):
            raise Unrecognised(effect)
    state = state_of(twin)
    inputs = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    versions = [tensor._version for tensor in inputs]
    with stock_may_fail():
        output = (through or type(twin).forward)(twin, *args, **kwargs)
    if state != state_of(twin):
        raise Unrecognised("its forward keeps state on the module")
    if versions != [tensor._version for tensor in inputs]:
        raise Unrecognised("its forward changes its input in place")
    return output


@contextlib.contextmanager
def stock_may_fail() -> Iterator[None]:
    """Turns what the model's code raises into ProbeFailed. What ours raises is a bug, and goes on up."""
    try:
        yield
    except Unrecognised:
        raise
    except Exception as error:
        if _is_ours(error):
            raise
        error.__traceback__ = None  # Its frames are in a reference cycle with it, and would keep the model.
        raise ProbeFailed(f"its forward does not run on the inputs of this kind ({summary(error)})") from error


def _is_ours(error: Exception) -> bool:
    """Goes by the innermost frame that is neither a library's nor one of ours that only passes a call on."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames[2:]):  # after stock_may_fail, and the function that called the model's code in it
        home = frame.f_globals.get("__name__", "")
        if home.startswith("fastpatch.") and not home.endswith(_RELAYS):
            # A patch's forward passes on what stock's raises, and an op's checks refuse what stock would.
            return not frame.f_code.co_name.lstrip("_").startswith(("forward", "check_"))
        if not is_plumbing(home):
            return False
    return False


def require_same_at_any_size(trace: Trace, call: Callable[[int, int], object]) -> None:
    """Refuses code whose steps or constants depend on the batch or the length.

    `call(batch, length)` must run it on the meta device, where any size is free.
    """
    if trace.names().isdisjoint(_SIZE_READERS):
        return
    logs = []
    for sizes in ((1, 1), (2**12 + 1, 2**24 + 1)):
        with OpLog() as log, trace, stock_may_fail():
            call(*sizes)
        logs.append([step for step in log.steps if step[0] not in MOVES - {"select", "slice"}])
    if logs[0] != logs[1]:
        raise Unrecognised("what it computes depends on the batch size or the length")


def agree(ours: Any, stock: Any, precision: torch.dtype = torch.float32) -> bool:
    """Whether two tensors match in every row, to a few roundings in the least precise dtype involved."""
    if not isinstance(stock, Tensor) or not isinstance(ours, Tensor) or ours.shape != stock.shape:
        return False
    tolerance = max(3 * max(torch.finfo(dtype).eps for dtype in (precision, ours.dtype, stock.dtype)), 1e-5)
    ours, stock = ours.double(), stock.double()
    return bool(((ours - stock).norm(dim=-1) <= tolerance * stock.norm(dim=-1)).all())


def parameters_of(module: nn.Module) -> list[inspect.Parameter]:
    """The stock forward's parameters, without self."""
    return list(inspect.signature(stock_class(module).forward).parameters.values())[1:]
