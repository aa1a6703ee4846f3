"""Lets one graph serve all values of a number, or of a small tensor on the host, as a timestep is.

The forward gets symbolic stand-ins for them. What it computes from those on the host is traced, up to where a value
goes to the device. There the graph reads a buffer, which that trace refills before each replay. A forward that needs
such a value for anything else, as for a shape, has it built into its graph, and so it stays in the key.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fastpatch.graphs.failures import NotNow
from fastpatch.passes.tree import Flat
from fastpatch.programs.symbolic.functions import GuardFailed, function_of
from fastpatch.programs.symbolic.sizes import NUMBERS
from fastpatch.programs.symbolic.tracer import Tracer, Untraceable

_CONSTRUCTORS = torch.tensor, torch.as_tensor, torch.scalar_tensor, torch.full, Tensor.new_tensor, Tensor.new_full
_ARITHMETIC = frozenset({"add", "sub", "mul", "__add__", "__radd__", "__sub__", "__rsub__", "__mul__", "__rmul__"})


class NeedsTheValue(NotNow):
    """The graph would be right for these very values alone."""

    def __init__(self) -> None:
        super().__init__("it needs a graph for each value of a number that it is given")


class HostInputs:
    """Those of one graph, which are at these `places` among the leaves of its calls."""

    def __init__(self, places: Sequence[int], device: torch.device) -> None:
        self._places, self._device = places, device
        self._buffers: list[Tensor] = []
        self._compute: Callable[..., Sequence[Tensor]] = lambda *_: ()

    def run(self, function: Callable[[list[Any]], Flat], leaves: list[Any]) -> Flat:
        """Calls the function with stand-ins among the leaves. The first call makes the buffers, outside any capture."""
        tracer = Tracer([leaves[at] for at in self._places if isinstance(leaves[at], Tensor)], [], lambda: None)
        numbers, uses = (
            [at for at in self._places if not isinstance(leaves[at], Tensor)],
            _Uses(tracer, self._device, self._buffers),
        )
        try:
            with uses:
                result = function(
                    [tracer.number(x, is_setting=False) if at in numbers else x for at, x in enumerate(leaves)]
                )
        finally:
            with contextlib.suppress(Untraceable):  # The tracer remembers.
                tracer.take_back_numbers()
        try:
            source = tracer.trace(lambda: uses.uploads)
        except Untraceable:
            raise NeedsTheValue from None
        if uses.needs_a_value or source.fixes_a_length or any(map(uses.follows, result.leaves)):
            raise NeedsTheValue
        self._compute = function_of(source, source.lines)
        return result

    def load(self, leaves: list[Any]) -> bool:
        """Fills the buffers. False if the forward would take another branch on these values."""
        values = sorted((leaves[at] for at in self._places), key=lambda x: not isinstance(x, Tensor))
        try:
            uploads = self._compute(*values)
        except (GuardFailed, ArithmeticError, RuntimeError):  # The eager call will raise what stock does.
            return False
        for buffer, value in zip(self._buffers, uploads, strict=True):
            buffer.copy_(value, non_blocking=not value.is_pinned())
        return True


class _Uses(TorchFunctionMode):
    """Sees each of torch's functions that is given a host input, or a value that was computed from one."""

    def __init__(self, tracer: Tracer, device: torch.device, buffers: list[Tensor]) -> None:
        super().__init__()
        self._tracer, self._device, self._buffers = tracer, device, buffers
        self.uploads: list[Tensor] = []
        self.needs_a_value = False

    def follows(self, value: Any) -> bool:
        return type(value) in NUMBERS or (isinstance(value, Tensor) and self._tracer.knows(value))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(self.follows, tree_leaves((args, kwargs)))):
            try:
                return self._traced(func, args, kwargs)
            except Untraceable:
                self.needs_a_value = True
                args, kwargs = tree_map_only(lambda x: type(x) in NUMBERS, lambda x: x.number, (args, kwargs))
        return func(*args, **kwargs)

    def _traced(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        on_device = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and not self.follows(x)]
        if func in _CONSTRUCTORS:
            if func in (Tensor.new_tensor, Tensor.new_full):
                like, *args = args
                func = torch.tensor if func is Tensor.new_tensor else torch.full
                kwargs = {"dtype": like.dtype, "device": like.device} | kwargs
            device = kwargs.get("device") or next(iter(filter(torch.is_tensor, args)), torch.empty(0)).device
            return self._moved(self._on_host(func, args, kwargs | {"device": "cpu"}), device)
        if func is Tensor.to and self.follows(args[0]):
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs)
            return self._moved(self._on_host(func, (args[0], dtype or args[0].dtype), {}), device or "cpu")
        if not on_device:
            return self._on_host(func, args, kwargs)
        if func.__name__ in _ARITHMETIC and len(args) == 2 and not kwargs and type(args[1]) in NUMBERS:
            return self._with_a_number(func, *args)
        raise Untraceable("needs the value")

    def _with_a_number(self, func: Any, x: Tensor, number: Any) -> Tensor:
        """torch computes this in fp32, or in fp64, and does not round the number to a half type."""
        if not x.is_floating_point():
            raise Untraceable("needs the value")
        wide = torch.promote_types(x.dtype, torch.float32)
        scalar = self._moved(self._on_host(torch.tensor, [number], {"dtype": wide, "device": "cpu"}), x.device)
        return func(x.to(wide), scalar).to(x.dtype)

    def _on_host(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with torch._C._DisableTorchDispatch():
            result = self._tracer.function(func, args, kwargs, "")
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, Tensor)]
        self.needs_a_value |= any(x._version or not x.is_cpu for x in tensors)  # A change in place has no line.
        return result

    def _moved(self, x: Tensor, device: Any) -> Tensor:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            if (device := torch.empty(0, device=device).device) != self._device:
                if device.type == "cpu":
                    return x
                raise Untraceable("uses a second device")
            if len(self.uploads) == len(self._buffers):
                self._buffers.append(x.to(device, copy=True))
        self.uploads.append(x)
        return self._buffers[len(self.uploads) - 1].clone()
