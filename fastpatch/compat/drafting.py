"""What we rely on in transformers' assisted decoding: the objects that propose drafts, and the cache's crop."""

from typing import Any, Protocol

from torch import Tensor

from fastpatch.compat import caches
from fastpatch.compat.generation import Config, Inputs, Model

_KNOWN = ("PromptLookupCandidateGenerator", "AssistedCandidateGenerator")
_OTHER_KINDS = ("assistant_early_exit", "use_mtp", "speculation_type", "assistant_ensemble_weight")


class Drafter(Protocol):
    def get_candidates(self, input_ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """The text with a draft after it, and maybe the draft's scores."""

    def update_candidate_strategy(self, input_ids: Tensor, scores: Tensor, num_matches: int) -> None: ...


def drafter_for(
    model: Model, input_ids: Tensor, config: Config, processors: Any, helpers: Inputs, model_kwargs: Inputs
) -> Drafter | None:
    """None unless it is prompt lookup, or an assistant with the model's vocabulary."""
    if any(getattr(config, name, None) for name in _OTHER_KINDS):
        return None
    drafter = model._get_candidate_generator(
        generation_config=config,
        input_ids=input_ids,
        inputs_tensor=helpers["inputs_tensor"],
        assistant_model=helpers.get("assistant_model"),
        logits_processor=processors,
        target_tokenizer=helpers.get("tokenizer"),
        model_kwargs=model_kwargs,
    )
    return drafter if type(drafter).__name__ in _KNOWN else None


def moved_to_host(drafter: Any) -> bool:
    """Has a prompt lookup search the host's copy of the text, if no processor needs to see its drafts."""
    if type(drafter).__name__ != _KNOWN[0] or getattr(drafter, "logits_processor", True):
        return False
    drafter.logits_processor = None
    if drafter.eos_token_id is not None:
        drafter.eos_token_id = drafter.eos_token_id.cpu()
    return True


def finish(drafter: Any) -> None:
    """An assistant remembers the length of draft that has worked."""
    config = drafter.assistant_model.generation_config if type(drafter).__name__ == _KNOWN[1] else None
    if config and config.num_assistant_tokens_schedule == "heuristic":
        config.num_assistant_tokens = drafter.num_assistant_tokens


def allow_crops(cache: caches.Cache) -> None:
    cache.activate_past_recording()


def crop(cache: caches.Cache, count: int) -> None:
    """Removes the last `count` tokens. With none, it still trims sliding layers to their windows."""
    cache.crop(-count)
