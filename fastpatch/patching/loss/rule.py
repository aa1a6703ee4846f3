"""Output layers that put their logits off during a training call with labels. Only with fused_loss=True."""

import weakref
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from fastpatch.compat import formats, modeling
from fastpatch.ops.core.dispatch import PLAIN_TENSORS, is_plain_float, is_transformed
from fastpatch.patching.hooks import is_unhooked
from fastpatch.patching.loss.logits import project
from fastpatch.patching.probing.reads import guards_for
from fastpatch.patching.probing.verdict import Verdict, is_scripted
from fastpatch.patching.swap import Patched, stock_class

KIND, NOT_PLAIN = "loss", "it is not a plain linear layer"
# The heads that may defer in the running call, each with the projections that it has made.
open_heads: ContextVar[dict[nn.Module, list[Any]] | None] = ContextVar("fastpatch_open_heads", default=None)
last_obstacles: weakref.WeakKeyDictionary[nn.Module, str | None] = weakref.WeakKeyDictionary()


class PatchedHead(Patched):
    label = "FastLossHead"
    weight: Tensor
    bias: Tensor | None

    def obstacle(self) -> str | None:
        if not is_unhooked(self):
            return "it has a hook, or is sharded or offloaded by itself"
        return super().obstacle() or last_obstacles.get(self)

    def _fastpatch_release(self) -> None:
        last_obstacles.pop(self, None)

    def forward(self, input: Tensor) -> Any:
        made = None if is_compiling() else (open_heads.get() or {}).get(self)
        if made is None or self._fastpatch_guards.broken(self) or not (dtype := self._product_dtype(input)):
            return super().forward(input)
        logits = project(input, self.weight, self.bias, dtype)
        made.append(logits.projection)
        return logits

    def _product_dtype(self, x: Any) -> torch.dtype | None:
        """The dtype of the logits, or None for operands that are left to stock."""
        held = [self.weight] if self.bias is None else [self.weight, self.bias]
        if not is_plain_float(x) or x.is_meta or x.shape[-1] != self.weight.shape[1] or is_transformed():
            return None
        if any(type(tensor) not in PLAIN_TENSORS or tensor.device != x.device for tensor in held):
            return None
        if torch.is_autocast_enabled(x.device.type):
            return torch.get_autocast_dtype(x.device.type)
        return x.dtype if all(tensor.dtype is x.dtype for tensor in held) else None


def output_layer(module: Any) -> nn.Module | None:
    """The output layer, if the module is a model that takes labels."""
    takes_labels = modeling.is_model(module) and "labels" in modeling.parameter_names(type(module))
    head = module.get_output_embeddings() if takes_labels else None
    return head if isinstance(head, nn.Module) else None


def add_to(verdicts: dict[nn.Module, Verdict], model: nn.Module) -> None:
    layers = [layer for layer in map(output_layer, model.modules()) if layer is not None]
    if not layers:
        raise ValueError(
            f"fused_loss: expected a model that takes labels and has output embeddings, got a {type(model).__name__}"
        )
    for layer in layers:
        shape = getattr(getattr(layer, "weight", None), "shape", None)
        # PEFT wraps the layer, and may keep a trainable copy beside it.
        inside = [x for x in layer.modules() if not (is_scripted(x) or formats.name_of(x))]
        heads = [x for x in inside if stock_class(x).forward is nn.Linear.forward and x.weight.shape == shape]
        verdicts.update({head: Verdict(KIND, PatchedHead, guards=guards_for(head)) for head in heads})
        if not heads:
            verdicts.setdefault(layer, Verdict(KIND, reason=NOT_PLAIN))
