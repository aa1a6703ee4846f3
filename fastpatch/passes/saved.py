"""The tensors that autograd saves during the capture of a forward pass.

After a replay they hold that replay's values. So the autograd graph of the capture can run any backward pass for it,
and the forward pass is never run again. They must not own their memory for that, as other graphs share it.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import is_plain_strided
from fastpatch.ops.core.operands import storage_of


class SavedTensors:
    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._on_use: Callable[[Tensor], Tensor] | None = None

    def hooks(self) -> torch.autograd.graph.saved_tensors_hooks:
        """Enter this around the forward pass."""
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)  # type: ignore[arg-type]

    def storages(self) -> set[int]:
        return {storage_of(x) for x in self._tensors if is_plain_strided(x)}

    def let_go_on_use(self, alias: Callable[[Tensor], Tensor]) -> None:
        """Until `let_go`, each makes way for its alias once it is used, so that a backward pass reuses its memory."""
        self._on_use = alias

    def let_go(self, alias: Callable[[Tensor], Tensor]) -> None:
        self._tensors, self._on_use = [alias(x) if is_plain_strided(x) else x for x in self._tensors], None

    def _pack(self, x: Tensor) -> int:
        self._tensors.append(x.detach())  # the tensor itself would hold its own node
        return len(self._tensors) - 1

    def _unpack(self, index: int) -> Tensor:
        x = self._tensors[index]
        if self._on_use and is_plain_strided(x):
            self._tensors[index] = self._on_use(x)
        elif x.is_cuda and x.dtype is torch.int64 and not x.dim() and _is_attention_seed(x.device):
            return x.cpu()
        return x


def _is_attention_seed(device: torch.device) -> bool:
    """torch's memory-efficient attention keeps its seed on the GPU in a capture, and reads it on the host outside."""
    node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
    is_eager = not torch.cuda.is_current_stream_capturing()
    return is_eager and "EfficientAttention" in node.name() and _keeps_seeds_on_the_host(device)


@functools.cache
def _keeps_seeds_on_the_host(device: torch.device) -> bool:
    x = torch.zeros(1, 1, 8, 8, device=device, dtype=torch.float32)
    return torch._scaled_dot_product_efficient_attention(x, x, x, None, False)[2].is_cpu
