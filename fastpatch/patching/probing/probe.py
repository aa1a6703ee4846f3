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

from fastpatch.compat import kernels
from fastpatch.patching.hooks import TWIN
from fastpatch.patching.probing.verdict import Unrecognised, own_state
from fastpatch.patching.swap import stock_class

MOVES = frozenset(
    {"_to_copy", "_unsafe_view", "alias", "cat", "clone", "expand", "flatten", "permute", "reshape", "select", "slice"}
    | {"split", "split_with_sizes", "squeeze", "stack", "t", "transpose", "unbind", "unsqueeze", "view"}
)
_CONTAINERS = (list, dict, set)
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

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch._dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(func.overloadpacket.__name__)
        self.constants.update(value for value in args if isinstance(value, float))
        return func(*args, **(kwargs or {}))

    def refuse_changes_in_place(self) -> None:
        """A deferred step might read its operands after the change."""
        if changes := sorted(name for name in self.names if name.endswith("_")):
            raise Unrecognised(f"its forward works in place ({changes[0]})")

    def require_only(self, allowed: Set[str]) -> None:
        if extra := sorted(self.names - allowed):
            raise Unrecognised(f"its forward also uses {', '.join(extra[:4])}")


def stand_in(module: nn.Module, dtype: torch.dtype = torch.float32, training: bool = False) -> Any:
    """A stock twin with the module's settings, random CPU tensors, and no hooks or children."""
    twin = object.__new__(stock_class(module))
    nn.Module.__init__(twin)
    for name, value in own_state(module).items():
        bound_here = getattr(value, "__self__", None) is module
        value = value.__func__.__get__(twin) if bound_here else value
        vars(twin)[name] = value.copy() if type(value) in _CONTAINERS else value
    vars(twin).update({TWIN: True, **kernels.stock_functions(module)}, training=training, gradient_checkpointing=False)
    for mine, theirs in ((twin._parameters, module._parameters), (twin._buffers, module._buffers)):
        for name, tensor in theirs.items():
            mine[name] = None if tensor is None else noise(*tensor.shape, dtype=dtype)
    return twin


def _state(twin: nn.Module) -> dict[str, Any]:
    return {name: (id(value), type(value) in _CONTAINERS and len(value)) for name, value in vars(twin).items()}


def run(twin: nn.Module, /, *args: Any, through: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """Calls forward, or `through`, directly, so that not even global hooks fire. Refuses side effects."""
    state = _state(twin)
    inputs = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    versions = [tensor._version for tensor in inputs]
    try:
        output = (through or type(twin).forward)(twin, *args, **kwargs)
    except Unrecognised:
        raise
    except Exception as error:
        raise ProbeFailed(f"its forward does not run on the inputs of this kind ({type(error).__name__})") from error
    if state != _state(twin):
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
    return list(inspect.signature(stock_class(module).forward).parameters.values())[1:]
