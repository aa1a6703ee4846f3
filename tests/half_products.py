"""Faster half-precision matrix products on the CPU.

Without AVX-512, torch's own take over ten times as long as fp32's. These do what a GPU does: sum in fp32, round once.
"""

import contextlib
import warnings

import torch
from torch import Tensor

from support import HALVES
from tape import as_torchs

_OPERATORS = "mm", "addmm", "bmm", "_grouped_mm"


def _in_fp32(kernel):
    def product(keys, *args, **kwargs):
        dtypes = {x.dtype for x in args if isinstance(x, Tensor) and x.is_floating_point()}
        if len(dtypes) > 1 or (dtype := dtypes.pop() if dtypes else None) not in HALVES:
            return kernel.call_boxed(keys, *args, **kwargs)  # which refuses mixed dtypes
        widened = (x.float() if isinstance(x, Tensor) and x.dtype is dtype else x for x in args)
        return kernel.call_boxed(keys, *widened, **kwargs).to(dtype)

    return as_torchs(product)


@contextlib.contextmanager
def through_fp32():
    """Replaces the CPU kernels, below autograd, autocast and every mode."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name in _OPERATORS:
                library.impl(name, _in_fp32(torch.library.get_kernel(f"aten::{name}", "CPU")), "CPU", with_keyset=True)
        yield
