"""The least time that a call could take: its weights read at the speed of a copy, its FLOPs at that of a matmul."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from fastpatch.compat import formats
from fastpatch.ops.core.operands import plain_parts

aten = torch.ops.aten
_GATHERS = (aten.embedding, aten.index, aten.index_select, aten.gather)


@dataclass(frozen=True)
class Limit:
    weight_bytes: int
    copy_speed: float
    flops: int | None = None  # not counted for a decode step
    matmul_speed: float | None = None

    @property
    def seconds(self) -> float:
        return max(self.weight_bytes / self.copy_speed, self._compute_seconds)

    @property
    def _compute_seconds(self) -> float:
        return self.flops / self.matmul_speed if self.flops and self.matmul_speed else 0

    def as_dict(self) -> dict[str, Any]:
        return {
            "ms": 1000 * self.seconds,
            "bound": "compute" if self.seconds == self._compute_seconds else "memory",
            "weight_bytes": self.weight_bytes,
            "copy_gb_per_s": self.copy_speed / 1e9,
            "flops": self.flops,
            "matmul_tflops": self.matmul_speed and self.matmul_speed / 1e12,
        }

    def __str__(self) -> str:
        cause = f"read {self.weight_bytes / 1e6:.1f} MB of weights at {self.copy_speed / 1e9:.0f} GB/s"
        if self.flops and self.matmul_speed and self.seconds == self._compute_seconds:
            cause = f"do {self.flops / 1e9:.2f} GFLOP at {self.matmul_speed / 1e12:.3g} TFLOP/s"
        return f"{1000 * self.seconds:.3f} ms, to {cause}"


def of_a_forward(model: nn.Module, forward: Callable[[], Any], *, copy_speed: float, matmul_speed: float) -> Limit:
    with _WeightReads(model) as reads:
        forward()
    formulas = {aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops, aten._grouped_mm: _experts_flops}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        forward()
    return Limit(reads.take(), copy_speed, counter.get_total_flops(), matmul_speed)


def of_a_step(model: nn.Module, generate: Callable[..., Any], *, copy_speed: float) -> Limit:
    """`generate` makes two tokens or more. What runs between the logits of the last two is one decode step."""
    from transformers import LogitsProcessorList

    steps = []

    def end_step(tokens: Tensor, scores: Tensor) -> Tensor:
        steps.append(reads.take())
        return scores

    with _WeightReads(model) as reads:
        generate(logits_processor=LogitsProcessorList([end_step]))
    return Limit(steps[-1], copy_speed)


def _attention_flops(q: torch.Size, k: torch.Size, v: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * q[:-1].numel() * k[-2] * (q[-1] + v[-1])


def _experts_flops(x: torch.Size, weights: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * x.numel() * weights[-1]


class _WeightReads(TorchDispatchMode):
    """Counts each weight that an operator reads once: only the rows looked up, and only the experts chosen."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        weights = (*model.parameters(), *formats.stored_tensors(model))
        self._storages = {x.untyped_storage().data_ptr() for weight in weights for x in plain_parts(weight)}
        self._bytes: dict[int, int] = {}  # by address

    def take(self) -> int:
        """The bytes read since the last call."""
        total, self._bytes = sum(self._bytes.values()), {}
        return total

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        tensors = [] if func.is_view else [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        for x in (part for tensor in tensors for part in plain_parts(tensor)):
            if (whole := x.untyped_storage()).data_ptr() in self._storages:
                size = min(x.nbytes, whole.nbytes())  # it may be broadcast
                if func.overloadpacket in _GATHERS:
                    size = min(size, output.nbytes)
                elif func.overloadpacket is aten._grouped_mm and x.dim() == 3 and len(args) > 2:
                    ends = args[2]  # of each expert's rows
                    size = size * int(ends.diff(prepend=ends.new_zeros(1)).count_nonzero()) // len(x)
                self._bytes[x.data_ptr()] = max(size, self._bytes.get(x.data_ptr(), 0))
        return output
