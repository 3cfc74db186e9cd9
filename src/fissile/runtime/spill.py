"""The scratch file in which a run keeps the whole tensors that its budget has no room for."""

from __future__ import annotations

import mmap
import os
import tempfile
from pathlib import Path

import numpy as np

from fissile.errors import InputError
from fissile.ir.types import UINT8, Array
from fissile.sizes import format_size


def scratch_file(folder: Path, nbytes: int) -> Array:
    """The file's bytes. It has no name, so no one else can open it, and it goes with the array."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            # A full disk must show now: a write to a mapped page has no way to fail.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, nbytes)
            else:
                for start in range(0, nbytes, 2**24):
                    file.write(bytes(min(nbytes - start, 2**24)))
                file.flush()
            pages = mmap.mmap(file.fileno(), nbytes)
    except OSError as error:
        raise InputError(
            f"cannot spill {format_size(nbytes)} into {str(folder)!r}: {error.strerror}"
        ) from None
    return np.frombuffer(pages, UINT8)
