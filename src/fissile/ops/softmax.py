"""Softmax."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fissile.ir.access import Access, whole_along
from fissile.ir.graph import Value
from fissile.ir.op import require
from fissile.ir.types import Array, TensorType
from fissile.ops.composite import Composite
from fissile.ops.expression import Fn, call

if TYPE_CHECKING:
    from fissile.ops.builder import Builder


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
        total = np.exp(shifted).sum(self.axes, keepdims=True)
        return np.asarray(shifted - np.log(total) if self.log else np.exp(shifted) / total)

    def access(self, x: TensorType) -> Access:
        return whole_along(x.rank, self.axes)

    def decompose(self, b: Builder, x: Value) -> Value:
        shifted = b.sub(x, b.reduce("max", x, self.axes))
        powers = b.map(lambda v: call(Fn.EXP, v), shifted)
        total = b.reduce("sum", powers, self.axes)
        if self.log:
            return b.map(lambda v, t: v - call(Fn.LOG, t), shifted, total)
        return b.div(powers, total)
