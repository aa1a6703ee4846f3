"""Up to three linear layers that read the same rows, in one launch. Only Hopper has a kernel; elsewhere cuBLAS serves.

There is a result for each weight. With an `activation` there is one: the activated first projection, times the second
if there is one. A `residual` goes with a single weight and no activation, and has the shape of the result.

fp32 runs on the tensor cores too, as three TF32 products, which together are as accurate as cuBLAS's in fp32.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.activation.activations import ACTIVATIONS, GELU_TANH
from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.core.dispatch import FLOAT_TYPES, define_op
from fastpatch.ops.core.launch_list import launch, new_empty
from fastpatch.ops.core.layout import packed
from fastpatch.ops.core.library import has_wgmma, kernels
from fastpatch.ops.linear.matmul import project
from fastpatch.ops.linear.tiling import ROW_STEP, ProductShape, Tiling, tiling_for

MOST_WEIGHTS, NO_ACTIVATION = 3, -1
_MOST_ROWS = 2**30
_MANY_PRODUCTS = 2**36  # From here on cuBLAS is faster, if it can apply the activation itself.


def weight_limit(device: torch.device, dtype: torch.dtype, shape: Sequence[int]) -> str | None:
    """Names what keeps the kernel from taking such a weight on a GPU, or returns None."""
    if not has_wgmma(device.index):
        return "GPUs, or builds, other than Hopper's"
    if dtype not in FLOAT_TYPES:
        return str(dtype)
    if dtype is torch.float32 and torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32":
        return "TF32, which cuBLAS has a third of the work for"
    return f"a weight of shape {tuple(shape)}" if any(not size or size % 8 for size in shape) else None


def _limit(x: Tensor, *others: Any) -> str | None:
    """Here and below, the `others` are three weights, three biases, the residual and the activation."""
    *tensors, residual, _ = others
    weights = [weight for weight in tensors[:MOST_WEIGHTS] if weight is not None]
    if any(t is not None and (t.dtype, t.device) != (x.dtype, x.device) for t in (*tensors, residual)):
        return "mixed dtypes or devices"
    if any(weight.shape[1] != x.shape[-1] for weight in weights) or x.numel() >= _MOST_ROWS * x.shape[-1]:
        return f"an input of shape {tuple(x.shape)}"
    if residual is not None and residual.shape != (*x.shape[:-1], len(weights[0])):
        return "a residual that is broadcast"
    return next(filter(None, (weight_limit(x.device, x.dtype, weight.shape) for weight in weights)), None)


def _reference(x: Tensor, *others: Any) -> list[Tensor]:
    *tensors, residual, activation = others
    pairs = zip(tensors[:MOST_WEIGHTS], tensors[MOST_WEIGHTS:], strict=True)
    results = [F.linear(x, weight, bias) for weight, bias in pairs if weight is not None]
    if activation == NO_ACTIVATION:
        return results if residual is None else [residual + results[0]]
    return [gated_activation(*results, activation) if len(results) > 1 else ACTIVATIONS[activation](results[0])]


def _allocate(x: Tensor, *others: Any) -> list[Tensor]:
    weights, leading = others[: MOST_WEIGHTS if others[-1] == NO_ACTIVATION else 1], x.shape[:-1]
    return [new_empty(x, (*leading, weight.shape[0])) for weight in weights if weight is not None]


def _tiling(x: Tensor, *others: Any, is_streamed: bool) -> Tiling | None:
    *tensors, activation = others
    widths = tuple(weight.shape[0] for weight in tensors[:MOST_WEIGHTS] if weight is not None)
    depth, has_epilogue = x.shape[-1], activation != NO_ACTIVATION or tensors[-1] is not None
    rows = x.numel() // depth
    product = ProductShape(rows + -rows % ROW_STEP, widths, depth, x.element_size(), has_epilogue, is_streamed)
    return tiling_for(product, x.get_device())


def has_kernel_for(x: Tensor, *others: Any) -> bool:
    """Whether `stream_into` would launch our kernel on these arguments, which are on a GPU, and not cuBLAS's."""
    return not _limit(x, *others) and _tiling(x, *others, is_streamed=True) is not None


def _on_cublas(x: Tensor, *tensors: Any) -> list[Tensor]:
    pairs = zip(tensors[:MOST_WEIGHTS], tensors[MOST_WEIGHTS:-1], strict=True)
    return [project(x, weight, bias, tensors[-1]) for weight, bias in pairs if weight is not None]


def _is_large_with_a_bias(x: Tensor, *tensors: Any) -> bool:
    is_single = tensors[1] is None and tensors[MOST_WEIGHTS] is not None
    return is_single and x.itemsize == 2 and x.numel() * len(tensors[0]) >= _MANY_PRODUCTS


def _launch(x: Tensor, *others: Any, outputs: Sequence[Tensor] = (), is_streamed: bool = False) -> list[Tensor]:
    *tensors, activation = others
    if activation == GELU_TANH and not outputs and _is_large_with_a_bias(x, *tensors):
        # On a GPU this is cuBLAS's own GELU, which is the one with tanh.
        rows = torch._addmm_activation(tensors[MOST_WEIGHTS], x.reshape(-1, x.shape[-1]), tensors[0].T, use_gelu=True)
        return [rows.view(*x.shape[:-1], -1)]
    if (tiling := _tiling(x, *others, is_streamed=is_streamed)) is None:
        results = _reference(x, *others) if outputs or activation != NO_ACTIVATION else _on_cublas(x, *tensors)
        return list(map(Tensor.copy_, outputs, results)) or results
    results = list(outputs) or _allocate(x, *others)
    operands = [None if tensor is None else packed(tensor) for tensor in (x, *tensors)]
    settings = *tiling.tile, tiling.splits, is_streamed, tiling.is_alone
    launch(kernels.linear, *operands, *[*results, None, None][:MOST_WEIGHTS], activation, *settings)
    return results


linear = define_op(
    "linear",
    "(Tensor x, Tensor weight0, Tensor? weight1, Tensor? weight2, Tensor? bias0, Tensor? bias1, Tensor? bias2, "
    "Tensor? residual, int activation) -> Tensor[]",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    limit=_limit,
    falls_back_by_design=lambda *_: True,
    is_listed=True,
)


def stream_into(outputs: Sequence[Tensor], *args: Any) -> None:
    """The op in a decode step, whose weights come from memory and whose launches cost the host nothing."""
    if vars(linear)["choose"](*args) is _launch:
        _launch(*args, outputs=outputs, is_streamed=True)
    else:
        vars(linear)["into"](outputs, *args)
