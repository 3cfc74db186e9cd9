"""A decoder's cache grows in place: a `present` that is fed back is continued where it lies.

Such an output is a prefix of a buffer that has room for more rows. The next output is a longer
prefix of that buffer, so a step writes only its new rows. Two rules keep every array that a caller
holds as it was. Arrays that may share memory are read-only. And a prefix is continued only while
no longer one exists, so the second of two calls on the same `past` gets a buffer of its own.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from fissile.image import Growth
from fissile.ir.types import Array, DType, Shape

_SMALLEST = 32 * 1024
"""Copying fewer bytes than this costs less than keeping track of them."""
_GROWTH, _FIRST_ROWS = 2, 256
"""A new buffer has room for a multiple of the rows so far, and so many more."""


class _Buffer:
    """The memory that the prefixes of one cache share."""

    def __init__(self, array: Array) -> None:
        self.array, self.address = array, array.ctypes.data
        self.lengths: list[int] = []
        """The rows of each prefix that exists, in ascending order."""
        self.lock = threading.Lock()


class Prefix:
    """The `base` of an output that has the first `rows` of a buffer, and so outlives its views."""

    def __init__(self, buffer: _Buffer, shape: Shape, rows: int, is_read_only: bool) -> None:
        self.buffer, self.shape, self.rows = buffer, shape, rows
        self.__array_interface__ = {
            "version": 3,
            "data": (buffer.address, is_read_only),
            "shape": shape,
            "strides": buffer.array.strides,
            "typestr": buffer.array.dtype.str,
        }
        buffer.lengths.append(rows)

    def __del__(self) -> None:
        self.buffer.lengths.remove(self.rows)


def prefix_of(array: Array) -> Prefix | None:
    """The array's `Prefix`, if it is a cache just as a run returned it, and not a view of one."""
    if not isinstance(base := array.base, Prefix):
        return None
    return base if (array.shape, array.strides) == (base.shape, base.buffer.array.strides) else None


class Caches:
    """The caches of one run. Unless it `may_share`, each output is row-major and all its own."""

    def __init__(self, growths: Sequence[Growth], inputs: Sequence[Array], may_share: bool) -> None:
        self.rooms: dict[int, int] = {}
        """The values of the table's words that say how many rows each buffer has room for."""
        self.buffers: dict[int, Array] = {}
        """By its position among the inputs, the whole buffer of each prefix that was fed back."""
        self.is_shared = False
        """Whether any output lies in the buffer of its input."""
        self._outputs: dict[str, tuple[Growth, Prefix | None]] = {}
        for growth in growths:
            past, before, after = prefix_of(inputs[growth.input]), 0, 0
            if past is not None and _is_cut_along(past, growth.axis):
                self.buffers[growth.input] = past.buffer.array
                before = past.buffer.array.shape[growth.axis]
                if may_share:
                    after = before if before > past.rows else _GROWTH * before + _FIRST_ROWS
            self.rooms[growth.input_room], self.rooms[growth.output_room] = before, after
            self._outputs[growth.output] = growth, past if after else None

    def __contains__(self, name: str) -> bool:
        return name in self._outputs

    def output(
        self, name: str, shape: Shape, dtype: DType, new: Callable[[str, Shape, DType], Array]
    ) -> tuple[Array, Array]:
        """The output for the caller, and the buffer for the program. `new` allocates."""
        growth, past = self._outputs[name]
        axis, rows = growth.axis, shape[growth.axis]
        # The array interface can name only NumPy's own types.
        if past is None and (prod(shape) * dtype.itemsize < _SMALLEST or dtype.isbuiltin != 1):
            return (array := new(name, shape, dtype)), array
        room = max(self.rooms[growth.output_room], rows)
        if past is not None and past.buffer.array.shape[axis] == room and rows > past.rows:
            buffer = past.buffer
            with buffer.lock:
                if buffer.lengths[-1] == past.rows:
                    self.is_shared = True
                    return np.asarray(Prefix(buffer, shape, rows, True)), buffer.array
        buffer = _Buffer(new(name, (*shape[:axis], room, *shape[axis + 1 :]), dtype))
        return np.asarray(Prefix(buffer, shape, rows, room > rows)), buffer.array


def _is_cut_along(prefix: Prefix, axis: int) -> bool:
    """Whether `axis` is the one that the prefix grows along. Another model's may differ."""
    whole = prefix.buffer.array.shape
    return prefix.shape == (*whole[:axis], prefix.rows, *whole[axis + 1 :])
