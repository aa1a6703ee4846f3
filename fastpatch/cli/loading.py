"""Loads what MODEL and its flags name. transformers and peft are imported on use, so that --help is quick."""

from __future__ import annotations

import argparse
import contextlib
import copy
from typing import TYPE_CHECKING, Any

import torch

from fastpatch.cli import mistakes
from fastpatch.cli.output import progress
from fastpatch.cli.source import Source
from fastpatch.compat import checkpoints

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_TOKENIZER_FILES = ("tokenizer_config.json",)
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


class Checkpoint:
    """A model, or a PEFT adapter with its base. Making one reads no model weights, so mistakes show early."""

    def __init__(self, args: argparse.Namespace, *, is_trained: bool = False) -> None:
        import transformers

        self._args, self._trust = args, {"trust_remote_code": args.trust_remote_code}
        self.name, self._is_trained = args.model, is_trained
        self._adapter: Any = None
        with self._reading("config"):
            self._source = self._base = Source.parse(args.model, args.revision)
            if args.revision and self._source.is_local:
                raise ValueError("--revision is for a model on the hub, and this is a folder")
            if self._source.is_adapter():
                self._read_adapter()
            self.config = self._load(transformers.AutoConfig, self._base)
            if self._adapter and (labels := checkpoints.labels_of(*self._source, self._adapter)):
                self.config.num_labels = labels
        if args.load_in_4bit and self.quantization:
            raise ValueError(f"--load-in-4bit: expected plain weights, got some quantised by {self.quantization}")
        if is_trained and not self._adapter and (args.load_in_4bit or self.quantization):
            raise ValueError("--train: expected plain weights or an adapter, as quantised weights cannot be trained")
        with self._reading("model"):
            self._class = checkpoints.model_class(self.config, self._adapter)
            self.skeleton = self._build("meta")  # tells what the model takes, also if its class is remote code
        if not self.skeleton.can_generate() and getattr(self.config, "pad_token_id", 0) is None:
            self.config.pad_token_id = 0  # without one, a decoder's classifier refuses a batch
        self._fit_to_adapter(self.skeleton)

    @property
    def title(self) -> str:
        traits = ["4-bit"] if self._args.load_in_4bit else []
        traits += [f"{self._adapter.peft_type.value} adapter"] if self._adapter else []
        return type(self.skeleton).__name__ + (f" ({', '.join(traits)})" if traits else "")

    @property
    def quantization(self) -> str | None:
        """The method by which the saved weights are quantised."""
        saved = getattr(self.config, "quantization_config", None)
        return saved.get("quant_method", "bitsandbytes") if saved else None

    def model(self) -> PreTrainedModel:
        progress(f"loading {self.name} on {self._args.device}")
        with self._reading("weights"):
            model = self._from_pretrained(self._class, self._base.name, revision=self._base.revision, **self._trust)
        if not self._adapter:
            return model
        import peft

        self._fit_to_adapter(model)
        with self._reading("adapter"):
            options = {"revision": self._source.revision, "torch_device": str(self._args.device)}
            return peft.PeftModel.from_pretrained(model, self._source.name, is_trainable=self._is_trained, **options)

    def random_model(self, device: torch.device | str, *, is_quantized_as_saved: bool = False) -> PreTrainedModel:
        """Only on the meta device can it be quantised as the checkpoint is."""
        with self._reading("model"):
            model = self._build(device)
            if is_quantized_as_saved and self.quantization:
                checkpoints.swap_in_layers(model, self.config.quantization_config, is_saved=True)
            elif self._args.load_in_4bit and device == "meta":
                checkpoints.swap_in_layers(model, self._four_bit_settings(), is_saved=False)
            elif self._args.load_in_4bit:  # transformers quantises only as it loads
                model = self._from_pretrained(type(model), None, state_dict=model.state_dict())
        if not self._adapter:
            return model
        import peft

        with self._reading("adapter"):
            self._adapter.base_model_name_or_path = model.name_or_path  # or peft warns of the difference
            self._adapter.inference_mode = not self._is_trained
            return peft.get_peft_model(model, self._adapter, low_cpu_mem_usage=device == "meta").eval()

    def tokenizer(self) -> PreTrainedTokenizerBase:
        import transformers

        with self._reading("tokenizer"):
            found = self._load(transformers.AutoTokenizer, self._holder_of(_TOKENIZER_FILES))
            # Without its files, transformers makes a tokenizer of the special tokens alone.
            if len(found) <= len(found.all_special_ids) + 2:
                raise ValueError("its files are missing")
        return found

    def processor(self, medium: str, *, with_text: bool) -> Any:
        """What turns an image or a sound, and text with it, into the model's inputs."""
        import transformers

        with self._reading("processor"):
            source = self._holder_of(_PROCESSOR_FILES)
            if not any(map(source.has, _PROCESSOR_FILES)):
                raise ValueError(f"it has no {_PROCESSOR_FILES[-1]}")
            if medium == "image" and not transformers.utils.is_vision_available():
                raise ImportError("it needs Pillow: pip install pillow")  # AutoProcessor would blame the files
            found = self._load(transformers.AutoProcessor, source)
            part = "image_processor" if medium == "image" else "feature_extractor"
            if isinstance(found, transformers.ProcessorMixin):
                return found if with_text else getattr(found, part)
            if with_text:
                raise ValueError(f"expected one for both text and {medium}, got a {type(found).__name__}")
            if isinstance(found, transformers.PreTrainedTokenizerBase):  # which AutoProcessor prefers, given both
                auto = transformers.AutoImageProcessor if medium == "image" else transformers.AutoFeatureExtractor
                return self._load(auto, source)
            return found

    def _load(self, auto_class: Any, source: Source) -> Any:
        return auto_class.from_pretrained(source.name, revision=source.revision, **self._trust)

    def _reading(self, what: str) -> contextlib.AbstractContextManager[None]:
        revision = f" at revision {self._args.revision!r}" if self._args.revision else ""
        return mistakes.prefixed(f"cannot load the {what} of {self.name!r}{revision}")

    def _read_adapter(self) -> None:
        import peft

        self._adapter = peft.PeftConfig.from_pretrained(self._source.name, revision=self._source.revision)
        if not (base := self._adapter.base_model_name_or_path):
            raise ValueError("its adapter_config.json names no base model")
        with mistakes.prefixed(f"its base model {base!r}"):
            self._base = Source.parse(base, self._adapter.revision)

    def _holder_of(self, files: tuple[str, ...]) -> Source:
        """An adapter may bring its own tokenizer or processor."""
        return self._source if self._adapter and any(map(self._source.has, files)) else self._base

    def _fit_to_adapter(self, model: PreTrainedModel) -> None:
        """Makes room for the tokens that an adapter added, as peft's auto classes do."""
        if self._holder_of(_TOKENIZER_FILES) != self._base and model.main_input_name == "input_ids":
            size = len(self.tokenizer())
            if size > len(model.get_input_embeddings().weight):
                model.resize_token_embeddings(size, mean_resizing=False)

    def _build(self, device: torch.device | str) -> PreTrainedModel:
        options = {} if self._args.dtype == "auto" else {"dtype": getattr(torch, self._args.dtype)}
        with torch.device(device):
            return checkpoints.from_config(self._class, copy.deepcopy(self.config), **options, **self._trust).eval()

    def _from_pretrained(self, cls: Any, source: str | None, **options: Any) -> PreTrainedModel:
        options["use_kernels"] = False  # by default, newer transformers download kernels for a GPU
        if self._args.load_in_4bit:
            options["quantization_config"] = self._four_bit_settings()
        config, args = copy.deepcopy(self.config), self._args
        return cls.from_pretrained(source, config=config, dtype=args.dtype, device_map=args.device, **options)

    def _four_bit_settings(self) -> Any:
        replaced = getattr(self._adapter, "modules_to_save", None) or ()  # whole, by the adapter's plain weights
        return checkpoints.four_bit_settings(self.skeleton, replaced)
