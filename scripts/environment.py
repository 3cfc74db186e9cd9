"""The project's own virtual environment, made from uv.lock with nothing but Python."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / ".venv-locked"
PROGRAMS = FOLDER / ("Scripts" if os.name == "nt" else "bin")
UV = "uv==0.13.15"


def install(*selection: str) -> None:
    """`selection` is the extras and groups, as `uv sync` takes them. What is there stays."""
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"fissile needs Python 3.11 or newer, and this is {sys.version.split()[0]}")
    if not any(PROGRAMS.glob("uv*")):
        print(f"setting up {FOLDER.name}", file=sys.stderr)
        _require(sys.executable, "-m", "venv", "--clear", FOLDER)
        _require(PROGRAMS / "python", "-m", "pip", "install", "--quiet", UV)
    _require(PROGRAMS / "uv", "sync", "--frozen", "--inexact", "--quiet", "--active", *selection)


def call(*command: str | Path, folder: Path | None = None) -> int:
    """Runs a command with the environment active, and returns its exit status."""
    path = os.pathsep.join([str(PROGRAMS), os.environ.get("PATH", "")])
    variables = {**os.environ, "VIRTUAL_ENV": str(FOLDER), "PATH": path}
    try:
        return subprocess.call(command, cwd=folder, env=variables)
    except KeyboardInterrupt:
        return 130


def _require(*command: str | Path) -> None:
    if call(*command, folder=ROOT):
        sys.exit(f"the set-up failed at: {' '.join(map(str, command))}")


if __name__ == "__main__":
    install("--all-extras", "--all-groups")
