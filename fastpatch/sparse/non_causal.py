"""Sparse attention in encoders and diffusion models, at run time.

Whether a call is long self-attention follows from its shapes, and so a layer's program holds that as a guard. Any other
call goes on as if nothing were sparse. A long one is a single line of the program, which calls `attend` each time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from fastpatch.ops.attention.flash import attention_fallback
from fastpatch.ops.attention.sdpa import SDPA_FUNCTIONS, Attention, unplanned_sdpa
from fastpatch.ops.sparse import attention as sparse
from fastpatch.ops.sparse.block_attention import block_attention
from fastpatch.patching import sdpa
from fastpatch.sparse.attention import SparsePlan, are_plain, extra_operand
from fastpatch.sparse.key_mask import padding_of


@dataclass(frozen=True)
class NonCausalPlan(SparsePlan):
    """Equal layers share a program, and so a tally. That counts all their calls."""

    def attend_if_long(self, call: Attention, extra: str | None = None) -> Tensor | None:
        """[batch, queries, heads, head_size], or None for a call that stays dense. `extra` names any other operand."""
        if not are_plain(*call[:3]) or not sparse.is_sparse(*call[:3], self.config, causal=False):
            return None
        self.tally.obstacle = _oddity(call) or extra
        return None if self.tally.obstacle else self.attend(*call[:4], call.scale)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
        if has_torch_function((q, k, v)):
            return handle_torch_function(self.attend, (q, k, v), q, k, v, mask, scale)
        key_mask = None if mask is None else padding_of(mask, q, k)
        if mask is not None and key_mask is None:
            self.tally.obstacle = "a mask that is more than padding"
            return unplanned_sdpa(q, k, v, mask, scale=scale, enable_gqa=True).transpose(1, 2).contiguous()
        self.tally.obstacle, (q, k, v) = None, Attention(q, k, v).as_autocast_would()[:3]
        scale = q.shape[3] ** -0.5 if scale is None else scale
        selection = sparse.select(q, k, key_mask, scale, self.config, self.tally.on(q.device)[0], causal=False)
        return block_attention(q, k, v, *selection, scale, False)


def _oddity(call: Attention) -> str | None:
    q, k, v = call[:3]
    if call.is_causal:
        return "causal attention"
    if call.dropout_p:
        return "dropout"
    has_own_keys = q.shape[1] % k.shape[1] == 0 if call.enable_gqa else q.shape[1] == k.shape[1]
    if not has_own_keys or q.shape[0] != k.shape[0] or k.shape != v.shape or q.shape[3] != k.shape[3]:
        return "keys that are broadcast, or values of another size"
    # The one wide head of an image decoder would otherwise run in PyTorch, slower than dense.
    return attention_fallback(torch.float16, torch.device("cpu"), int(q.shape[3])) and "a head size without a kernel"


def is_given_a_context(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a module gets two sequences of one length, as in cross-attention that SDPA's shapes would not show."""
    given = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.dim() == 3 and x.is_floating_point()]
    return any(x is not given[0] and x.shape[1] == given[0].shape[1] for x in given)


class SparseSdpa(TorchFunctionMode):
    """Catches SDPA however deep a module calls it, as diffusers' do through a processor and a table of backends."""

    def __init__(self, plan: NonCausalPlan) -> None:
        super().__init__()
        self._plan = plan

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in SDPA_FUNCTIONS and (out := self._plan.attend_if_long(Attention(*args, **kwargs))) is not None:
            return out.transpose(1, 2)
        return func(*args, **kwargs)


def _sparse_or_dense(module: Any, q: Tensor, k: Tensor, v: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) <= 1:
        mask, is_causal = args[0] if args else kwargs["attention_mask"], kwargs.get("is_causal")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        is_grouped = getattr(module, "num_key_value_groups", 1) > 1
        call = Attention(q, k, v, mask, kwargs.get("dropout", 0.0), is_causal, kwargs.get("scaling"), is_grouped)
        if (out := module._fastpatch_plan.attend_if_long(call, extra_operand(kwargs))) is not None:
            return out, None
    return sdpa.sdpa_or_kernel(module, q, k, v, *args, **kwargs)


NON_CAUSAL_ATTENTION = sdpa.Table(_sparse_or_dense)
