"""Sends a recorded step's linear layers to our kernel. Watching every call is slow, but a graph pays that only once."""

from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from fastpatch.ops.dispatch import is_bare_launch
from fastpatch.ops.matvec import fits_kernel, matvec


class DecodeProducts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A parameter, unlike a weight that the step has just computed, is safe to read early.
        if func is F.linear and not kwargs and type(args[1]) is nn.Parameter:
            operands: Any = (*args, None)[:3]
            if is_bare_launch(*operands) and fits_kernel(*operands):
                return matvec(*operands)
        return func(*args, **(kwargs or {}))
