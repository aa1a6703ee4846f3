"""Stand-ins for modules that have children, so that a probe can run their forward at any size in milliseconds."""

import functools
import weakref
import zlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fastpatch.compat import modeling
from fastpatch.patching.probing import probe
from fastpatch.patching.probing.stand_in import private_copy, stand_in
from fastpatch.patching.probing.verdict import Unrecognised, is_scripted

BATCH, LENGTH = 5, 3  # a batch that does not unpack like a tuple of results
_MakeChild = Callable[[str, nn.Module], nn.Module | None]


class Stub(nn.Module):
    """In place of a child that the probe is not about: some smooth function, with the child's output width."""

    def __init__(self, name: str, real: nn.Module) -> None:
        super().__init__()
        # A twin is in a reference cycle, which must not keep the model.
        vars(self).update(real=weakref.proxy(real), phase=zlib.crc32(name.encode()) % 100 / 10)
        self.weight = torch.zeros(1, dtype=torch.float32)  # some forwards cast to its dtype

    def __getattr__(self, name: str) -> Any:
        value = getattr(vars(self)["real"], name)
        if callable(value) or isinstance(value, Tensor):  # a probe must not run or change the real module
            raise AttributeError(name)
        return private_copy(value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        features = torch.arange(getattr(self, "out_features", None) or getattr(self, "nf", x.shape[-1]))
        return 2 * torch.sin(x[..., features % x.shape[-1]] + (features % 11).float() + self.phase)


class Twin:
    """A stand-in whose children come from `make_child`, or are stubs if that gives None."""

    def __init__(self, module: nn.Module, make_child: _MakeChild) -> None:
        self.root = self._with_children("", module, stand_in(module), make_child)

    def _with_children(self, path: str, module: nn.Module, twin: nn.Module, make_child: _MakeChild) -> Any:
        for name, child in module._modules.items():
            inner = f"{path}.{name}" if path else name
            made = None
            if child is not None:
                made = None if is_scripted(child) else make_child(inner, child)
                made = Stub(inner, child) if made is None else self._with_children(inner, child, made, make_child)
                # torch calls this attribute in place of the hooks and forward, so global hooks stay quiet too.
                made._compiled_call_impl = functools.partial(_call, made)
            twin._modules[name] = made
        return twin


def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module.forward(*args, **kwargs)


class _Untouchable:
    """Fails whatever is done with it."""

    def _refuse(self, *_: object) -> NoReturn:
        raise Unrecognised("its maths depends on the layer's number")

    __eq__ = __ne__ = __bool__ = __hash__ = __index__ = _refuse


def poison_layer_numbers(twin: nn.Module) -> None:
    """Makes a probe without a cache fail if its result would differ from layer to layer."""
    for module in twin.modules():
        if modeling.LAYER_INDEX in vars(module):
            vars(module)[modeling.LAYER_INDEX] = _Untouchable()


def required_arguments(module: nn.Module) -> dict[str, None]:
    """None for each argument, after the first, that the forward insists on."""
    parameters = probe.parameters_of(module)[1:]
    return {
        p.name: None for p in parameters if p.default is p.empty and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    }


def input_width(module: nn.Module) -> int:
    """That of the first linear child, if there is one."""
    return next(filter(None, (getattr(child, "in_features", None) for child in module.children())), 8)


def has_only_small_tensors(module: nn.Module) -> bool:
    """Whether a stand-in for the module is cheap to make."""
    return all(t is None or t.numel() <= 2**20 for t in (*module._parameters.values(), *module._buffers.values()))
