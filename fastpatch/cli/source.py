"""Turns MODEL, as people type or paste it, into a folder or a hub name with a revision."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from fastpatch.compat import checkpoints

_HUB_ADDRESS = re.compile(r"(https?://)?(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)
# The pages of a repository: its card, a folder or a file at some revision, and those that show no revision.
_HUB_PAGE = re.compile(
    r"/(?P<name>([^/]+/)??[^/]+)"
    r"(/(?P<view>tree|blob|resolve|raw|commits?)/(?P<revision>refs/pr/\d+|[^/]+)(/(?P<path>.+))?|/discussions(/.*)?)?"
)
_OTHER_KINDS = "datasets", "spaces", "collections", "docs", "papers", "blog"


class Source(NamedTuple):
    name: str  # a folder, or a repository on the hub
    revision: str | None = None

    @classmethod
    def parse(cls, text: str, revision: str | None = None) -> "Source":
        """Raises if `text` can be neither a folder nor a repository, of which transformers would blame the form."""
        from huggingface_hub.utils import HFValidationError, validate_repo_id

        if os.path.exists(folder := os.path.expanduser(text)):
            return cls(folder)
        found = _of_address(text) if _HUB_ADDRESS.match(text) or "://" in text else cls(text)
        if revision and found.revision not in (None, revision):
            raise ValueError(f"its address names the revision {found.revision!r}, but --revision {revision!r}")
        try:
            validate_repo_id(found.name)
        except HFValidationError:
            raise FileNotFoundError("there is no such folder") from None
        return cls(found.name, revision or found.revision)

    @property
    def is_local(self) -> bool:
        return os.path.exists(self.name)

    def has(self, file: str) -> bool:
        return checkpoints.has_file(self.name, file, self.revision)

    def is_adapter(self) -> bool:
        """Whether this holds an adapter alone. Raises if it holds no model either."""
        if Path(self.name).is_file() or self.has("config.json"):
            return False
        if self.has("adapter_config.json"):
            return True
        if self.has("model_index.json"):
            cure = "name the folder of a transformers model in it, as text_encoder"
            raise ValueError(f"it is a diffusers pipeline; {cure}")
        if self.is_local:
            raise FileNotFoundError(f"the folder has no config.json or adapter_config.json{_models_in(self.name)}")
        return False  # AutoConfig says what is wrong with a hub name


def _of_address(text: str) -> Source:
    path = urlsplit(text if "://" in text else f"https://{text}").path.rstrip("/")
    page = _HUB_PAGE.fullmatch(path) if _HUB_ADDRESS.match(text) else None
    if not page or path.split("/")[1] in _OTHER_KINDS:
        raise ValueError("expected the address of a model on huggingface.co")
    if page["path"] and (page["view"] == "tree" or "/" in page["path"]):
        raise ValueError("its address is of a subfolder; download that, and name the folder")
    return Source(page["name"], unquote(page["revision"]) if page["revision"] else None)


def _models_in(folder: str) -> str:
    """Points to the models one level down, where Trainer saves its checkpoints."""
    found = {path.parent for name in ("config.json", "adapter_config.json") for path in Path(folder).glob(f"*/{name}")}
    steps = {int(step[1]): path for path in found if (step := re.fullmatch(r"checkpoint-(\d+)", path.name))}
    if steps:
        return f"; name one of its checkpoints, such as the latest, {str(steps[max(steps)])!r}"
    return f"; name a model in it, such as {str(min(found))!r}" if found else ""
