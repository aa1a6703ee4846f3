"""T5 attention on the kernel, at run time.

A hook on the stack decides for the whole call. On the fused path, masks are [batch, 1, 1, keys] or empty, the position
bias that layers hand on is its small table, and the FUSED keyword tells each attention so. Otherwise all is stock, but
for a contiguous bias, the choice of SDPA's kernel and, in a recorded decode step, our kernel for those.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from fastpatch.compat import caches, modeling
from fastpatch.guards.patches import Guards
from fastpatch.ops.attention.flash import MAX_TRAINED_HEAD_SIZE, attention
from fastpatch.ops.attention.sdpa import unplanned_sdpa
from fastpatch.ops.core.dispatch import HALF_TYPES, is_intercepted, is_transformed
from fastpatch.ops.core.library import has_tensor_cores
from fastpatch.patching.hooks import is_watched
from fastpatch.patching.overlay import Overlay, with_globals
from fastpatch.patching.sdpa import DENSE_ATTENTION, TORCH_ATTENTION, redirected, why_not_original
from fastpatch.patching.swap import Patched, has_foreign_forward, has_hub_forward, stock_class
from fastpatch.pickles import pickled_as
from fastpatch.programs.symbolic.tracer import as_constant

FUSED = "fastpatch_fused"
BIAS_CHILD = "relative_attention_bias"
# By the guards that alike attentions share, as do their copies and twins.
_buckets: weakref.WeakKeyDictionary[Guards, dict[Any, Tensor]] = weakref.WeakKeyDictionary()


def attend(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    *,
    scaling: float,
    dropout: float,
    position_bias: Any,
    **_: Any,
) -> Any:
    causal, key_mask = module.is_causal and q.shape[2] > 1, mask[:, 0, 0] if mask.shape[0] else None
    table = None if type(position_bias) is tuple else position_bias
    if table is None and key_mask is None and not (causal or module.training):
        return unplanned_sdpa(q, k, v, scale=scaling).transpose(1, 2), None
    if k.shape[0] != q.shape[0]:  # one encoded input for all rows
        k, v = (x.expand(q.shape[0], -1, -1, -1) for x in (k, v))
    return attention(q, k, v, scaling, causal, key_mask, table, dropout), None


class _AlwaysOurs:
    @staticmethod
    def get_interface(*_: Any) -> Any:
        return attend


def buckets_by_distance(module: nn.Module, radius: int, device: torch.device) -> Tensor:
    """Stock's own buckets, as this device rounds them: its embedding is swapped for one that gives the index."""
    indexing = Overlay(module, **{BIAS_CHILD: lambda buckets: buckets[..., None]})
    return stock_class(module).compute_bias(indexing, 1, 2 * radius + 1, device, past_seen_tokens=radius).flatten()


class PatchedT5Attention(Patched):
    label = "FastT5Attention"
    _fastpatch_plan: int  # the distance from which the bias stays the same

    def _fastpatch_release(self) -> None:
        _buckets.pop(self._fastpatch_guards, None)

    def compute_bias(self, *args: Any, **kwargs: Any) -> Tensor:
        # SDPA's fast kernels refuse the permuted view that stock returns.
        return super().compute_bias(*args, **kwargs).contiguous()  # type: ignore[misc]

    def _bias_table(self, *_: Any, device: Any = None, **__: Any) -> Tensor | tuple[()]:
        """The bias by distance, as [heads, 2 * radius + 1], or () for no bias.

        It is handed on as a plain tensor, or reentrant checkpointing would lose its gradient.
        """
        if not self.has_relative_attention_bias:
            return ()
        embedding: Any = self._modules[BIAS_CHILD]
        known = _buckets.setdefault(self._fastpatch_guards, {})
        key = self._fastpatch_plan, device or embedding.weight.device
        if (buckets := known.get(key)) is None:
            with torch.inference_mode(False):  # a later backward pass saves them
                buckets = buckets_by_distance(self, *key)
            if type(buckets) is Tensor:  # and not a tracer's, which must not outlive it
                buckets.tolist()  # waits, so that other streams may read them
                known[key] = as_constant(buckets)
        return embedding(buckets).T.contiguous()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        fused = kwargs.pop(FUSED, None)
        if fused is None and (is_compiling() or self.obstacle()):
            return super().forward(*args, **kwargs)
        forward = super().forward.__func__  # type: ignore[attr-defined]
        if fused is None:
            is_static = hasattr(modeling.cache_among(kwargs), caches.STATIC)
            return redirected(forward, DENSE_ATTENTION if is_static else TORCH_ATTENTION)(self, *args, **kwargs)
        if not fused:
            return forward(Overlay(self, compute_bias=super().compute_bias), *args, **kwargs)  # type: ignore[misc]
        forward = with_globals(forward, (modeling.ATTENTION_TABLE, _AlwaysOurs))
        # Claiming a bias keeps the forward from building one of zeros.
        overlay = Overlay(self, **self._modules, has_relative_attention_bias=True, compute_bias=self._bias_table)
        return forward(overlay, *args, **kwargs)


def is_attention(module: nn.Module) -> bool:
    return "has_relative_attention_bias" in vars(module) and hasattr(type(module), "compute_bias")


def _runs_other_code(module: nn.Module) -> bool:
    return has_foreign_forward(module) or has_hub_forward(module)


def _attentions_ready(module: nn.Module) -> bool | None:
    """Whether all attentions from here down are ours, with no hook on the way to them. None if there are none."""
    ready: bool | None
    if is_attention(module):
        bias = module._modules.get(BIAS_CHILD)
        ready = isinstance(module, PatchedT5Attention) and not module._fastpatch_guards.broken(module)
        ready = ready and (bias is None or not is_watched(bias))
    else:
        ready = _children_ready(module)
    return ready and not is_watched(module) and not ("forward" in module.__dict__ and _runs_other_code(module))


def _children_ready(module: nn.Module) -> bool | None:
    ready = None
    for child in module._modules.values():
        if child is not None and child._modules and (found := _attentions_ready(child)) is not None:
            if not found:
                return False
            ready = True
    return ready


def _is_training(stack: nn.Module, arguments: dict[str, Any]) -> bool:
    values = itertools.chain(arguments.values(), stack.parameters())
    return stack.training or (torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in values))


def _trains_on_kernel(stack: Any) -> bool:
    """Whether the kernel would take a training call. The reference would keep a bias for each layer."""
    weight = next(stack.parameters())
    return (
        weight.is_cuda
        and (weight.dtype in HALF_TYPES or torch.is_autocast_enabled("cuda"))
        and getattr(stack.config, "d_kv", 1) in range(8, MAX_TRAINED_HEAD_SIZE + 1, 8)
        and has_tensor_cores(weight.get_device())
    )


def _is_step_without_kernel(stack: Any, tokens: Any) -> bool:
    """Whether this is a single token that would take the reference, which cannot better stock's shared bias."""
    return type(tokens) is Tensor and tokens.shape[1:] == (1,) and not (tokens.is_cuda and stack.dtype in HALF_TYPES)


def _has_stock_attention(stack: Any) -> bool:
    name = modeling.attention_implementation(stack)
    return name == "eager" or (name == "sdpa" and not why_not_original())


def _can_fuse(stack: Any, arguments: dict[str, Any]) -> bool:
    given = {name for name, value in arguments.items() if value is not None}
    return (
        given <= modeling.T5_STACK_ARGUMENTS
        and bool(_children_ready(stack))  # first: an unpickled hook may be on a version that was never checked
        and _has_stock_attention(stack)
        and getattr(stack.config, "is_causal", True)
        and not arguments.get("output_attentions", stack.config.output_attentions)
        and modeling.holds_just_the_past(modeling.cache_among(arguments))
        and len(stack._forward_pre_hooks) == 1
        and not stack._forward_hooks_with_kwargs
        and not _runs_other_code(stack)
        and not is_transformed()
        and (not _is_training(stack, arguments) or _trains_on_kernel(stack))
    )


def fused_arguments(stack: Any, arguments: dict[str, Any]) -> dict[str, Any] | None:
    """The stack's arguments for the fused path, or None if its tokens or masks rule that out."""
    tokens: Any = arguments.get("input_ids" if arguments.get("inputs_embeds") is None else "inputs_embeds")
    if type(tokens) not in (Tensor, nn.Parameter) or tokens.dim() < 2:
        return None
    is_recorded = is_intercepted()  # by us, so that each answer from the GPU becomes a condition of the graph
    if tokens.is_cuda and torch.cuda.is_current_stream_capturing() and not is_recorded:
        return None
    cache, encoded = modeling.cache_among(arguments), arguments.get("encoder_hidden_states")
    past = cache.get_seq_length() if cache is not None and stack.is_decoder else 0
    lengths = {"attention_mask": past + tokens.shape[1]}
    if encoded is not None:
        lengths["encoder_attention_mask"] = encoded.shape[1]
    fused = {**arguments, FUSED: True}
    for name, length in lengths.items():
        # The stack builds a mask for None, and passes on any that has four axes.
        mask, fused[name] = arguments.get(name), tokens.new_empty((0, 0, 0, 0), dtype=torch.bool)
        if mask is None:
            continue
        if type(mask) is not Tensor or mask.shape != (len(tokens), length) or not mask.numel() or mask.is_meta:
            return None
        mask = mask.bool()
        sees_a_key = mask[:, 0] if stack.is_decoder and name == "attention_mask" else mask.any(1)
        if is_recorded:  # one graph serves any padding, but in training, where dropout must draw as it does eagerly
            unpadded, defined = stack.training and bool(mask.all()), bool(sees_a_key.all())
        else:
            unpadded, defined = torch.stack([mask.all(), sees_a_key.all()]).tolist()
            unpadded = unpadded and stack.training  # so that this call has the bits of its graph
        if not defined:  # what such a query gets depends on SDPA's kernel, so not even the bias may change
            return {**arguments, FUSED: False}
        if not unpadded:
            fused[name] = mask[:, None, None].to(tokens.device)
    return fused


@pickled_as("choose_path")
def choose_path(stack: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The stack's forward pre-hook."""
    if is_compiling() or getattr(vars(stack).get("forward"), "only_replays", False):
        return None
    return _fused_call(stack, args, kwargs)


def with_path_chosen(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Does the hook's work for a forward that replays, whose graphs then save its time too. Any module will do."""
    is_stack = choose_path in module._forward_pre_hooks.values()
    return (is_stack and _fused_call(module, args, kwargs)) or (args, kwargs)


def _fused_call(stack: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    arguments = dict(zip(modeling.parameter_names(stock_class(stack)), args, strict=False), **kwargs)
    if len(arguments) != len(args) + len(kwargs) or _is_step_without_kernel(stack, arguments.get("input_ids")):
        return None
    if not _can_fuse(stack, arguments):
        return None
    fused = fused_arguments(stack, arguments)
    return fused and ((), fused)
