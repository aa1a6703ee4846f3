"""The tensors of a layer's quantised linear layers, which its programs get on every call.

Describing those layers anew each time would cost the host more than a short prompt costs the GPU. So a description is
kept for as long as nothing has been written to the objects that it was read from. It keeps no tensor alive.
"""

import contextlib
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards, dict_version

from fastpatch.guards.snapshots import SCALARS
from fastpatch.ops.core.operands import distinct
from fastpatch.patching.packed_layer import packed_layer_of

_DEPTH = 3  # as from a layer to its weight, that weight's scales, and the scales of those
_MOST_MISSES = 4  # in a row, after which the layers are taken to be written on every call


def _reached(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """The value, and the tensors and other objects with attributes that it leads to."""
    yield value
    tables = [vars(value), *((value._parameters, value._buffers) if isinstance(value, nn.Module) else ())]
    for x in (x for table in tables if depth for x in table.values()):
        if hasattr(x, "__dict__") and hasattr(x, "__weakref__") and not (callable(x) or isinstance(x, SCALARS)):
            yield from _reached(x, depth - 1)


class _Shortcut:
    """Makes the same parts again from the layers' own tensors. Raises LookupError if a part is no plain view of one."""

    def __init__(self, leaves: list[nn.Module], parts: list[Tensor]) -> None:
        objects = [x for leaf in leaves for x in _reached(leaf)]
        tensors = distinct([x for x in objects if isinstance(x, Tensor)])
        by_id, by_address = {id(x): at for at, x in enumerate(tensors)}, {(x.data_ptr(), x.dtype): x for x in tensors}
        self._places = [by_id[id(x if id(x) in by_id else by_address[x.data_ptr(), x.dtype])] for x in parts]
        self._views = [(at, x.shape, x.stride()) for at, x in enumerate(parts) if id(x) not in by_id]
        self._tensors = list(map(weakref.ref, tensors))
        self._objects = [weakref.ref(x) for x in objects if not isinstance(x, Tensor) or vars(x)]
        self._classes: set[Any] = {cls for leaf in leaves for cls in type(leaf).__mro__ if "forward" in vars(cls)}
        self._signs = self._signs_now(leaves, tensors)
        self._check = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    def _signs_now(self, leaves: list[nn.Module], tensors: list[Any]) -> list[Any]:
        tables = [x().__dict__ for x in self._objects] + [x._parameters for x in leaves] + [x._buffers for x in leaves]
        return [*map(dict_version, tables), *map(Tensor.data_ptr, tensors), *(cls.forward for cls in self._classes)]

    def parts(self, leaves: list[nn.Module]) -> list[Tensor] | None:
        """None if anything may have changed."""
        tensors: list[Any] = [x() for x in self._tensors]
        try:
            if self._signs_now(leaves, tensors) != self._signs or not self._check(*tensors):
                return None
        except (AttributeError, TypeError):  # something is gone
            return None
        found = [tensors[at] for at in self._places]
        for at, shape, strides in self._views:
            found[at] = found[at].data.as_strided(shape, strides)
        return found


def _described(leaves: list[nn.Module]) -> tuple[list[Tensor], list[Hashable]]:
    layers = list(map(packed_layer_of, leaves))
    parts = [x for layer in layers if layer for x in layer.tensors()]
    ids = list(map(id, parts))
    return parts, [*(layer and layer.outline() for layer in layers), *map(ids.index, ids)]


class PackedParts:
    """`leaves` are the modules that a trace does not look into, of which only the packed layers have parts."""

    def __init__(self, leaves: list[nn.Module]) -> None:
        self.facts = _described(leaves)[1]  # all that a program builds in about them, ties included
        self._shortcut: _Shortcut | None = None
        self._misses = 0

    def now(self, leaves: list[Any]) -> list[Tensor] | None:
        """None if the facts have changed."""
        if self._shortcut and (parts := self._shortcut.parts(leaves)) is not None:
            self._misses = 0
            return parts
        parts, facts = _described(leaves)
        if facts != self.facts:
            return None
        self._misses += 1
        self._shortcut = None
        if parts and self._misses <= _MOST_MISSES:
            with contextlib.suppress(LookupError, RuntimeError):
                self._shortcut = _Shortcut(leaves, parts)
        return parts
