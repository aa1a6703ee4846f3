"""A stand-in for a weight that stays packed, for code that reads `layer.weight` and expects plain values."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastpatch.compat.formats.base import Format
from fastpatch.ops.core.operands import written_by


def refuse_write(*_: object) -> NoReturn:
    raise RuntimeError(
        "this weight is packed, and cannot be changed; to merge an adapter or to train it, load the model with "
        "quantization_config=CompressedTensorsConfig(dequantize=True)"
    )


class LazyWeight(Tensor):
    """Its shape, dtype and device cost nothing. Each operator that reads it dequantises it, and none may write it."""

    _is_param = True  # which makes it an instance of nn.Parameter
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    layer: Any
    _format: Format

    def __new__(cls, layer: Any, known: Format, dtype: torch.dtype) -> "LazyWeight":
        shape, device = (layer.out_features, layer.in_features), layer.weight_scale.device
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        weight.layer, weight._format = layer, known
        return weight

    __setitem__ = refuse_write
    data = property(lambda self: self, refuse_write)  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(isinstance(x, cls) for x in written_by(func, args, kwargs or {})):
            refuse_write()
        if func is torch.ops.aten.detach.default:
            return cls(args[0].layer, args[0]._format, args[0].dtype)
        args, kwargs = tree_map_only(cls, lambda x: x._format.dequantize(x.layer).to(x.dtype), (args, kwargs or {}))
        return func(*args, **kwargs)
