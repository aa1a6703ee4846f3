"""All that we take from transformers' internals, and all that differs between its versions.

transformers is imported on use: that takes seconds, which users of the modules alone should not pay.
"""

from collections.abc import Callable
from typing import Any


def is_output_recorder(hook: Callable[..., Any]) -> bool:
    """Whether this is a hook that one output_hidden_states=True call leaves on a model for good."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def is_idle(recorder: Any) -> bool:
    """Whether the running call did not ask for what this output recorder collects."""
    from transformers.utils.output_capturing import _active_collector

    key = recorder.__closure__[recorder.__code__.co_freevars.index("key")].cell_contents
    return key not in (_active_collector.get() or ())
