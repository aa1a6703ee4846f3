"""What the commands take from the internals of transformers and peft, to tell what a checkpoint holds."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

# What goes on top of the base model for each of peft's tasks. The others take the class that saved the base.
_HEADS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_DECODERS = ("AutoModelForCausalLM", "AutoModelForImageTextToText")
_SEQ2SEQ = ("AutoModelForSeq2SeqLM", "AutoModelForSpeechSeq2Seq", "AutoModelForImageTextToText")


def has_file(source: str, name: str, revision: str | None) -> bool:
    """Whether a folder or a hub repository has this file."""
    from transformers.utils import cached_file

    options = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return not Path(source).is_file() and cached_file(source, name, revision=revision, **options) is not None


def model_class(config: Any, adapter: Any = None) -> Any:
    """The class that saved the checkpoint, or else an auto class. A wrong one would add a head of random weights."""
    import transformers

    if adapter and adapter.task_type in _HEADS:
        return getattr(transformers, _HEADS[adapter.task_type])
    name = (getattr(adapter, "auto_mapping", None) or {}).get("base_model_class") or (config.architectures or [""])[0]
    own = {auto: path for auto, path in (getattr(config, "auto_map", None) or {}).items() if "AutoModel" in auto}
    if not own and (saved := getattr(transformers, name, None)):
        return saved
    generators: tuple[str, ...] = _SEQ2SEQ if config.is_encoder_decoder else _DECODERS
    if type(config) in transformers.AutoModelForMaskedLM._model_mapping and not config.is_encoder_decoder:
        generators = generators if getattr(config, "is_decoder", False) else ()  # BERT and its kin can be either
    named = [auto for auto, path in own.items() if path.endswith(f".{name}") and hasattr(transformers, auto)]
    known = [auto for auto in generators if auto in own or type(config) in getattr(transformers, auto)._model_mapping]
    return getattr(transformers, [*named, *known, "AutoModel"][0])


def from_config(cls: Any, config: Any, *, trust_remote_code: bool, **options: Any) -> Any:
    """A model with random weights, of a model class or an auto class."""
    if hasattr(cls, "from_config"):
        return cls.from_config(config, trust_remote_code=trust_remote_code, **options)
    return cls._from_config(config, **options)


def labels_of(source: str, revision: str | None, adapter: Any) -> int | None:
    """The width of the classifier that an adapter saved, which its config does not record."""
    import peft

    heads = {"classifier", "score"}.intersection(adapter.modules_to_save or ())
    weights = peft.load_peft_weights(source, device="cpu", revision=revision) if heads else {}
    return min((len(x) for name, x in weights.items() if heads.intersection(name.split("."))), default=None)


def four_bit_settings(skeleton: Any, kept: Sequence[str]) -> Any:
    """NF4, computing in the model's dtype. The output layer stays plain, as do modules whose names end in `kept`."""
    from transformers import BitsAndBytesConfig
    from transformers.quantizers.base import get_keys_to_not_convert

    plain = [name for name, _ in skeleton.named_modules() if name.endswith(tuple(kept))]
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=skeleton.dtype,
        llm_int8_skip_modules=[*plain, *get_keys_to_not_convert(skeleton)] if plain else None,
    )


def swap_in_layers(skeleton: Any, settings: Any, *, is_saved: bool) -> None:
    """Gives a model on the meta device the quantised layers that from_pretrained would on a GPU that runs them."""
    from transformers.quantizers import AutoHfQuantizer

    quantizer = AutoHfQuantizer.from_config(copy.deepcopy(settings), pre_quantized=is_saved)
    dequantizes = getattr(quantizer.quantization_config, "dequantize", None)
    quantizer.validate_environment(device_map={"": "cpu"})
    if dequantizes is not None:  # The check has switched this on if there is no such GPU here.
        quantizer.quantization_config.dequantize = dequantizes
    with torch.device("meta"):
        quantizer.preprocess_model(skeleton, device_map=None, config=skeleton.config)
