"""Expressions as OpenCL C, on vectors of any size. A boolean is a `uchar` that holds 0 or 1."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fissile.ir.types import BOOL, FLOAT32, FLOAT64, INT64, DType
from fissile.ops.expression import Expr, Fn
from fissile.targets.opencl.profile import DeviceProfile

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_FLOATS = {4: "float", 8: "double"}
_SAME_NAME = (
    *(Fn.SQRT, Fn.EXP, Fn.LOG, Fn.ERF, Fn.FLOOR, Fn.CEIL, Fn.POW),
    *(Fn.SIN, Fn.COS, Fn.TAN, Fn.ASIN, Fn.ACOS, Fn.ATAN),
    *(Fn.SINH, Fn.COSH, Fn.TANH, Fn.ASINH, Fn.ACOSH, Fn.ATANH),
)
_BUILT_IN = {fn: fn.name.lower() for fn in _SAME_NAME} | {
    Fn.ABS: "fabs",
    Fn.REMAINDER: "fmod",
    Fn.ROUND: "rint",
    Fn.ROUND_AWAY: "round",
}
_ROUNDINGS = (Fn.ROUND, Fn.ROUND_AWAY, Fn.FLOOR, Fn.CEIL)
_ARITHMETIC = {Fn.ADD: "+", Fn.SUB: "-", Fn.MUL: "*"}
_BITWISE = {Fn.AND: "&", Fn.OR: "|", Fn.XOR: "^"}
_COMPARISONS = {Fn.EQUAL: "==", Fn.LESS: "<", Fn.LESS_EQUAL: "<="}
_ANY_TYPE = {Fn.ARGUMENT, Fn.LITERAL, Fn.CAST, Fn.SELECT, Fn.MIN, Fn.MAX, *_COMPARISONS}
_BY_KIND = {
    "f": {*_ANY_TYPE, *_ARITHMETIC, *_BUILT_IN, Fn.DIV, Fn.NEG, Fn.SIGMOID},
    "b": {*_ANY_TYPE, *_BITWISE, Fn.NOT},
    "i": {*_ANY_TYPE, *_ARITHMETIC, *_BITWISE, Fn.NOT, Fn.NEG, Fn.ABS, Fn.DIV, Fn.REMAINDER}
    | {Fn.SHIFT_LEFT, Fn.SHIFT_RIGHT, Fn.RESCALE},
}
_BY_KIND["u"] = _BY_KIND["i"]


def has_type(dtype: DType, profile: DeviceProfile) -> bool:
    if dtype.kind == "f":
        return dtype.itemsize == 4 or (dtype.itemsize == 8 and profile.doubles)
    return dtype.kind in "biu"


def can_lower(body: Expr, profile: DeviceProfile) -> bool:
    def is_known(node: Expr) -> bool:
        if node.fn is Fn.LOOKUP:
            return node.operands[0].dtype.itemsize == 1
        return node.fn in _BY_KIND[node.dtype.kind]

    if not (profile.divides_exactly or profile.doubles) and _rounded_quotients(body):
        return False
    return all(has_type(node.dtype, profile) and is_known(node) for node in body.walk())


def _rounded_quotients(body: Expr) -> set[Expr]:
    """The float32 divisions on the way to a whole number, which their last bit can change."""

    def rounds(node: Expr) -> bool:
        return node.fn in _ROUNDINGS or (node.fn is Fn.CAST and node.dtype.kind in "iu")

    sources = (source for node in body.walk() if rounds(node) for source in node.walk())
    return {source for source in sources if source.fn is Fn.DIV and source.dtype == FLOAT32}


def c_type(dtype: DType, lanes: int = 1) -> str:
    names = _FLOATS if dtype.kind == "f" else _INTEGERS
    return "u" * (dtype.kind in "ub") + names[dtype.itemsize] + (str(lanes) if lanes > 1 else "")


def c_number(value: float, dtype: DType, lanes: int = 1) -> str:
    """A literal, written as its bits so that it is exact."""
    bits, unsigned = np.asarray(value, dtype), np.dtype(f"u{dtype.itemsize}")
    scalar = f"as_{c_type(dtype)}(({c_type(unsigned)}){int(bits.view(unsigned)):#x}UL)"
    return scalar if lanes == 1 else f"(({c_type(dtype, lanes)})({scalar}))"


def convert(value: str, dtype: DType, lanes: int, mode: str = "") -> str:
    return f"convert_{c_type(dtype, lanes)}{mode}({value})"


def choose(condition: str, chosen: str, otherwise: str, dtype: DType, lanes: int) -> str:
    """A conditional expression. OpenCL needs a vector's condition as wide as its elements."""
    if lanes > 1:
        mask = np.dtype(f"i{dtype.itemsize}")
        condition = f"{convert(condition, mask, lanes)} != {c_number(0, mask, lanes)}"
    return f"(({condition}) ? {chosen} : {otherwise})"


class ExpressionWriter:
    """Lowers an `Expr` to statements. `let` declares a variable, and `table` a constant array."""

    def __init__(
        self,
        profile: DeviceProfile,
        lanes: int,
        let: Callable[[str, str], str],
        table: Callable[[bytes, DType], str],
    ) -> None:
        self._profile, self._lanes, self._let, self._table = profile, lanes, let, table

    def lower(self, body: Expr, argument: Callable[[int], str], given: Mapping[Expr, str]) -> str:
        """`given` has the text for each literal that the code must not hold."""
        known: dict[Expr, str] = {}
        widened = set() if self._profile.divides_exactly else _rounded_quotients(body)
        for node in body.walk():
            operands = [known[x] for x in node.operands]
            if node.fn is Fn.ARGUMENT:
                text = argument(node.value)
            elif node in given:
                text = given[node]
            elif node in widened:  # a quotient of doubles is exactly rounded on every device
                quotient = " / ".join(convert(x, FLOAT64, self._lanes) for x in operands)
                text = convert(quotient, FLOAT32, self._lanes)
            else:
                text = self._node(node, operands)
            known[node] = self._named(text, node.dtype)
        return known[body]

    def _named(self, text: str, dtype: DType) -> str:
        return self._let(c_type(dtype, self._lanes), text)

    def _number(self, value: float, dtype: DType) -> str:
        return c_number(value, dtype, self._lanes)

    def _truth(self, condition: str) -> str:
        return f"{convert(condition, BOOL, self._lanes)} & {self._number(1, BOOL)}"

    def _node(self, node: Expr, operands: Sequence[str]) -> str:
        fn, dtype, lanes = node.fn, node.dtype, self._lanes
        if fn is Fn.LITERAL:
            return self._number(node.value, dtype)
        a, b, source = operands[0], operands[-1], node.operands[0].dtype
        if fn is Fn.CAST and dtype == BOOL:
            return self._truth(f"{a} != {self._number(0, source)}")
        if fn is Fn.CAST and source.kind == "f" and dtype.kind != "f":
            return self._saturated(a, source, dtype)
        if fn is Fn.CAST:
            return convert(a, dtype, lanes)
        if fn is Fn.SELECT:
            return choose(a, operands[1], b, dtype, lanes)
        if fn is Fn.LOOKUP:
            table = self._table(node.value, dtype)
            parts = [f"{a}.s{i:x}" for i in range(lanes)] if lanes > 1 else [a]
            entries = (f"as_{c_type(dtype)}({table}[(uchar){part}])" for part in parts)
            return f"({c_type(dtype, lanes)})({', '.join(entries)})"
        if fn in _COMPARISONS:
            return self._truth(f"{a} {_COMPARISONS[fn]} {b}")
        if fn in (Fn.MIN, Fn.MAX):
            return self._extreme(node, a, b)
        if dtype.kind != "f":
            return self._integer(fn, dtype, operands)
        if fn in _BUILT_IN:
            return f"{_BUILT_IN[fn]}({', '.join(operands)})"
        if fn is Fn.SIGMOID:
            return f"1.0f / (1.0f + exp(-{a}))"
        return f"-{a}" if fn is Fn.NEG else f"{a} {_ARITHMETIC.get(fn, '/')} {b}"

    def _extreme(self, node: Expr, a: str, b: str) -> str:
        beaten = f"{b} {'<' if node.fn is Fn.MIN else '>'} {a}"
        other = node.operands[1]
        if node.dtype.kind == "f" and not (other.fn is Fn.LITERAL and other.value == other.value):
            beaten = f"({beaten}) | ({b} != {b})"
        return f"({beaten}) ? {b} : {a}"

    def _saturated(self, a: str, source: DType, dtype: DType) -> str:
        """A float-to-integer cast, written out because drivers differ on NaN and at limits."""
        lanes, limits, zero = self._lanes, np.iinfo(dtype), self._number(0, source)
        low, high = (self._number(float(n), source) for n in (limits.min, limits.max))
        inside = convert(f"({a} > {low}) & ({a} < {high}) ? {a} : {zero}", dtype, lanes)
        capped = choose(f"{a} >= {high}", self._number(limits.max, dtype), inside, dtype, lanes)
        return choose(f"{a} <= {low}", self._number(limits.min, dtype), capped, dtype, lanes)

    def _integer(self, fn: Fn, dtype: DType, operands: Sequence[str]) -> str:
        a, b, lanes, unsigned = operands[0], operands[-1], self._lanes, f"u{dtype.itemsize}"
        zero, one = self._number(0, dtype), self._number(1, dtype)

        def wrapping(x: str, operator: str, y: str) -> str:
            x, y = (convert(v, np.dtype(unsigned), lanes) for v in (x, y))
            return convert(f"{x} {operator} {y}", dtype, lanes)

        if fn in _ARITHMETIC:
            return wrapping(a, _ARITHMETIC[fn], b)
        if fn in _BITWISE:
            return f"{a} {_BITWISE[fn]} {b}"
        if fn is Fn.NOT:
            return f"{a} ^ {one}" if dtype == BOOL else f"~{a}"
        if fn is Fn.NEG:
            return wrapping(zero, "-", a)
        if fn is Fn.ABS:
            return f"{a} < {zero} ? {wrapping(zero, '-', a)} : {a}"
        if fn is Fn.RESCALE:
            return self._rescale(dtype, *operands)
        if fn in (Fn.DIV, Fn.REMAINDER):
            # The least integer over -1 overflows, so that divisor is never used.
            negates = f"{b} == {self._number(-1, dtype)}" if dtype.kind == "i" else f"{b} != {b}"
            divisor = self._named(f"({b} == {zero}) | ({negates}) ? {one} : {b}", dtype)
            if fn is Fn.REMAINDER:
                return f"{a} % {divisor}"
            return (
                f"{b} == {zero} ? {zero} : {negates} ? {wrapping(zero, '-', a)} : {a} / {divisor}"
            )
        bits = 8 * dtype.itemsize
        inside = f"({b} >= {zero}) & ({b} < {self._number(bits, dtype)})"
        if fn is Fn.SHIFT_LEFT:
            return f"{inside} ? {wrapping(a, '<<', b)} : {zero}"
        emptied = f"{a} >> {self._number(bits - 1, dtype)}" if dtype.kind == "i" else zero
        return f"{inside} ? {a} >> {b} : {emptied}"

    def _rescale(self, dtype: DType, x: str, multiplier: str, shift: str) -> str:
        lanes, zero, one = self._lanes, self._number(0, INT64), self._number(1, INT64)
        x, multiplier, shift = (
            self._named(convert(v, INT64, lanes), INT64) for v in (x, multiplier, shift)
        )
        left = self._named(f"max({shift}, {zero})", INT64)
        raised = convert(f"{x} << {left}", dtype, lanes)
        high = self._named(
            f"({convert(raised, INT64, lanes)} * {multiplier} + (1L << 30)) >> 31", INT64
        )
        right = self._named(f"{left} - {shift}", INT64)
        size = self._named(
            f"(({high} < {zero} ? -{high} : {high}) + (({one} << {right}) >> 1)) >> {right}", INT64
        )
        return convert(f"{high} < {zero} ? -{size} : {size}", dtype, lanes)
