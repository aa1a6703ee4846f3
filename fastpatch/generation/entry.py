"""The `generate` and `generate_batch` that patch_model puts on a model. They import no transformers until called."""

import functools
import logging
import sys
from typing import Any

import torch
from torch import nn

from fastpatch.compat import continuous_batching, experts, lora
from fastpatch.generation import routing
from fastpatch.generation.context import Generating, generating
from fastpatch.generation.graphs import DecodeGraphs
from fastpatch.generation.named_adapters import NamedAdapters, Twin
from fastpatch.generation.paged import offline
from fastpatch.graphs.outcome import History, Outcome
from fastpatch.graphs.recording import device_obstacle
from fastpatch.patching.cures import cure_for
from fastpatch.patching.methods import Method
from fastpatch.pickles import pickled_as

GENERATE = "generate"
_logger = logging.getLogger("fastpatch")


@pickled_as("Generate")
class Generate(Method):
    """A copy of the model gets one of its own, which records its own graphs."""

    name = GENERATE

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.graphs, self.history = DecodeGraphs(), History()
        experts.register()
        self._told: set[str] = set()  # the cures that have been logged

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        _serve_wrapper(lora.calling_wrapper(sys._getframe(1)))
        return self._run(self.model, args, kwargs)

    def on_twin(self, twin: Twin, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """The call that PEFT makes on a copy of the model, once it has given the twin its hooks, if any."""
        if (names := twin.names) is None:
            return self._run(self.model, args, kwargs)
        with twin.in_use():
            return self._run(model, args, kwargs, NamedAdapters(self.model, names))

    def _run(self, model: Any, args: Any, kwargs: dict[str, Any], adapters: NamedAdapters | None = None) -> Any:
        outcome = Outcome()
        try:
            with generating(Generating(self.graphs.budget)):
                return routing.generate(model, self.graphs, outcome, args, kwargs, adapters)
        finally:
            self.history.add(outcome)
            if not outcome.steps:
                self._log_cure(outcome.reason)

    def _log_cure(self, reason: str) -> None:
        """Not for a model on the CPU, whose user may have no GPU."""
        if (cure := cure_for(reason)) and cure not in self._told and not device_obstacle(self.model.device):
            self._told.add(cure)
            _logger.warning("fastpatch: generate is not replayed, as %s. To speed it up, %s.", reason, cure)

    def release(self) -> None:
        self.graphs.clear()


@pickled_as("GenerateBatch")
class GenerateBatch(Method):
    """It uses the graphs of the model's `Generate`. A call that it leaves to transformers is not counted."""

    name = continuous_batching.METHOD

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, outcome = self.model, Outcome()
        generate = installed_on(model)
        if generate and not routing.why_stock(model, (), {}):
            batch = continuous_batching.plain_batch(model, args, kwargs)
            with generating(Generating(generate.graphs.budget)):
                results = batch and offline.generate_batch(model, generate.graphs, batch, outcome)
            if results:
                generate.history.add(outcome)
                return results
        return self.__wrapped__(*args, **kwargs)


@pickled_as("GenerateWithAdapters")
class GenerateWithAdapters(Method):
    """On PEFT's wrapper. A call that names its rows' adapters runs on a twin, which keeps PEFT's hooks to that call."""

    name = GENERATE

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        wrapper = self.model
        model = None if kwargs.get(lora.NAMES) is None else lora.model_within(wrapper)
        if model is None or not (generate := installed_on(model)) or torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        twin = Twin(wrapper)
        copy = lora.model_within(twin.model)
        if copy is None or copy is model or twin.has_unknown_wrappers(copy):
            return self.__wrapped__(*args, **kwargs)
        vars(copy)[GENERATE] = functools.partial(generate.on_twin, twin, copy)
        try:
            return type(wrapper).generate(twin.model, *args, **kwargs)
        finally:
            del vars(copy)[GENERATE]  # or the cycle would keep the weights


@pickled_as("NoticeWrapper")
class NoticeWrapper(Method):
    """Finds PEFT's wrapper as it is put around a patched model. At the first call, others may already be under way."""

    name = lora.ASKED_WHEN_WRAPPED

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            _serve_wrapper(lora.calling_wrapper(sys._getframe(1)))
        return self.__wrapped__(*args, **kwargs)


def _serve_wrapper(module: nn.Module | None) -> None:
    if module is not None and lora.is_wrapper(module) and GENERATE not in vars(module):
        GenerateWithAdapters.install(module)


def installed_on(module: nn.Module) -> Generate | None:
    found = vars(module).get("generate")
    return found if isinstance(found, Generate) else None


def can_replay(module: nn.Module) -> bool:
    """Whether its class has transformers' generate."""
    return hasattr(type(module), "generate") and hasattr(type(module), "_sample")


def install(module: nn.Module) -> None:
    _serve_wrapper(module)
    if "generate" not in vars(module) and can_replay(module):
        Generate.install(module)
        NoticeWrapper.install(module)
        if GenerateBatch.name not in vars(module) and hasattr(type(module), GenerateBatch.name):
            GenerateBatch.install(module)
