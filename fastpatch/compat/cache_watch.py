"""Notices when a callback uses the cache that its caller gave to generate.

While steps replay, that cache holds only views of a static one. A callback that replaced or cropped its keys would go
unheard, and one that kept them would see a later call overwrite them. Most callbacks never touch the cache, so it gets
tensors of its own only at the moment when one does.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

from fastpatch.compat import caches

_watches: dict[int, "CacheWatch"] = {}  # by the id of each object that is watched


def _before_use(watched: object) -> None:
    if (watch := _watches.get(id(watched))) and watch.thread == threading.get_ident():
        watch.stop()
        watch.on_use()


def _get(watched: object, name: str) -> Any:
    _before_use(watched)
    return object.__getattribute__(watched, name)


def _set(watched: object, name: str, value: Any) -> None:
    _before_use(watched)
    object.__setattr__(watched, name, value)


@functools.cache
def _watching_class(stock: type) -> type:
    return type(
        stock.__name__, (stock,), {"__module__": stock.__module__, "__getattribute__": _get, "__setattr__": _set}
    )


class CacheWatch:
    """Watches a known cache and its layers until `stop`, or until this thread uses an attribute of one of them.

    In that case it calls `on_use` first, and the cache is by then an ordinary one again.
    """

    def __init__(self, cache: caches.Cache, on_use: Callable[[], None]) -> None:
        self.on_use, self.thread = on_use, threading.get_ident()
        self._classes: list[tuple[Any, Any]] = [(x, type(x)) for x in caches.objects_in(cache)]
        for watched, stock in self._classes:
            _watches[id(watched)] = self
            object.__setattr__(watched, "__class__", _watching_class(stock))

    def stop(self) -> None:
        classes, self._classes = self._classes, []
        for watched, stock in classes:
            object.__setattr__(watched, "__class__", stock)
            _watches.pop(id(watched), None)
