"""GPTQ's and AWQ's 4-bit layers, in the backends of gptqmodel that keep the layout of the checkpoint.

Both store the matrix transposed, and our kernels read each output's weights side by side. So while a layer is patched,
its buffers are in our order. They take the place of stock's, which can be made again bit for bit.
"""

from typing import Any

import torch
from torch import Tensor

from fastpatch.compat.formats.base import Format, UnknownLayout, in_blocks, stored
from fastpatch.ops.linear.weights import INT4, Packed

_HOME = "gptqmodel.nn_modules.qlinear"
_IS_REORDERED = "_fastpatch_is_reordered"
_NAMES = "qweight", "qzeros", "scales"
_AWQ_ORDER, _AWQ_PLACES = [0, 2, 4, 6, 1, 3, 5, 7], [0, 4, 1, 5, 2, 6, 3, 7]  # of a word's eight outputs

Buffers = dict[str, Any]


def _by_column(x: Tensor) -> Tensor:
    """The same values, with each column's side by side in memory."""
    return x.T.contiguous().T


def _unpacked(x: Tensor, order: list[int] | None = None) -> Tensor:
    """A byte for each four bits, the low ones first. Each eight are then put in any `order`."""
    values = torch.stack([(data := x.contiguous().view(torch.uint8)) & 15, data >> 4], -1).flatten(1)
    return values if order is None else values.unflatten(1, (-1, 8))[..., order].flatten(1)


def _packed(values: Tensor, order: list[int] | None = None) -> Tensor:
    values = values if order is None else values.unflatten(1, (-1, 8))[..., order].flatten(1)
    return (values[:, ::2] | values[:, 1::2] << 4).contiguous()


def is_librarys(module: object) -> bool:
    """Whether this is a layer of any of gptqmodel's backends."""
    return type(module).__module__.startswith(_HOME)


class Reordered(Format):
    def to_ours(self, buffers: Buffers) -> Buffers:
        """Takes and gives the `_NAMES`. The transpose of each result is as a `Packed` has it."""
        raise NotImplementedError

    def to_stock(self, buffers: Buffers) -> Buffers:
        raise NotImplementedError

    def require_known(self, layer: Any) -> None:
        """Raises UnknownLayout for what the layer's settings show."""
        if layer.bits != 4 or layer.pack_dtype is not torch.int32:
            raise UnknownLayout(f"our kernels do not read {layer.bits}-bit values in words of {layer.pack_dtype}")
        if layer.adapter or getattr(layer, "online_full_had", False) or getattr(layer, "online_partial_had", False):
            raise UnknownLayout("it rotates its input, or has an adapter of gptqmodel's")

    def _require_in_order(self, layer: Any) -> None:
        """Raises UnknownLayout for what takes a look at the values, or a change of them."""
        self.require_known(layer)
        if any(stored(layer, name).is_meta or name not in layer._buffers for name in _NAMES):
            raise UnknownLayout("it is offloaded, or not loaded")
        if (groups := layer._buffers.get("g_idx")) is not None:
            in_order = torch.arange(layer.in_features, device=groups.device) // layer.group_size
            if groups.shape != in_order.shape or not bool((groups == in_order).all()):
                raise UnknownLayout("its groups follow the order of its activations (desc_act)")

    def weight_of(self, layer: Any) -> Packed:
        self.require_known(layer)
        if not vars(layer).get(_IS_REORDERED):
            raise UnknownLayout("it has been given weights that our kernels do not read")
        data, zeros, scales = (stored(layer, name).T for name in _NAMES)
        return Packed(data, INT4, in_blocks(layer, scales, (1, layer.group_size)), (1, layer.group_size), zeros)

    def preview(self, layer: Any) -> Any:
        self._require_in_order(layer)
        twin = _with_buffers(layer, {name: x.to("meta") for name, x in layer._buffers.items() if x is not None})
        self._reorder(twin)
        return twin

    def _reorder(self, layer: Any) -> None:
        if not vars(layer).get(_IS_REORDERED):
            layer._buffers.update(self.to_ours(layer._buffers))
            vars(layer)[_IS_REORDERED] = True

    def adopt(self, layer: Any) -> None:
        try:
            self._require_in_order(layer)
        except UnknownLayout:
            return
        self._reorder(layer)

    def release(self, layer: Any) -> None:
        if vars(layer).get(_IS_REORDERED):
            layer._buffers.update({name: x.contiguous() for name, x in self.to_stock(layer._buffers).items()})
            del vars(layer)[_IS_REORDERED]

    def stock_twin(self, layer: Any) -> Any:
        """A shallow copy with stock's buffers."""
        self.release(twin := _with_buffers(layer, {}))
        return twin

    def saved_buffers(self, layer: Any) -> Buffers:
        """Stock's values, for a state dict. Any copies are on the host, as those of a whole model might not fit."""
        if not vars(layer).get(_IS_REORDERED):
            return {}
        found, held = self.to_stock(layer._buffers), layer._buffers
        return {name: x.cpu() for name, x in found.items() if x is not held[name]}


def _with_buffers(layer: Any, buffers: Buffers) -> Any:
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer), _buffers=layer._buffers | buffers)
    return twin


class Gptq(Reordered):
    """A word holds eight inputs of one output, so only the strides change."""

    home, class_names = f"{_HOME}.torch", ("TorchLinear",)

    def to_ours(self, buffers: Buffers) -> Buffers:
        return {name: _by_column(buffers[name]) for name in ("qweight", "scales")}

    def to_stock(self, buffers: Buffers) -> Buffers:
        return {name: buffers[name] for name in ("qweight", "scales")}

    def dequantize(self, layer: Any) -> Tensor:
        from gptqmodel.nn_modules.qlinear import PackableQuantLinear

        twin = _with_buffers(self.stock_twin(layer), {"scales": layer.scales.float()})
        return PackableQuantLinear.dequantize_weight(twin).T

    def result_dtype(self, given: torch.dtype, product: torch.dtype) -> torch.dtype:
        return product


class Awq(Reordered):
    """A word holds eight outputs of one input, the even ones first. Our `qweight` is in bytes, which stock refuses."""

    home, class_names = f"{_HOME}.torch_awq", ("AwqTorchLinear",)

    def to_ours(self, buffers: Buffers) -> Buffers:
        values, zeros = (_unpacked(buffers[name], _AWQ_PLACES) for name in ("qweight", "qzeros"))
        words = _packed(zeros).view(torch.int32)
        return {"qweight": _packed(values.T).T, "qzeros": words, "scales": _by_column(buffers["scales"])}

    def to_stock(self, buffers: Buffers) -> Buffers:
        parts = {"qweight": _unpacked(buffers["qweight"].T).T, "qzeros": _unpacked(buffers["qzeros"])}
        words = {name: _packed(x, _AWQ_ORDER).view(torch.int32) for name, x in parts.items()}
        return words | {"scales": buffers["scales"]}

    def dequantize(self, layer: Any) -> Tensor:
        from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

        stock = self.stock_twin(layer)
        return dequantize_gemm(stock.qweight, stock.qzeros, stock.scales.float(), layer.bits, layer.group_size).T
