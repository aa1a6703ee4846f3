"""What `fastpatch run` and the processes of its command share: patch_model's options, and a folder for the reports."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

_VARIABLE = "FASTPATCH_RUN"
_STARTUP_FOLDER = Path(__file__).with_name("startup")


class Job(NamedTuple):
    options: dict[str, Any]
    folder: str

    @classmethod
    def of_this_process(cls) -> "Job | None":
        return cls(*json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None

    def environment(self) -> dict[str, str]:
        """The variables under which each Python process runs our `sitecustomize` as it starts, and finds this job."""
        inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep) if os.environ.get("PYTHONPATH") else []
        path = [str(_STARTUP_FOLDER), *(entry for entry in inherited if entry != str(_STARTUP_FOLDER))]
        return {**os.environ, "PYTHONPATH": os.pathsep.join(path), _VARIABLE: json.dumps(self)}

    def save_report(self, name: str, text: str) -> None:
        """Replaces the report of that name in one step, as the process may be killed at any time."""
        draft = Path(self.folder, f"{name}.draft")
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(draft.with_suffix(".report"))

    def reports(self) -> list[str]:
        """The saved reports, in the order of their names."""
        return [path.read_text(encoding="utf-8") for path in sorted(Path(self.folder).glob("*.report"))]
