"""Finds the parts of a model whose passes can replay by themselves."""

from collections.abc import Iterator

from torch import nn
from torch.jit import ScriptModule

from fastpatch.compat import modeling
from fastpatch.guards.origins import Origin, origin_of

_FEWEST_MODULES = 8


def _layers_of(module: nn.Module) -> list[nn.Module]:
    lists = (child for child in module.children() if isinstance(child, nn.ModuleList))
    return [layer for members in lists for layer in members if layer._modules and not modeling.is_model(layer)]


def _is_users(module: nn.Module) -> bool:
    return origin_of(type(module).__module__) is Origin.USER


def other_models_in(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that have no transformers model inside, and enough parts for a replay to save time.

    The user's code may keep one from replaying. The outermost modules of known libraries inside it then get their turn.
    """
    if modeling.is_model(module) or isinstance(module, ScriptModule):
        return
    parts = list(module.modules())
    if type(module).forward is nn.Module.forward or any(map(modeling.is_model, parts)):
        for child in module.children():
            yield from other_models_in(child)
    elif len(parts) >= _FEWEST_MODULES and not modeling.is_layer(module):
        yield module
        if _is_users(module):
            for child in module.children():
                yield from (x for x in other_models_in(child) if origin_of(type(x).__module__) is Origin.LIBRARY)


def stacks_in(module: nn.Module, is_in_a_model: bool = False) -> Iterator[nn.Module]:
    """The modules that run a transformers model's list of layers, such as LlamaModel or BertEncoder.

    One tensor comes out of such a stack, so it is what replays in training. Where the user's classes may keep a stack
    from replaying, each layer that has none of them counts as a stack of one.
    """
    is_in_a_model = is_in_a_model or modeling.is_model(module)
    layers = _layers_of(module) if is_in_a_model else []
    if layers:
        yield module
        stock = [layer for layer in layers if not any(map(_is_users, layer.modules()))]
        if _is_users(module) or len(stock) < len(layers):
            yield from (layer for layer in stock if not isinstance(layer, nn.ModuleList | nn.ModuleDict))
    for child in module.children():
        if not (layers and isinstance(child, nn.ModuleList)):
            yield from stacks_in(child, is_in_a_model)
