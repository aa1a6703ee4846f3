"""Makes `buildtools` importable. The checkout must stay off sys.path, so that an installed fastpatch can be tested."""

import importlib.util
import sys
from pathlib import Path

import pytest

spec = importlib.util.spec_from_file_location("buildtools", Path(__file__).parents[2] / "buildtools/__init__.py")
sys.modules["buildtools"] = importlib.util.module_from_spec(spec)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    """Keeps every build away from the user's cache."""
    monkeypatch.setenv("FASTPATCH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/objects"


@pytest.fixture
def fake_program(tmp_path, monkeypatch):
    """Puts a shell script first on PATH."""
    folder = tmp_path / "programs"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder), prepend=":")

    def write(name, script):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
        return folder / name

    return write
