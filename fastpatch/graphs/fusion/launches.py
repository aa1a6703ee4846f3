"""Puts operators off, so that several can share one launch.

An operator that can join the open launch returns its output unwritten, and any other but a view sends the launch off
first. A launch writes the outputs of all its steps, so it does not matter what else reads them later.
"""

import math
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from fastpatch.graphs.operands import storage_of, tensors_in, written_by
from fastpatch.ops.core.dispatch import PLAIN_TENSORS, Interceptor
from fastpatch.ops.linear import matvec
from fastpatch.ops.linear.matvec import Layer, Matvec

aten = torch.ops.aten
_READ_NO_DATA = {
    *(aten.view, aten._unsafe_view, aten.t, aten.transpose, aten.permute, aten.squeeze, aten.unsqueeze, aten.expand),
    *(aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.alias, aten.detach, aten.promote_types),
}
# Takes the Launches and the operator's arguments. Gives its result, or None if it must run by itself.
Rules = dict[Any, Callable[..., Any]]


def columns(x: Tensor, matrix: Tensor) -> range | None:
    """The columns of `matrix` that `x` is a view of. Its rows are a batch, or the tokens of a batch of one."""
    if storage_of(x) != storage_of(matrix) or x.dtype is not matrix.dtype or not x.dim():
        return None
    if len(x) == 1 and len(matrix) > 1 and x.dim() > 2:
        x = x[0]
    start, width = x.storage_offset() - matrix.storage_offset(), math.prod(x.shape[1:])
    is_dense = len(x) == len(matrix) and x[0].is_contiguous() and (len(x) == 1 or x.stride(0) == matrix.stride(0))
    return range(start, start + width) if is_dense and 0 <= start < start + width <= matrix.shape[1] else None


def is_all_of(x: Tensor, matrix: Tensor) -> bool:
    return columns(x, matrix) == range(matrix.shape[1])


def _overlap(a: Tensor, b: Tensor) -> bool:
    def end(x: Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return x.data_ptr() + (last + 1) * x.element_size()

    return a.data_ptr() < end(b) and b.data_ptr() < end(a)


def _part(layer: Layer, start: int, stop: int) -> Layer:
    bias = layer.bias if layer.bias is None else layer.bias[start:stop]
    return Layer(layer.weight[start:stop], bias, layer.out[:, start:stop])


def _carve(layers: list[Layer], views: Sequence[Tensor]) -> list[Layer] | None:
    """Layers that compute the same, of which the first have `views` as outputs. It cuts up merged projections."""
    found, rest = [], list(layers)
    for view in views:
        spans = ((layer, columns(view, layer.out)) for layer in rest)
        layer, span = next(((layer, span) for layer, span in spans if span), (None, None))
        if layer is None or span is None:
            return None
        rest.remove(layer)
        found.append(_part(layer, span.start, span.stop))
        rest += [_part(layer, *ends) for ends in ((0, span.start), (span.stop, len(layer.weight))) if ends[0] < ends[1]]
    return found + rest if len(found + rest) <= matvec.MOST_LAYERS else None


class Launches(Interceptor):
    def __init__(self, rules: Rules, weights: Collection[int], *, poisons: bool) -> None:
        super().__init__()
        self.open: Matvec | None = None
        # Unwritten contiguous copies, with their sources. Each is made only if something reads it.
        self.lazy_copies: weakref.WeakKeyDictionary[UntypedStorage, Tensor] = weakref.WeakKeyDictionary()
        self._rules, self._weights, self._poisons = rules, weights, poisons

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        if failure[0] is None:
            self.send()
            self._make_copies(lambda *_: True)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "overloadpacket", None) not in _READ_NO_DATA:
            operands = tensors_in((*args, *kwargs.values()))
            is_plain = all(type(x) in PLAIN_TENSORS and x.layout is torch.strided for x in operands)
            if self.lazy_copies:
                self._copy_before(func, args, kwargs, operands if is_plain else None)
            rule = self._rules.get(func) if is_plain and kwargs.keys() <= {"memory_format"} else None
            if rule and (result := rule(self, *args, **kwargs)) is not None:
                return result
            self.send()
        return func(*args, **kwargs)

    def _copy_before(self, func: Any, args: Any, kwargs: dict[str, Any], operands: list[Tensor] | None) -> None:
        """Makes the lazy copies that an operator may read, or whose source it may change."""
        if operands is None:
            return self._make_copies(lambda *_: True)
        read = set(map(storage_of, operands))
        written = written_by(func, args, kwargs) if hasattr(func, "_schema") else operands
        return self._make_copies(lambda copy, source: copy._cdata in read or any(_overlap(source, x) for x in written))

    def _make_copies(self, is_due: Callable[[UntypedStorage, Tensor], bool]) -> None:
        for storage, source in list(self.lazy_copies.items()):
            if is_due(storage, source):
                self.send()
                source.new_empty(0).set_(storage).view(source.shape).copy_(self.lazy_copies.pop(storage))

    def send(self) -> None:
        launch, self.open = self.open, None
        if launch:
            launch.run()

    def is_weight(self, x: Tensor) -> bool:
        return storage_of(x) in self._weights

    def unwritten(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        return like.new_full(shape, math.nan) if self._poisons else like.new_empty(shape)

    def add_epilogue(self, epilogue: int, views: Sequence[Tensor], operands: Sequence[Tensor], **settings: Any) -> Any:
        """`views` are outputs of the open launch, and `operands` must be there already. Gives the results, or None."""
        launch = self.open
        if not launch or launch.epilogue or not matvec.takes(launch.x, *operands):
            return None
        unwritten = [layer.out for layer in launch.layers] + ([launch.norm.out] if launch.norm else [])
        layers = _carve(launch.layers, views)
        if not layers or not set(map(storage_of, unwritten)).isdisjoint(map(storage_of, operands)):
            return None
        if epilogue == matvec.GATE and len(layers) > 2:
            return None
        if any(len(layer.weight) % settings.get("head_size", 1) for layer in layers):
            return None
        results = [self.unwritten(view, view.shape) for view in (views[:1] if epilogue == matvec.GATE else views)]
        for layer, result in zip(layers, results, strict=False):
            layer.result = result.view(layer.out.shape)
        self.open = Matvec(launch.x, launch.norm, layers, epilogue, **settings)
        return results[0] if len(results) == 1 else tuple(results)
