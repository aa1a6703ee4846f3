"""Stand-ins for modules that have children, so that a probe can run their forward at any size in milliseconds."""

import functools
import itertools
import weakref
import zlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fastpatch.compat import modeling
from fastpatch.patching.deferred import Deferred
from fastpatch.patching.probing import probe
from fastpatch.patching.probing.draws import restart_private_draws
from fastpatch.patching.probing.stand_in import private_copy, stand_in
from fastpatch.patching.probing.verdict import Unrecognised, is_scripted

BATCH, LENGTH = 5, 3  # a batch that does not unpack like a tuple of results
_MOST_FITTED = 4  # stubs, whose combinations are all tried
_MakeChild = Callable[[str, nn.Module], nn.Module | None]


class Escaped(Unrecognised):
    """A deferred result left the forward, where a hook could see it."""


class Stub(nn.Module):
    """In place of a child that a fusion leaves alone: some smooth function, with the child's output width."""

    results: int  # how many it returns

    def __init__(self, name: str, real: nn.Module) -> None:
        super().__init__()
        # A twin is in a reference cycle, which must not keep the model.
        vars(self).update(real=weakref.proxy(real), phase=zlib.crc32(name.encode()) % 100 / 10, results=1)
        self.weight = torch.zeros(1, dtype=torch.float32)  # some forwards cast to its dtype

    def __getattr__(self, name: str) -> Any:
        value = getattr(vars(self)["real"], name)
        if callable(value) or isinstance(value, Tensor):  # a probe must not run or change the real module
            raise AttributeError(name)
        return private_copy(value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor | Deferred))
        if isinstance(x, Deferred):
            raise Escaped("it passes the result that a fusion would skip to another module")
        features = torch.arange(getattr(self, "out_features", None) or getattr(self, "nf", x.shape[-1]))
        out = 2 * torch.sin(x[..., features % x.shape[-1]] + (features % 11).float() + self.phase)
        return out if self.results == 1 else (out, *[None] * (self.results - 1))


class Twin:
    """A stand-in that notes which children it calls. They come from `make_child`, or are stubs if that gives None."""

    def __init__(self, module: nn.Module, make_child: _MakeChild) -> None:
        self.called: set[str] = set()
        self.root = self._with_children("", module, stand_in(module), make_child)

    def _with_children(self, path: str, module: nn.Module, twin: nn.Module, make_child: _MakeChild) -> Any:
        for name, child in module._modules.items():
            inner = f"{path}.{name}" if path else name
            made = None
            if child is not None:
                made = None if is_scripted(child) else make_child(inner, child)
                made = Stub(inner, child) if made is None else self._with_children(inner, child, made, make_child)
                # torch calls this attribute in place of the hooks and forward, so global hooks stay quiet too.
                made._compiled_call_impl = functools.partial(self._call, inner, made)
            twin._modules[name] = made
        return twin

    def _call(self, path: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self.called.add(path)
        return module.forward(*args, **kwargs)

    def fit_stubs(self, x: Tensor, arguments: dict[str, Any]) -> None:
        """Finds how many results the forward expects from each child that has children of its own."""
        stubs = [stub for stub in self.root.modules() if isinstance(stub, Stub) and stub.real._modules][:_MOST_FITTED]
        guesses = list(itertools.product((2, 1, 3), repeat=len(stubs)))
        for counts in guesses:
            for stub, count in zip(stubs, counts, strict=True):
                stub.results = count
            try:
                probe.run(self.root, x, **arguments)
                return
            except probe.ProbeFailed:
                if counts == guesses[-1]:
                    raise

    def stepped_over(self, fused: Callable[..., Any], x: Tensor, **kwargs: Any) -> set[str]:
        """The children that `fused(root, x, **kwargs)` does without. It must give stock's values and gradients."""
        with probe.OpLog() as log:
            probe.run(self.root, x, **kwargs)
        log.refuse_changes_in_place()
        skipped: set[str] = set()
        for training in (True, False):
            for module in self.root.modules():
                vars(module)["training"] = training
            stock, called_by_stock = self._outcome(type(self.root).forward, x, kwargs)
            ours, called = self._outcome(fused, x, kwargs)
            if len(ours) != len(stock) or not all(map(probe.agree, ours, stock, [torch.float16] * len(ours))):
                raise Unrecognised("fusing it would change its results")
            skipped = called_by_stock - called
        return skipped

    def _outcome(self, forward: Callable[..., Any], x: Tensor, kwargs: dict[str, Any]) -> tuple[list[Any], set[str]]:
        self.called = set()
        restart_private_draws()  # for dropout
        x = x.detach().requires_grad_()
        others = {name: value.detach().requires_grad_() for name, value in kwargs.items() if isinstance(value, Tensor)}
        with torch.enable_grad():
            result = probe.run(self.root, x, through=forward, **kwargs | others)
            outputs = [out for out in (result if isinstance(result, tuple | list) else [result]) if out is not None]
            if not outputs or not all(isinstance(out, Tensor) and out.is_floating_point() for out in outputs):
                raise Unrecognised("it returns something other than floating-point tensors")
            if outputs[0].requires_grad:
                outputs += torch.autograd.grad(outputs[0].sin().sum(), [x, *others.values()], materialize_grads=True)
        return outputs, self.called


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
