"""Finishes a plain call with the GPU feeding itself: after each step, a second graph picks the token and moves on."""

import contextlib
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationMixin

from fastpatch.generation import recording
from fastpatch.generation.choice import Choice, Transcript
from fastpatch.generation.session import Session, sole_generator
from fastpatch.generation.step import Step


def _input_names(model: Any) -> list[str]:
    prefix = "decoder_" if model.config.is_encoder_decoder else ""
    return [prefix + name for name in ("input_ids", "position_ids", "attention_mask")]


def has_plain_inputs(model: Any) -> bool:
    """Whether a step's inputs follow from the last step's in transformers' usual way."""
    names = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"
    return all(getattr(getattr(model, name), "__func__", None) is getattr(GenerationMixin, name) for name in names)


def can_feed(step: Step | None) -> bool:
    return step is not None and {name for name, _ in step.changing} <= set(_input_names(step.model))


def _feed(step: Step, choice: Choice) -> Tensor:
    assert step.replay
    tokens, positions, mask = map(step.fixed.get, _input_names(step.model))
    assert tokens is not None
    step.position.add_(1)
    if positions is not None:
        positions.add_(1)
    if mask is not None:
        mask.index_fill_(1, step.position.view(1), 1)
    chosen = choice(step.replay.result)
    tokens.copy_(chosen.clamp(min=0))  # the next step is queued before the host sees that there was no token
    return chosen


def _generator_of(device: torch.device) -> Any:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def _feeder(step: Step, choice: Choice) -> Any:
    """`_feed` as a graph where possible. Recording runs it, so the step's inputs must be set afterwards."""
    eager, device = functools.partial(_feed, step, choice), step.position.device
    if step.feeder_settings != choice.settings:
        with sole_generator() as is_sole:
            if not is_sole:
                return eager
            assert step.replay
            step.feeder = step.feeder_settings = None
            generator = _generator_of(device)
            state = generator.get_state()
            with contextlib.suppress(RuntimeError), torch.inference_mode(False), torch.no_grad():
                step.position.zero_()
                step.replay.result.zero_()
                step.feeder = recording.record(eager, device, step.replay, eager)
            generator.set_state(state)
            step.feeder_settings = choice.settings
    return step.feeder or eager


def _sprint(session: Session, inputs: dict[str, Any], choice: Choice, transcript: Transcript, count: int) -> Tensor:
    """Runs `count` steps, or to the end of the text. The host reads each token while the GPU works on the next."""
    step = session.running
    assert step
    device, feed = step.position.device, _feeder(step, choice)
    backend, generator = torch.get_device_module(device), _generator_of(device)
    stream = backend.current_stream(device)
    step.set_inputs(inputs)

    def queue() -> tuple[Tensor, Any]:
        step.run()
        session.replays += 1
        tokens, arrival = feed().to("cpu", non_blocking=True, copy=True), backend.Event()
        arrival.record(stream)
        return tokens, arrival

    pending = queue()
    for remaining in reversed(range(count)):
        (tokens, arrival), state = pending, generator.get_state()
        if remaining:
            pending = queue()
        arrival.synchronize()
        transcript.add(tokens)
        if remaining and not transcript.room:
            generator.set_state(state)  # stock never ran the step that is queued, and later draws must be stock's
            break
    return tokens.to(device)


def finish(session: Session, inputs: dict[str, Any], choice: Choice, transcript: Transcript) -> Tensor:
    """Takes the next step's inputs. Steps that change the size of the cache, or verify a graph, go one at a time."""
    tokens_name, positions, mask = _input_names(session.model)
    while transcript.room:
        step = session.running
        count = min(step.limit - step.stores[0].length - 1, transcript.room) if step else 0
        if count > 0:
            tokens = _sprint(session, inputs, choice, transcript, count)
        else:
            tokens, count = choice(session.step(session.model, **inputs).logits), 1
            transcript.add(tokens)
        inputs = {**inputs, tokens_name: tokens}
        if inputs.get(positions) is not None:
            inputs[positions] = inputs[positions] + count
        if inputs.get(mask) is not None:
            inputs[mask] = F.pad(inputs[mask], (0, count), value=1)
    return transcript.close()
