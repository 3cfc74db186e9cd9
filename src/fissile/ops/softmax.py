"""Softmax."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fissile.ir.access import Access, whole_along
from fissile.ir.graph import Value
from fissile.ir.graph_builder import GraphBuilder
from fissile.ir.op import require
from fissile.ir.types import Array, TensorType
from fissile.ops.composite import Composite
from fissile.ops.elementwise import Map
from fissile.ops.expression import Fn, argument, call, select
from fissile.ops.formulas import log1p
from fissile.ops.reduce import Reduce, Reduction


@dataclass(frozen=True)
class Softmax(Composite):
    """exp(x) / sum(exp(x)) over `axes` together, or its logarithm."""

    axes: tuple[int, ...]
    log: bool = False

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype.kind == "f", "softmax needs floats")
        require(all(0 <= axis < x.rank for axis in self.axes), "the axis does not exist")
        return TensorType(x.shape, x.dtype)

    def evaluate(self, x: Array) -> Array:
        shifted = x - x.max(self.axes, keepdims=True, initial=-np.inf)
        powers = np.exp(shifted)
        if not self.log:
            return np.asarray(powers / powers.sum(self.axes, keepdims=True))
        ones = (shifted == 0).sum(self.axes, x.dtype, keepdims=True)
        rest = powers.sum(self.axes, keepdims=True, where=shifted != 0)
        return np.asarray(shifted - np.log1p(ones - 1 + rest))

    def access(self, x: TensorType) -> Access:
        return whole_along(x.rank, self.axes)

    def relabel(self, perm: Sequence[int]) -> Softmax:
        return replace(self, axes=tuple(sorted(perm[axis] for axis in self.axes)))

    def decompose(self, b: GraphBuilder, x: Value) -> Value:
        u, v, axes = argument(0, x.dtype), argument(1, x.dtype), tuple(sorted(self.axes))
        shifted = b.apply(Map(u - v), x, b.apply(Reduce(Reduction.MAX, axes), x))
        if self.log:
            return b.apply(Map(u - v), shifted, log_of_powers(b, shifted, axes, keep_dims=True))
        powers = b.apply(Map(call(Fn.EXP, u)), shifted)
        return b.apply(Map(u / v), powers, b.apply(Reduce(Reduction.SUM, axes), powers))


def log_of_powers(b: GraphBuilder, shifted: Value, axes: tuple[int, ...], keep_dims: bool) -> Value:
    """log(sum(exp(x))), for `x` whose maximum is 0.

    The powers that are 1 are counted apart, since a sum with them would swallow the small ones.
    """
    u, v = argument(0, shifted.dtype), argument(1, shifted.dtype)
    is_top = call(Fn.EQUAL, u, 0)
    terms = is_top.cast(u.dtype), select(is_top, 0, call(Fn.EXP, u))
    sums = [b.apply(Map(term), shifted) for term in terms]
    if axes:
        sums = [b.apply(Reduce(Reduction.SUM, axes, keep_dims), x) for x in sums]
    return b.apply(Map(log1p(u - 1 + v)), *sums)
