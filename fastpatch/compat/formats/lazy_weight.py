"""A stand-in for a weight that stays packed, for code that reads `layer.weight` and expects plain values."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastpatch.ops.core.operands import written_by


def _refuse_write(*_: object) -> NoReturn:
    raise RuntimeError(
        "this weight is packed, and cannot be changed; to merge an adapter or to train it, load the model with "
        "quantization_config=CompressedTensorsConfig(dequantize=True)"
    )


class LazyWeight(Tensor):
    """Its shape, dtype and device cost nothing. Each operator that reads it dequantises it, and none may write it."""

    _is_param = True  # which makes it an instance of nn.Parameter
    _make: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, make: Callable[[], Tensor], shape: Any, dtype: torch.dtype, device: torch.device) -> "LazyWeight":
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        weight._make = make
        return weight

    __setitem__ = _refuse_write
    data = property(lambda self: self, _refuse_write)  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(isinstance(x, cls) for x in written_by(func, args, kwargs or {})):
            _refuse_write()
        if func is torch.ops.aten.detach.default:
            return cls(args[0]._make, args[0].shape, args[0].dtype, args[0].device)
        args, kwargs = tree_map_only(cls, lambda x: x._make().to(x.dtype), (args, kwargs or {}))
        return func(*args, **kwargs)
