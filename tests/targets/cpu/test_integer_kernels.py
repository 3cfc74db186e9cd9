"""The integer kernels keep the contract of `targets.offer` bit for bit, with every instruction."""

import re
from dataclasses import replace

import numpy as np
import pytest

import fissile
from fissile.ops.conv import Conv, ConvTranspose
from fissile.ops.elementwise import Fused, Map
from fissile.ops.expression import Fn, argument, call
from fissile.ops.integer.grid import Grid
from fissile.ops.integer.lookup import lookup
from fissile.ops.integer.multipliers import fixed_point, scaled
from fissile.ops.integer.resize import IntegerBilinear, Stepped
from fissile.ops.matmul import MatMul
from fissile.ops.reduce import Reduce, Reduction
from fissile.ops.resize import Coordinates, Interpolation
from fissile.targets.cpu.assemble import assembly
from fissile.targets.cpu.frame import generate
from fissile.targets.cpu.machine import MACHINES, host
from tests.support.kernels import (
    check_offers,
    compute,
    dense_signature,
    node_of,
    offers_of,
    runnable_machines,
)
from tests.support.ops import Example, between, example, flip, pick, tensor

COUNT = 10
MACHINES_HERE = [host(), *runnable_machines().values(), replace(host(), integer_intrinsics=False)]
BYTES = ("int8", "uint8")


def any_grid(rng, dtype):
    limits = np.iinfo(dtype)
    zero = pick(rng, (limits.min, between(rng, limits.min, limits.max)))
    low = pick(rng, (limits.min, zero, between(rng, limits.min, limits.max)))
    high = pick(rng, (limits.max, limits.max, between(rng, low, limits.max)))
    return Grid(np.dtype(dtype), 1.0, zero, low, high)


def added(rng, x, y):
    """TFLite's sum of two quantised expressions."""
    factors = rng.permutation([0.5, rng.uniform(0.05, 0.5)])
    terms = [
        scaled(any_grid(rng, v.dtype).centre(v) * 2**20, factor)
        for v, factor in zip((x, y), factors, strict=True)
    ]
    steps = scaled(call(pick(rng, (Fn.ADD, Fn.SUB)), *terms), rng.uniform(0.5, 3) / 2**20)
    return any_grid(rng, x.dtype).store(steps)


def requantised(rng, inner, axis):
    """The example with an epilogue such as a quantised model has, or with none."""
    result = inner.op.infer(*inner.types)
    if result.dtype != "int32" or flip(rng, 0.15):
        return inner
    shape = [n if a == axis % result.rank else 1 for a, n in enumerate(result.shape)]
    spread = np.abs(inner.evaluate()).mean() + 1
    factors = rng.uniform(10, 100, shape) / spread * pick(rng, (1, 1, 1, 1, 1e-4, 100))
    extras = [rng.integers(-spread, spread, shape).astype("int32")]
    total, dtype = argument(0, "int32") + argument(1, "int32"), pick(rng, BYTES)
    if flip(rng, 0.25):
        extras.append(factors.astype("float32"))
        apart = argument(0, "int32").cast("float32") + argument(1, "int32").cast("float32")
        steps = call(Fn.ROUND, pick(rng, (total.cast("float32"), apart)) * argument(2, "float32"))
    elif flip(rng, 0.25):
        # Powers of two give exact halves.
        extras.append(2 ** np.round(np.log2(factors)) if flip(rng) else factors)
        steps = call(Fn.ROUND_AWAY, total.cast("float64") * argument(2, "float64"))
    elif flip(rng, 0.25):
        steps = scaled(total, factors.flat[0])
    else:
        extras += fixed_point(factors)
        steps = call(Fn.RESCALE, total, argument(2, "int32"), argument(3, "int32"))
    body, constant = any_grid(rng, dtype).store(steps), [True] * len(extras)
    if flip(rng, 0.3):
        extras.append(tensor(rng, result.shape, dtype))
        body, constant = added(rng, body, argument(len(extras), dtype)), [*constant, False]
    elif flip(rng, 0.3):
        body = lookup(body, tensor(rng, (256,), pick(rng, (*BYTES, "int32"))))
    op = Fused(inner.op, 2, Map(body))
    return Example(op, (*inner.arrays, *extras), (*inner.constant, *constant))


def operands(rng, x_shape, w_shape):
    x = tensor(rng, x_shape, pick(rng, (*BYTES, *BYTES, *BYTES, "int16")))
    w = tensor(rng, w_shape, pick(rng, ("int8", "int8", "uint8")))
    weight_zero = any_grid(rng, w.dtype).zero if w.dtype == "uint8" or flip(rng, 0.1) else 0
    return x, w, (any_grid(rng, x.dtype).zero, weight_zero)


def convolution(rng, kind, groups, depth, filters, sizes=(1, 2, 3, 3, 3, 5, 9), ranks=(1, 2, 2, 2)):
    rank = pick(rng, ranks)
    window = [pick(rng, sizes) for _ in range(rank)]
    strides = tuple(pick(rng, (1, 1, 2, 3)) for _ in window)
    dilations = tuple(pick(rng, (1, 1, 1, 2)) for _ in window)
    spans = [(k - 1) * d + 1 for k, d in zip(window, dilations, strict=True)]
    pads = tuple(tuple(between(rng, 0, (span - 1) // 2) for _ in "ab") for span in spans)
    extents = [span + between(rng, 0, n) for span, n in zip(spans[::-1], (24, 4, 3), strict=False)]
    shape = (between(rng, 1, 2), groups * depth, *extents[::-1])
    x, w, zeros = operands(rng, shape, (groups * filters, depth, *window))
    op = kind(strides, dilations, pads, groups, *zeros)
    return requantised(rng, example(op, x, w, constants=[1]), 1)


def filters_of(rng):
    return pick(rng, (1, 8, 16, 21, 32, 48, 64, 83))


def pointwise(rng):
    return convolution(rng, Conv, 1, pick(rng, (2, 8, 13, 16, 72)), filters_of(rng), (1,))


def first_layer(rng):
    return convolution(rng, Conv, 1, pick(rng, (1, 3)), filters_of(rng))


def direct(rng):
    groups = pick(rng, (1, 1, 3))
    return convolution(rng, Conv, groups, pick(rng, (1, 4, 7, 16, 22)), pick(rng, (2, 16, 40)))


def plain_3x3(rng):
    depth, pads = (
        pick(rng, (16, 17, 40, 130)),
        tuple(map(tuple, rng.integers(0, 3, (2, 2)).tolist())),
    )
    shape = (between(rng, 1, 2), depth, between(rng, 3, 12), between(rng, 3, 24))
    x, w, zeros = operands(rng, shape, (filters_of(rng), depth, 3, 3))
    op = Conv((1, 1), (1, 1), pads, 1, *zeros)
    return requantised(rng, example(op, x, w, constants=[1]), 1)


def transposed(rng):
    sizes = pick(rng, ((1, 8, 20), (2, 3, 5), (5, 1, 1)))
    return convolution(rng, ConvTranspose, *sizes, (1, 2, 3, 4))


def volume(rng):
    if flip(rng, 0.3):
        return convolution(rng, Conv, pick(rng, (2, 24, 33)), 1, 1, (1, 2, 3), ranks=(3,))
    sizes = (pick(rng, (1, 1, 2)), pick(rng, (3, 8, 22)), pick(rng, (2, 16)))
    return convolution(rng, pick(rng, (Conv, Conv, ConvTranspose)), *sizes, (1, 2, 3), ranks=(3,))


def depthwise(rng):
    return convolution(rng, Conv, pick(rng, (2, 8, 24, 32, 61, 64, 83, 128)), 1, 1)


def matmul(rng):
    m, k, n = pick(rng, (1, 3, 29)), pick(rng, (1, 3, 10, 40, 97)), filters_of(rng)
    batch = pick(rng, ((), (1,), (3,), (2, 3)))
    right = tuple(extent if flip(rng, 0.3) else 1 for extent in batch)
    a, b, zeros = operands(rng, (*batch, m, k), (*right, k, n))
    return requantised(rng, example(MatMul(*zeros), a, b, constants=[1] * flip(rng, 0.7)), -1)


def computed_matmul(rng):
    m, k, n = pick(rng, (3, 29)), pick(rng, (4, 10, 43)), filters_of(rng)
    a, b, zeros = operands(rng, (2, m, k), (pick(rng, (1, 2)), k, n))
    return requantised(rng, example(MatMul(*zeros), a, b), -1)


def bilinear(rng):
    shape = (between(rng, 1, 2), filters_of(rng), between(rng, 1, 6), between(rng, 1, 6))
    where = pick(rng, (Coordinates.ALIGN_CORNERS, Coordinates.HALF_PIXEL, Coordinates.ASYMMETRIC))
    is_fixed, axes = flip(rng), [None, None]
    for source in shape[2:]:
        target = between(rng, 1, 17)
        how = (target / source, Interpolation.LINEAR, where)
        axes.append(Stepped(source, target, *how, fixed_point=is_fixed))
    return example(IntegerBilinear(tuple(axes)), tensor(rng, shape, pick(rng, (*BYTES, "int16"))))


def maps(rng):
    dtype, shape = pick(rng, BYTES), (between(rng, 1, 3), pick(rng, (5, 64, 150)))
    x, y = argument(0, dtype), argument(1, dtype)
    product = any_grid(rng, dtype).centre(x) * any_grid(rng, dtype).centre(y)
    body = pick(
        rng,
        (
            added(rng, x, y),
            any_grid(rng, dtype).store(scaled(product, rng.uniform(0.001, 0.02))),
            lookup(x, tensor(rng, (256,), pick(rng, (*BYTES, "int16", "float32")))),
            lookup(product.cast("int16"), tensor(rng, (65536,), "int16")),
        ),
    )
    return example(Map(body), tensor(rng, shape, dtype), tensor(rng, shape, dtype))


def argmax(rng):
    shape = rng.permutation([between(rng, 1, 3), pick(rng, (2, 21, 70, 256)), pick(rng, (1, 37))])
    x = tensor(rng, shape, pick(rng, BYTES)) | pick(rng, (0, 0x3F))
    kind = pick(rng, (Reduction.ARGMAX, Reduction.ARGMIN))
    return example(Reduce(kind, (between(rng, 0, 2),), flip(rng), flip(rng)), x)


KINDS = (
    pointwise,
    first_layer,
    direct,
    transposed,
    depthwise,
    matmul,
    bilinear,
    maps,
    argmax,
    computed_matmul,
    volume,
    plain_3x3,
)


@pytest.mark.parametrize("kind", KINDS)
def test_every_offer_is_exact_on_any_region(kind):
    for seed in range(COUNT):
        rng = np.random.default_rng([KINDS.index(kind), seed])
        machine = MACHINES_HERE[seed % len(MACHINES_HERE)]
        assert check_offers(kind(rng), rng, machine, fixed=flip(rng, 0.7))


@pytest.mark.parametrize("kind", KINDS)
def test_whole_rows_are_exact(kind):
    """Their edges are known as the code is written, unlike those of a region."""
    for seed in range(COUNT, COUNT + 5):
        case = kind(np.random.default_rng([KINDS.index(kind), seed]))
        graph, feeds = case.graph()
        model = fissile.compile(graph, threads=1)
        np.testing.assert_array_equal(model.run(feeds)["output"], case.evaluate(), str(case))
        assert {step.target for step in model.report.steps} == {"cpu"}


def sums_near_steps(multiplier, shift):
    """For each channel, the sums on either side of where its result changes, and the extremes."""
    factor = np.ldexp(multiplier.astype(float), shift - 31)
    bend = np.ldexp(0.5, shift) * np.array([-1, 1])[:, None, None]
    edges = (np.arange(-257, 257)[:, None] + 0.5 + bend) / factor
    near = np.round(edges)[..., None, :] + np.arange(-1, 2)[:, None]
    ends = np.array([[-(2**31)], [2**31 - 1], [0]]).repeat(len(factor), axis=1)
    return np.vstack([near.reshape(-1, len(factor)), ends]).clip(-(2**31), 2**31 - 1)


@pytest.mark.parametrize("machine", MACHINES_HERE[1:], ids=lambda machine: machine.lanes)
@pytest.mark.parametrize(("lowest", "highest"), [(-15, 0), (-31, -1), (-9, 3)])
def test_requantisation_is_exact_where_its_result_changes(machine, lowest, highest):
    rng = np.random.default_rng(-lowest)
    multiplier = rng.integers(2**30, 0.98 * 2**31, 64).astype("int32")
    multiplier[::4] &= -(2**24)  # these give exact halves
    shift = rng.integers(lowest, highest + 1, 64).astype("int32")
    wanted = sums_near_steps(multiplier, shift).astype("int32")
    steps = call(
        Fn.RESCALE, argument(0, "int32") + argument(1, "int32"), *map(argument, (2, 3), "ii")
    )
    for zero in (-128, 3):
        body = Grid(np.dtype("int8"), 1.0, zero, -128, 127).store(steps)
        # The bias is the one way to give each channel a chosen sum, so each row is a channel.
        columns = [np.tile(row, len(wanted))[None] for row in (multiplier, shift)]
        x, w = np.zeros((1, 1), "int8"), np.ones((1, wanted.size), "int8")
        op = Fused(MatMul(), 2, Map(body))
        case = example(op, x, w, wanted.reshape(1, -1), *columns, constants=[1, 2, 3, 4])
        np.testing.assert_array_equal(compute(case, machine), case.evaluate())


@pytest.mark.parametrize("machine", MACHINES_HERE[1:], ids=lambda machine: machine.lanes)
def test_rescale_takes_any_operands(machine):
    rng = np.random.default_rng(0)
    x, multiplier = rng.integers(1 - 2**31, 2**31, (2, 4000)).astype("int32")
    x >>= rng.integers(0, 31, len(x)).astype("int32")
    multiplier[::3] = 2**30
    shift = rng.integers(-31, 31, len(x)).astype("int32")
    case = example(Map(call(Fn.RESCALE, *map(argument, range(3), "iii"))), x, multiplier, shift)
    np.testing.assert_array_equal(compute(case, machine), case.evaluate())


@pytest.mark.parametrize("machine", MACHINES_HERE[1:], ids=lambda machine: machine.lanes)
def test_the_largest_products_do_not_saturate(machine):
    for value in (-128, 127):
        x, w = np.full((2, 256), 255, "uint8"), np.full((256, 16), value, "int8")
        assert (compute(example(MatMul(), x, w, constants=[1]), machine) == 256 * 255 * value).all()


@pytest.mark.parametrize("depth", [1827, 1828])
def test_winograd_is_offered_only_while_the_largest_sums_are_exact(depth):
    machine = runnable_machines().get("x86-64-v2")
    if machine is None:
        pytest.skip("this processor has no pmaddwd")
    x, w = np.full((1, depth, 4, 4), 255, "uint8"), np.full((8, depth, 3, 3), -128, "int8")
    w[1::2] = 127
    case = example(Conv((1, 1), (1, 1), ((1, 1), (1, 1)), 1), x, w, constants=[1])
    names = [offer.name for offer in offers_of(node_of(case, [(0, 2, 3, 1)] * 3), machine)]
    assert any("winograd" in name for name in names) == (4 * 9 * depth * 255 * 128 < 2**31)
    assert check_offers(case, np.random.default_rng(0), machine, fixed=True)


@pytest.mark.parametrize(
    ("name", "instruction"),
    [("aarch64", r"[su]mlal|mla"), ("aarch64-dotprod", "sdot"), ("x86-64-v3", "vpmaddwd")],
)
def test_each_machine_gets_its_instruction(name, instruction):
    rng, machine = np.random.default_rng(0), MACHINES[name]
    for groups in (1, 32):
        x, w = tensor(rng, (1, 32, 9, 9), "int8"), tensor(rng, (32, 32 // groups, 3, 3), "int8")
        case = example(Conv((1, 1), (1, 1), ((1, 1), (1, 1)), groups, 5), x, w, constants=[1])
        node = node_of(case, [(0, 2, 3, 1)] * 3)
        offers = offers_of(node, machine)
        assert min(offer.scratch for offer in offers) == 0
        for offer in offers:
            code = generate(offer.code, dense_signature(node, offer, True), machine)
            assert re.search(instruction, assembly(code.module("kernel"), machine))
            assert offer.weights[-1].nbytes == w.size or groups > 1 or "winograd" in offer.name


@pytest.mark.parametrize("name", ["x86-64-v2", "x86-64-v3"])
def test_widened_rows_are_exact_in_several_stretches_and_in_wide_padding(name):
    rng, machine = np.random.default_rng(0), replace(MACHINES[name], triple=host().triple)
    if not all(host().has(feature[1:]) for feature in machine.features.split(",")):
        pytest.skip(f"needs hardware: {name}")
    for depth, width, stride, pads in ((3, 1500, 2, (1, 1)), (131, 40, 1, (17, 30))):
        x, w = tensor(rng, (1, depth, 3, width), "uint8"), tensor(rng, (9, depth, 3, 3), "uint8")
        op = Conv((1, stride), (1, 1), ((1, 1), pads), 1, 7, 140)
        case, orders = example(op, x, w, constants=[1]), [(0, 2, 3, 1)] * 3
        widened = offers_of(node_of(case, orders), machine)[0]
        assert widened.code.packing.width < case.evaluate().shape[3]
        np.testing.assert_array_equal(compute(case, machine, orders), case.evaluate())


@pytest.mark.parametrize("name", ["x86-64-v2", "x86-64-v3"])
def test_crossed_products_are_exact(name):
    rng = np.random.default_rng(0)
    machine = replace(MACHINES[name], triple=host().triple, integer_multipliers=1)
    if not all(host().has(feature[1:]) for feature in machine.features.split(",")):
        pytest.skip(f"needs hardware: {name}")
    x, w = tensor(rng, (2, 160, 3, 21), "uint8"), tensor(rng, (2 * 67, 80, 1, 1), "uint8")
    strided = Conv((2, 2), (1, 1), ((0, 0), (0, 0)), 2, 7, 140)
    rows, columns = tensor(rng, (2, 71, 512), "int8"), tensor(rng, (1, 512, 100), "int8")
    extreme = np.full((4, 20_000), 255, "uint8"), np.full((20_000, 64), 127, "int8")
    cases = [
        (example(strided, x, w, constants=[1]), 1),
        (example(MatMul(-128, 0), rows, columns, constants=[1]), 2),
        (example(MatMul(0, -128), *extreme, constants=[1]), 1),
    ]
    for inner, axis in cases:
        for case in (inner, requantised(rng, inner, axis)):
            roomy = replace(machine, l2=2**21)
            assert "crossed" in offers_of(node_of(case), roomy)[0].name
            np.testing.assert_array_equal(compute(case, roomy), case.evaluate())


@pytest.mark.parametrize("machine", MACHINES_HERE[1:], ids=lambda machine: machine.lanes)
def test_requantising_leaves_floats_rounding_to_nearest(machine):
    rng = np.random.default_rng(0)
    x, w = tensor(rng, (40, 16), "int8"), tensor(rng, (16, 32), "int8")
    stored = Grid(np.dtype("int8"), 1.0, 3, -128, 127).store(scaled(argument(0, "int32"), 0.003))
    tenths = np.arange(100, dtype="float32")
    before = tenths * np.float32(0.1)
    for body in (stored, stored.cast("float32") * 0.1):
        case = example(Fused(MatMul(), 2, Map(body)), x, w, constants=[1])
        np.testing.assert_array_equal(compute(case, machine), case.evaluate())
        np.testing.assert_array_equal(tenths * np.float32(0.1), before)
