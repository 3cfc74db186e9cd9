"""Compiled code on disk. Every entry can be rebuilt, so no failure here is an error."""

from __future__ import annotations

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from fissile.system import is_private

LIMIT_BYTES = 256 * 2**20
_DIGEST_BYTES = 32


class Cache:
    """An entry is the digest of its key and its contents, then the contents."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._trimmed = False

    @staticmethod
    def default() -> Cache:
        """The folder that FISSILE_CACHE names, none if it is "off", or else the user's own."""
        named = os.environ.get("FISSILE_CACHE", "")
        if named.lower() == "off":
            return Cache(None)
        if named:
            return Cache(Path(named).expanduser())
        import platformdirs

        return Cache(platformdirs.user_cache_path("fissile"))

    def get(self, key: str) -> bytes | None:
        if self._folder is None:
            return None
        try:
            with (self._folder / f"{key}.entry").open("rb") as file:
                if not is_private(os.fstat(file.fileno())):  # it is code, and will be run
                    return None
                digest, contents = file.read(_DIGEST_BYTES), file.read()
        except OSError:
            return None
        return contents if digest == _digest(key, contents) else None

    def put(self, key: str, contents: bytes) -> None:
        if self._folder is None:
            return
        with suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._trim(self._folder)
            handle, partial = tempfile.mkstemp(".partial", dir=self._folder)
            try:
                with os.fdopen(handle, "wb") as file:
                    file.write(_digest(key, contents) + contents)
                os.replace(partial, self._folder / f"{key}.entry")
            finally:
                Path(partial).unlink(missing_ok=True)

    def _trim(self, folder: Path) -> None:
        """Before the first write, drops the oldest entries beyond the limit."""
        if self._trimmed:
            return
        self._trimmed = True
        entries = []
        with os.scandir(folder) as listing:
            for entry in listing:
                if entry.name.endswith((".entry", ".partial")):  # a killed writer leaves the second
                    with suppress(FileNotFoundError):  # another process has just removed it
                        entries.append((entry.stat(), entry.path))
        total = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total += status.st_size
            if total > LIMIT_BYTES:
                Path(path).unlink(missing_ok=True)


def _digest(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()
