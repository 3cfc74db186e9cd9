"""The integers on which a quantised tensor lies.

Every `Map` that gives such a tensor ends in cast(min(max(v + zero_point, low), high)).
"""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

import numpy as np

from fissile.errors import ModelError, UnsupportedError
from fissile.ir.graph import Node
from fissile.ir.op import require
from fissile.ir.types import FLOAT32, FLOAT64, INT32, DType, Quantization, TensorType
from fissile.ops.elementwise import Map
from fissile.ops.expression import Expr, Fn
from fissile.ops.functions import round_away


@dataclass(frozen=True)
class Grid:
    """The integers that stand for a tensor's reals: scale * (stored - zero), from low to high."""

    dtype: DType
    scale: float
    zero: int
    low: int
    high: int

    @staticmethod
    def of(x: TensorType) -> Grid:
        """The whole range of a tensor that has one scale."""
        if x.quantization is None or x.dtype.kind not in "iu":
            raise ModelError(f"{x} has no scale and zero point")
        if x.quantization.axis is not None:
            raise UnsupportedError("a scale for each channel is supported only for weights")
        (scale,), (zero,) = x.quantization.scale, x.quantization.zero_point
        limits = np.iinfo(x.dtype)
        require(0 < scale < inf, f"{scale} cannot be a scale")
        require(limits.min <= zero <= limits.max, f"the zero point {zero} is outside {x.dtype}")
        return Grid(x.dtype, scale, zero, int(limits.min), int(limits.max))

    @property
    def quantization(self) -> Quantization:
        return Quantization((self.scale,), (self.zero,))

    def within(self, low: float | None, high: float | None) -> Grid:
        """The part between two reals, which is how TFLite fuses an activation."""
        ends = np.array([-inf if low is None else low, inf if high is None else high], FLOAT32)
        with np.errstate(all="ignore"):
            steps = round_away(ends / np.float32(self.scale)).astype(FLOAT64)
        first, last = np.clip(steps + self.zero, self.low, self.high)
        return Grid(self.dtype, self.scale, self.zero, int(first), int(last))

    def centre(self, x: Expr) -> Expr:
        """Stored integers as int32 steps from zero."""
        return x.cast(INT32) - self.zero

    def store(self, steps: Expr) -> Expr:
        """Whole steps from zero, of any type, as stored integers."""
        return (steps + self.zero).clip(self.low, self.high).cast(self.dtype)


def match_store(node: Node) -> tuple[Expr, Grid] | None:
    """The operand and the grid of a `Map` that ends in `Grid.store`."""
    scales = node.output.type.quantization
    if not isinstance(node.op, Map) or scales is None or scales.axis is not None:
        return None
    part, numbers = node.op.body, []
    part = part.operands[0] if part.fn is Fn.CAST else part
    for fn in (Fn.MIN, Fn.MAX, Fn.ADD):
        if part.fn is not fn or part.operands[1].fn is not Fn.LITERAL:
            return None
        numbers.append(int(part.operands[1].value))
        part = part.operands[0]
    high, low, zero = numbers
    return part, Grid(node.output.dtype, scales.scale[0], zero, low, high)
