"""One call of a model's forward, as leaves that a graph can hold."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from fastpatch.compat import caches, modeling
from fastpatch.graphs.capture import autocast_dtype
from fastpatch.graphs.failures import NotReplayable
from fastpatch.ops.core.dispatch import PLAIN_TENSORS
from fastpatch.passes.tree import Flat, cloned, flatten, unflatten
from fastpatch.patching.padding import forward as padding
from fastpatch.patching.t5.attention import with_path_chosen

_LARGEST_HOST_TENSOR = 16  # as a cache's window size; its values count as settings
_masks_read = WeakTensorKeyDictionary()


@dataclass(frozen=True)
class Call:
    forward: Callable[..., Any]
    device: torch.device
    autocast: torch.dtype | None
    structure: Hashable  # of (args, kwargs)
    leaves: list[Any]
    names: dict[str, int]  # of the arguments that are tensors, each with its place in `leaves`
    host_inputs: tuple[int, ...] = ()  # the places of the numbers and host tensors whose values are not in the key

    @classmethod
    def of(
        cls,
        forward: Callable[..., Any],
        device: torch.device,
        parameter_names: Sequence[str],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> "Call":
        if any(map(caches.is_known_part, args)):
            raise NotReplayable("it takes a cache by position")
        structure, leaves = flatten((args, kwargs))
        if not (places := {id(x): index for index, x in enumerate(leaves) if isinstance(x, Tensor)}):
            raise NotReplayable("it takes no tensor")
        named = (*zip(parameter_names, args, strict=False), *kwargs.items())
        names = {name: places[id(x)] for name, x in named if id(x) in places}
        return cls(forward, device, autocast_dtype(device), structure, leaves, names)

    @property
    def key(self) -> Hashable:
        """Equal for calls that differ only in the values of their tensors and of their host inputs."""
        facts = [(type(x), x) if type(x) not in PLAIN_TENSORS else self._describe(x) for x in self.leaves]
        for at in self.host_inputs:
            facts[at] = facts[at][:-1]
        return self.structure, self.autocast, torch.is_grad_enabled(), *facts

    def host_values(self) -> dict[int, Hashable]:
        """Of the arguments that are numbers or tensors on the host, by their places in `leaves`."""
        parts = self.structure.children  # type: ignore[attr-defined]
        given = {at: self.leaves[at] for part in parts for at in part.children if type(at) is int}
        on_host = {at: x for at, x in given.items() if type(x) in PLAIN_TENSORS and x.device != self.device}
        numbers: dict[int, Hashable] = {at: x for at, x in given.items() if type(x) in (int, float)}
        return numbers | {at: self._describe(x)[-1] for at, x in on_host.items()}

    def _describe(self, leaf: Tensor) -> tuple[Any, ...]:
        if leaf.device == self.device:
            return leaf.shape, leaf.dtype
        if leaf.is_cpu and leaf.numel() <= _LARGEST_HOST_TENSOR and not leaf.requires_grad:
            return leaf.shape, leaf.dtype, tuple(leaf.flatten().tolist())
        raise NotReplayable(f"one of its inputs is on {leaf.device}")

    @property
    def inputs(self) -> dict[str, Tensor]:
        """The arguments that are tensors."""
        return {name: self.leaves[at] for name, at in self.names.items()}

    @property
    def masks(self) -> dict[int, Tensor]:
        """By their places in `leaves`."""
        return {at: self.leaves[at] for name, at in self.names.items() if name.endswith("attention_mask")}

    def packing(self, keywords: dict[str, Any]) -> Hashable:
        """Tells apart the calls for which stock would build its mask in another way. It may wait for the GPU.

        Given positions but no mask or cache, transformers looks for texts that are packed in one row. A capture always
        takes the path for those, and whether that suits unpacked rows can depend on the positions at which they start.
        """
        positions = self.inputs.get("position_ids")
        if positions is None or positions.dim() != 2 or "attention_mask" in self.names or caches.keyword_in(keywords):
            return None
        is_packed, *starts = torch.cat([(positions.diff() != 1).any()[None], positions[:, :1].flatten()]).tolist()
        return "packed" if is_packed else tuple(starts)

    def is_unchanged(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the arguments that it was made from still hold what they did, apart from a cache."""
        keyword = caches.keyword_in(kwargs)
        (old_args, old_kwargs), skipped = unflatten(self.structure, self.leaves), {keyword: None} if keyword else {}
        try:
            now, before = flatten((args, kwargs | skipped)), flatten((old_args, old_kwargs | skipped))
        except NotReplayable:
            return False
        return now.structure == before.structure and all(map(operator.is_, now.leaves, before.leaves))

    def on(self, twin: nn.Module) -> "Call":
        """The same call, of a twin of the model."""
        return replace(self, forward=functools.partial(_forward_of, twin))

    def with_leaves(self, leaves: list[Any]) -> "Call":
        return replace(self, leaves=leaves)

    def shifted(self) -> "Call | None":
        """A call that is as valid, with its tokens and features moved by one place. None if that changes nothing."""
        tokens, masks = [at for name, at in self.names.items() if name.endswith("input_ids")], self.masks
        moved = {
            at: x.roll(1, -1)
            for at, x in enumerate(self.leaves)
            if isinstance(x, Tensor) and x.dim() and x.device == self.device
            if at in tokens or (x.is_floating_point() and at not in masks)
        }
        if all(torch.equal(x, self.leaves[at]) for at, x in moved.items()):
            return None
        return self.with_leaves([moved.get(at, x) for at, x in enumerate(self.leaves)])

    def unmasked(self) -> "Call | None":
        """The call with masks that hide nothing. None if its own are such."""
        full = {at: torch.ones_like(x) for at, x in self.masks.items() if x.dim() == 2 and not x.all()}
        return self.with_leaves([full.get(at, x) for at, x in enumerate(self.leaves)]) if full else None

    def copy(self) -> "Call":
        return self.with_leaves(cloned(self.leaves))

    def run(self) -> Flat:
        """The result of an eager call, on a cache of its own."""
        args, kwargs = unflatten(self.structure, self.leaves)
        return result_of(self.forward(*args, **kwargs), kwargs)


def _forward_of(twin: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = with_path_chosen(twin, args, kwargs)
    return padding.call(twin, twin.forward, modeling.parameter_names(type(twin)), args, kwargs)


def hides_nothing(mask: Tensor) -> bool:
    """The answer is kept, so that a decoder does not wait for its encoder to read the same mask again."""
    version = not mask.is_inference() and mask._version
    if (known := _masks_read.get(mask)) is None or known[0] != version:
        known = _masks_read[mask] = version, bool(mask.all())
    return known[1]


def differentiable(leaves: Sequence[Any]) -> list[int]:
    """The places of the tensors that need a gradient."""
    return [at for at, x in enumerate(leaves) if isinstance(x, Tensor) and x.requires_grad]


def _given_caches(kwargs: dict[str, Any]) -> list[Any]:
    cache = kwargs.get(caches.keyword_in(kwargs) or "")
    return [] if cache is None else [cache, *caches.parts_of(cache)] if caches.is_paired(cache) else [cache]


def result_of(output: Any, kwargs: dict[str, Any]) -> Flat:
    """All that a call has done: what it returned, and what it left in the cache that it was given."""
    given = _given_caches(kwargs)
    return flatten((output, list(map(vars, given))), given)


def hand_over(result: Flat, kwargs: dict[str, Any]) -> Any:
    """The reverse of `result_of`: fills the caller's cache, and returns the output."""
    given = _given_caches(kwargs)
    output, states = unflatten(*result, given)
    for cache, state in zip(given, states, strict=True):
        vars(cache).update(state)
    return output
