"""Sums of narrow integers: ops that widen them as they read, and how large they can get."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from fissile.ir.access import Access, Whole, Window
from fissile.ir.graph import Value
from fissile.ir.op import Op, Partials, require
from fissile.ir.types import FLOAT64, INT32, Array, DType, TensorType
from fissile.ops.builder import Builder
from fissile.ops.composite import Composite
from fissile.ops.conv import Convolution
from fissile.ops.elementwise import Map
from fissile.ops.expression import Fn
from fissile.ops.matmul import MatMul
from fissile.ops.reduce import Reduce, Reduction


@dataclass(frozen=True)
class WideningSum(Composite):
    """A cast to `dtype` and then a sum, with no wide tensor between them."""

    axes: tuple[int, ...]
    keep_dims: bool
    dtype: DType

    @property
    def reduce(self) -> Reduce:
        return Reduce(Reduction.SUM, self.axes, self.keep_dims)

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype.kind in "iu" and self.dtype.kind == "i", "it needs integers")
        return self.reduce.infer(TensorType(x.shape, self.dtype))

    def evaluate(self, x: Array) -> Array:
        return self.reduce.evaluate(x.astype(self.dtype))

    def access(self, x: TensorType) -> Access:
        return self.reduce.access(x)

    def partials(self, inputs: Sequence[TensorType]) -> Partials:
        return Partials(self, Map.binary(Fn.ADD, self.dtype))

    def decompose(self, b: Builder, x: Value) -> Value:
        return b.apply(self.reduce, b.cast(x, self.dtype))


@dataclass(frozen=True)
class RunningSum(Op):
    """The int32 sum of each channel of an image, to which a plan adds the image piece by piece.

    A region of its kernel is one of the input. Integers give the same sum however that is cut.
    """

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype.kind in "iu" and x.rank == 4, "it needs an image of integers")
        return TensorType((*x.shape[:2], 1, 1), INT32)

    def evaluate(self, x: Array) -> Array:
        return np.asarray(x.sum((2, 3), INT32, keepdims=True))

    def access(self, x: TensorType) -> Access:
        return ((Window(0), Window(1), Whole(), Whole()),)


def sums_within(limit: int, op: Convolution | MatMul, x: Value, w: Value) -> bool:
    """Whether every sum of this integer product is at most `limit` in magnitude, for any input."""

    def largest(v: Value, zero: int) -> int:
        return int(max(np.iinfo(v.dtype).max - zero, zero - np.iinfo(v.dtype).min))

    summed = (w.rank - 2,) if isinstance(op, MatMul) else tuple(range(1, w.rank))
    allowed = limit / largest(x, op.input_zero)
    if prod(w.shape[axis] for axis in summed) * largest(w, op.weight_zero) <= allowed:
        return True
    if w.constant is None:
        return False
    return bool((np.abs(w.array.astype(FLOAT64) - op.weight_zero).sum(summed) <= allowed).all())
