"""torch's global settings that choose a kernel, or that add to every module's call."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.modules import module as torch_module

from fastpatch.compat import modeling

_C: Any = torch._C
# torch's own getters, as its properties for them take many times as long.
_GETTERS = (
    _C._get_cublas_allow_bf16_reduced_precision_reduction,
    _C._get_cublas_allow_fp16_reduced_precision_reduction,
    _C._get_cublas_allow_fp16_accumulation,
    _C._get_blas_preferred_backend,
    _C._get_flash_sdp_enabled,
    _C._get_mem_efficient_sdp_enabled,
    _C._get_math_sdp_enabled,
    _C._get_cudnn_sdp_enabled,
    _C._get_math_sdp_allow_fp16_bf16_reduction,
    _C._get_cudnn_enabled,
    _C._get_cudnn_benchmark,
    _C._get_cudnn_deterministic,
    _C._get_deterministic_algorithms,
    _C._get_deterministic_algorithms_warn_only,
    _C._get_default_device,
    torch.get_default_dtype,
)
_PRECISIONS = ("matmul", "conv", "rnn")
_CUDNN = int(_C._SDPBackend.CUDNN_ATTENTION)


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def torch_switches() -> list[Any]:
    # torch puts cuDNN first in the order by itself, at its first attention on a GPU, so that place is left out.
    order = [backend for backend in _C._get_sdp_priority_order() if backend != _CUDNN]
    precisions = [_C._get_fp32_precision_getter("cuda", kind) for kind in _PRECISIONS]
    attention = F.scaled_dot_product_attention, *modeling.sdpa_helpers()  # Our kernel runs in their place.
    return [*(getter() for getter in _GETTERS), order, precisions, has_global_hooks(), attention]
