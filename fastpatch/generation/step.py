"""One decode step at one size: its fixed inputs, its graph, and the checks that earn it trust."""

import functools
from typing import Any

import torch
from torch import Tensor

from fastpatch.compat import modeling
from fastpatch.generation import recording
from fastpatch.generation.cache import Store, layout_of, parts_of, static_cache
from fastpatch.generation.eligibility import NotReplayable
from fastpatch.generation.fusion import DecodeFusion
from fastpatch.ops.sparse.config import fewest_keys
from fastpatch.sparse.attention import sharing_selections
from fastpatch.sparse.rule import plans_of

_SMALLEST_CAPACITY = 512
_LARGEST_GROWTH = 8192
_LARGEST_WITH_WINDOWS = 32768  # beyond this, keeping all the text for sliding layers costs more than replay gains
# How far the logits of the static cache may lie from the stock cache's: another attention kernel rounds otherwise.
_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1}
_FP32_TOLERANCE, _TF32_TOLERANCE = 1e-4, 2e-2


def _capacity(length: int) -> int:
    """With room for one more token: a power of two, and then a multiple of _LARGEST_GROWTH."""
    return max(min(1 << length.bit_length(), (length // _LARGEST_GROWTH + 1) * _LARGEST_GROWTH), _SMALLEST_CAPACITY)


def _capacities(model: Any, parts: list[Any]) -> list[int]:
    """Models with a table of positions may not see past its end."""
    limit = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    lengths = [part.get_seq_length() for part in parts]
    capacities = list(map(_capacity, lengths))
    if capacities[0] > _LARGEST_WITH_WINDOWS and any(layer.is_sliding for layer in parts[0].layers):
        raise NotReplayable(f"the text has reached {_LARGEST_WITH_WINDOWS} tokens, and the model has sliding windows")
    if isinstance(limit, int) and lengths[0] < limit:
        capacities[0] = min(capacities[0], limit)
    return capacities


def _tensors(model: Any, inputs: dict[str, Any], parts: list[Any]) -> dict[str, tuple[Tensor, int | None]]:
    """Each tensor input, with the part of the cache whose length its second axis has. None means one token."""
    batch = len(parts[0].layers[0].keys)
    lengths = [parts[0].get_seq_length() + 1, parts[-1].get_seq_length()]
    masks = ["decoder_attention_mask", "attention_mask"] if model.config.is_encoder_decoder else ["attention_mask"]
    if len(masks) != len(parts):
        raise NotReplayable("its cross-attention cache is not what its config suggests")
    found: dict[str, tuple[Tensor, int | None]] = {}
    for name, value in inputs.items():
        part = masks.index(name) if name in masks else None
        if name == "encoder_outputs":
            value, part = value[0], 1
        if isinstance(value, Tensor):
            rank = 3 if name == "encoder_outputs" else 2
            if value.dim() != rank or value.shape[:2] != (batch, 1 if part is None else lengths[part]):
                raise NotReplayable(f"its {name} has a shape that a step does not")
            found[name] = value, part
        elif not (value is None or isinstance(value, bool | int | float | str) or name in modeling.CACHE_KEYWORDS):
            raise NotReplayable(f"its {name} is a {type(value).__name__}")
    if len(masks) == 2 and "attention_mask" not in found:  # the spare room after the encoder's output needs one
        found["attention_mask"] = torch.ones(batch, lengths[1], dtype=torch.bool, device=model.device), 1
    return found


def signature_of(model: Any, inputs: dict[str, Any]) -> tuple[Any, ...]:
    """Equal for the steps that one graph can serve. Raises if none can."""
    if (cache := modeling.cache_among(inputs)) is None:
        raise NotReplayable("it keeps no key-value cache")
    parts = parts_of(cache)
    layouts, tensors = tuple(map(layout_of, parts)), _tensors(model, inputs, parts)
    if len(parts) == 2 and not tensors["attention_mask"][0].any(1).all():
        raise NotReplayable("a row of its encoder's mask hides every token")  # so the spare room would count
    return (
        type(cache),
        layouts,
        tuple(_capacities(model, parts)),
        tuple((name, x.dtype, x.shape[2:]) for name, (x, _) in tensors.items()),
        tuple((name, value) for name, value in inputs.items() if isinstance(value, bool | int | float | str)),
    )


def _require_free_memory(size: int, device: torch.device) -> None:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if torch.cuda.mem_get_info(device)[0] + idle < size:
            raise torch.OutOfMemoryError


def _distance(ours: Tensor, expected: Tensor) -> float:
    """The worst row's relative error. Some models rule tokens out with an infinite or huge logit."""
    ordinary = expected.abs() < 1e4
    difference, expected = ((x.float()).where(ordinary, 0).norm(dim=-1) for x in (ours - expected, expected))
    return (difference / expected).max().item()


class Step:
    def __init__(self, model: Any, inputs: dict[str, Any]) -> None:
        cache = modeling.cache_among(inputs)
        parts = parts_of(cache)
        if parts[0].layers[0].keys.dtype in _TOLERANCES and not model._can_compile_fullgraph:
            # In fp32 the comparison settles it. Here, rounding could hide a small fault.
            raise NotReplayable("its class does not claim to work with a static cache")
        self.model, self.has_encoder = model, parts[0] is not cache
        capacities = _capacities(model, parts)
        self._is_sparse = any(capacities[0] >= fewest_keys(plan.config, 1) for plan in plans_of(model))
        self.stores = [Store(part, size, self._is_sparse) for part, size in zip(parts, capacities, strict=True)]
        _require_free_memory(self.bytes, model.device)  # to hand the cache back, which must not fail
        self.position = torch.zeros((), dtype=torch.long, device=model.device)
        self.cache_keyword = next(name for name in modeling.CACHE_KEYWORDS if inputs.get(name) is cache)
        self.settings = {name: x for name, x in inputs.items() if x is None or isinstance(x, bool | int | float | str)}
        self.fixed: dict[str, Tensor] = {}
        self.changing: list[tuple[str, int | None]] = []
        for name, (x, part) in _tensors(model, inputs, parts).items():
            length = 1 if part is None else self.stores[part].capacity
            self.fixed[name] = x.new_zeros(len(x), length, *x.shape[2:], device=model.device)
            if part != 1:
                self.changing.append((name, part))
        length = parts[0].get_seq_length()
        # The most tokens that the cache may hold after a step.
        self.limit = min(
            [self.stores[0].capacity, *(size for size in self.stores[0].windows if size and size > length)]
        )
        self.replay: recording.Replay | None = None
        self.feeder: recording.Replay | None = None  # turns its logits into the next inputs
        self.feeder_settings: Any = None
        self.recorded_at, self.is_trusted = 0, False
        self.output: Any = None  # the class of the model's

    @property
    def bytes(self) -> int:
        return sum(store.keys.nbytes + store.values.nbytes for store in self.stores)

    def load(self, inputs: dict[str, Any]) -> None:
        """Takes on a call's cache, and all else that stays the same from step to step."""
        parts = parts_of(modeling.cache_among(inputs))
        for store, part in zip(self.stores, parts, strict=True):
            store.load(part)
        for name, (x, _) in _tensors(self.model, inputs, parts).items():
            self.fixed[name].zero_()[:, : x.shape[1]] = x
        self.stores[0].summarize(self.fixed.get("attention_mask"))
        self.position.fill_(self.stores[0].length)

    def set_inputs(self, inputs: dict[str, Any]) -> None:
        store = self.stores[0]
        for name, part in self.changing:
            (self.fixed[name] if part is None else self.fixed[name][:, : store.length + 1]).copy_(inputs[name])
        self.position.fill_(store.length)

    def run(self) -> Tensor:
        assert self.replay
        logits = self.replay()
        self.stores[0].length += 1
        return logits

    def _forward(self, poisons: bool = False) -> Tensor:
        inputs = {**self.settings, **self.fixed}
        inputs[self.cache_keyword] = static_cache(self.stores, self.position, self.has_encoder)
        if "encoder_outputs" in inputs:
            inputs["encoder_outputs"] = modeling.encoder_output(inputs["encoder_outputs"])
        with DecodeFusion(self.model, poisons):
            return self.model(**inputs).logits

    def _checked_forward(self, expected: Tensor, selections: list[Tensor]) -> Tensor:
        with sharing_selections(selections, follows=True):
            static, dtype = self._forward(poisons=True), self.stores[0].keys.dtype
        if self.position != self.stores[0].length:
            raise NotReplayable("its steps advance the cache's length in place")
        exact_products = torch.backends.cuda.matmul.fp32_precision != "tf32"
        tolerance = _TOLERANCES.get(dtype, _FP32_TOLERANCE if exact_products else _TF32_TOLERANCE)
        if static.shape != expected.shape or not _distance(static, expected) <= tolerance:
            raise NotReplayable("a static cache changes its logits")
        return static

    def verify(self, stock: Any, selections: list[Tensor], beside: recording.Replay | None) -> None:
        """Given the stock result of the loaded step. One call records, and one at another position earns trust."""
        if extra := set(stock) - {"logits", "encoder_last_hidden_state", *modeling.CACHE_KEYWORDS}:
            raise NotReplayable(f"its steps also return {min(extra)}")
        check = functools.partial(self._checked_forward, stock.logits, selections)
        if self.replay is None:
            self.replay = recording.record(self._forward, self.position.device, beside, check)
            self.recorded_at, self.output = self.stores[0].length, type(stock)
        elif self.stores[0].length != self.recorded_at:
            # The same kernels run, so anything that the graph froze shows, however little it moves the logits.
            static = check()
            if self._is_sparse:
                static = self._forward()  # with its own choice of blocks, as in the graph
            if not _distance(self.replay(), static) <= 1e-5:
                raise NotReplayable("a replayed step differs from an eager one")
            self.is_trusted = True
