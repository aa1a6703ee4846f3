"""A model's forward under skip_padding=True, and on texts that come packed.

Whether the layers skip any padding depends on the call. So the model's hidden states get their zeros here, afterwards.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from fastpatch.compat import modeling
from fastpatch.patching.loss.rule import output_layer
from fastpatch.patching.methods import Method
from fastpatch.patching.padding import context
from fastpatch.patching.padding.context import FORBIDDEN, Padding
from fastpatch.patching.padding.watchers import has_watchers
from fastpatch.pickles import pickled_as

SKIPS_PADDING = "_fastpatch_skips_padding"  # on each model under the option: whether it is a base model
_RUNS_PACKED = "it is large enough to run on its real tokens alone"

Arguments = dict[str, Any]


def _is_base_model(model: Any) -> bool:
    """Whether it has no head, and its hidden states are for the positions that its `attention_mask` is."""
    names = set(modeling.parameter_names(type(model)))
    takes_text = "attention_mask" in names and not names.isdisjoint(("input_ids", "inputs_embeds"))
    return takes_text and "decoder_input_ids" not in names and model.base_model is model and output_layer(model) is None


def _by_name(names: Sequence[str], args: Any, kwargs: Arguments) -> Arguments:
    return dict(zip(names, args, strict=False), **kwargs)


def _large_layouts(model: nn.Module, named: Arguments) -> Arguments:
    """The arguments that say where a call's real tokens lie, if it is large enough to gain from that.

    Given positions but no mask or cache, transformers looks for texts that share a row.
    """
    names = [name for name in named if name.endswith("attention_mask")] if SKIPS_PADDING in vars(model) else []
    if named.get("attention_mask") is None and modeling.cache_among(named) is None:
        names.append("position_ids")
    return {name: named[name] for name in names if context.is_large(model, named.get(name))}


def replay_obstacle(model: nn.Module, names: Sequence[str], args: Any, kwargs: Arguments) -> str | None:
    """The reason not to replay a call that may skip padding. It goes by shapes alone, as a graph's key does."""
    if (padding := context.current.get()) is not None:
        return None if padding is FORBIDDEN else _RUNS_PACKED
    return _RUNS_PACKED if _large_layouts(model, _by_name(names, args, kwargs)) else None


def _padding_to_skip(model: nn.Module, named: Arguments, real: Tensor | None) -> Padding | None:
    """For a large call it waits for the GPU, as transformers is about to."""
    large = _large_layouts(model, named)
    if real is not None:
        shape, may_gain = real.shape, "attention_mask" in large and context.can_read(real)
        if not (may_gain and context.has_enough_padding(model, real, int(real.sum()))):
            return None
    elif (positions := large.get("position_ids")) is not None and positions.dim() == 2:
        shape = positions.shape
        if not (context.can_read(positions) and (positions.diff() != 1).any()):
            return None
    else:
        return None
    padding = Padding(shape, real, functools.cache(lambda: not has_watchers(model)))
    # Inference mode counts no changes in place, so a layer could not tell that a hook has changed its mask.
    return padding if not torch.is_inference_mode_enabled() or padding.is_unwatched() else None


def _with_zeros(states: Any, real: Tensor) -> Any:
    if type(states) is tuple:
        return tuple(_with_zeros(x, real) for x in states)
    is_hidden = isinstance(states, Tensor) and states.dim() == 3 and states.shape[:2] == real.shape
    return states.where(real.to(states.device)[..., None], 0) if is_hidden and states.is_floating_point() else states


def _output_with_zeros(output: Any, real: Tensor) -> Any:
    if not modeling.is_output(output):
        return _with_zeros(output, real)
    for name in "last_hidden_state", "hidden_states":
        if name in output:
            output[name] = _with_zeros(output[name], real)
    return output


def _real_tokens(named: Arguments) -> Tensor | None:
    """None without a mask of the tokens that are given, as in a call that continues a cache."""
    mask, embeddings = named.get("attention_mask"), named.get("inputs_embeds")
    tokens = named.get("input_ids") if embeddings is None else embeddings
    if not (isinstance(mask, Tensor) and isinstance(tokens, Tensor) and mask.dim() == 2):
        return None
    return mask != 0 if tokens.shape[:2] == mask.shape and mask.shape[1] > 1 else None


def call(model: nn.Module, forward: Callable[..., Any], names: Sequence[str], args: Any, kwargs: Arguments) -> Any:
    """Calls a model's forward, whose parameters have these names."""
    named = _by_name(names, args, kwargs)
    real = _real_tokens(named) if getattr(model, SKIPS_PADDING, False) else None
    may_skip = not is_compiling() and context.current.get() is None
    if padding := may_skip and _padding_to_skip(model, named, real):
        with context.skipping(padding):
            output = forward(*args, **kwargs)
    else:
        output = forward(*args, **kwargs)
    return output if real is None else _output_with_zeros(output, real)


@pickled_as("PaddingForward")
class PaddingForward(Method):
    """For a base model that has no forward of ours for replays, which would do the same."""

    name = "forward"

    def __init__(self, model: nn.Module, inner: Callable[..., Any] | None = None) -> None:
        super().__init__(model, inner)
        self._parameter_names = modeling.parameter_names(type(model))

    @property
    def is_stock_in_eval(self) -> bool:
        return self.inner is None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call(self.model, self.__wrapped__, self._parameter_names, args, kwargs)


def require_a_base_model(model: nn.Module) -> None:
    if not any(modeling.is_model(module) and _is_base_model(module) for module in model.modules()):
        raise ValueError("skip_padding: expected a transformers model that takes text and an attention_mask, got none")


def install(model: nn.Module) -> None:
    """It comes after all other forwards of ours."""
    for module in filter(modeling.is_model, model.modules()):
        vars(module)[SKIPS_PADDING] = is_base = _is_base_model(module)
        if is_base and not isinstance(vars(module).get("forward"), Method):
            PaddingForward.install(module)
