"""What a model keeps between generate calls."""

import threading
from collections import OrderedDict
from typing import Any

from torch import nn

from fastpatch.patching.report import NOT_CALLED


class Owner:
    def __init__(self, model: nn.Module) -> None:
        self.model: Any = model
        self.lock = threading.Lock()  # held by the one call that may use the graphs
        self.steps: OrderedDict[Any, Any] = OrderedDict()  # by signature, the least recently used first
        self.state: Any = None  # of the model when they were recorded
        self.refusal: str | None = None  # why a model in that state cannot be replayed
        self.replayed, self.reason = False, NOT_CALLED
