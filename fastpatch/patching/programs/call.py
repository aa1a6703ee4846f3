"""One call of a layer, taken apart into its tensors and two keys."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.compat import caches, modeling
from fastpatch.ops.attention.packed_tokens import PackedTokens
from fastpatch.ops.attention.texts import Texts
from fastpatch.programs.symbolic.tracer import Untraceable
from fastpatch.programs.templates import CONSTANTS

ALIGNMENT = 16  # of an address, the most that any choice of kernel goes by


class LayerCall:
    """Calls with the same `form` differ only in their `layouts`, and in the values of their tensors."""

    __slots__ = (
        "_cache_index",
        "_facts",
        "_inputs",
        "_layouts",
        "_options",
        "_places",
        "args",
        "cache",
        "form",
        "given",
        "held_keys",
        "is_packed",
        "kwargs",
        "layouts",
        "numbers",
        "seeds_dropout",
    )

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        cache_index: int | None,
        held: list[Any],
        *,
        is_repeat: bool,
        takes_numbers: bool = False,
    ) -> None:
        """`held` has the layer's weights. A call `is_repeat` if a checkpoint repeats one that a program has run.

        With `takes_numbers`, the ints and floats among its arguments are inputs of its program, and not in its form.
        """
        self.args, self.kwargs, self._cache_index = args, kwargs, cache_index
        self.cache: Any = None
        self.is_packed = False
        self.held_keys: tuple[Tensor, ...] | None = None  # of the cache, if a program may extend them itself
        self.given: list[Tensor] = []  # its tensors, as they came
        self._places: dict[int, int] = {}
        self._options: list[tuple[dict[Any, Any], dict[Any, Any]]] = []  # its dictionaries, each with a copy
        self._inputs: list[Any] | None = None
        self._facts: list[Any] = [autocast_settings(), torch.is_inference_mode_enabled(), *kwargs]
        self._layouts: list[Any] = []
        if modeling.LONGEST_TEXTS[0] in kwargs:
            kwargs = kwargs | dict.fromkeys(self.unread_numbers, 0)
        values = *args, *kwargs.values()
        self.numbers = {at: x for at, x in enumerate(values) if x.__class__ in (int, float)} if takes_numbers else {}
        if self.numbers:  # A graph's stand-in for one would take its hash for a use of the value.
            self._layouts += (x if type(x) in CONSTANTS else id(x) for x in self.numbers.values())
            self._facts += self.numbers
            values = tuple(x.__class__() if at in self.numbers else x for at, x in enumerate(values))
        self._add(values)
        self.seeds_dropout = _may_draw_other_masks(is_repeat)
        if torch.is_grad_enabled():
            self._facts.append(self.seeds_dropout)
            self._facts.append(bytes([getattr(x, "requires_grad", False) for x in (*self.given, *held)]))
        self.form: Hashable = tuple(self._facts)
        self.layouts: Hashable = tuple(self._layouts)

    @property
    def unread_numbers(self) -> dict[str, int]:
        """The keywords that change with each batch. They stay out of the form, and so a trace must not read them."""
        return {name: x for name in modeling.LONGEST_TEXTS if type(x := self.kwargs.get(name)) is int}

    @property
    def is_unchanged(self) -> bool:
        """Whether its dictionaries hold what they did before the layer ran."""
        return all(list(map(id, live.values())) == list(map(id, old.values())) for live, old in self._options)

    @property
    def device(self) -> torch.device:
        return self.given[0].device

    @property
    def inputs(self) -> list[Any]:
        """Its tensors, as a program takes them.

        After a convolution, as in Whisper, the hidden states are transposed, and would stay so through all layers. One
        copy here spares each norm its own.
        """
        if self._inputs is None:
            self._inputs = tensors = self.given
            if (x := tensors[0]).dim() == 3 and x.stride(2) != 1:
                dense = x.contiguous()
                self._inputs = [dense if other is x else other for other in tensors]
        return self._inputs

    @property
    def is_copied(self) -> bool:
        return self.inputs is not self.given

    @property
    def mask_at(self) -> int | None:
        """The place among its tensors of its one boolean mask with a row for each token, if it has as many keys."""
        if (x := self.given[0]).dim() < 3:
            return None
        shape = len(x), 1, x.shape[1], x.shape[1]
        places = [at for at, mask in enumerate(self.given) if mask.dtype is torch.bool and mask.shape == shape]
        return places[0] if len(places) == 1 else None

    def packed(self, tokens: PackedTokens, texts: Texts) -> "LayerCall":
        """The same call, as a packed program takes it."""
        twin = copy.copy(self)
        twin.is_packed, twin._inputs = True, [tokens, *texts, *self.inputs]
        twin.layouts = self.layouts, tokens.count, len(texts.tiles)
        return twin

    def _add(self, values: tuple[Any, ...]) -> None:
        facts, tensors, index = self._facts, self.given, self._cache_index
        facts.append(len(values))
        for value in values:
            kind = type(value)
            if kind is Tensor and value.layout is torch.strided and not value.is_nested:
                first_place = self._places.setdefault(id(value), len(tensors))  # which shows one that is given twice
                facts.append((value.dtype, value.device, value.dim(), first_place))
                self._layouts += value.shape, value.stride(), value.data_ptr() % ALIGNMENT
                tensors.append(value)
            elif kind in CONSTANTS:
                facts.append((kind, value))
            elif kind is tuple:
                self._add(value)
            elif kind is dict and CONSTANTS.issuperset(map(type, value.values())):
                self._options.append((value, dict(value)))
                facts += kind, *value
                self._add(tuple(value.values()))
            elif self.cache is None and index is not None and (layout := caches.layout_at(value, index)):
                self.cache, self.held_keys = value, caches.keys_to_extend(value, index)
                facts += kind, self.held_keys is None
                self._layouts.append(layout)
                self._add(self.held_keys or ())
            else:
                raise Untraceable(f"takes a {kind.__name__} that no program can")

    @property
    def copies(self) -> dict[int, Tensor]:
        """The `inputs`, by the ids of the tensors that were given."""
        return dict(zip(map(id, self.given), self.inputs, strict=True))

    def arguments_with(
        self, cache: Any, tensors: dict[int, Tensor], numbers: Sequence[Any] = ()
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with another cache, other tensors for those with these ids, and maybe other numbers."""
        swaps = tensors if self.cache is None else tensors | {id(self.cache): cache}
        values = list(_swapped((*self.args, *self.kwargs.values()), swaps))
        for at, number in zip(self.numbers, numbers, strict=False):
            values[at] = number
        return tuple(values[: len(self.args)]), dict(zip(self.kwargs, values[len(self.args) :], strict=True))


def _may_draw_other_masks(is_repeat: bool) -> bool:
    """A reentrant checkpoint runs a layer without gradients, and then with them. Nothing shows whether a program has
    made the first of those runs, so both must draw the masks of the layer as written.
    """
    if not torch.is_grad_enabled() or (node := torch._C._current_autograd_node()) is None:  # type: ignore[attr-defined]
        return torch.is_grad_enabled()
    return is_repeat and "CheckpointFunction" not in node.name()


def _swapped(value: Any, swaps: dict[int, Any]) -> Any:
    return tuple(_swapped(item, swaps) for item in value) if type(value) is tuple else swaps.get(id(value), value)


def autocast_settings() -> Hashable:
    if not torch._C._is_any_autocast_enabled():
        return None
    return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu"))
