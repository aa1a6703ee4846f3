"""Trains a T5 block on the fused path as a few ops, without going through its nested modules.

That merges its projections and casts, which makes flan-t5-base's step a fifth shorter even in a graph.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastpatch.compat import modeling
from fastpatch.ops.activation.activations import RELU
from fastpatch.ops.core.dispatch import FLOAT_TYPES, PLAIN_TENSORS, is_plain_float
from fastpatch.ops.linear.sublayers import Settings, attention_sublayer, feed_forward_sublayer
from fastpatch.patching.hooks import is_unhooked
from fastpatch.patching.rules.mlp import PatchedMlp
from fastpatch.patching.rules.norm import fusable_norm
from fastpatch.patching.swap import has_edited_class

_LARGEST_WEIGHT = 2**22  # past T5-large's, copying weights costs memory, and the host matters less
_CORES = {2: ("SelfAttention", "DenseReluDense"), 3: ("SelfAttention", "EncDecAttention", "DenseReluDense")}


class Sublayer(NamedTuple):
    whole: Any
    norm: Any
    core: Any  # an attention or an MLP
    dropout: Any


class Inputs(NamedTuple):
    """A block's first arguments on the fused path."""

    hidden: Tensor
    mask: Tensor  # [batch, 1, 1, keys], or empty
    bias: Any  # the table, () for no bias, or None in the block that makes it
    source: Tensor | None  # the encoder's output
    source_mask: Tensor | None


def is_block(module: nn.Module) -> bool:
    """Whether the module is laid out like a T5 block."""
    layers = module._modules.get("layer")
    if not isinstance(layers, nn.ModuleList) or len(layers) not in _CORES:
        return False
    pairs = zip(layers, _CORES[len(layers)], strict=True)
    if not all(_has(layer, "layer_norm", "dropout", core) for layer, core in pairs):
        return False
    *attentions, mlp = (sublayer.core for sublayer in sublayers_of(module))
    return (
        all(_has(x, *"qkvo", "n_heads", "key_value_proj_dim", "scaling", "dropout", "layer_idx") for x in attentions)
        and _has(mlp, "act", "dropout", "wo")
        and (_has(mlp, "wi") or _has(mlp, "wi_0", "wi_1"))
    )


def _has(module: nn.Module, *names: str) -> bool:
    return all(hasattr(module, name) for name in names)


def sublayers_of(block: Any) -> list[Sublayer]:
    """The parts of a module that `is_block`."""
    layers = block._modules["layer"]._modules.values()
    return [
        Sublayer(layer, layer._modules["layer_norm"], layer._modules[core], layer._modules["dropout"])
        for layer, core in zip(layers, _CORES[len(layers)], strict=True)
    ]


def skipped_paths(block: Any) -> list[str]:
    """The descendants whose code `run_sublayers` does without, but for the attentions."""
    layers = [f"layer.{index}" for index in range(len(block.layer))]
    skipped = [*layers, f"{layers[-1]}.DenseReluDense"]
    return [*skipped, *(f"{path}.dropout" for path in skipped)]


def is_unhooked_inside(module: nn.Module) -> bool:
    """Whether no descendant has a hook. The stack has ruled out global hooks."""
    for name, child in module._modules.items():
        if child is not None:
            hooked = child._forward_hooks or child._forward_pre_hooks or "forward" in child.__dict__
            hooked = hooked or child._backward_hooks or child._backward_pre_hooks or has_edited_class(child)
            if hooked and not is_unhooked(child, is_verified=name == "act"):  # which is fused, or else called
                return False
            if child._modules and not is_unhooked_inside(child):
                return False
    return True


def _rate(dropout: Any) -> float:
    return dropout.p if dropout.training else 0.0


def _gate_code(mlp: Any) -> int | None:
    is_fused = "wi" not in mlp._modules and isinstance(mlp, PatchedMlp) and not mlp.obstacle()
    return mlp._fastpatch_plan.code if is_fused else None


def _plain_weights(core: Any, names: Any, x: Tensor, dtypes: Any) -> list[Tensor] | None:
    weights = []
    for name in names:
        layer = core._modules[name]
        weight: Any = layer._parameters.get("weight") if type(layer) is nn.Linear else None
        if type(weight) not in PLAIN_TENSORS or layer._parameters.get("bias", True) is not None:
            return None
        if weight.dtype not in dtypes or weight.device != x.device:
            return None
        weights.append(weight)
    is_even = all(weight.shape == weights[0].shape for weight in weights[1:-1])
    return weights if is_even and weights[0].numel() <= _LARGEST_WEIGHT else None


def _operands(sublayers: list[Sublayer], x: Tensor, source: Any) -> list[tuple[Settings, Any, Any]] | None:
    """Each sublayer's settings, norm weight and other weights, or None unless all are plain."""
    casts = torch.is_autocast_enabled(x.device.type)
    dtype, dtypes = (torch.get_autocast_dtype(x.device.type), FLOAT_TYPES) if casts else (x.dtype, (x.dtype,))
    if source is not None and not (
        is_plain_float(source)
        and source.dtype in dtypes
        and source.device == x.device
        and source.shape[::2] == x.shape[::2]
    ):
        return None
    found = []
    for sublayer in sublayers:
        core, norm = sublayer.core, fusable_norm(sublayer.norm, x)
        if norm is None or norm[0] is None or norm[0].dtype not in dtypes:
            return None
        common = dtype, norm[1], _rate(sublayer.dropout)
        if sublayer is not sublayers[-1]:
            names: Any = "qkvo"
            rate = core.dropout if core.training else 0.0
            settings = Settings(*common, rate, 0, core.key_value_proj_dim, core.scaling, core.is_causal)
        else:
            is_relu = "wi" in core._modules and type(core._modules["act"]) is nn.ReLU
            if (code := RELU if is_relu else _gate_code(core)) is None:
                return None
            names = ("wi", "wo") if is_relu else ("wi_0", "wi_1", "wo")
            settings = Settings(*common, _rate(core._modules["dropout"]), code)
        if (weights := _plain_weights(core, names, x, dtypes)) is None:
            return None
        found.append((settings, norm[0], weights))
    return found


def run_sublayers(sublayers: list[Sublayer], inputs: Inputs, cache: Any) -> tuple[Any, ...] | None:
    """Runs each sublayer as one op. Gives None unless the linear layers are small and plain, and nothing is cached."""
    x, mask, bias, source, source_mask = inputs
    if source is None or len(sublayers) == 2:
        sublayers, source = [sublayers[0], sublayers[-1]], None
    heads = sublayers[0].core
    if (cache is not None and not modeling.is_unfilled(cache, heads.layer_idx)) or (
        operands := _operands(sublayers, x, source)
    ) is None:
        return None
    bias = heads._bias_table(device=x.device) if bias is None else bias
    attentions: Any = (None, mask, None if type(bias) is tuple else bias), (source, source_mask, None)
    for (settings, norm_weight, weights), (keys_from, seen, table) in zip(operands[:-1], attentions, strict=False):
        key_mask = seen[:, 0, 0] if seen.shape[0] else None
        x, keys, values = attention_sublayer(settings, x, norm_weight, keys_from, key_mask, table, *weights)
        if cache is not None:
            modeling.fill(cache, heads.layer_idx, keys, values, is_cross=keys_from is not None)
    settings, norm_weight, weights = operands[-1]
    return feed_forward_sublayer(settings, x, norm_weight, *weights)[0], bias, None if source is None else ()
