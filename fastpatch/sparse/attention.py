"""Sparse attention in a model's layers, at run time. It stands in for transformers' SDPA function."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.attention.sdpa import Attention
from fastpatch.ops.core.dispatch import PLAIN_TENSORS, is_transformed
from fastpatch.ops.sparse import attention as sparse
from fastpatch.ops.sparse.block_attention import block_attention
from fastpatch.ops.sparse.config import SparseAttentionConfig
from fastpatch.patching import sdpa
from fastpatch.patching.rules.rope import RopePlan
from fastpatch.sparse.key_mask import key_mask_of

SUMMARIES = "_fastpatch_summaries"  # on the keys of a cache that keeps them
_selections = threading.local()


class Tally:
    """The blocks that were kept and visible, in prefill and in decode. A causal layer's starts with each prompt."""

    __slots__ = (
        "_counts",
        "obstacle",
    )  # A layer's programs do not look inside such an object, and so outlast its changes.

    def __init__(self) -> None:
        self._counts: dict[torch.device, Tensor] = {}  # graphs hold their addresses
        self.obstacle: str | None = None  # why its last call could not be sparse

    def __reduce__(self) -> Any:
        return Tally, ()

    def on(self, device: torch.device) -> Tensor:
        if device not in self._counts:
            with torch.inference_mode(False):
                self._counts[device] = torch.zeros(2, 2, dtype=torch.long, device=device)
        return self._counts[device]

    def reset(self) -> None:
        for counts in self._counts.values():
            counts.zero_()

    def total(self) -> Tensor:
        return sum(
            (counts.cpu() for counts in self._counts.values()), torch.zeros(2, 2, dtype=torch.long, device="cpu")
        )


@dataclass(frozen=True)
class SparsePlan:
    config: SparseAttentionConfig
    rope: RopePlan | None
    tally: Tally = field(default_factory=Tally)


@contextlib.contextmanager
def sharing_selections(selections: list[Tensor], follows: bool) -> Iterator[None]:
    """One pass notes its lists, and another follows them: rounding alone would let the two choose differently."""
    unfollowed = iter(selections)

    def follow(lists: Tensor) -> None:
        if (noted := next(unfollowed, None)) is not None:  # a step just short of min_length chose nothing
            lists[..., : noted.shape[-1]] = noted

    _selections.share = follow if follows else selections.append
    try:
        yield
    finally:
        del _selections.share


def are_plain(*operands: Any) -> bool:
    return all(type(x) in PLAIN_TENSORS and x.dim() == 4 and not x.is_meta for x in operands) and not is_transformed()


def extra_operand(kwargs: dict[str, Any]) -> str | None:
    """Names a keyword of transformers' SDPA function that changes the scores."""
    return next((x for x in ("sliding_window", "position_bias", "softcap", "s_aux") if kwargs.get(x) is not None), None)


def _oddity(module: Any, q: Tensor, k: Tensor, v: Tensor, kwargs: dict[str, Any]) -> str | None:
    """What SDPA would get besides plain tensors, a mask and a scale."""
    is_causal = kwargs.get("is_causal")
    if not are_plain(q, k, v):
        return "tensors that are not plain"
    if not (module.is_causal if is_causal is None else is_causal) or q.shape[2] > k.shape[2]:
        return "attention that is not causal"
    heads = k.shape[1] * getattr(module, "num_key_value_groups", 1)
    if q.shape[:2] != (len(k), heads) or k.shape[:3] != v.shape[:3]:
        return "keys that are broadcast"
    return "dropout" if kwargs.get("dropout") else extra_operand(kwargs)


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: float | None) -> Tensor | None:
    """None if this call stays dense."""
    plan, queries, kept = module._fastpatch_plan, q.shape[2], getattr(k, SUMMARIES, None)
    if mask is None and queries > 1:  # any later keys are a static cache's spare room
        k, v = k[:, :, :queries], v[:, :, :queries]
    if queries == k.shape[2]:
        plan.tally.reset()
    if not sparse.is_sparse(q, k, v, plan.config):
        return None
    key_mask = None if mask is None else key_mask_of(module, mask, q, k)
    if mask is not None and key_mask is None:
        plan.tally.obstacle = "a mask that hides more, or less, than padding and the future"
        return None
    q, k, v = Attention(q, k, v).as_autocast_would()[:3]
    scale, tally = q.shape[3] ** -0.5 if scale is None else scale, plan.tally.on(q.device)[int(queries == 1)]
    key_mask, lists = sparse.select(q, k, key_mask, scale, plan.config, tally, kept)
    if share := getattr(_selections, "share", None):
        share(lists)
    return block_attention(q, k, v, key_mask, lists, scale, True)


def _sparse_or_dense(module: Any, q: Tensor, k: Tensor, v: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    tally = module._fastpatch_plan.tally
    tally.obstacle = "unknown arguments" if len(args) > 1 else _oddity(module, q, k, v, kwargs)
    if tally.obstacle:
        tally.reset()
    else:
        out = _attend(module, q, k, v, args[0] if args else kwargs["attention_mask"], kwargs.get("scaling"))
        if out is not None:
            return out, None
    return sdpa.sdpa_or_kernel(module, q, k, v, *args, **kwargs)


SPARSE_ATTENTION = sdpa.Table(_sparse_or_dense)
