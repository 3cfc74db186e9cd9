"""From the MODEL on a command line to a file."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from fissile.errors import InputError, ModelError, UnsupportedError

if TYPE_CHECKING:
    from fissile.formats.source import Source

HUB = "hf://"


def open_model(model: str) -> Source:
    from fissile.formats.load import load

    return load(locate(model))


def locate(model: str) -> Path:
    """A file on this machine: downloaded first, if `model` is hf://owner/repo[@revision]/file."""
    if not model.startswith(HUB):
        return Path(model)
    parts = model.removeprefix(HUB).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise InputError(f"{model!r} names no file\n  write it as hf://owner/repo/file.onnx")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise UnsupportedError(
            "hf:// needs the package huggingface_hub\n  run `pip install 'fissile[hub]'`"
        ) from None
    owner, (repository, _, revision), file = parts[0], parts[1].partition("@"), parts[2]
    try:
        return Path(hf_hub_download(f"{owner}/{repository}", file, revision=revision or None))
    except Exception as error:  # the client lets its transport's own errors through
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise ModelError(f"cannot download {model!r}\n  {reason}") from None
