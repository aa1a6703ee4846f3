"""Where the state of one generate call is.

At any moment it is in one place. Either the stock cache holds it, or a leased static cache does and the stock cache has
views of that. `load` moves it one way, and `unload` the other, as it must before any eager step.
"""

import torch

from fastpatch.compat import caches
from fastpatch.compat.generation import Inputs
from fastpatch.generation.state.cache import StaticCache
from fastpatch.generation.step import Step
from fastpatch.graphs import memory
from fastpatch.graphs.cache import GraphLease


class CallCache:
    """`mask_name` is the model's argument for the mask over its cache."""

    def __init__(self, device: torch.device, mask_name: str) -> None:
        self._device, self._mask_name = device, mask_name
        self.lease: GraphLease | None = None
        self.stock: caches.Cache | None = None  # set while the static cache holds its state
        self.loaded_steps: dict[int, Step] = {}  # by width, those that hold this call's inputs
        self.ready_step: Step | None = None  # that was replayed last, or prepared

    @property
    def static(self) -> StaticCache:
        assert self.lease
        return self.lease.entry.cache

    @property
    def is_loaded(self) -> bool:
        return self.stock is not None

    def has_room(self, width: int) -> bool:
        static = self.static
        return static.length + width <= static.layout.limit and width <= static.layout.widest

    def copy_in(self, cache: caches.Cache, inputs: Inputs) -> None:
        """Fills the static cache for a check. The state stays where it is."""
        self.static.load(cache, inputs.get(self._mask_name))

    def load(self, step: Step, inputs: Inputs) -> None:
        """Makes a trusted step ready to run on these inputs."""
        layout = step.inputs.layout
        if self.stock is None:
            self.copy_in(cache := inputs[layout.cache_keyword], inputs)
            self.static.export(cache, copies=False)  # which frees the stock tensors
            self.stock = cache
        step.inputs.load(inputs, self.static.length, is_new_call=self.loaded_steps.get(layout.width) is not step)
        self.loaded_steps[layout.width] = step

    def adopt(self, step: Step, inputs: Inputs) -> None:
        """After a step's checks, which have left it and the static cache loaded with these inputs."""
        layout = step.inputs.layout
        self.stock, self.loaded_steps = inputs[layout.cache_keyword], {layout.width: step} if step.is_trusted else {}

    def show(self) -> None:
        """Brings the stock cache's views up to date."""
        if self.stock is not None:
            self.static.export(self.stock, copies=False)

    def unload(self, *, copies: bool) -> None:
        """Hands the state back to the stock cache, or leaves it views that nobody will read."""
        if self.stock is not None and copies:
            try:
                self.static.export(self.stock, copies=True)
            except torch.OutOfMemoryError:
                memory.evict(self._device)
                self.static.export(self.stock, copies=True)
        self.stock, self.loaded_steps, self.ready_step = None, {}, None
