"""The inputs of a recorded step, at fixed addresses. Positions and the mask follow from the cache's length."""

import enum
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpatch.compat import caches
from fastpatch.compat.generation import Inputs, Model, names_of
from fastpatch.generation.state.adapter import Cursor
from fastpatch.generation.state.cache import CacheLayout
from fastpatch.graphs.failures import NotReplayable

ENCODED, ENCODER_MASK = "encoder_outputs", "attention_mask"
_NEVER = torch.iinfo(torch.long).max


class Role(enum.Enum):
    COPIED = enum.auto()  # as it is given
    POSITIONS = enum.auto()  # kept as its distance from the cache's length
    MASK = enum.auto()  # kept as the length from which each slot shows
    GROWING = enum.auto()  # has an entry for each token so far, and is padded with zeros
    RECENT_MASK = enum.auto()  # of a model without keys: the new tokens' columns alone
    ENCODER = enum.auto()  # the same for all steps of a call, and padded like the cross-attention keys


class Slot(NamedTuple):
    name: str
    role: Role
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class InputLayout:
    """Equal for the steps that one graph can serve, on one StaticCache."""

    width: int  # new tokens
    cache_keyword: str
    slots: tuple[Slot, ...]
    settings: tuple[tuple[str, Any], ...]
    encoded_class: Any  # of the encoder's outputs, if there are any
    padded_masks: frozenset[str] | None = None  # the masks that hide something, where the graph may depend on that

    @property
    def form(self) -> "InputLayout":
        """Equal for the layouts that differ only in the sizes of their tensors."""
        return replace(self, slots=tuple(slot._replace(shape=(0,) * len(slot.shape)) for slot in self.slots))


def width_of(model: Model, inputs: Inputs) -> int:
    tokens = inputs.get(names_of(model).tokens)
    tokens = inputs.get("inputs_embeds") if tokens is None else tokens
    if not isinstance(tokens, Tensor) or tokens.dim() < 2:
        raise NotReplayable("its steps take no tokens")
    return tokens.shape[1]


def padded_masks(model: Model, inputs: Inputs) -> frozenset[str]:
    """The names of the masks that hide something. It waits for the GPU."""
    masks = {name: inputs.get(name) for name in (names_of(model).mask, ENCODER_MASK)}
    return frozenset(name for name, x in masks.items() if isinstance(x, Tensor) and not x.all())


def can_pad_encoder(model: Model, inputs: Inputs) -> bool:
    """Whether a mask reaches the cross-attention, token for token. A speech model's is over frames, if it has one."""
    if not model.config.is_encoder_decoder or inputs.get(ENCODED) is None:
        return False
    mask = inputs.get(ENCODER_MASK)
    return model.main_input_name == "input_ids" and (mask is None or mask.shape == inputs[ENCODED][0].shape[:2])


def layout_of(model: Model, inputs: Inputs, cache: CacheLayout, length: int) -> InputLayout:
    """`length` is the cache's. Raises NotReplayable for inputs that no graph can take."""
    names, width, keyword = names_of(model), width_of(model, inputs), caches.keyword_in(inputs)
    assert keyword
    slots, settings, encoded_class = [], [], None
    pads_encoder = can_pad_encoder(model, inputs)
    for name, value in inputs.items():
        if name == ENCODED and value is not None:
            encoded_class, value = type(value), value[0]
        if isinstance(value, Tensor):
            role, shape = Role.COPIED, tuple(value.shape)
            if name == ENCODED or (name == ENCODER_MASK != names.mask):
                role, shape = Role.ENCODER, (shape[0], cache.cross_capacity, *shape[2:]) if pads_encoder else shape
            elif name == names.mask and len(shape) == 2 and not cache.capacity:
                role, shape = Role.RECENT_MASK, (shape[0], width)
            elif name == names.mask and shape[1:] == (length + width,):
                role, shape = Role.MASK, (shape[0], cache.capacity)
            elif name in (names.positions, "cache_position") and not value.is_floating_point():
                role = Role.POSITIONS
            elif length and shape[1:2] == (length + width,):
                role, shape = Role.GROWING, (shape[0], cache.capacity, *shape[2:])
            slots.append(Slot(name, role, shape, value.dtype))
        elif value is None or isinstance(value, bool | int | float | str):
            settings.append((name, value))
        elif name != keyword:
            raise NotReplayable(f"its {name} is a {type(value).__name__}")
    if pads_encoder and inputs.get(ENCODER_MASK) is None:
        settings = [setting for setting in settings if setting[0] != ENCODER_MASK]
        slots.append(Slot(ENCODER_MASK, Role.ENCODER, (len(inputs[ENCODED][0]), cache.cross_capacity), torch.bool))
    return InputLayout(width, keyword, tuple(slots), tuple(settings), encoded_class)


class StaticInputs:
    def __init__(self, layout: InputLayout, device: torch.device) -> None:
        self.layout = layout
        self.tensors = {
            name: torch.zeros(shape, dtype=torch.long if role is Role.MASK else dtype, device=device)
            for name, role, shape, dtype in layout.slots
        }

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.tensors.values())

    def load(self, inputs: Inputs, length: int, *, is_new_call: bool) -> None:
        for name, role, _, _ in self.layout.slots:
            given, static = inputs.get(name), self.tensors[name]
            if role is Role.ENCODER:
                if is_new_call:
                    count = inputs[ENCODED][0].shape[1] if given is None or name == ENCODED else given.shape[1]
                    static.zero_()[:, :count] = True if given is None else given[0] if name == ENCODED else given
            elif role is Role.MASK:
                static.copy_(torch.arange(static.shape[1], device=static.device))
                if given is not None:
                    static[:, : given.shape[1]].masked_fill_(given.to(static.device) == 0, _NEVER)
            elif role is Role.GROWING:
                static.zero_()[:, : inputs[name].shape[1]] = inputs[name]
            elif role is Role.POSITIONS:
                torch.sub(inputs[name].to(static.device), length, out=static)
            else:
                static.copy_(inputs[name][:, -static.shape[1] :] if role is Role.RECENT_MASK else inputs[name])

    def at(self, cursor: Cursor) -> Inputs:
        """The inputs of a recorded step, but for the cache."""
        inputs = dict(self.layout.settings)
        for name, role, _, dtype in self.layout.slots:
            value = self.tensors[name]
            if role is Role.MASK:
                value = (value < cursor.end).to(dtype)
            inputs[name] = value + cursor.start if role is Role.POSITIONS else value
        if self.layout.encoded_class:
            cls, encoded = self.layout.encoded_class, inputs[ENCODED]
            inputs[ENCODED] = cls([encoded]) if cls in (tuple, list) else cls(last_hidden_state=encoded)
        return inputs
