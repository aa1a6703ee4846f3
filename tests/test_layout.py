"""Imports point one way, toward `ops`."""

import re
import subprocess
import sys
from pathlib import Path

import fastpatch

_LAYERS = """version pickles ops modules programs compat guards graphs patching sparse generation passes verdicts
    inspection patcher verification old_names cli"""
LAYERS = _LAYERS.split()


def test_no_layer_imports_a_later_one():
    root = Path(fastpatch.__file__).parent
    for path in set(root.rglob("*.py")) - set(root.glob("__*__.py")):
        layer, source = path.relative_to(root).parts[0].removesuffix(".py"), path.read_text(encoding="utf-8")
        imported = set(re.findall(r"(?:from|import) fastpatch\.(\w+)", source))
        assert imported <= set(LAYERS[: LAYERS.index(layer) + 1]), path
        assert layer not in ("ops", "modules", "programs", "guards", "graphs") or not re.search(
            r"(from|import) transformers", source
        ), path


def test_importing_fastpatch_does_not_import_transformers():
    subprocess.run([sys.executable, "-c", "import sys, fastpatch; sys.exit('transformers' in sys.modules)"], check=True)
