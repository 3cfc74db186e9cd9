"""Every function of an expression, on the values where implementations differ."""

import itertools

import numpy as np
import pytest

from fissile.ops.elementwise import Map
from fissile.ops.expression import Fn, argument, call
from fissile.ops.formulas import erf_gelu, softplus, tanh_gelu
from fissile.targets.cpu.functions.lowering import can_lower
from fissile.targets.cpu.functions.shortcuts import shortcut
from tests.support.kernels import compute, runnable_machines
from tests.support.ops import example

MACHINES = [m for name, m in runnable_machines().items() if name == "host" or "x86" in name]
MACHINES.append(runnable_machines()["as cortex-m4"])
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
SMOOTH = "EXP LOG TANH SIGMOID ERF SIN COS TAN ASIN ACOS ATAN SINH COSH ASINH ACOSH ATANH"


def edges(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        sizes = [0, 1e-42, 1e-20, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 127.5, 256, 65536.5, 2**23 - 0.5]
        sizes += [2**31, 2**32, 2**63, 2**64, 3e38, np.inf]
        with np.errstate(over="ignore"):
            return np.array([np.nan, *sizes, *(-float(x) for x in sizes)]).astype(dtype)
    limits = np.iinfo(dtype)
    numbers = [limits.min, limits.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, 8, 31, 32, 63, 64, limits.max]
    return np.array([n for n in numbers if n >= limits.min], dtype)


def pairs(dtype):
    return [x.ravel() for x in np.meshgrid(edges(dtype), edges(dtype))]


def check(body, arrays, machine, rtol=0.0, atol=0.0):
    case = example(Map(body), *arrays)
    found, expected = compute(case, machine), case.evaluate()
    if rtol:
        np.testing.assert_allclose(found, expected, rtol, atol, err_msg=repr(body))
    else:
        np.testing.assert_array_equal(found, expected, err_msg=repr(body))


def apply(name, dtype, count):
    return call(Fn[name], *(argument(i, dtype) for i in range(count)))


@pytest.mark.parametrize("name", SMOOTH.split())
def test_smooth_functions_are_accurate_everywhere(name):
    rng = np.random.default_rng(0)
    any_bits = rng.integers(0, 2**32, 20000, np.uint32).view(np.float32)
    x = np.concatenate(
        [edges("f"), any_bits, *(np.linspace(-n, n, 9001) for n in (1, 9, 110))], dtype="f"
    )
    for machine in MACHINES:
        check(apply(name, "f", 1), [x], machine, 5e-6, 1e-19 if name == "SIGMOID" else 1e-44)


@pytest.mark.parametrize("name", ["SIGMOID", "TANH", "ERF"])
def test_activations_level_off_exactly(name):
    x = np.array([-np.inf, -3e38, -1e6, -200, 0, 200, 1e6, 3e38, np.inf], "f")
    for machine in MACHINES:
        check(apply(name, "f", 1), [x], machine)


@pytest.mark.parametrize("name", ["TANH", "ERF"])
def test_activations_are_accurate_in_the_tail_that_gelu_cancels(name):
    for machine in MACHINES:
        check(apply(name, "f", 1), [np.linspace(-9, -2.5, 4001, dtype="f")], machine, 4e-7)


X = argument(0, "f")
STEP = call(Fn.ERF, X / 2**0.5) + 1


@pytest.mark.parametrize(
    "body", [erf_gelu(X), X * STEP * 0.5, X * (0.5 * STEP), tanh_gelu(X)], ids=range(4)
)
def test_gelu_takes_a_shortcut_that_is_accurate_and_levels_off(body):
    assert any(map(shortcut, body.walk()))
    for machine in MACHINES:
        check(body, [np.linspace(-1, 9, 9001, dtype="f")], machine, 1e-5)
        check(
            body,
            [np.append(edges("f") / 4, np.linspace(-9, -1, 4001, dtype="f"))],
            machine,
            1e-5,
            4e-7,
        )
        check(body, [np.array([-np.inf, -1e6, -200, 0, 200, 1e6, np.inf], "f")], machine)


@pytest.mark.parametrize("gate", [call(Fn.TANH, softplus(X)), call(Fn.SIGMOID, X)], ids=range(2))
def test_mish_and_silu_take_shortcuts_that_are_accurate(gate):
    assert any(map(shortcut, (X * gate).walk()))
    for machine in MACHINES:
        x = np.append(edges("f"), np.linspace(-80, 30, 9001, dtype="f"))
        check(X * gate, [x], machine, 5e-6, 1e-19)


def test_a_formula_that_only_resembles_gelu_takes_no_shortcut():
    other = argument(1, "f")
    for body in (other * 0.5 * STEP, X * 0.51 * STEP, X * 0.5 * (call(Fn.ERF, X * 0.707) + 1)):
        assert not any(map(shortcut, body.walk()))


def test_powers():
    rng = np.random.default_rng(0)
    spread = [np.exp(rng.uniform(-9, 9, 5000)).astype("f"), rng.uniform(-12, 12, 5000).astype("f")]
    whole = [x.ravel().astype("f") for x in np.meshgrid(np.arange(-10, 11), np.arange(8))]
    for machine in MACHINES:
        check(apply("POW", "f", 2), pairs("f"), machine, 1e-6, 1e-44)
        check(apply("POW", "f", 2), spread, machine, 1e-6, 1e-44)
        check(apply("POW", "f", 2), whole, machine)
    for exponent in (-2, -0.5, 0, 0.5, 1, 2, 3, 7.5):
        check(call(Fn.POW, argument(0, "f"), exponent), [edges("f")], MACHINES[0], 1e-6, 1e-44)


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, "float16", "float32", "float64"])
def test_exact_functions(dtype):
    kind = np.dtype(dtype).kind
    unary, binary = ["ABS"], ["ADD", "MUL", "MIN", "MAX", "EQUAL", "LESS", "LESS_EQUAL"]
    if kind != "b":
        unary, binary = [*unary, "NEG"], [*binary, "SUB", "DIV", "REMAINDER"]
    if kind == "f":
        unary += ["SQRT", "FLOOR", "CEIL", "ROUND", "ROUND_AWAY"]
    else:
        unary, binary = [*unary, "NOT"], [*binary, "AND", "OR", "XOR"]
    if kind in "iu":
        binary += ["POW", "SHIFT_LEFT", "SHIFT_RIGHT"]
    bodies = [apply(name, dtype, 1) for name in unary] + [apply(name, dtype, 2) for name in binary]
    bodies += [argument(0, dtype).clip(0, 1), call(Fn.MAX, 1, argument(0, dtype))]
    for i, body in enumerate(bodies):
        for machine in MACHINES[:2] if kind == "f" else [MACHINES[i % len(MACHINES)]]:
            if can_lower(body, machine):
                check(body, pairs(dtype), machine)
            else:
                assert dtype in ("float16", "float64")


def test_casts():
    types = ["bool", *INTEGERS, "float16", "float32", "float64"]
    for machine, (old, new) in zip(itertools.cycle(MACHINES), itertools.permutations(types, 2)):
        body = argument(0, old).cast(new)
        if can_lower(body, machine):
            check(body, [edges(old)], machine)
        else:
            assert "float16" in (old, new)
