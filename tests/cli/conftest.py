import io
import json
import sys

import pytest

from fastpatch.cli import bench, main, timing


@pytest.fixture(autouse=True)
def short_measurements(monkeypatch):
    monkeypatch.setattr(timing, "COPIED_BYTES", 2**16)
    monkeypatch.setattr(timing, "LONG_ENOUGH", 0)
    monkeypatch.setattr(bench, "ROUNDS", 1)
    monkeypatch.setattr(bench, "MOST_REPEATS", 1)


@pytest.fixture
def run(folders, monkeypatch, capsys):
    """Runs a command in the test file's `folders`."""
    monkeypatch.chdir(folders)

    def run(*arguments, status=0, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            sys.exit(main.main(list(map(str, arguments))))
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return err if status == main.MISTAKE else json.loads(out) if "--json" in arguments else out

    return run
