"""Runs transformers' own generate and decoding loops, with a Session taking the model's place in each decode step."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers.generation import utils

from fastpatch.compat import modeling
from fastpatch.generation import choice, sprint
from fastpatch.generation.eligibility import NotReplayable
from fastpatch.generation.owner import Owner
from fastpatch.generation.session import Session, generating
from fastpatch.patching.overlay import Overlay, with_globals

_REPLAYED_LOOPS = ("_sample", "_beam_search")
# transformers' own, but they call the user's code or keep state that one step too many would disturb.
_OBSERVERS = ("PrefixConstrained", "ClassifierFreeGuidance", "Watermark")


class _LateStopCheck(utils.DeferredStopCheck):
    """Reads whether to stop a step late, so that the host queues the next step while the GPU runs this one."""

    @staticmethod
    def is_supported(*_: Any, **__: Any) -> bool:
        return True

    def __init__(self, input_ids: torch.Tensor, *args: Any) -> None:
        super().__init__(input_ids, *args)
        self._generator = torch.cuda.default_generators[input_ids.get_device()]
        self._offsets = [0, 0]

    def __call__(self, *args: Any) -> bool:
        self._offsets = [self._offsets[1], self._generator.get_offset()]
        return super().__call__(*args)

    def finish(self) -> int:
        surplus = super().finish()
        if surplus:  # later draws must be stock's too
            self._generator.set_offset(self._offsets[0])
        return surplus


def _is_unobserved(arguments: dict[str, Any]) -> bool:
    """Whether nobody could tell that the loop ran one step past its end."""
    callbacks = [type(callback) for callback in (*arguments["logits_processor"], *arguments["stopping_criteria"])]
    return arguments.get("streamer") is None and all(
        cls.__module__.startswith("transformers.") and not any(name in cls.__name__ for name in _OBSERVERS)
        for cls in callbacks
    )


def _check_call(model: Any, name: str, arguments: dict[str, Any]) -> None:
    config = arguments["generation_config"]
    if name not in _REPLAYED_LOOPS or config.is_assistant:
        raise NotReplayable("assisted decoding changes the number of tokens from step to step")
    if getattr(type(model), name) is not getattr(utils.GenerationMixin, name) or hasattr(model, "_reorder_cache"):
        raise NotReplayable("the model has a decoding loop of its own")
    if config.output_attentions or config.output_hidden_states:
        raise NotReplayable("attentions or hidden states were asked for")
    if arguments.get("synced_gpus") or model._valid_auto_compile_criteria(arguments, config):
        raise NotReplayable("the call is compiled, or synchronised across GPUs")


def _decode(name: str, stand_in: Any, input_ids: torch.Tensor, /, **arguments: Any) -> Any:
    owner: Owner = stand_in._fastpatch_owner
    model, loop = owner.model, getattr(type(owner.model), name)
    if not owner.lock.acquire(blocking=False):
        owner.replayed, owner.reason = False, "another call was using the graphs"
        return loop(model, input_ids, **arguments)
    try:
        try:
            _check_call(model, name, arguments)
            session = Session(owner)
        except NotReplayable as error:
            session, owner.replayed, owner.reason = None, False, str(error)
        return loop(model, input_ids, **arguments) if session is None else _replay(session, name, input_ids, arguments)
    finally:
        owner.lock.release()


class _Finished(Exception):
    """Carries the whole text out of transformers' loop."""


def _sample_then_sprint(session: Session, prompt: torch.Tensor, arguments: dict[str, Any]) -> Any:
    """transformers' loop runs until a graph does. The rest happens within its next step, under its settings."""
    text = prompt

    def prepare(input_ids: torch.Tensor, **kwargs: Any) -> Any:
        nonlocal text
        text = input_ids
        return session.model.prepare_inputs_for_generation(input_ids, **kwargs)

    def step(model: Any, /, **inputs: Any) -> Any:
        if not sprint.can_feed(session.running):
            return session.step(model, **inputs)
        transcript = choice.Transcript(text, prompt.shape[1], arguments)
        raise _Finished(sprint.finish(session, inputs, choice.Choice(arguments), transcript))

    try:
        stand_in: Any = Overlay(session.model, step, prepare_inputs_for_generation=prepare)
        return utils.GenerationMixin._sample(stand_in, prompt, **arguments)
    except _Finished as finished:
        return finished.args[0]


def _replay(session: Session, name: str, input_ids: torch.Tensor, arguments: dict[str, Any]) -> Any:
    owner, loop = session.owner, getattr(utils.GenerationMixin, name)
    passed_in = getattr(modeling.cache_among(arguments), "_is_user_defined", False)
    keeps_cache = passed_in or arguments["generation_config"].return_dict_in_generate
    may_overrun = name == "_sample" and not keeps_cache
    try:
        if may_overrun and choice.is_plain(arguments) and sprint.has_plain_inputs(owner.model):
            return _sample_then_sprint(session, input_ids, arguments)
        if may_overrun and input_ids.is_cuda and _is_unobserved(arguments):
            loop = with_globals(loop, ("DeferredStopCheck", _LateStopCheck))
        return loop(Overlay(owner.model, session.step), input_ids, **arguments)
    finally:
        session.close(keeps_cache)
        owner.replayed = session.replays > 0
        unverified = "the call ended before a graph was verified, or other threads were generating"
        done = f"{session.replays} steps were replayed" + (f", until {session.reason}" if session.reason else "")
        owner.reason = done if session.replays else session.reason or unverified


def _redirected(name: str) -> Callable[..., Any]:
    # generate reads a loop's signature.
    return functools.wraps(getattr(utils.GenerationMixin, name))(lambda *args, **kwargs: _decode(name, *args, **kwargs))


# generate looks its loop up on type(self).
_LOOPS = {name for name in utils.GENERATION_MODES_MAPPING.values() if hasattr(utils.GenerationMixin, name)}
_Redirecting = type("_Redirecting", (Overlay,), {name: _redirected(name) for name in _LOOPS})


def generate(owner: Owner, /, *args: Any, **kwargs: Any) -> Any:
    model, stock = owner.model, type(owner.model).generate  # type: ignore[attr-defined]
    if torch.compiler.is_compiling():
        return stock(model, *args, **kwargs)
    owner.replayed, owner.reason = False, "the call has a generate function of its own"
    with generating():
        custom = (
            len(args) > 10 or kwargs.get("custom_generate") is not None or kwargs.get("cache_implementation") == "paged"
        )
        if custom or stock is not utils.GenerationMixin.generate:
            return stock(model, *args, **kwargs)
        return stock(_Redirecting(model, _call, _fastpatch_owner=owner), *args, **kwargs)


def _call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)
