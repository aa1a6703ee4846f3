"""Compiled objects, named by a hash of their inputs, in a folder that all of a user's builds share.

There are no locks. An entry appears whole or not at all, and a build works on copies, so others may evict at any time.
"""

import contextlib
import os
import shutil
import sys
import uuid
from pathlib import Path

MAX_BYTES = 512 * 2**20


def user_folder() -> Path:
    if folder := os.environ.get("FASTPATCH_CACHE_DIR"):
        return Path(folder, "objects")
    base = os.environ.get("XDG_CACHE_HOME", "")
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "fastpatch", "objects")


class ObjectCache:
    """A folder that cannot be read or written costs time, but never fails a build."""

    def __init__(self, folder: Path, max_bytes: int = MAX_BYTES) -> None:
        self.folder, self.max_bytes = folder, max_bytes

    def fetch(self, key: str, target: Path) -> bool:
        """Copies an entry to `target`, if there is one."""
        entry = self.folder / f"{key}.o"
        try:
            shutil.copyfile(entry, target)
        except OSError:
            return False
        with contextlib.suppress(OSError):
            os.utime(entry)  # marks it as recently used
        return True

    def store(self, key: str, source: Path) -> None:
        unfinished = self.folder / f"{uuid.uuid4().hex}.unfinished"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with unfinished.open("wb") as file:
                file.write(source.read_bytes())
                file.flush()
                os.fsync(file.fileno())  # or a crash could leave a short file under a good name
            unfinished.replace(self.folder / f"{key}.o")
        except OSError as error:
            print(f"fastpatch: not keeping {source.name} for later builds: {error}", file=sys.stderr)
            with contextlib.suppress(OSError):
                unfinished.unlink()

    def trim(self) -> None:
        """Evicts the least recently used entries, and what killed builds left, until the rest fit."""
        files = []
        with contextlib.suppress(OSError):
            for path in [*self.folder.glob("*.o"), *self.folder.glob("*.unfinished")]:
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    files.append((status.st_mtime, status.st_size, path))
            total = 0
            for _, size, path in sorted(files, reverse=True):
                total += size
                if total > self.max_bytes:
                    path.unlink(missing_ok=True)
