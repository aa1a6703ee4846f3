"""Logits that are put off, while the model's own code scales, caps, shifts and flattens them on the way to its loss."""

import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.core.checks import REAL_TYPES
from fastpatch.ops.core.dispatch import HALF_TYPES
from fastpatch.ops.loss.chunked_loss import Finish, summed_cross_entropy, unchanged
from fastpatch.patching.loss.deferred import Deferred, resolve
from fastpatch.patching.loss.plain import loss_dtype, plain_arguments


@dataclass
class Projection:
    """One call of an output layer."""

    weight: Tensor
    bias: Tensor | None
    descendants: list[weakref.ref["Logits"]] = field(default_factory=list)
    is_grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    has_loss: bool = False
    is_computed: bool = False

    def can_wait(self) -> bool:
        """Whether a step may be put off, which makes it run in the projection's grad mode."""
        return not self.is_computed and torch.is_grad_enabled() == self.is_grad_enabled

    def compute_all(self) -> None:
        """Computes every step now and in order, so that a change in place reaches the views that it would in stock."""
        if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            raise RuntimeError(
                "fused_loss: this model hands its logits to a custom autograd.Function, which would lose their "
                "gradient; patch it without fused_loss"
            )
        self.is_computed = True
        with torch.set_grad_enabled(self.is_grad_enabled), torch.autocast(self.weight.device.type, enabled=False):
            for reference in self.descendants:
                if (logits := reference()) is not None:
                    logits._value = logits._stock()
                    del logits._stock  # which holds the steps before


class Logits(Deferred):
    def __init__(
        self, projection: Projection, hidden: Tensor, finish: Finish, dtype: torch.dtype, stock: Callable[[], Tensor]
    ) -> None:
        self.projection, self._hidden, self._finish, self._stock = projection, hidden, finish, stock
        self.dtype, self.device, self.ndim = dtype, hidden.device, hidden.ndim
        self.shape = torch.Size((*hidden.shape[:-1], len(projection.weight)))
        projection.descendants.append(weakref.ref(self))

    def compute(self) -> Tensor:
        self.projection.compute_all()
        return self.value()

    def _then(self, step: Callable[[Tensor], Tensor], dtype: Any = None, keeps_values: bool = False) -> Any:
        """The logits after a step that works on each value alone."""
        if not self.projection.can_wait():
            return step(self.value())
        before, current = self._finish, self.dtype

        def finish(logits: Tensor) -> Tensor:
            return step(before(logits).to(current))

        # The loss's kernels widen for themselves, which saves them a copy in fp32.
        chosen = before if keeps_values else finish
        return Logits(self.projection, self._hidden, chosen, dtype or current, lambda: step(self.value()))

    def _rearranged(self, step: Callable[[Tensor], Tensor], rows: Callable[[Tensor], Tensor]) -> Any:
        """The logits after a step that picks or orders tokens, which `rows` does to the hidden states."""
        if not self.projection.can_wait():
            return step(self.value())
        return Logits(self.projection, rows(self._hidden), self._finish, self.dtype, lambda: step(self.value()))

    def fuse(self, operation: str, other: Any) -> Any:
        apply = getattr(operator, operation)
        if type(other) in (int, float):
            return self._then(lambda logits: apply(logits, other))
        is_row = type(other) is Tensor and other.shape in (self.shape[-1:], (1, self.shape[-1])) and self.ndim > 1
        if is_row and other.dtype in REAL_TYPES and not other.requires_grad:  # BART's final_logits_bias
            row, dtype = other.clone(), torch.promote_types(self.dtype, other.dtype)
            return self._then(lambda x: apply(x, row), dtype)
        return None

    def __truediv__(self, other: Any) -> Any:
        return self._combine("truediv", other)

    def __getitem__(self, index: Any) -> Any:
        parts = index if type(index) is tuple else (index,)
        if all(type(part) is slice or part is ... for part in parts):
            reaches_columns = ... in parts[:-1] or sum(part is not ... for part in parts) == self.ndim
            if not reaches_columns or parts[-1] == slice(None):
                return self._rearranged(lambda logits: logits[index], lambda hidden: hidden[index])
        return self.value()[resolve(index)]

    def _reshaped(self, method: str, sizes: tuple[Any, ...]) -> Any:
        shape = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
        step = operator.methodcaller(method, *sizes)
        if not shape or shape[-1] != self.shape[-1]:
            return step(self.value())
        return self._rearranged(step, lambda hidden: hidden.reshape(*shape[:-1], hidden.shape[-1]))

    def view(self, *sizes: Any) -> Any:
        return self._reshaped("view", sizes)

    def reshape(self, *sizes: Any) -> Any:
        return self._reshaped("reshape", sizes)

    def contiguous(self) -> Any:
        return self._then(Tensor.contiguous, keeps_values=True)

    def tanh(self) -> Any:
        return self._then(torch.tanh)

    def float(self) -> Any:
        return self.to(torch.float32)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        cast = self._hidden.new_empty(0, dtype=self.dtype).to(*args, **kwargs)
        step = operator.methodcaller("to", *args, **kwargs)
        is_followed = cast.device == self.device and cast.dtype in REAL_TYPES
        widens = cast.dtype is self.dtype or (self.dtype in HALF_TYPES and cast.dtype is torch.float32)
        return self._then(step, cast.dtype, keeps_values=widens) if is_followed else step(self.value())

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def _loss(self, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
        projection = self.projection
        rows = (target != ignore_index).nonzero()[:, 0]
        target, classes = target[rows], self.shape[-1]
        if len(wrong := target[(target < 0) | (target >= classes)]):
            raise IndexError(f"labels: expected {ignore_index} or a token from 0 to {classes - 1}, got {int(wrong[0])}")
        loss = summed_cross_entropy(self._hidden[rows], projection.weight, projection.bias, target, self._finish)
        projection.has_loss = True
        return (loss / len(rows) if reduction == "mean" else loss).to(loss_dtype(self))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.tanh, F.tanh) and len(args) == 1 and not kwargs:
            return args[0].tanh()
        if func is F.cross_entropy and (plain := plain_arguments(args, kwargs)):
            logits, target, ignore_index, reduction = plain
            if isinstance(logits, Logits) and not logits.projection.is_computed:
                return logits._loss(target, ignore_index, reduction)
        return super().__torch_function__(func, types, args, kwargs)


def project(hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Logits:
    """What F.linear would give in `dtype`."""
    hidden = hidden.to(dtype, copy=True)  # the model may change its own in place before the loss

    def stock() -> Tensor:
        return F.linear(hidden, weight.to(dtype), None if bias is None else bias.to(dtype))

    return Logits(Projection(weight, bias), hidden, unchanged, dtype, stock)
