"""Each family of ops against its own `evaluate`. A test's kernels are built as one program."""

from dataclasses import replace

import numpy as np
import pytest

import fissile
from fissile.ops.attention import Attention
from fissile.ops.elementwise import Map
from fissile.ops.expression import Fn, argument, call, select
from fissile.ops.reduce import Reduce, Reduction
from fissile.targets.opencl.lowering import can_lower
from fissile.targets.opencl.writer import Family, GroupSizes
from tests.support.answers import assert_same
from tests.support.devices import opencl_device, targets_of
from tests.support.kernel_examples import all_examples, long_sums, with_epilogue
from tests.support.ops import example

FAMILIES = (
    "conv",
    "depthwise_conv",
    "grouped_conv",
    "integer_conv",
    "conv_transpose",
    "max_pool",
    "average_pool",
    "resize",
    "matmul",
    "integer_matmul",
    "pad",
    "depth_to_space",
    "space_to_depth",
    "map_rescale",
    "map_lookup",
)


@pytest.fixture(autouse=True)
def device():
    return opencl_device()


def run(examples):
    b, feeds, outputs = fissile.Builder(), {}, {}
    for number, case in enumerate(examples):
        inputs = []
        for position, (array, constant) in enumerate(zip(case.arrays, case.constant, strict=True)):
            name = f"{number}.{position}"
            feeds |= {} if constant else {name: array}
            inputs.append(
                b.constant(array, array.dtype)
                if constant
                else b.input(name, array.shape, array.dtype)
            )
        outputs[f"result {number}"] = b.apply(case.op, *inputs)
    model = fissile.compile(b.build(outputs), devices=["opencl"], threads=1)
    assert targets_of(model) == {"opencl"}
    return model, model.run(feeds).values()


def check(examples):
    model, results = run(examples)
    for case, found in zip(examples, results, strict=True):
        assert_same(found, case.evaluate(), str(case))
    return model


def test_long_sums_of_products_stay_accurate():
    cases, results = zip(*long_sums(), strict=True)
    for found, exact in zip(run(cases)[1], results, strict=True):
        np.testing.assert_allclose(found, exact, rtol=3e-5)


def test_softmax_keeps_every_normal_probability():
    b, x = fissile.Builder(), np.array([0, -60, -70, -80, -87], "f")
    logs = b.map(lambda p: call(Fn.LOG, p), b.softmax(b.input("x", x.shape)))
    model = fissile.compile(b.build({"y": logs}), devices=["opencl"], threads=1)
    assert targets_of(model) == {"opencl"}
    assert_same(model.run(x)["y"], x)


@pytest.mark.parametrize("family", FAMILIES)
def test_family_with_an_epilogue(family):
    check([with_epilogue(rng, case) for case, rng in all_examples(family, 1)])


def test_tiles_for_a_gpu(device, monkeypatch):
    gpu = replace(device.profile, is_processor=False, lanes=4, registers=12)
    monkeypatch.setattr(device, "profile", gpu)
    check([case for family in ("wide_conv", "large_matmul") for case, _ in all_examples(family, 1)])


def attention_cases(rng, rows, keys, depth, width):
    """One pass over the keys, and two for a map of the probabilities. Some keys are hidden."""
    q, k, v = (
        rng.normal(size=shape).astype("f4")
        for shape in ((2, rows, depth), (1, depth, keys), (2, keys, width))
    )
    hidden = np.arange(keys) < rng.integers(0, keys, (1, rows, 1))
    score, mask = argument(0, "float32"), argument(1, "bool")
    before = Map(select(mask, -np.inf, score * 0.3))
    afters = (Map(score), Map(select(mask, 0.01, score * score)))
    return [example(Attention(before, after), q, k, v, hidden) for after in afters]


@pytest.mark.parametrize("cooperative", [0, 64])
def test_attention_stores_no_scores(device, monkeypatch, cooperative):
    monkeypatch.setattr(device, "group_sizes", dict.fromkeys(Family, GroupSizes(8, cooperative)))
    rng = np.random.default_rng(0)
    cases = attention_cases(rng, rows=35, keys=75, depth=6, width=19)
    cases[0].arrays[3][0, 4] = True  # a row with no key is NaN, and spoils no other
    model = check([with_epilogue(rng, cases[1]), cases[0]])
    assert {step.kernel for step in model.report.steps} <= {"attention", "map", "copy"}
    assert model.report.arena_bytes < 4 * 2 * 35 * 75


def test_all_eight_reductions():
    x = np.random.default_rng(0).integers(-3, 4, (3, 5, 19)).astype("f4") / 2
    x[1, 2, 3] = x[1, 4, 3] = np.nan
    cases = [example(Reduce(kind, (1,), keep_dims=False), x) for kind in Reduction]
    check([*cases, example(Reduce(Reduction.ARGMAX, (2,), last=True), x)])


def test_a_long_sum_keeps_its_accuracy():
    check([example(Reduce(Reduction.MEAN, (0, 1)), np.full((1031, 1033), 0.1, "f4"))])


@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8"])
def test_every_function_at_the_corners(device, dtype):
    """One kernel for all: its third input picks the function."""
    if dtype == "float32":
        values = np.array([0, -0.5, 0.5, 1.5, 2.5, -3, 0.25, np.inf, np.nan], dtype)
    else:
        limits = np.iinfo(dtype)
        values = np.array([0, 1, -1, 7, -9, 33, 2, limits.min, limits.max]).astype(dtype)
    x, y, which = argument(0, dtype), argument(1, dtype), argument(2, "int32")
    binary = "ADD SUB MUL DIV REMAINDER POW MIN MAX EQUAL LESS LESS_EQUAL AND OR XOR SHIFT_LEFT"
    special = {Fn.ARGUMENT, Fn.LITERAL, Fn.CAST, Fn.SELECT, Fn.RESCALE, Fn.LOOKUP}
    bodies = [
        call(fn, *((x, y) if fn.name in f"{binary} SHIFT_RIGHT".split() else (x,))).cast(dtype)
        for fn in Fn
        if fn not in special
    ]
    bodies += [x.cast(other).cast(dtype) for other in ("bool", "int8")]
    bodies, chosen = [body for body in bodies if can_lower(body, device.profile)], x
    for number, body in enumerate(bodies):
        chosen = select(call(Fn.EQUAL, which, number), body, chosen)
    numbers = np.arange(len(bodies), dtype="i4").reshape(-1, 1, 1)
    check([example(Map(chosen), values.reshape(1, 1, -1), values.reshape(1, -1, 1), numbers)])
