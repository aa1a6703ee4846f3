"""Fuses a recorded step's linear layers with their neighbours. Watching every op is slow, but a graph pays that once.

An op that can join the open launch returns its output unwritten, and any other but a view sends the launch off first.
A launch writes the outputs of all its steps, so it does not matter what else reads them later.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastpatch.ops.activation import activations
from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.attention.cache_write import cache_write
from fastpatch.ops.attention.rope import NO_NORM, rope_op
from fastpatch.ops.core.dispatch import PLAIN_TENSORS, Interceptor
from fastpatch.ops.linear import matvec
from fastpatch.ops.linear.matvec import Layer, Matvec, Norm
from fastpatch.ops.norm import norm_kernel

aten = torch.ops.aten
_READ_NO_DATA = {
    *(aten.view, aten._unsafe_view, aten.t, aten.transpose, aten.permute, aten.squeeze, aten.unsqueeze, aten.expand),
    *(aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.alias, aten.detach, aten.promote_types),
}


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _columns(x: Tensor, matrix: Tensor) -> range | None:
    """The columns of `matrix` that `x` is a view of, with its rows along the first axis."""
    if _storage(x) != _storage(matrix) or x.dtype is not matrix.dtype or not x.dim() or len(x) != len(matrix):
        return None
    start, width = x.storage_offset() - matrix.storage_offset(), math.prod(x.shape[1:])
    is_dense = x[0].is_contiguous() and (len(x) == 1 or x.stride(0) == matrix.stride(0))
    return range(start, start + width) if is_dense and 0 <= start < start + width <= matrix.shape[1] else None


def _is_all_of(x: Tensor, matrix: Tensor | None) -> bool:
    return matrix is not None and _columns(x, matrix) == range(matrix.shape[1])


def _part(layer: Layer, start: int, stop: int) -> Layer:
    return Layer(
        layer.weight[start:stop], layer.bias if layer.bias is None else layer.bias[start:stop], layer.out[:, start:stop]
    )


def _carve(layers: list[Layer], views: list[Tensor]) -> list[Layer] | None:
    """Layers that compute the same, of which the first have `views` as outputs. It cuts up merged projections."""
    found, rest = [], list(layers)
    for view in views:
        spans = ((layer, _columns(view, layer.out)) for layer in rest)
        layer, span = next(((layer, span) for layer, span in spans if span), (None, None))
        if layer is None or span is None:
            return None
        rest.remove(layer)
        found.append(_part(layer, span.start, span.stop))
        rest += [_part(layer, *ends) for ends in ((0, span.start), (span.stop, len(layer.weight))) if ends[0] < ends[1]]
    return found + rest if len(found + rest) <= matvec.MOST_LAYERS else None


class DecodeFusion(Interceptor):
    """Watches one run of a step. Each `_join_*` gives the op's result, or None if the op must run by itself.

    With `poisons`, an unwritten output holds NaN, which exposes a reader that bypasses torch's ops.
    """

    def __init__(self, model: nn.Module, poisons: bool) -> None:
        super().__init__()
        # A parameter, unlike a weight that the step has just computed, is safe to read early.
        self._parameters = set(map(_storage, model.parameters()))
        self._poisons = poisons
        self._open: Matvec | None = None

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        if failure[0] is None:
            self._send()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "overloadpacket", None) not in _READ_NO_DATA:
            join = _JOINS.get(func)
            is_usual = join and not kwargs and all(type(x) in PLAIN_TENSORS for x in args if isinstance(x, Tensor))
            if join and is_usual and (result := join(self, *args)) is not None:
                return result
            self._send()
        return func(*args, **(kwargs or {}))

    def _send(self) -> None:
        launch, self._open = self._open, None
        if launch:
            launch.run()

    def _unwritten(self, like: Tensor, shape: Any) -> Tensor:
        return like.new_full(shape, math.nan) if self._poisons else like.new_empty(shape)

    def _join_norm(self, x: Tensor, other: Any, weight: Any, bias: Any, dtype: torch.dtype, *settings: Any) -> Any:
        eps, offset, rounding, center, clamp, fusion, _ = settings
        is_rms = weight is not None and bias is None and not (center or clamp) and fusion == norm_kernel.ALONE
        if not (is_rms and dtype is x.dtype and matvec.takes(x, weight) and _storage(weight) in self._parameters):
            return None
        self._send()
        out, width = self._unwritten(x, x.shape), x.shape[-1]
        self._open = Matvec(x.view(-1, width), Norm(weight, out.view(-1, width), eps, offset, rounding))
        return out

    def _join_add_then_norm(self, x: Tensor, other: Tensor, weight: Any, bias: Any, *settings: Any) -> Any:
        if (total := self._join_add(x, other)) is None:
            return None
        arguments = total, None, weight, bias, *settings[:-2], norm_kernel.ALONE, 0
        return self.__torch_dispatch__(norm_kernel.norm, (), arguments), total

    def _join_linear(self, bias: Tensor | None, x: Tensor, transposed: Tensor) -> Any:
        weight = transposed.t()
        if not (
            x.is_floating_point()
            and x.dim() == weight.dim() == 2
            and x.shape[1] == weight.shape[1]
            and matvec.takes(x, weight, bias)
            and _storage(weight) in self._parameters
            and (bias is None or (bias.shape == weight.shape[:1] and _storage(bias) in self._parameters))
        ):
            return None
        launch = self._open
        has_room = launch and not launch.epilogue and len(launch.layers) < matvec.MOST_LAYERS
        if not (launch and has_room and _is_all_of(x, launch.norm.out if launch.norm else launch.x)):
            self._send()
            launch = self._open = Matvec(x)
        out = self._unwritten(x, (len(x), len(weight)))
        launch.layers.append(Layer(weight, bias, out.view(out.shape)))
        return out

    def _join_epilogue(self, epilogue: int, views: list[Tensor], operands: list[Tensor], **settings: Any) -> Any:
        """`views` are outputs of the open launch, and `operands` must be there already. Gives the results."""
        launch = self._open
        if not launch or launch.epilogue or not matvec.takes(launch.x, *operands):
            return None
        unwritten = [layer.out for layer in launch.layers] + ([launch.norm.out] if launch.norm else [])
        layers = _carve(launch.layers, views)
        if not layers or not set(map(_storage, unwritten)).isdisjoint(map(_storage, operands)):
            return None
        if epilogue == matvec.GATE and len(layers) > 2:
            return None
        if any(len(layer.weight) % settings.get("head_size", 1) for layer in layers):
            return None
        results = [self._unwritten(view, view.shape) for view in (views[:1] if epilogue == matvec.GATE else views)]
        for layer, result in zip(layers, results, strict=False):
            layer.result = result.view(layer.out.shape)
        self._open = Matvec(launch.x, launch.norm, layers, epilogue, **settings)
        return results[0] if len(results) == 1 else tuple(results)

    def _join_add(self, a: Any, b: Any) -> Any:
        if not (isinstance(b, Tensor) and a.shape == b.shape and a.is_contiguous() and b.is_contiguous()):
            return None
        for out, residual in (a, b), (b, a):
            if a.dim() and a.numel():
                total = self._join_epilogue(matvec.ADD, [out], [residual], residual=residual.view(len(a), -1))
                if total is not None:
                    return total
        return None

    def _join_activation(self, gate: Tensor, up: Tensor | None, activation: int) -> Any:
        epilogue, views = (matvec.ACTIVATE, [gate]) if up is None else (matvec.GATE, [gate, up])
        return self._join_epilogue(epilogue, views, [], activation=activation)

    def _join_rope(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, _: Any, __: Any, *settings: Any) -> Any:
        dtype, interleaved, transposed, span, *_ = settings
        if dtype is not q.dtype or transposed or span != NO_NORM or q.shape[1] != 1 or q.shape[3] % cos.shape[2]:
            return None
        rotation = {"tables": (cos[:, 0], sin[:, 0]), "interleaved": interleaved, "head_size": q.shape[3]}
        return self._join_epilogue(matvec.ROTATE, [q, k], [cos, sin], **rotation)

    def _join_cache_write(
        self, keys: Tensor, values: Tensor, new_keys: Tensor, new_values: Tensor, position: Tensor
    ) -> Any:
        launch, size = self._open, keys.shape[3]
        if not launch or not matvec.takes(launch.x, keys, values) or (launch.tables and launch.head_size != size):
            return None
        targets = {}
        for cache, new in (keys, new_keys), (values, new_values):
            for layer in launch.layers:
                is_last = _is_all_of(new, layer.out if layer.result is None else layer.result)
                if is_last and new.shape == (*cache.shape[:2], 1, size) and cache.shape[3] == size:
                    targets[layer] = cache
        if len(targets) != 2:
            return None
        for layer, cache in targets.items():
            layer.cache = cache
        launch.head_size, launch.position = size, position
        self._send()
        return ()


_JOINS: dict[Any, Callable[..., Any]] = {
    aten.mm.default: lambda fusion, *operands: fusion._join_linear(None, *operands),
    aten.addmm.default: DecodeFusion._join_linear,
    aten.add.Tensor: DecodeFusion._join_add,
    aten.relu.default: lambda fusion, x: fusion._join_activation(x, None, activations.RELU),
    norm_kernel.norm: DecodeFusion._join_norm,
    norm_kernel.add_then_norm: DecodeFusion._join_add_then_norm,
    gated_activation: DecodeFusion._join_activation,
    rope_op: DecodeFusion._join_rope,
    cache_write: DecodeFusion._join_cache_write,
}
