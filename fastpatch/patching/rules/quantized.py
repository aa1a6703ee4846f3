"""Quantised linear layers. Their layouts are those of checkpoints, and so are known and not probed."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from fastpatch.compat import formats
from fastpatch.compat.formats import FORMATS, UnknownLayout, compressed, gptq_awq
from fastpatch.compat.formats.lazy_weight import LazyWeight, refuse_write
from fastpatch.graphs import recording
from fastpatch.guards.origins import home_of
from fastpatch.guards.patches import Guards, Member
from fastpatch.patching import methods
from fastpatch.patching.packed_layer import PackedLayer
from fastpatch.patching.probing.verdict import Findings, Verdict, tensor_names
from fastpatch.patching.rules.mlp import KIND
from fastpatch.patching.swap import Patched, has_edited_class, stock_class, use_class_forward

_OTHER_BACKEND = "its backend has a layout of its own; load it with gptqmodel's torch backend"
_OUT_OF_REACH = "compressed-tensors unpacks it from outside; patch the whole model, as it was loaded"


class PatchedQuantized(Patched):
    label = "FastQuantizedLinear"
    _fastpatch_plan: str  # the name of its format
    _fastpatch_reads_afresh = True

    def obstacle(self) -> str | None:
        known, devices = FORMATS[self._fastpatch_plan], {x.device.type for x in (*self.parameters(), *self.buffers())}
        is_idle = known.has_own_kernel and devices.isdisjoint(recording.DEVICE_TYPES)  # and may not be quantised yet
        return super().obstacle() or (None if is_idle else _problem(self, known))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        layer = self._fastpatch_operands() if len(given) == 1 else None
        if layer and (dtype := layer.product_dtype(given[0])):
            return layer.multiply(given[0], dtype)
        return self._fastpatch_stock_forward(*args, **kwargs)

    def _fastpatch_stock_forward(self, *args: Any, **kwargs: Any) -> Any:
        if FORMATS[self._fastpatch_plan].has_instance_forward:
            return compressed.call_unpacked(self, *args, **kwargs)
        return super().forward(*args, **kwargs)

    def _fastpatch_operands(self) -> PackedLayer | None:
        """None while all calls are left to the library."""
        if super().obstacle():
            return None
        try:
            return PackedLayer.of(self, FORMATS[self._fastpatch_plan])
        except UnknownLayout:
            return None

    def _fastpatch_operands_alone(self) -> PackedLayer | None:
        """For a program, which does not call the layer. It looks at the hooks itself."""
        return self._fastpatch_operands() if "forward" not in vars(self) and not has_edited_class(self) else None

    def _fastpatch_release(self) -> None:
        FORMATS[self._fastpatch_plan].release(self)

    def __getattr__(self, name: str) -> Any:
        weight = formats.lazy_weight(self, FORMATS[self._fastpatch_plan]) if name == "weight" else None
        return super().__getattr__(name) if weight is None else weight

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Plain values in the place of packed ones would be scaled again. PEFT assigns the layer its own weight."""
        if name == "weight" and compressed.unpacked_dtype(self) and param is not None:
            if isinstance(param, LazyWeight) and param.layer is self:
                return
            if param.dtype is not getattr(self._parameters.get(name), "dtype", None):
                refuse_write()
        super().register_parameter(name, param)


class PatchedReordered(PatchedQuantized):
    """Its buffers are in our kernels' order. Stock's code, state dicts and pickles get them in stock's."""

    @contextlib.contextmanager
    def _fastpatch_as_stock(self) -> Iterator[None]:
        FORMATS[self._fastpatch_plan].release(self)
        try:
            yield
        finally:
            FORMATS[self._fastpatch_plan].adopt(self)

    def _fastpatch_stock_forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._fastpatch_as_stock():
            return super()._fastpatch_stock_forward(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        with self._fastpatch_as_stock():
            super()._load_from_state_dict(*args, **kwargs)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        known: Any = FORMATS[self._fastpatch_plan]
        destination.update({prefix + name: x for name, x in known.saved_buffers(self).items()})

    def __getstate__(self) -> dict[str, Any]:
        known: Any = FORMATS[self._fastpatch_plan]
        return super(PatchedReordered, known.stock_twin(self)).__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        FORMATS[self._fastpatch_plan].adopt(self)


def _problem(layer: nn.Module, known: formats.Format) -> str | None:
    try:
        problem = PackedLayer.of(known.preview(layer), known).weight.problem()
    except UnknownLayout as error:
        return str(error)
    return problem and f"our kernels do not read {problem}"


def examine(module: nn.Module, findings: Findings) -> Verdict | None:
    if not (name := formats.name_of(module)):
        if gptq_awq.is_librarys(module):
            return Verdict(KIND, reason=_OTHER_BACKEND)
        return Verdict(KIND, reason="it is packed, and no plain linear layer") if compressed.is_packed(module) else None
    known, cls = FORMATS[name], stock_class(module)
    if home_of(cls.forward) != known.home:
        return Verdict(KIND, reason="its class's forward was replaced")
    if reason := None if known.has_own_kernel else _problem(module, known):
        return Verdict(KIND, reason=reason)
    mixin = PatchedReordered if isinstance(known, gptq_awq.Reordered) else PatchedQuantized
    return Verdict(KIND, mixin, name, guards=Guards([Member(cls, cls, ("forward",))]))


def all_or_none(verdicts: dict[nn.Module, Verdict], model: nn.Module) -> None:
    """Leaves all of compressed-tensors' layers stock if its hook must still run, or is out of our reach."""
    names = {module: name for name, module in model.named_modules() if compressed.is_packed(module)}
    reasons: dict[nn.Module, str | None] = dict.fromkeys(names, _OUT_OF_REACH)
    for owner in compressed.owners_in(model):
        layers = [module for module in owner.modules() if module in names]
        left = next((names[x] for x in layers if verdicts[x].reason), None)
        reasons |= dict.fromkeys(layers, left and f"compressed-tensors unpacks it along with {left}, which stays stock")
    for layer, reason in reasons.items():
        verdicts[layer] = replace(verdicts[layer], reason=verdicts[layer].reason or reason)


def adopt(model: nn.Module) -> None:
    """This is no part of what a failed patch_model undoes. Each layer works with or without it."""
    for layer, known in formats.layers_of(model):
        if isinstance(layer, PatchedQuantized):
            known.adopt(layer)


def keep_packed(model: nn.Module) -> None:
    """Takes compressed-tensors' code off the layers that we serve, once all patches are in place."""
    for layer, known in formats.layers_of(model):
        if isinstance(layer, PatchedQuantized) and known.has_instance_forward:
            use_class_forward(layer)
    for owner in compressed.owners_in(model):
        if all(isinstance(layer, PatchedQuantized) for layer in filter(compressed.is_packed, owner.modules())):
            compressed.take_hook_off(owner)
        else:  # Its hook will wrap the forward of each module that has tensors, which must be a bound method.
            for module in filter(tensor_names, owner.modules()):
                methods.detach_all(module)
