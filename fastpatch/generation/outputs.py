"""What a recorded step returns: its logits, and the attention weights of a call that asks for them.

All lie side by side in one [batch, tokens, columns] tensor, so that every check of the logits covers the weights too.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.compat import generation
from fastpatch.compat.generation import ATTENTION_FIELDS, CROSS_ATTENTIONS
from fastpatch.generation.state.cache import CacheLayout, StaticCache
from fastpatch.graphs.failures import NotReplayable


def _slots(field: str, layout: CacheLayout) -> int:
    return layout.cross_capacity if field == CROSS_ATTENTIONS else layout.capacity


@dataclass(frozen=True)
class StepOutputs:
    cls: Any
    name: str  # of the logits, or of a backbone's hidden states
    columns: int  # of those
    heads: dict[str, list[int]]  # in each layer, for each field of attention weights

    @classmethod
    def of(cls, output: Any) -> "StepOutputs":
        """Takes the output of a real step."""
        logits = output[name := generation.result_name(output)]
        weights = {field: output[field] for field in ATTENTION_FIELDS if field in output}
        for x in (x for layers in weights.values() for x in layers):
            if not isinstance(x, Tensor) or (x.dim(), x.dtype, x.shape[0::2]) != (4, logits.dtype, logits.shape[:2]):
                raise NotReplayable("its attention weights are of an unknown kind")
        heads = {field: [x.shape[1] for x in layers] for field, layers in weights.items()}
        return cls(type(output), name, logits.shape[-1], heads)

    def joined(self, output: Any, layout: CacheLayout) -> Tensor:
        """The weights of stock's step get zeros for the spare slots, as those of a step on a static cache have."""
        parts = [output[self.name]]
        for field in self.heads:
            for x in output[field]:
                spare = _slots(field, layout) - x.shape[3]
                parts.append((F.pad(x, (0, spare)) if spare else x).transpose(1, 2).flatten(2))
        return torch.cat(parts, 2) if len(parts) > 1 else parts[0]

    def split(self, joined: Tensor, cache: StaticCache) -> dict[str, Any]:
        """After the step. The logits are a view, and the weights are the caller's to keep."""
        if not self.heads:
            return {self.name: joined}
        fields: dict[str, Any] = {self.name: joined[..., : self.columns]}
        rest = joined[..., self.columns :].clone()
        for field, heads in self.heads.items():
            slots, keys = _slots(field, cache.layout), cache.cross_length if field == CROSS_ATTENTIONS else cache.length
            weights, rest = rest.tensor_split([sum(heads) * slots], 2)
            layers = weights.unflatten(2, (-1, slots))[..., :keys].transpose(1, 2).split(heads, 1) if heads else ()
            fields[field] = tuple(x.contiguous() for x in layers)
        return fields
