"""Picks tensors and settings out of an operator's arguments."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

aten = torch.ops.aten
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_MOST_ON_HOST = 2**19  # values of one tensor
_BY_ONE_INDEX = {"index_select", "gather", "index_copy", "index_add", "index_fill", "scatter", "scatter_add"}
_LOOKUPS = _BY_ONE_INDEX | {"embedding", "index", "index_put", "index_put_impl"}


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among `values`, and in their lists and tuples."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def needs_gradient(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in values)


def distinct(tensors: list[Tensor]) -> list[Tensor]:
    """Each object once, in order."""
    return list(dict(zip(map(id, tensors), tensors, strict=True)).values())


def plain_parts(x: Tensor) -> list[Tensor]:
    """The tensors that hold the memory of `x`, which may be quantised."""
    if hasattr(x, "__tensor_flatten__"):
        return [part for name in x.__tensor_flatten__()[0] for part in plain_parts(getattr(x, name))]
    return [x] if x.layout is torch.strided else []


def on_host_if_small(*tensors: Tensor) -> list[Tensor]:
    """For a check's arithmetic. On a GPU, the first use of each of torch's kernels takes 10 to 100 ms to load it."""
    return [x.cpu() for x in tensors] if max(x.numel() for x in tensors) <= _MOST_ON_HOST else list(tensors)


def storage_of(x: Tensor) -> int:
    """Equal for tensors that share their memory."""
    return x.untyped_storage()._cdata


def byte_span(x: Tensor) -> range:
    """The bytes of its storage that lie from the first element of `x` to its last."""
    start, strides = int(x.storage_offset()), x.stride()
    count = sum(map(operator.mul, x.shape, strides)) - sum(strides) + 1 if x.numel() else 0
    return range(start * x.itemsize, (start + count) * x.itemsize)


def view_in(storage: UntypedStorage, like: Tensor) -> Tensor:
    """The view of this storage that `like` is of its own."""
    with torch._C._DisableTorchDispatch():
        return like.new_empty(0).set_(storage, like.storage_offset(), like.shape, like.stride())  # type: ignore[arg-type]


def unowned(x: Tensor) -> Tensor:
    """An alias of a tensor that does not keep its memory alive. Something else must, for as long as it is read."""
    owner = x.untyped_storage()
    storage: Any = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), x.device, owner.nbytes())
    return view_in(storage, x)


def argument(func: Any, args: Any, kwargs: dict[str, Any], name: str, missing: Any) -> Any:
    """One argument of a torch operator, or `missing` if it has none of that name."""
    for index, parameter in enumerate(func._schema.arguments):
        if parameter.name == name:
            return args[index] if index < len(args) else kwargs.get(name, parameter.default_value)
    return missing


def device_of(args: Any, kwargs: dict[str, Any]) -> torch.device:
    """Where one of torch's operators runs."""
    return kwargs.get("device") or next((x.device for x in tensors_in(args)), torch.device("cpu"))


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that an operator, torch's or ours, changes in place."""
    names = _written_arguments(func) if hasattr(func, "_schema") else []
    return tensors_in(argument(func, args, kwargs, name, None) for name in names) if names else []


@functools.cache
def _written_arguments(func: Any) -> list[str]:
    return [x.name for x in func._schema.arguments if x.alias_info and x.alias_info.is_write]


@functools.cache
def _family(func: Any) -> str:
    return getattr(getattr(func, "overloadpacket", None), "__name__", "").strip("_")


def is_lookup(func: Any) -> bool:
    return _family(func) in _LOOKUPS


def looked_up(func: Any, args: Any) -> list[tuple[int, Tensor]]:
    """The axes of an operator's first argument that it indexes, each with its integer index."""
    if (name := _family(func)) not in _LOOKUPS:
        return []
    if name == "embedding":
        return [(0, args[1])]
    if name in _BY_ONE_INDEX:
        return [(args[1], args[2])]
    return [(axis, index) for axis, index in enumerate(args[1]) if index is not None and index.dtype is not torch.bool]
