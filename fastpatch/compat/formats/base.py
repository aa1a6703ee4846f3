"""What fastpatch must know about one kind of quantised linear layer. Its library is optional, and imported on use."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from fastpatch.ops.core.dispatch import PLAIN_TENSORS
from fastpatch.ops.linear.weights import Packed


class UnknownLayout(Exception):
    """A layer's weight has no description. The message is the report's reason."""


class Format:
    """Each subclass has one instance, without state. A layer is read afresh on each call."""

    home: str  # the Python module that defines its layers' classes
    class_names: Collection[str]
    # Whether its library runs it packed and offline. That then serves the calls that our kernels do not take.
    has_own_kernel = False
    # Whether its library puts a forward on each instance, which cannot read the packed weight.
    has_instance_forward = False

    def holds(self, module: nn.Module) -> bool:
        """Whether the module is one of its layers, patched or not."""
        return type(module).__module__ == self.home and type(module).__qualname__ in self.class_names

    def weight_of(self, layer: Any) -> Packed:
        """Describes the layer's own tensors, none of which may need a gradient. Raises UnknownLayout."""
        raise NotImplementedError

    def dequantize(self, layer: Any) -> Tensor:
        """The [outputs, inputs] weight in fp32, found without `weight_of`, so that each can check the other."""
        raise NotImplementedError

    def bias_of(self, layer: Any) -> Tensor | None:
        return layer.bias

    def compute_dtype(self, layer: Any) -> torch.dtype | None:
        """The dtype to which the layer casts its input, if it has one."""
        return None

    def result_dtype(self, given: torch.dtype, product: torch.dtype) -> torch.dtype:
        """From the dtypes of the input and of the product."""
        return given

    def shared_parts(self, layer: Any) -> dict[int, Any]:
        """A memo for `deepcopy`, if a copy that shares the layer's memory needs more than new plain parameters."""
        return {}

    def preview(self, layer: Any) -> Any:
        """The layer as `adopt` would leave it, if only in its shapes. Raises UnknownLayout."""
        return layer

    def adopt(self, layer: Any) -> None:
        """Is called when the layer has got its patch, which must work without it too, if only by standing down."""

    def release(self, layer: Any) -> None:
        """Is called just before the layer loses its patch."""


def stored(layer: nn.Module, name: str, *dtypes: torch.dtype) -> Tensor:
    """The layer's plain parameter or buffer of this name, without its gradient. It must have one of any `dtypes`."""
    x = layer._parameters.get(name, layer._buffers.get(name))
    if x is None or type(x) not in PLAIN_TENSORS:
        raise UnknownLayout(f"its {name} is {'missing' if x is None else f'a {type(x).__name__}'}")
    if dtypes and x.dtype not in dtypes:
        raise UnknownLayout(f"its {name} is in {x.dtype}")
    return x.detach() if x.requires_grad else x


def in_blocks(layer: Any, scales: Tensor, block: tuple[int, int]) -> Tensor:
    """The scales as a matrix, which must have exactly one for each block of the layer's weight."""
    shape = -(-layer.out_features // block[0]), -(-layer.in_features // block[1])
    if scales.shape == shape:
        return scales
    if 1 in shape and scales.numel() == shape[0] * shape[1] and scales.dim() < 2:
        return scales.view(shape)
    raise UnknownLayout(f"it has scales of shape {tuple(scales.shape)} for blocks of {block[0]} x {block[1]}")
