"""Every op and function, written and run in ONNX Runtime, against its own `evaluate`."""

import ml_dtypes
import numpy as np
import pytest

from fissile.errors import UnsupportedError
from fissile.formats.onnx.write import expressible, to_onnx
from fissile.ir.interpret import interpret
from fissile.ops.builder import Builder
from fissile.ops.conv import Conv, ConvTranspose
from fissile.ops.convert import Convert
from fissile.ops.expression import Fn, call, select
from tests.support.answers import assert_same, assert_same_outputs
from tests.support.ops import FAMILIES, examples
from tests.support.written import run_written

OF_TWO = [Fn.ADD, Fn.SUB, Fn.MUL, Fn.DIV, Fn.REMAINDER, Fn.MIN, Fn.MAX]
COMPARISONS = [Fn.EQUAL, Fn.LESS, Fn.LESS_EQUAL]
LOGIC = [Fn.AND, Fn.OR, Fn.XOR]
SHIFTS = [Fn.SHIFT_LEFT, Fn.SHIFT_RIGHT]
OTHERS = [Fn.ARGUMENT, Fn.LITERAL, Fn.CAST, Fn.SELECT, Fn.POW, Fn.NOT, Fn.RESCALE, Fn.LOOKUP]
OF_ONE_FLOAT = [fn for fn in Fn if fn not in OF_TWO + COMPARISONS + LOGIC + SHIFTS + OTHERS]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"]


BEYOND_THE_OPSET = {
    "block_reduce",
    "running_sum",
    "non_zero",
    "unique",
    "suppress",
    "suppress_softly",
    "reinterpret",
}
NOT_FED_BY_NUMPY = {"convert"}
MADE_OF_OTHERS_BEYOND_IT = {"detect"}


@pytest.mark.parametrize(
    "name", sorted(FAMILIES.keys() - NOT_FED_BY_NUMPY - MADE_OF_OTHERS_BEYOND_IT)
)
def test_every_op_is_written_or_refused_by_name(name):
    for example, _ in examples(name, 60 if name == "resize" else 15):
        graph, feeds = example.graph()
        is_real_inverse = name == "fourier" and example.op.inverse and example.op.one_sided
        if name in BEYOND_THE_OPSET or is_real_inverse:
            assert example.op.name in expressible(example.op, example.types)
            with pytest.raises(UnsupportedError, match=example.op.name):
                to_onnx(graph)
            continue
        found, expected = run_written(graph, feeds)["output"], example.evaluate()
        if name == "max_pool" and expected.dtype.kind == "f":
            # For a window that holds only padding, ONNX Runtime gives the lowest finite number.
            found = np.where(found == np.finfo(found.dtype).min, -np.inf, found)
        assert_same(found, expected, str(example))


@pytest.mark.parametrize("kind", [Conv, ConvTranspose])
@pytest.mark.parametrize("types", ["uint8 int8", "int8 uint8", "int16 int8", "int16 int16"])
def test_integer_convolutions_stay_exact_beyond_float32(kind, types):
    rng, (source, weights) = np.random.default_rng(0), map(np.iinfo, types.split())
    x = rng.integers(source.max - 30, source.max, (1, 600, 4, 3), source.dtype, endpoint=True)
    w = rng.integers(weights.max - 30, weights.max, (2, 600, 3, 3), weights.dtype, endpoint=True)
    x[..., 0, :], w[1] = ~x[..., 0, :], ~w[1]
    op = kind((2, 1), (1, 1), ((1, 0), (1, 1)), input_zero=3, weight_zero=2)
    b = Builder()
    graph = b.build(b.apply(op, b.input("x", x.shape, x.dtype), b.constant(w, w.dtype)))
    expected = op.evaluate(x, w)
    assert np.abs(expected).max() > 2**24
    np.testing.assert_array_equal(run_written(graph, {"x": x})["output"], expected)


def assert_bodies_agree(bodies, x, y):
    """Every element of `x` meets every element of `y`."""
    b = Builder()
    feeds = {"x": x.reshape(-1, 1), "y": y.reshape(1, -1)}
    inputs = [b.input(name, array.shape, array.dtype) for name, array in feeds.items()]
    graph = b.build({name: b.map(body, *inputs) for name, body in bodies.items()})
    assert_same_outputs(run_written(graph, feeds), interpret(graph, feeds))


def of_two(functions):
    return {fn.name: lambda p, q, fn=fn: call(fn, p, q) for fn in functions}


def of_one(functions):
    return {fn.name: lambda p, q, fn=fn: call(fn, p) for fn in functions}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_of_floats(dtype):
    x = np.array([-2.5, -1.5, -0.5, 0, 0.25, 0.5, 1.25, 3.5], dtype)
    assert_bodies_agree(of_two([*OF_TWO, *COMPARISONS, Fn.POW]) | of_one(OF_ONE_FLOAT), x, x)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_functions_of_integers(dtype):
    limits = np.iinfo(dtype)
    x = np.array([limits.min, limits.max, -100, -7, 0, 1, 3, 31, 64, 100]).astype(dtype)
    bodies = of_two(OF_TWO + COMPARISONS + LOGIC + SHIFTS) | of_one([Fn.NEG, Fn.ABS, Fn.NOT])
    bodies["by a literal"] = lambda p, q: call(Fn.SHIFT_RIGHT, p, 3) / 5
    bodies["select"] = lambda p, q: select(p < q, p, 9)
    bodies["power"] = lambda p, q: call(Fn.POW, call(Fn.AND, p, 3), call(Fn.AND, q, 3))
    assert_bodies_agree(bodies, x, x)


def test_functions_of_booleans():
    x = np.array([False, True])
    bodies = of_two([*LOGIC, *COMPARISONS, Fn.MIN, Fn.MAX]) | of_one([Fn.NOT])
    assert_bodies_agree(bodies | {"select": lambda p, q: select(p, q, call(Fn.NOT, q))}, x, x)


def test_casts_saturate():
    x = np.array([np.nan, -np.inf, np.inf, -3e9, 3e9, -200.7, -0.9, 2.9, 4e4, 1e30], "float32")
    bodies = {name: lambda p, q, name=name: p.cast(name) for name in [*INTEGERS, "bool"]}
    assert_bodies_agree(bodies, x, x[:1])


def test_fixed_point_with_shifts_that_are_not_constants():
    x = np.array([-(2**31), 2**31 - 1, -6, -5, -1, 0, 1, 2, 5, 6, 123456], "int32")
    bodies = {f"{m}": lambda p, q, m=m: call(Fn.RESCALE, p, m, q) for m in (2**30, 2**31 - 1)}
    assert_bodies_agree(bodies, x, np.array([-31, -9, -2, -1, 0, 1, 30], "int32"))


@pytest.mark.parametrize("narrow", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_a_trip_through_a_narrow_float(narrow):
    b, feeds = Builder(), {"x": np.array([-500, -1.3, 0, 0.07, 2.6, 300], "float32")}
    x = b.apply(Convert(np.dtype(narrow), saturate=True), b.input("x", (6,)))
    graph = b.build(b.apply(Convert(np.dtype("float32")), x))
    assert_same_outputs(run_written(graph, feeds), interpret(graph, feeds))
