"""Writing at indices. Readers flatten the indexed axes of every kind of scatter into one."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fissile.ir.access import Access, AxisMap, Whole, Window
from fissile.ir.op import Op, require
from fissile.ir.types import Array, TensorType
from fissile.ops.expression import Fn
from fissile.ops.move import check_indices

UFUNCS: dict[Fn, np.ufunc] = {
    Fn.ADD: np.add,
    Fn.MUL: np.multiply,
    Fn.MIN: np.minimum,
    Fn.MAX: np.maximum,
}


@dataclass(frozen=True)
class Scatter(Op):
    """`x`, with row `indices[i]` replaced by, or combined with, row `i` of `updates`, in order."""

    combine: Fn | None = None

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        require(indices.rank == 1 and indices.dtype.kind in "iu", "it needs a list of indices")
        fits = x.rank and updates.shape == (*indices.shape, *x.shape[1:])
        require(fits and updates.dtype == x.dtype, "the updates do not suit the indices and data")
        return x.with_shape(x.shape)

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        check_indices(indices, len(x))
        result = x.copy()
        if self.combine is None:
            result[indices] = updates
        else:
            UFUNCS[self.combine].at(result, indices, updates)
        return result

    def access(self, x: TensorType, indices: TensorType, updates: TensorType) -> Access:
        rows: tuple[AxisMap, ...] = (Whole(), *(Window(axis) for axis in range(1, x.rank)))
        return rows, (Whole(),), rows
