"""The model as a loop sees it: text in, logits out. It keeps the arguments that transformers threads through a call."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from fastpatch.compat import caches, drafting, generation
from fastpatch.compat.cache_watch import CacheWatch
from fastpatch.compat.generation import Inputs, Model
from fastpatch.generation.loops.call import Call, is_users
from fastpatch.generation.prompt import run_prompt
from fastpatch.generation.session import Session
from fastpatch.generation.step import STEPS_TO_VERIFY
from fastpatch.generation.turns import host_turn
from fastpatch.graphs.closeness import is_same

_DRAFT_WIDTHS = (8, 16, 32)  # a draft's step is padded to one of these, so that few graphs serve all drafts

Method = TypeVar("Method", bound=Callable[..., Any])


def _between_callbacks(method: Method) -> Method:
    """For a method that uses the cache. From its end until the next such method, a use is a callback's."""

    @functools.wraps(method)
    def unwatched(decoder: "ModelDecoder", *args: Any) -> Any:
        decoder._stop_watching()
        result = method(decoder, *args)
        decoder._watch_cache()
        return result

    return cast(Method, unwatched)


class ModelDecoder(contextlib.AbstractContextManager["ModelDecoder"]):
    """Implements `loops.call.Decoder`. On leaving it, the cache in `model_kwargs` is an ordinary one."""

    def __init__(
        self, model: Model, call: Call, model_kwargs: Inputs, session: Session, *, is_given_a_cache: bool
    ) -> None:
        config = call.config
        self.model_kwargs, self._model, self._config = model_kwargs, model, config
        self._session, self._exits = session, contextlib.ExitStack()
        self._is_plain = generation.is_fed_plainly(model, model_kwargs)
        self._is_cache_users = is_given_a_cache or caches.is_users(self.cache)
        self._keeps_cache = self._is_cache_users or bool(config.return_dict_in_generate)
        # The user's code between two steps may change the model. A streamer's runs behind a step that ran ahead.
        self._has_callbacks, self._has_own_streamer = call.has_user_code, is_users(call.streamer)
        self._versions_ahead = 0
        returns_attentions = config.return_dict_in_generate and config.output_attentions
        self.attentions: list[Inputs] | None = [] if returns_attentions else None  # of each step
        self._covered = 0  # the length of the text that `model_kwargs` are for
        self._is_on_device, self._padding, self._wide_steps = True, 0, 0
        self._is_ahead = False
        self._is_causal: bool | None = None  # None until this call has had to find out
        self._watch: CacheWatch | None = None
        self._has_callback_used_cache = False

    def __exit__(self, *_: object) -> None:
        self._stop_watching()
        with self._exits:
            self._exits.callback(self._session.close, keeps_cache=self._keeps_cache)
            self._undo_step_ahead()  # if a callback has raised

    def _watch_cache(self) -> None:
        if self._is_cache_users and self._has_callbacks and caches.is_known(self.cache):
            self._watch = CacheWatch(self.cache, self._hand_back_cache)

    def _stop_watching(self) -> None:
        if self._watch:
            self._watch.stop()
            self._watch = None

    def _hand_back_cache(self) -> None:
        """A callback is about to use the cache, and must find it as stock would have it."""
        self._has_callback_used_cache = True
        self._undo_step_ahead()
        self._session.hand_back_cache()

    def _undo_step_ahead(self) -> None:
        if self._is_ahead:
            self._is_ahead = False
            self._session.discard()
            if self.attentions:
                self.attentions.pop()

    @property
    def cache(self) -> Any:
        return self.model_kwargs.get(caches.keyword_in(self.model_kwargs) or "")

    @property
    def has_begun(self) -> bool:
        """Whether the prompt has run."""
        return self._covered > 0

    def _can_run_ahead(self) -> bool:
        # A model that prepares its inputs in its own way may do something for the step that cannot be undone.
        must_undo = self._keeps_cache or self._has_own_streamer
        is_safe = self._is_plain or not (must_undo or generation.reads_outputs(self._model))
        is_ready = self._is_on_device and not (self._padding or self._has_callback_used_cache)
        can_run = is_safe and is_ready and self._session.can_run_ahead(must_undo=must_undo)
        return can_run and not (self._has_callbacks and self._session.has_model_changed())

    @_between_callbacks
    def prefill(self, input_ids: Tensor) -> Tensor:
        outputs = run_prompt(self._model, input_ids, self._config, self.model_kwargs, shows_cache=self._keeps_cache)
        self._begin(input_ids, outputs)
        return outputs.logits[:, -1].clone()  # a view would keep all the prompt's logits

    @_between_callbacks
    def prepare_step(self, text: Tensor) -> None:
        if self._is_plain and self._session.has_recorded:
            self._session.prepare(self._step_inputs(text, 1))

    @_between_callbacks
    def step(self, text: Tensor) -> Tensor:
        if self._has_callbacks:
            self._session.notice_changes()
        return self._logits(text, 1)[:, -1]

    @_between_callbacks
    def reorder(self, rows: Tensor) -> None:
        if not self._session.reorder(rows) and self.cache is not None:
            self.cache.reorder_cache(rows)

    @_between_callbacks
    def step_ahead(self, text: Tensor) -> Tensor | None:
        if not self._can_run_ahead():
            return None
        logits, self._is_ahead = self._logits(text, 1)[:, -1], True
        return logits

    def retire(self, has_stopped: Sequence[bool]) -> None:
        """A static cache keeps all its rows."""

    def keep(self) -> None:
        self._is_ahead = False

    @_between_callbacks
    def discard(self) -> None:
        self._undo_step_ahead()

    def is_step_outdated(self) -> bool:
        session = self._session
        return self._has_callback_used_cache or (
            self._has_own_streamer
            and (session.has_model_changed() or session.weight_versions() != self._versions_ahead)
        )

    def check_draft(self, text: Tensor, drafted: int) -> Tensor:
        """[drafted + 1, vocabulary] logits, for one text that ends in a draft. `roll_back` must follow."""
        if not self.has_begun:
            drafting.allow_crops(self.cache)
            self.model_kwargs = generation.resized(self._model, self.model_kwargs, drafted)
            inputs = generation.step_inputs(self._model, text, None, self.model_kwargs, is_first=True)
            with host_turn(self._model.device):
                outputs = self._model(**inputs | _keeping(inputs, drafted + 1))
            self._begin(text, outputs)
            return outputs.logits[0, -drafted - 1 :]
        if self._has_callbacks:
            self._session.notice_changes()
        padding = self._padding_for(drafted, text.shape[1])
        logits = self._padded_step(text, drafted, text[:, -1:], padding)
        if padding and not (self._is_causal or self._session.is_known_causal):
            # A model whose tokens see later ones would see the padding, so the step runs again with another token.
            first = logits.clone()
            self.roll_back(drafted + 1)
            logits = self._padded_step(text, drafted, (text[:, -1:] - 1).abs(), padding)
            self._is_causal = is_same(logits, first)
            if self._is_causal:
                self._session.note_causal()
            else:
                self.roll_back(drafted + 1)
                logits = self._padded_step(text, drafted, text[:, -1:], 0)
        return logits

    def _padded_step(self, text: Tensor, drafted: int, filler: Tensor, padding: int) -> Tensor:
        text = torch.cat([text, filler.expand(1, padding)], 1) if padding else text
        logits = self._logits(text, drafted + 1 + padding)[0, : drafted + 1]
        self._padding = padding
        return logits

    def roll_back(self, rejected: int) -> None:
        """Forgets the last tokens of a draft."""
        count, self._padding = rejected + self._padding, 0
        if not self._session.roll_back(count):
            drafting.crop(self.cache, count)

    def _padding_for(self, drafted: int, length: int) -> int:
        """A call that records the plain step records a wide one too, or a later call would stall at its first draft."""
        is_wide = drafted > 0 or (self._session.has_new_step and self._wide_steps < STEPS_TO_VERIFY)
        if not is_wide or self._is_causal is False:
            return 0
        self._wide_steps += 1
        padding = next((width for width in _DRAFT_WIDTHS if width > drafted), drafted + 1) - drafted - 1
        # RoPE may go by a step's highest position: LongRoPE at one limit, and dynamic scaling anywhere past the last.
        ends = self._session.position_limits
        would_show = length > max(ends, default=length) or any(length <= end < length + padding for end in ends)
        return 0 if would_show else padding

    def _begin(self, text: Tensor, outputs: Any) -> None:
        self.model_kwargs = generation.after_step(self._model, outputs, self.model_kwargs)
        self._covered, self._is_on_device = text.shape[1] + 1, text.device == self._model.device
        self._exits.enter_context(generation.decoding(self._model))
        self._session.note_prompt(self.model_kwargs)
        self._keep_attentions(outputs)

    def _step_inputs(self, text: Tensor, count: int) -> Inputs:
        inputs = generation.step_inputs(self._model, text, count, self.model_kwargs)
        return inputs | _keeping(inputs, count) | {"return_dict": True}

    def _logits(self, text: Tensor, count: int) -> Tensor:
        """For the last `count` tokens, which the cache has not seen."""
        session, model = self._session, self._model
        outputs: Any = session.advance(text[:, -count:]) if self._is_plain else None
        if outputs is None:
            session.show_cache()
            self.model_kwargs = generation.resized(model, self.model_kwargs, text.shape[1] - self._covered)
            outputs = session.forward(self._step_inputs(text, count))
            self.model_kwargs = generation.after_step(model, outputs, self.model_kwargs)
            self._covered = text.shape[1] + 1
        self._keep_attentions(outputs)
        if self._has_own_streamer:
            self._versions_ahead = session.weight_versions()
        if self._is_cache_users:
            session.show_cache()
        return outputs["logits"]

    def _keep_attentions(self, outputs: Any) -> None:
        if self.attentions is not None:
            self.attentions.append({name: outputs.get(name) for name in generation.ATTENTION_FIELDS})


def _keeping(inputs: Inputs, count: int) -> Inputs:
    return {"logits_to_keep": count} if "logits_to_keep" in inputs and count > 1 else {}
