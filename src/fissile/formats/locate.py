"""From a path or an address that a user gave to a file on this machine."""

from __future__ import annotations

import re
from pathlib import Path

from fissile.errors import InputError, ModelError, UnsupportedError

_HUB = "hf://"
_HUB_PAGE = re.compile(r"https://huggingface\.co/([^/]+/[^/]+)/(?:blob|resolve)/([^/]+)/([^?#]+)")


def locate(name: str) -> Path:
    """The file is downloaded first, if `name` is hf://owner/repo[@revision]/file."""
    if name.startswith(_HUB):
        return _download(name)
    if re.match(r"[A-Za-z]\w+://", name):
        page = _HUB_PAGE.match(name)
        advice = "download the file, and give its path"
        if page:
            advice = f"write it as {_HUB}{page[1]}@{page[2]}/{page[3]}"
        raise InputError(f"{name!r} is an address, and only {_HUB} ones are fetched\n  {advice}")
    return Path(name)


def _download(address: str) -> Path:
    parts = address.removeprefix(_HUB).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise InputError(f"{address!r} names no file\n  write it as hf://owner/repo/file.onnx")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise UnsupportedError(
            "hf:// needs the package huggingface_hub\n  run `pip install 'fissile[hub]'`"
        ) from None
    owner, (repository, _, revision), file = parts[0], parts[1].partition("@"), parts[2]
    try:
        return Path(hf_hub_download(f"{owner}/{repository}", file, revision=revision or None))
    except FileNotFoundError:  # the client blames the connection for any answer that is unclear
        reason = f"either {owner}/{repository} has no file {file!r}, or the hub cannot be reached"
    except Exception as error:  # the client lets its transport's own errors through
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
    raise ModelError(f"cannot download {address!r}\n  {reason}")
