"""Functions of float32 vectors, with no call to a maths library.

Each is within a few parts in a million of the true value, and follows C for infinities and NaN.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from fissile.ir.types import FLOAT32, FLOAT64, INT16, INT32, UINT8
from fissile.targets.cpu.dsl import Val, Variable, maximum, minimum, multiply_add, select
from fissile.targets.cpu.functions.fitting import Coefficients, polynomial, through

LN2, LOG2E = math.log(2), 1 / math.log(2)
_WHOLE = 1.5 * 2**23
"""Adding this rounds a float32 to a whole number, which is left in the low bits."""
_TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F
"""2**168 / (2 pi)"""


def absolute(x: Val) -> Val:
    return x.intrinsic("fabs")


def with_sign(magnitude: Val, x: Val) -> Val:
    return magnitude.intrinsic("copysign", x)


def sqrt(x: Val) -> Val:
    return x.intrinsic("sqrt") if x.code.machine.has_fpu else _sqrt_by_digits(x)


def _sqrt_by_digits(x: Val) -> Val:
    """The correctly rounded root of a float32, from the integer root of its significand."""
    is_tiny = x < 2.0**-100
    bits = select(is_tiny, x * 2.0**48, x).bits_as(INT32)
    exponent = (bits >> 23) - 127
    rest = Variable((bits & 0x7FFFFF | 0x800000) << (exponent & 1) + 1)
    root = Variable(bits.like(0))
    for step in x.code.loop(25):  # 24 bits, and one to round by
        bit = bits.like(1 << 24) >> x.code.index(step).to(INT32)
        trial = 2 * root.value + bit
        fits = trial <= rest.value
        root.value = select(fits, root.value + bit, root.value)
        rest.value = select(fits, rest.value - trial, rest.value) << 1
    found = ((((exponent >> 1) + 126) << 23) + ((root.value + 1) >> 1)).bits_as(FLOAT32)
    found = select(is_tiny, found * 2.0**-24, found)
    return select((x > 0) & (x < math.inf), found, select(x < 0, x.like(math.nan), x))


def _horner(x: Val, coefficients: Sequence[Val | float]) -> Val:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total


# Rounding, which also takes float64


def _rounds(x: Val) -> bool:
    machine = x.code.machine
    return machine.has("sse4.1") or machine.is_arm64 or machine.is_wasm


def rint(x: Val) -> Val:
    if _rounds(x):
        return x.intrinsic("roundeven")
    size, whole = absolute(x), 2.0 ** int(np.finfo(x.dtype).nmant)
    return select(size < whole, with_sign(size + whole - whole, x), x)


def floor(x: Val) -> Val:
    if _rounds(x):
        return x.intrinsic("floor")
    nearest = rint(x)
    return select(nearest > x, nearest - 1, nearest)


def ceil(x: Val) -> Val:
    return x.intrinsic("ceil") if _rounds(x) else -floor(-x)


def round_away(x: Val) -> Val:
    whole = floor(absolute(x))
    return with_sign(select(absolute(x) - whole >= 0.5, whole + 1, whole), x)


def _without_low_bits(x: Val, count: int) -> Val:
    """Rounds a float32 to the nearest even whose last `count` bits are 0. A NaN stays."""
    bits = x.bits_as(INT32)
    raised = bits + ((bits >> count) & 1) + ((1 << (count - 1)) - 1)
    return select(x.equals(x), (raised & -(1 << count)).bits_as(FLOAT32), x)


def round_to_bfloat16(x: Val) -> Val:
    return _without_low_bits(x, 16)


def round_to_float16(x: Val) -> Val:
    size = absolute(x)
    # Subnormal float16s are multiples of 2**-24, which is the spacing of float32s from 0.5 to 1.
    rounded = select(size < 2.0**-14, (size + 0.5) - 0.5, _without_low_bits(size, 13))
    return with_sign(select(rounded > 65504.0, math.inf, rounded), x)


def remainder(x: Val, y: Val) -> Val:
    """Exact: long division, by as many bits at a time as a float64 product has to spare."""
    bits, steps = 26, 11
    rest = Variable(absolute(x).to(FLOAT64))
    divisor = Variable(absolute(y).to(FLOAT64) * 2.0 ** (bits * (steps - 1)))
    for _ in x.code.loop(steps):
        r, d = rest.value, divisor.value
        rest.value, divisor.value = select(r < d, r, r - floor(r / d) * d), d * 2.0**-bits
    return with_sign(rest.value.to(FLOAT32), x)


# Exponentials and logarithms


def _has_avx512(x: Val) -> bool:
    machine = x.code.machine
    return x.lanes in (4, 8, 16) and machine.has("avx512dq") and machine.has("avx512vl")


def _avx512(name: str, x: Val, *others: Val, rounded: bool = False) -> Val:
    """An instruction on all lanes. The 512-bit forms of some take a rounding mode."""
    code, wide = x.code, x.lanes == 16
    mask = code.constant(-1, INT16) if wide else code.constant(255, UINT8)
    mode = [code.constant(4, INT32)] if rounded and wide else []
    full = f"llvm.x86.avx512.{name}.ps.{32 * x.lanes}"
    return code.call(full, FLOAT32, x.lanes, x, *others, x, mask, *mode)


def _exp2(x: float) -> float:
    return math.pow(2, x)


def _scaled(x: Val, exponent: Val) -> Val:
    """x * 2**exponent, for a whole exponent of at most 250 either way."""
    if _has_avx512(x):
        return _avx512("mask.scalef", x, exponent, rounded=True)
    n = (exponent + _WHOLE).bits_as(INT32) - int(np.float32(_WHOLE).view(INT32))
    for half in (n >> 1, n - (n >> 1)):
        x = x * ((half + 127) << 23).bits_as(FLOAT32)
    return x


def exp(x: Val) -> Val:
    x = minimum(maximum(x, -110.0), 90.0)
    n = multiply_add(x, LOG2E, _WHOLE) - _WHOLE
    short = 0.693359375  # near ln 2, in few enough bits that its multiples are exact
    rest = multiply_add(n, short - LN2, multiply_add(n, -short, x))
    return _scaled(_horner(rest, polynomial(math.exp, -LN2 / 2, LN2 / 2, 5)), n)


def _power_and_rest(x: Val, scale: float) -> tuple[Val, Val]:
    """2**n and x * scale - n, for the nearest whole n. The power is 0 at -127, infinite at 128."""
    bias = _WHOLE + 127
    biased = multiply_add(x, scale, bias)
    rest = multiply_add(x, scale, bias - biased)
    return (biased.bits_as(INT32) << 23).bits_as(FLOAT32), rest


def _quick_exp2(t: Val, degree: int) -> Val:
    """2**t, for any t with AVX-512, and otherwise from -126 to 128."""
    if _has_avx512(t):
        fraction = _avx512("mask.reduce", t, t.code.constant(9, INT32), rounded=True)
        near = _horner(fraction, polynomial(_exp2, 0, 1, degree))
        return _avx512("mask.scalef", near, t, rounded=True)
    biased = t + (_WHOLE + 127)
    near = _horner(t - (biased - (_WHOLE + 127)), polynomial(_exp2, -0.5, 0.5, degree))
    return near * (biased.bits_as(INT32) << 23).bits_as(FLOAT32)


def exp_nonpositive(x: Val) -> Val:
    """exp(x) for x <= 0, and exactly 0 where that is well below the least normal float32."""
    if _has_avx512(x):
        t = x * LOG2E
        return select(t < -126, 0.0, _quick_exp2(maximum(t, -126.0), 5))
    power, rest = _power_and_rest(maximum(x, -127 * LN2), LOG2E)
    return _horner(rest, polynomial(_exp2, -0.5, 0.5, 5)) * power


def sigmoid(x: Val) -> Val:
    return times_sigmoid(x.like(1), x)


def times_sigmoid(factor: Val, x: Val) -> Val:
    """factor * sigmoid(x), as in SiLU and in gates. The factor is the numerator of its division."""
    if not _has_avx512(x):
        # At the lower limit the power of two is an infinity.
        power, rest = _power_and_rest(minimum(maximum(x, -88.5), 44.0), -LOG2E)
        return factor / multiply_add(_horner(rest, polynomial(_exp2, -0.5, 0.5, 4)), power, 1)
    divisor = _quick_exp2(x * -LOG2E, 4) + 1
    guess = _avx512("rcp14", divisor)
    # An infinite divisor makes the error NaN, which `minimum` drops.
    error = minimum(x.like(1), multiply_add(-divisor, guess, 1))
    return factor * multiply_add(guess, error, guess)


def _split(x: Val) -> tuple[Val, Val]:
    """A positive finite x as m * 2**e, with m within a factor of sqrt(2) of 1."""
    subnormal = x < 2.0**-126
    bits = select(subnormal, x * 2.0**23, x).bits_as(INT32)
    e = (bits - int(np.float32(0.5**0.5).view(INT32))) >> 23
    return (bits - (e << 23)).bits_as(FLOAT32), select(subnormal, e - 23, e).to(FLOAT32)


def _at_limits(x: Val, logarithm: Val) -> Val:
    outside = select(x.equals(0), x.like(-math.inf), math.nan)
    return select(x > 0, select(x < math.inf, logarithm, x), outside)


def _log1p_over(x: float) -> float:
    return math.log1p(x) / x


def log(x: Val) -> Val:
    m, e = _split(x)
    f = m - 1
    near = f * _horner(f, polynomial(_log1p_over, 0.5**0.5 - 1, 2**0.5 - 1, 7))
    return _at_limits(x, multiply_add(e, LN2, near))


def _log1p(x: Val) -> Val:
    total = x + 1
    corrected = log(total) * select(total < 2.0**24, x / (total - 1), 1.0)
    return select(total.equals(1), x, corrected)


def power(x: Val, y: Val) -> Val:
    """x ** y, computed in float64 so that a power that float32 can hold comes out exactly."""
    size = absolute(x)
    m, e = (part.to(FLOAT64) for part in _split(size))
    s = (m - 1) / (m + 1)
    series = [2 * LOG2E / n for n in range(1, 14, 2)]
    log2 = _at_limits(size.to(FLOAT64), multiply_add(s, _horner(s * s, series), e))
    t = minimum(maximum(log2 * y.to(FLOAT64), -160.0), 130.0)
    n = rint(t)
    near = _horner(t - n, polynomial(_exp2, -0.5, 0.5, 7))
    result = select(size.equals(1) & y.equals(y), 1.0, _scaled(near.to(FLOAT32), n.to(FLOAT32)))
    whole, half = rint(y).equals(y), y * 0.5
    result = select(whole & rint(half).differs(half), with_sign(result, x), result)
    result = select((x < 0) & (x > -math.inf) & ~whole, math.nan, result)
    return select(y.equals(0) | x.equals(1), 1.0, result)


# Functions that level off at 1


def _exp2m1_over(x: float) -> float:
    return math.expm1(x * LN2) / (x * LN2)


def _erf_over(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square) * math.sqrt(math.pi) / 2


def _log2_erfc(x: float) -> float:
    return math.log2(math.erfc(x))


def tanh(x: Val) -> Val:
    """tanh(|x|) is m / (m + 2), where m = exp(2 |x|) - 1 is accurate near 0 too."""
    power, rest = _power_and_rest(minimum(absolute(x), 10.0), 2 * LOG2E)
    near = rest * _horner(rest, [LN2 * c for c in polynomial(_exp2m1_over, -0.5, 0.5, 4)])
    m = multiply_add(near, power, power - 1)
    return with_sign(m / (m + 2), x)


def tanh_of_softplus(x: Val) -> Val:
    """tanh(softplus(x)), as in Mish. exp(2 * softplus(x)) - 1 takes no logarithm."""
    power = exp(minimum(x, 10.0))
    m = power * (power + 2)
    return m / (m + 2)


@cache
def _erf_pieces() -> list[Coefficients]:
    """Quartics around each multiple of 1/4. The first has no constant, and the last is 1."""
    first = (0.0, *through(lambda x: math.erf(x) / x, 0, 1 / 8, 4))
    middle = [through(math.erf, k / 4 - 1 / 8, k / 4 + 1 / 8, 5) for k in range(1, 15)]
    return list(zip(first, *middle, (1.0, 0.0, 0.0, 0.0, 0.0), strict=True))


def erf(x: Val) -> Val:
    code = x.code
    if not (_has_avx512(x) and x.lanes == 16):
        near = tuple(2 / math.sqrt(math.pi) * c for c in polynomial(_erf_over, 0, 1, 4))
        exponent = _horner(minimum(absolute(x), 4.0), polynomial(_log2_erfc, 1, 4, 5))
        # Beyond 1 it is 1 - erfc, which keeps the tails accurate.
        small, large = absolute(x) * _horner(x * x, near), 1 - _quick_exp2(exponent, 4)
        return with_sign(select(absolute(x) < 1, small, large), x)
    size = minimum(absolute(x), 3.75)
    piece = (size + _WHOLE / 4).bits_as(INT32)
    coefficients = [
        code.call("llvm.x86.avx512.permvar.sf.512", FLOAT32, 16, code.vector(row, FLOAT32), piece)
        for row in _erf_pieces()
    ]
    return with_sign(_horner(size, coefficients), x)


def _erfc_root(half: float) -> float:
    return math.pow(math.erfc(half * math.sqrt(2)), -1 / 32)


def gelu(x: Val) -> Val:
    """max(x, 0) - |x| / 2 * erfc(|x| / sqrt(2)), where erfc is a polynomial to the power of -32."""
    if _has_avx512(x) and x.lanes == 16:
        return x * 0.5 * (erf(x * math.sqrt(0.5)) + 1)
    half = absolute(x) * 0.5
    capped = minimum(half, 16.0)  # from here on, `inverse` is infinite
    inverse = _horner(capped, polynomial(_erfc_root, 0, 2.5, 5, slack=24))
    for _ in range(5):
        inverse *= inverse
    return multiply_add(x, 0.5, half) - capped / inverse


def one_plus_tanh(x: Val) -> Val:
    """1 + tanh(x), as in GELU's approximation."""
    return times_sigmoid(x.like(2), x + x)


# Angles


def _turns(x: Val) -> Val:
    """x / (2 pi), less whole turns, in float64. Each product is exact, however large x is."""
    wide, bits = x.to(FLOAT64), 28
    total = wide.like(0)
    for shift in range(0, 168, bits):
        part = wide * math.ldexp(_TURNS_PER_RADIAN >> shift & (1 << bits) - 1, shift - 168)
        total = total + (part - rint(part))
    return total


def _sin_over(square: float) -> float:
    return math.sin(math.sqrt(square)) / math.sqrt(square)


def _sine_of(turns: Val) -> Val:
    turns = turns - rint(turns)
    folded = select(absolute(turns) > 0.25, with_sign(turns.like(0.5), turns) - turns, turns)
    angle = (folded * math.tau).to(FLOAT32)
    return angle * _horner(angle * angle, polynomial(_sin_over, 0, math.pi**2 / 4, 4))


def sin(x: Val) -> Val:
    return _sine_of(_turns(x))


def cos(x: Val) -> Val:
    return _sine_of(_turns(x) + 0.25)


def tan(x: Val) -> Val:
    turns = _turns(x)
    return _sine_of(turns) / _sine_of(turns + 0.25)


def _atan_over(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def atan(x: Val) -> Val:
    size = absolute(x)
    small = select(size > 1, 1 / size, size)
    near = small * _horner(small * small, polynomial(_atan_over, 0, 1, 7))
    return with_sign(select(size > 1, math.pi / 2 - near, near), x)


def asin(x: Val) -> Val:
    return atan(x / sqrt((1 - x) * (1 + x)))


def acos(x: Val) -> Val:
    return 2 * atan(sqrt((1 - x) / (1 + x)))


# Hyperbolic functions


def _halves(x: Val) -> tuple[Val, Val]:
    """exp(|x|) / 2 and exp(-|x|) / 2, the first of which outlasts exp(|x|)."""
    root = exp(absolute(x) * 0.5)
    large = root * 0.5 * root
    return large, 0.25 / large


def sinh(x: Val) -> Val:
    large, small = _halves(x)
    near = x * _horner(x * x, [1 / math.factorial(n) for n in range(1, 10, 2)])
    return select(absolute(x) < 1, near, with_sign(large - small, x))


def cosh(x: Val) -> Val:
    large, small = _halves(x)
    return large + small


def _log_of_sum(x: Val, excess: Val) -> Val:
    """log(1 + excess), where `excess` nears 2x, and may overflow before x does."""
    far = x > 2.0**30
    return _log1p(select(far, x, excess)) + select(far, x.like(LN2), 0.0)


def asinh(x: Val) -> Val:
    size, square = absolute(x), x * x
    return with_sign(_log_of_sum(size, size + square / (1 + sqrt(1 + square))), x)


def acosh(x: Val) -> Val:
    return _log_of_sum(x, x - 1 + sqrt(x - 1) * sqrt(x + 1))


def atanh(x: Val) -> Val:
    size = absolute(x)
    return with_sign(0.5 * _log1p(2 * size / (1 - size)), x)
