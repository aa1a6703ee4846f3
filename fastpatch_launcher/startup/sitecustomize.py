"""Python imports this as it starts, in each process of `fastpatch run`, which puts this folder on PYTHONPATH.

It waits for the program to import transformers' models, and only then imports fastpatch. So a process that loads no
model pays nothing, and a script can still set its environment variables before torch is imported.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

_MODELING = "transformers.modeling_utils"


class _ModelingFinder:
    """Has the other finders locate the module that defines PreTrainedModel, and adds our step to its import."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> Any:
        if name != _MODELING:
            return None
        others = (x for x in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(x, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_install(module: ModuleType) -> None:
                execute(module)
                _install(module)

            spec.loader.exec_module = execute_and_install
        return spec


def _install(modeling: ModuleType) -> None:
    if not importlib.util.find_spec("fastpatch_launcher"):
        print(f"fastpatch run: {sys.executable} patches nothing, as fastpatch is not installed there", file=sys.stderr)
        return
    from fastpatch.cli import patch_on_load

    patch_on_load.install(modeling.PreTrainedModel)


def _give_way() -> None:
    """Leaves sys.path as it would have been, and runs the `sitecustomize` that this one has hidden, if there is one."""
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    spec: Any = importlib.machinery.PathFinder.find_spec(__name__)
    if spec:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


sys.meta_path.insert(0, _ModelingFinder())
_give_way()
