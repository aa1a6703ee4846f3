"""Runs a module's own forward on made-up data, leaving the module, its hooks and the RNG alone.

A probe compares numbers and also lists the operators that ran. Random inputs expose any other formula built from smooth
operators, and the list exposes what they would not: a clamp, a dropout, a detach, a branch on a value.
"""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Set
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from fastpatch.patching.swap import unswapped_class
from fastpatch.patching.verdict import Unrecognised, own_state

MOVES = frozenset(
    "_to_copy _unsafe_view alias cat clone expand flatten permute reshape select slice split split_with_sizes squeeze "
    "stack t transpose unbind unsqueeze view".split()  # noqa: SIM905
)
ARITHMETIC = MOVES | {"add", "sub", "rsub", "mul", "div", "neg"}


@contextlib.contextmanager
def sandbox() -> Iterator[None]:
    """Plain, seeded CPU execution, whatever modes the caller is in."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu") if torch.get_default_device().type != "cpu" else contextlib.nullcontext(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def noise(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=torch.float32).to(dtype)


class OpLog(TorchDispatchMode):
    """Notes which operators run, and the float constants that they get."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()
        self.constants: set[float] = set()
        self.listening = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch._dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.listening:
            self.names.add(func.overloadpacket.__name__)
            self.constants.update(value for value in args if isinstance(value, float))
        return func(*args, **(kwargs or {}))

    def wrap(self, function: Callable[..., Any], listening: bool = False) -> Callable[..., Any]:
        """`function`, with its operators left out of the log (or put in)."""

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            before, self.listening = self.listening, listening
            try:
                return function(*args, **kwargs)
            finally:
                self.listening = before

        return wrapped

    def require_only(self, allowed: Set[str]) -> None:
        if extra := sorted(self.names - allowed):
            raise Unrecognised(f"its forward also uses {', '.join(extra[:4])}")


def stand_in(module: nn.Module, dtype: torch.dtype = torch.float32, training: bool = False) -> Any:
    """A stock twin with the module's settings, random CPU tensors, and no hooks or children."""
    twin = object.__new__(unswapped_class(type(module)))
    nn.Module.__init__(twin)
    for name, value in own_state(module).items():
        bound_here = getattr(value, "__self__", None) is module
        vars(twin)[name] = value.__func__.__get__(twin) if bound_here else value
    twin.training = training
    for mine, theirs in ((twin._parameters, module._parameters), (twin._buffers, module._buffers)):
        for name, tensor in theirs.items():
            mine[name] = None if tensor is None else noise(*tensor.shape, dtype=dtype)
    return twin


def run(twin: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Calls forward directly, so that not even global hooks fire. Refuses a forward with side effects."""
    state = {name: id(value) for name, value in vars(twin).items()}
    inputs = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    versions = [tensor._version for tensor in inputs]
    try:
        output = twin.forward(*args, **kwargs)
    except Unrecognised:
        raise
    except Exception as error:
        raise ProbeFailed(f"its forward does not run on the inputs of this kind ({type(error).__name__})") from error
    if state != {name: id(value) for name, value in vars(twin).items()}:
        raise Unrecognised("its forward keeps state on the module")
    if versions != [tensor._version for tensor in inputs]:
        raise Unrecognised("its forward changes its input in place")
    return output


class ProbeFailed(Unrecognised):
    """The forward raised."""


def agree(ours: Any, stock: Any, precision: torch.dtype = torch.float32) -> bool:
    """Whether two tensors match in every row, to a few roundings in the least precise dtype involved."""
    if not isinstance(stock, Tensor) or not isinstance(ours, Tensor) or ours.shape != stock.shape:
        return False
    tolerance = max(3 * max(torch.finfo(dtype).eps for dtype in (precision, ours.dtype, stock.dtype)), 1e-5)
    ours, stock = ours.double(), stock.double()
    return bool(((ours - stock).norm(dim=-1) <= tolerance * stock.norm(dim=-1)).all())


def parameters_of(module: nn.Module) -> list[inspect.Parameter]:
    """The stock forward's parameters, without self."""
    return list(inspect.signature(unswapped_class(type(module)).forward).parameters.values())[1:]
