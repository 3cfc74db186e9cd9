"""The elementwise functions, and what each computes in NumPy. Every target must agree."""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import numpy as np

from fissile.ir.types import FLOAT64, Array, DType


class Fn(Enum):
    """The functions that expressions are made of."""

    ARGUMENT = auto()
    LITERAL = auto()
    CAST = auto()
    """Integers wrap. Floats truncate toward zero and saturate, and NaN becomes 0."""
    SELECT = auto()
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    """Integers truncate toward zero, and give 0 for a zero divisor."""
    REMAINDER = auto()
    """Has the dividend's sign, as in C. Integers give 0 for a zero divisor."""
    POW = auto()
    MIN = auto()
    MAX = auto()
    """MIN and MAX pass on a NaN from either side."""
    NEG = auto()
    ABS = auto()
    SQRT = auto()
    EXP = auto()
    LOG = auto()
    TANH = auto()
    SIGMOID = auto()
    ERF = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    ASIN = auto()
    ACOS = auto()
    ATAN = auto()
    SINH = auto()
    COSH = auto()
    ASINH = auto()
    ACOSH = auto()
    ATANH = auto()
    FLOOR = auto()
    CEIL = auto()
    ROUND = auto()
    """Halves go to the even neighbour."""
    EQUAL = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    NOT = auto()
    """AND, OR, XOR and NOT are logical on booleans, and bitwise on integers."""
    SHIFT_LEFT = auto()
    SHIFT_RIGHT = auto()
    """Arithmetic for signed types. A shift by the type's width or more moves every bit out."""
    ROUND_AWAY = auto()
    """Halves go away from zero, as in C's `round`."""
    RESCALE = auto()
    """int32 (x, multiplier, shift): x * multiplier * 2**(shift - 31), rounded twice as in TFLite.

    `x` shifts left by max(shift, 0) and wraps. Then h = (x * multiplier + 2**30) >> 31, in 64 bits.
    The result is h / 2**max(-shift, 0), with halves away from zero. -31 <= shift <= 30.
    """
    LOOKUP = auto()
    """The entry of the table in `Expr.value` that an 8- or 16-bit integer, read as unsigned, names.

    The table is the bytes of 256 or 65536 elements of the result's type.
    """


def cast(x: Array, dtype: DType) -> Array:
    """`Fn.CAST` on arrays."""
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    limits, wide = np.iinfo(dtype), x.astype(FLOAT64)
    inside = np.where((wide > limits.min) & (wide < limits.max), wide, 0).astype(dtype)
    inside = np.where(wide >= limits.max, dtype.type(limits.max), inside)
    return np.where(wide <= limits.min, dtype.type(limits.min), inside)


def _divide(x: Array, y: Array) -> Any:
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


def _power(x: Array, y: Array) -> Any:
    if x.dtype.kind == "f":
        return np.power(x, y)
    inverse = np.where(np.abs(x) == 1, np.power(x, y & 1), 0)
    return np.where(y < 0, inverse, np.power(x, np.maximum(y, 0)))


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), FLOAT64, x.size).reshape(x.shape)


def round_away(x: Any) -> Array:
    """`Fn.ROUND_AWAY` on arrays."""
    whole = np.trunc(x)
    return np.asarray(np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole))


def rescale(x: Any, multiplier: Any, shift: Any) -> Array:
    """`Fn.RESCALE` on arrays, in int64."""
    x, shift = np.asarray(x, np.int64), np.asarray(shift, np.int64)
    raised = (x << np.maximum(shift, 0)).astype(np.int32).astype(np.int64)
    high, right = (raised * multiplier + (1 << 30)) >> 31, np.maximum(-shift, 0)
    return np.asarray(np.sign(high) * ((np.abs(high) + ((1 << right) >> 1)) >> right))


IN_NUMPY: dict[Fn, Callable[..., Any]] = {
    Fn.SELECT: np.where,
    Fn.ADD: np.add,
    Fn.SUB: np.subtract,
    Fn.MUL: np.multiply,
    Fn.DIV: _divide,
    Fn.REMAINDER: np.fmod,
    Fn.POW: _power,
    Fn.MIN: np.minimum,
    Fn.MAX: np.maximum,
    Fn.NEG: np.negative,
    Fn.ABS: np.abs,
    Fn.SQRT: np.sqrt,
    Fn.EXP: np.exp,
    Fn.LOG: np.log,
    Fn.TANH: np.tanh,
    Fn.SIGMOID: lambda x: 1 / (1 + np.exp(-x)),
    Fn.ERF: _erf,
    Fn.SIN: np.sin,
    Fn.COS: np.cos,
    Fn.TAN: np.tan,
    Fn.ASIN: np.arcsin,
    Fn.ACOS: np.arccos,
    Fn.ATAN: np.arctan,
    Fn.SINH: np.sinh,
    Fn.COSH: np.cosh,
    Fn.ASINH: np.arcsinh,
    Fn.ACOSH: np.arccosh,
    Fn.ATANH: np.arctanh,
    Fn.FLOOR: np.floor,
    Fn.CEIL: np.ceil,
    Fn.ROUND: np.rint,
    Fn.EQUAL: np.equal,
    Fn.LESS: np.less,
    Fn.LESS_EQUAL: np.less_equal,
    Fn.AND: np.bitwise_and,
    Fn.OR: np.bitwise_or,
    Fn.XOR: np.bitwise_xor,
    Fn.NOT: np.invert,
    Fn.SHIFT_LEFT: np.left_shift,
    Fn.SHIFT_RIGHT: np.right_shift,
    Fn.ROUND_AWAY: round_away,
    Fn.RESCALE: rescale,
}
"""The functions whose results depend on nothing but their operands."""
