"""Typed expression trees: the body of a `Map`.

Nothing converts implicitly. The operands of a function share one type, and rounding, saturation and
casts are nodes of their own, so that every target computes the same integers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fissile.errors import ModelError
from fissile.ir.op import require
from fissile.ir.types import BOOL, FLOAT64, Array, DType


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


COMPARISONS = frozenset({Fn.EQUAL, Fn.LESS, Fn.LESS_EQUAL})


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """A node of an expression. Operators build more, and numbers take the other side's type."""

    fn: Fn
    dtype: DType
    operands: tuple[Expr, ...] = ()
    value: Any = None
    """A literal's number, an argument's position, or a lookup's table."""
    size: int = field(init=False)
    """Nodes in the tree, with shared ones counted each time."""
    _identity: tuple[object, ...] = field(init=False)
    _hash: int = field(init=False)

    def __post_init__(self) -> None:
        # By `repr`, so that NaN equals itself and -0.0 differs from 0.0.
        identity = (self.fn, self.dtype, self.operands, repr(self.value))
        object.__setattr__(self, "size", 1 + sum(x.size for x in self.operands))
        object.__setattr__(self, "_identity", identity)
        object.__setattr__(self, "_hash", hash(identity))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._identity == other._identity

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.fn, self.dtype, self.operands, self.value)

    def __repr__(self) -> str:
        if self.fn is Fn.ARGUMENT:
            return f"x{self.value}"
        if self.fn is Fn.LITERAL:
            return str(self.dtype.type(self.value))
        if self.fn is Fn.LOOKUP:
            return f"lookup({self.operands[0]!r}, {self.value!r})"
        head = self.dtype.name if self.fn is Fn.CAST else self.fn.name.lower()
        return f"{head}({', '.join(map(repr, self.operands))})"

    def __add__(self, other: Expr | float) -> Expr:
        return call(Fn.ADD, self, other)

    def __radd__(self, other: float) -> Expr:
        return call(Fn.ADD, self, other)

    def __sub__(self, other: Expr | float) -> Expr:
        return call(Fn.SUB, self, other)

    def __rsub__(self, other: float) -> Expr:
        return call(Fn.SUB, other, self)

    def __mul__(self, other: Expr | float) -> Expr:
        return call(Fn.MUL, self, other)

    def __rmul__(self, other: float) -> Expr:
        return call(Fn.MUL, self, other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return call(Fn.DIV, self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return call(Fn.DIV, other, self)

    def __neg__(self) -> Expr:
        return call(Fn.NEG, self)

    def __lt__(self, other: Expr | float) -> Expr:
        return call(Fn.LESS, self, other)

    def __le__(self, other: Expr | float) -> Expr:
        return call(Fn.LESS_EQUAL, self, other)

    def __gt__(self, other: Expr | float) -> Expr:
        return call(Fn.LESS, other, self)

    def __ge__(self, other: Expr | float) -> Expr:
        return call(Fn.LESS_EQUAL, other, self)

    def cast(self, dtype: DTypeLike) -> Expr:
        return self if self.dtype == dtype else Expr(Fn.CAST, np.dtype(dtype), (self,))

    def clip(self, low: Expr | float | None, high: Expr | float | None = None) -> Expr:
        raised = self if low is None else call(Fn.MAX, self, low)
        return raised if high is None else call(Fn.MIN, raised, high)

    def walk(self) -> Iterator[Expr]:
        """Each distinct node once, operands first."""
        return iter(_in_order(self) if self.operands else (self,))

    def substitute(self, arguments: Sequence[Expr]) -> Expr:
        """This expression, with `arguments[i]` in place of argument `i`."""
        return _substituted(self, tuple(arguments))

    def evaluate(self, arguments: Sequence[Array]) -> Array:
        known: dict[Expr, Array] = {}
        for node in self.walk():
            operands = [known[x] for x in node.operands]
            if node.fn is Fn.ARGUMENT:
                result = arguments[node.value]
            elif node.fn is Fn.LITERAL:
                result = node.value
            elif node.fn is Fn.CAST:
                result = _cast(operands[0], node.dtype)
            elif node.fn is Fn.LOOKUP:
                # A negative index counts from the end, which is where its unsigned reading lies.
                result = np.frombuffer(node.value, node.dtype)[operands[0]]
            else:
                result = _NUMPY[node.fn](*operands)
            known[node] = np.asarray(result, node.dtype)
        return known[self]


# A model spells the same few expressions in every layer, and again at every size. These caches
# spare building them anew, and make equal ones identical, which is quick to see.
_remembered = lru_cache(maxsize=4096)


@_remembered
def _in_order(root: Expr) -> tuple[Expr, ...]:
    order: list[Expr] = []
    seen: set[Expr] = set()
    pending = [(root, False)]
    while pending:
        node, ready = pending.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            pending += [(node, True), *((x, False) for x in reversed(node.operands))]
    return tuple(order)


@_remembered
def _substituted(root: Expr, arguments: tuple[Expr, ...]) -> Expr:
    new: dict[Expr, Expr] = {}
    for node in root.walk():
        if node.fn is Fn.ARGUMENT:
            new[node] = arguments[node.value]
        else:
            operands = tuple(new[x] for x in node.operands)
            new[node] = Expr(node.fn, node.dtype, operands, node.value)
    return new[root]


@_remembered
def _argument(position: int, dtype: DType) -> Expr:
    return Expr(Fn.ARGUMENT, dtype, value=position)


@_remembered
def _literal(value: float, spelling: str, dtype: DType) -> Expr:
    """The `spelling` tells apart numbers that compare equal, such as 0.0 and -0.0."""
    with np.errstate(over="ignore"):
        return Expr(Fn.LITERAL, dtype, value=np.asarray(value, dtype).item())


@_remembered
def _call(fn: Fn, operands: tuple[Expr, ...]) -> Expr:
    return Expr(fn, BOOL if fn in COMPARISONS else operands[0].dtype, operands)


def argument(position: int, dtype: DTypeLike) -> Expr:
    return _argument(position, np.dtype(dtype))


def literal(value: float, dtype: DTypeLike) -> Expr:
    make = _literal if type(value) in (int, float) else _literal.__wrapped__
    return make(value, repr(value), np.dtype(dtype))


def _unify(operands: Sequence[Expr | float], fn: Fn) -> tuple[Expr, ...]:
    types = list(dict.fromkeys([x.dtype for x in operands if isinstance(x, Expr)]))
    if len(types) != 1:
        found = " and ".join(map(str, types))
        raise ModelError(f"{fn.name.lower()} needs one element type, not {found}")
    return tuple([x if isinstance(x, Expr) else literal(x, types[0]) for x in operands])


def call(fn: Fn, *operands: Expr | float) -> Expr:
    return _call(fn, _unify(operands, fn))


def select(condition: Expr, chosen: Expr | float, otherwise: Expr | float) -> Expr:
    require(condition.dtype == BOOL, f"a condition must be bool, not {condition.dtype}")
    typed = _unify((chosen, otherwise), Fn.SELECT)
    return Expr(Fn.SELECT, typed[0].dtype, (condition, *typed))


def _cast(x: Array, dtype: DType) -> Array:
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


_NUMPY: dict[Fn, Callable[..., Any]] = {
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
