"""The `forward` that fused_loss=True puts on a model. Hooks would not do: PEFT calls `forward` past them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_compiling
from torch.utils._pytree import tree_map_only

from fastpatch.compat import formats, modeling
from fastpatch.patching.hooks import is_unhooked
from fastpatch.patching.loss import rule as loss
from fastpatch.patching.loss.logits import Logits, Projection
from fastpatch.patching.methods import Method
from fastpatch.patching.padding.training import skipping_unseen_padding
from fastpatch.pickles import pickled_as


@pickled_as("Forward")
class Forward(Method):
    """Once the head is unpatched, it changes nothing."""

    name = "forward"

    def __init__(self, model: nn.Module, inner: Callable[..., Any] | None = None) -> None:
        super().__init__(model, inner)
        self.labels_at = modeling.parameter_names(type(model)).index("labels")
        self._paths: list[list[str]] = []

    @property
    def is_stock_in_eval(self) -> bool:  # a property, or functools.wraps would copy it to others' wrappers
        return self.inner is None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        labels = args[self.labels_at] if len(args) > self.labels_at else kwargs.get("labels")
        # A second patch_model leaves one of us inside accelerate's wrapper, and the outer one decides.
        if labels is None or not self.model.training or is_compiling() or loss.open_heads.get() is not None:
            return self.__wrapped__(*args, **kwargs)
        named = dict(zip(modeling.parameter_names(type(self.model)), args, strict=False), **kwargs) if args else kwargs
        return skipping_unseen_padding(self.model, named, functools.partial(self._without_logits, args, kwargs))

    def _without_logits(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        heads = self._heads()
        made: dict[nn.Module, list[Projection]] = {head: [] for head, is_open in heads.items() if is_open}
        token = loss.open_heads.set(made)
        try:
            output = self.__wrapped__(*args, **kwargs)
        finally:
            loss.open_heads.reset(token)
        if any(made.values()):
            output = tree_map_only(Logits, _settled, output, is_leaf=lambda x: not isinstance(x, dict | tuple | list))
        loss.last_obstacles.update({head: _obstacle(made.get(head)) for head in heads})
        return output

    def _heads(self) -> dict[nn.Module, bool]:
        """Each head, and whether its result gets to the model without a hook seeing it.

        Walking the whole model takes milliseconds, so it is done again only if a head has left its place.
        """
        if not (self._paths and all(_way_to(self.model, path) for path in self._paths)):
            self._paths = [name.split(".") for name, x in self.model.named_modules() if isinstance(x, loss.PatchedHead)]
        return {way[-1]: all(map(is_unhooked, way)) for path in self._paths if (way := _way_to(self.model, path))}


def _way_to(module: Any, path: list[str]) -> list[nn.Module] | None:
    """The modules down to a head, or None if that is not where the path leads."""
    way = []
    for name in path:
        if (module := module._modules.get(name)) is None:
            return None
        way.append(module)
    return way if isinstance(module, loss.PatchedHead) else None


def _heads_in(model: nn.Module) -> set[nn.Module]:
    return {x for x in model.modules() if isinstance(x, loss.PatchedHead)}


def _is_fused(projection: Projection) -> bool:
    return projection.has_loss and not projection.is_computed


def _settled(logits: Logits) -> Any:
    return None if _is_fused(logits.projection) else logits.value()


def _obstacle(made: list[Projection] | None) -> str | None:
    if made is None:
        return "a module around it has a hook, or is sharded or offloaded"
    if not made:
        return "the last training call did not run it on plain tensors"
    return None if all(map(_is_fused, made)) else "the last training call needed its logits whole"


def bypassed_heads(model: nn.Module) -> set[nn.Module]:
    """Those that have not run, and whose model's forward does not lead to ours."""

    def is_ours(layer: object) -> bool:
        return isinstance(layer, Forward)

    served = [x for x in model.modules() if "forward" in vars(x) and is_ours(inspect.unwrap(x.forward, stop=is_ours))]
    return {head for head in _heads_in(model) if head not in loss.last_obstacles}.difference(*map(_heads_in, served))


def quantized_heads(model: nn.Module) -> set[nn.Module]:
    """Those for which the fused loss was asked. Their own patch is that of a quantised layer."""
    layers = [loss.output_layer(x) for x in model.modules() if isinstance(vars(x).get(Forward.name), Forward)]
    return {head for layer in layers if layer is not None for head, _ in formats.layers_of(layer)}


def install(module: nn.Module) -> None:
    if loss.output_layer(module) is not None:
        Forward.install(module)
