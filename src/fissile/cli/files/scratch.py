"""Large arrays in mapped files, whose pages do not stay in the process's memory."""

from __future__ import annotations

import mmap
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np

from fissile.cli.files.paging import PageReleaser
from fissile.errors import InputError
from fissile.ir.types import Array, DType, Shape, TensorType
from fissile.system import require_memory

BAND_BYTES = 2**22
"""About how much of an array is converted, read or written in one step."""


class Scratch:
    """Allocates arrays: in memory up to `limit` bytes each, and above that in files in `folder`.

    The pages of mapped files do not stay resident. Without a `limit`, nothing is mapped.
    """

    def __init__(self, limit: int = sys.maxsize, folder: Path | None = None) -> None:
        self._limit, self._folder = limit, folder
        self._releaser = PageReleaser()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._releaser.close()

    def empty(self, shape: Shape, dtype: DType) -> Array:
        type = TensorType(shape, dtype)
        if type.nbytes <= self._limit:
            require_memory(type.nbytes)
            return np.empty(shape, dtype)
        folder = self._folder or Path(tempfile.gettempdir())
        require_room(folder, type.nbytes, f"a scratch file in {str(folder)!r} ({type})")
        with tempfile.TemporaryFile(dir=folder, prefix=".fissile-") as file:
            return self.watch(np.memmap(file, dtype, "w+", shape=shape))

    def contiguous(self, array: Array, dtype: DType | None = None) -> Array:
        """The array in C order and of this type. It is copied only if it has to be."""
        dtype = array.dtype if dtype is None else dtype
        if array.flags.c_contiguous and array.flags.aligned and array.dtype == dtype:
            return array
        copy = self.empty(array.shape, dtype)
        for rows in self.bands(array):
            copy[rows] = array[rows]
        return copy

    def watch(self, array: Array) -> Array:
        """Has the pages of a large `numpy.memmap` released too. Other arrays are left alone."""
        if array.nbytes > self._limit and isinstance(array.base, mmap.mmap):
            self._releaser.watch(array.base)
        return array

    def bands(self, array: Array) -> Iterator[slice]:
        """As `bands`, with a release after each, since a plain copy outruns the thread."""
        for rows in bands(array):
            yield rows
            self._releaser.release()


def bands(array: Array) -> Iterator[slice]:
    """Divides the first axis into pieces of about `BAND_BYTES`."""
    rows = max(BAND_BYTES * len(array) // max(array.nbytes, 1), 1)
    return (slice(start, start + rows) for start in range(0, len(array), rows))


def require_room(place: Path, nbytes: int, what: str) -> None:
    """A mapped page that the disk has no room for would end the process with a signal."""
    if shutil.disk_usage(place).free < nbytes:
        raise InputError(f"the disk has no room for {what}")
