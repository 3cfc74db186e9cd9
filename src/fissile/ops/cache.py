"""Adding tokens to a cache of keys or values."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fissile.errors import InputError
from fissile.ir.access import Access, Whole, Window
from fissile.ir.graph import Value
from fissile.ir.op import require
from fissile.ir.size import maximum
from fissile.ir.types import INT64, Array, TensorType
from fissile.ops.builder import Builder
from fissile.ops.composite import Composite
from fissile.ops.expression import select
from fissile.ops.iota import Iota

MISFIT = "a sequence's length does not fit the cache of keys and values"


@dataclass(frozen=True)
class Append(Composite):
    """The rows of `past` along `axis`, and then those of `new`. The result has `length` rows.

    With a third input, each entry of the batch keeps only so many rows of `past`, and zeros follow
    its new ones. The tensors are then [batch, heads, rows, size].
    """

    axis: int
    length: int
    rooms: tuple[int, int] | None = None
    """For a graph's input and output: the rows that their memory has room for, if that is more
    than they have. The caller may then put both at one address, and only `new` is written."""

    def infer(
        self, past: TensorType, new: TensorType, kept: TensorType | None = None
    ) -> TensorType:
        rest = [(x.shape[: self.axis], x.shape[self.axis + 1 :], x.dtype) for x in (past, new)]
        require(
            past.rank == new.rank and rest[0] == rest[1], f"a cache of {past} cannot take {new}"
        )
        if kept is not None:
            require((new.rank, self.axis) == (4, 2), "a cache must have rank 4")
            is_lengths = kept.shape == new.shape[:1] and kept.dtype.kind == "i"
            require(is_lengths, "it needs a length for each")
        return new.with_shape((*rest[1][0], self.length, *rest[1][1]))

    def evaluate(self, past: Array, new: Array, kept: Array | None = None) -> Array:
        if kept is None:
            return np.concatenate([past, new], self.axis)
        batch, heads, rows, size = new.shape
        result = np.zeros((batch, heads, self.length, size), new.dtype)
        for entry, count in enumerate(kept.tolist()):
            if not 0 <= count <= min(past.shape[2], self.length - rows):
                raise InputError(MISFIT)
            result[entry, :, :count] = past[entry, :, :count]
            result[entry, :, count : count + rows] = new[entry]
        return result

    def access(self, past: TensorType, new: TensorType, kept: TensorType | None = None) -> Access:
        rows = tuple(Whole() if axis == self.axis else Window(axis) for axis in range(new.rank))
        return (rows, rows) if kept is None else (rows, rows, (Window(0),))

    def strides(self, type: TensorType, room: int) -> tuple[int, ...]:
        """The strides of a row-major tensor whose memory has room for `room` rows."""
        shape = [maximum(n, room) if a == self.axis else n for a, n in enumerate(type.shape)]
        return TensorType(tuple(shape), type.dtype).strides

    def decompose(self, b: Builder, past: Value, new: Value, kept: Value | None = None) -> Value:
        if kept is None:
            return b.concat([past, new], self.axis)
        (batch, heads, added, size), old = new.shape, past.shape[2]
        rows = b.pad(b.concat([past, new], 2), [(0, 0), (0, 0), (0, 1), (0, 0)])
        table = b.reshape(b.transpose(rows, (1, 0, 2, 3)), (heads, -1, size))
        sources = b.map(
            lambda row, count, entry: (
                entry * (old + added + 1)
                + select(row < count, row, (row - count).clip(None, added) + old)
            ),
            b.apply(Iota(self.length, INT64)),
            b.reshape(b.cast(kept, INT64), (batch, 1)),
            b.reshape(b.apply(Iota(batch, INT64)), (batch, 1)),
        )
        return b.transpose(b.gather(table, sources, 1), (1, 0, 2, 3))
