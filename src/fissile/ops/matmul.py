"""Matrix products, and the rules for sums of products that convolutions share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fissile.errors import ModelError
from fissile.ir.access import Access, Reduced, Window, broadcasting
from fissile.ir.op import Op, Partials, require
from fissile.ir.types import FLOAT64, INT32, INT64, Array, DType, TensorType
from fissile.ops.elementwise import Map, broadcast_shape
from fissile.ops.expression import Fn


def accumulator(x: DType, w: DType) -> DType:
    """The type of a sum of products: int32 for 8-bit inputs, int64 for 16-bit, else unchanged."""
    if x.kind in "iu" and w.kind in "iu" and max(x.itemsize, w.itemsize) <= 2:
        return INT32 if x.itemsize == 1 else INT64
    if x != w or x.kind == "b":
        raise ModelError(f"{x} cannot be multiplied by {w}")
    return x


def centred(x: Array, zero: int) -> Array:
    """`x - zero`. Narrow integers become float64, where their sums are exact, and quick."""
    if x.dtype.kind in "iu" and x.dtype.itemsize <= 2:
        return x.astype(FLOAT64) - zero
    return x - zero if zero else x


def from_sums(sums: Array, dtype: DType) -> Array:
    """Undoes `centred`'s change of type. Integers wrap."""
    return sums if sums.dtype == dtype else sums.astype(INT64).astype(dtype)


@dataclass(frozen=True)
class MatMul(Op):
    """([..., M, K] - input_zero) by ([..., K, N] - weight_zero). The leading axes broadcast."""

    input_zero: int = 0
    weight_zero: int = 0

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        require(a.rank == b.rank >= 2, "a matrix product needs equal ranks of 2 or more")
        require(a.shape[-1] == b.shape[-2], "the inner sizes differ")
        batch = broadcast_shape([a.shape[:-2], b.shape[:-2]])
        return TensorType((*batch, a.shape[-2], b.shape[-1]), accumulator(a.dtype, b.dtype))

    def evaluate(self, a: Array, b: Array) -> Array:
        sums = np.matmul(centred(a, self.input_zero), centred(b, self.weight_zero))
        return from_sums(sums, accumulator(a.dtype, b.dtype))

    def access(self, a: TensorType, b: TensorType) -> Access:
        shape, rows = self.infer(a, b).shape, a.rank - 2
        return (
            (*broadcasting(a.shape[:-2], shape), Window(rows), Reduced()),
            (*broadcasting(b.shape[:-2], shape), Reduced(), Window(rows + 1)),
        )

    def partials(self, inputs: Sequence[TensorType]) -> Partials:
        return Partials(self, Map.binary(Fn.ADD, self.infer(*inputs).dtype))

    def macs(self, a: TensorType, b: TensorType) -> int:
        return self.infer(a, b).size * a.shape[-1]
