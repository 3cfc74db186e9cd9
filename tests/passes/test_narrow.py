"""Narrow weights stay narrow, are stored once, and give the float result of what they stand for."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import fissile
from fissile.api import dispatcher_of
from fissile.ops.narrow import Decode
from fissile.rewriting import serialize
from tests.support.answers import assert_same, assert_same_outputs
from tests.support.built import build, run_built
from tests.support.devices import opencl_device
from tests.support.onnx_files import make_model, one_node, run_peer
from tests.support.running import assert_all_compiled, run_poisoned
from tests.support.written import run_written

DEPTH, WIDTH = 96, 200
RANDOM = np.random.default_rng(0)
MICROSOFT = {"domain": "com.microsoft"}


def normal(*shape):
    return RANDOM.standard_normal(shape, "f")


def n_bits(bits, zeros=None, scales="float32", **attributes):
    """Each of these gives the nodes from x to y, their constants, and the weights as floats."""
    fields = RANDOM.integers(0, 2**bits, (WIDTH, 3, 32))
    points = RANDOM.integers(0, 2**bits, (WIDTH, 4)) if zeros else np.full((1, 4), 2**bits // 2)

    def packed(x):
        shifted = x.reshape(*x.shape[:-1], -1, 8 // bits) << np.arange(0, 8, bits)
        return shifted.sum(-1).astype("uint8")

    constants = {"w": packed(fields), "s": normal(WIDTH, 3).astype(scales).astype("f")}
    if zeros:
        constants["z"] = points[:, :3].astype("f") if zeros == "float" else packed(points)[:, :3]
    attributes |= {"K": DEPTH, "N": WIDTH, "bits": bits, "block_size": 32, **MICROSOFT}
    real = (fields - points[:, :3, None]) * constants["s"][..., None]
    node = helper.make_node("MatMulNBits", ["x", *constants], ["y"], **attributes)
    return [node], constants, real.reshape(WIDTH, DEPTH).T


def dequantized(dtype, scales, transposed=False, **attributes):
    limits = ml_dtypes.iinfo(dtype)
    w, z = (RANDOM.integers(limits.min, limits.max + 1, n) for n in ((DEPTH, WIDTH), scales))
    s = np.abs(normal(*scales))
    spread = [x.repeat(32, 0) if x.ndim == 2 else x for x in (z, s)]
    real = (w - spread[0]) * spread[1]
    stored = [x.T if transposed else x for x in (w.astype(dtype), s, z.astype(dtype))]
    nodes = [
        helper.make_node("DequantizeLinear", ["w", "s", "z"], ["real"], **attributes),
        helper.make_node("Gemm", ["x", "real"], ["y"], transB=int(transposed)),
    ]
    return nodes, dict(zip("wsz", stored, strict=True)), real


def halves(dtype):
    w = normal(DEPTH, WIDTH).astype(dtype)
    nodes = [
        helper.make_node("Cast", ["w"], ["real"], to=1),
        helper.make_node("MatMul", ["x", "real"], ["product"]),
        helper.make_node("Mul", ["product", "two"], ["y"]),
    ]
    return nodes, {"w": w, "two": np.float32(2)}, 2 * w.astype("f")


CASES = {
    "2 bits": n_bits(2),
    "4 bits": n_bits(4),
    "4 bits, zero points": n_bits(4, "packed"),
    "4 bits, float zero points": n_bits(4, "float"),
    "4 bits, bfloat16 scales": n_bits(4, scales=ml_dtypes.bfloat16),
    "4 bits, float16 scales": n_bits(4, "packed", scales="float16"),
    "8 bits, zero points": n_bits(8, "packed"),
    "int8 per tensor": dequantized(np.int8, ()),
    "int8 per channel": dequantized(np.int8, (WIDTH,), axis=1),
    "uint8 per channel, transposed": dequantized(np.uint8, (WIDTH,), True, axis=0),
    "int4 per channel": dequantized(ml_dtypes.int4, (WIDTH,), axis=1),
    "int4 blocks": dequantized(ml_dtypes.int4, (3, WIDTH), axis=0, block_size=32),
    "uint4 blocks": dequantized(ml_dtypes.uint4, (3, WIDTH), True, axis=1, block_size=32),
    "float16": halves(np.float16),
    "bfloat16": halves(ml_dtypes.bfloat16),
}


def product(case, rows):
    nodes, constants, real = case
    x = normal(rows, DEPTH)
    return make_model(nodes, {"x": x}, constants=constants), {"x": x}, (x @ real).astype("f")


def with_any_rows(model):
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    return model


def packed_bytes(model):
    return dispatcher_of(model).engine.weights.packed


@pytest.fixture
def nothing_expands(monkeypatch):
    monkeypatch.setattr(Decode, "evaluate", lambda *_: pytest.fail("weights were expanded"))
    monkeypatch.setenv("FISSILE_CACHE", "off")


@pytest.mark.parametrize("name", CASES)
def test_one_narrow_copy_serves_any_number_of_rows(name, nothing_expands):
    model = fissile.compile(with_any_rows(product(CASES[name], 2)[0]), threads=2)
    for rows in (7, 1, 300):
        _, feeds, expected = product(CASES[name], rows)
        assert_same(run_poisoned(model, feeds)["y"], expected, name)
        assert_all_compiled(model)
    assert packed_bytes(model) < 0.6 * 4 * DEPTH * WIDTH


@pytest.mark.parametrize("name", ["4 bits, zero points", "float16"])
@pytest.mark.parametrize(
    "way", ["reference", "opencl", "cut", "onnx", "tflite", "cortex-m4", "aarch64"]
)
def test_other_targets_and_writers_take_narrow_weights(name, way, tmp_path):
    model, feeds, expected = product(CASES[name], 5)
    if way == "onnx":
        found = run_written(fissile.rewrite(fissile.read(model)), feeds)
    elif way == "tflite":
        written = serialize(fissile.rewrite(fissile.read(model)), "new.tflite")
        found = fissile.compile(written.data).run(feeds)
    elif way in ("cortex-m4", "aarch64"):
        found = run_built(build(model, way), feeds, tmp_path)[0]
    elif way == "cut":
        found = fissile.compile(model, split="cout:2,1").run(feeds)
    else:
        assert way != "opencl" or opencl_device()
        found = fissile.compile(model, devices=[way]).run(feeds)
    assert_same(found["y"], expected, name)


def test_webassembly_rounds_the_input_to_8_bits(tmp_path):
    for bits in (4, 8):
        model, feeds, expected = product(n_bits(bits, accuracy_level=4), 5)
        (found,) = run_built(build(model, "wasm32"), feeds, tmp_path)
        assert 0 < (found["y"] - expected).std() < 0.01 * expected.std()


@pytest.mark.parametrize("bits", [4, 8])
def test_a_rounded_input_is_nearer_the_float_result_than_in_onnx_runtime(bits):
    model, feeds, expected = product(n_bits(bits, "packed", accuracy_level=4), 50)
    ours, theirs = fissile.compile(model).run(feeds)["y"], run_peer(model, feeds)["y"]
    assert (ours - expected).std() <= max((theirs - expected).std(), 0.005 * expected.std())


@pytest.mark.parametrize(
    "options", [{"threads": 3}, {"memory": "min"}, {"split": "cout:2,1"}], ids=str
)
def test_a_rounded_input_gives_one_answer_however_it_runs(options):
    model, feeds, _ = product(n_bits(4, accuracy_level=4), 230)
    expected = fissile.compile(model, threads=1).run(feeds)
    assert_same_outputs(fissile.compile(model, **options).run(feeds), expected)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("block", "depth"), [(16, 75), (32, 96), (64, 200)])
def test_a_rounded_input_is_within_half_a_step(bits, block, depth):
    """Some rows hold the largest sums that the integers can reach, and others every magnitude."""
    blocks, top = -(-depth // block), 2**bits - 1
    w = RANDOM.integers(0, 256, (WIDTH, blocks, block * bits // 8), "uint8")
    w[0], w[1] = 255, 0
    scales = normal(WIDTH, blocks).astype(ml_dtypes.bfloat16).astype("f")
    fields = (w[..., None] >> np.arange(0, 8, bits) & top).reshape(WIDTH, blocks, block)
    real = ((fields - 2**bits // 2) * scales[..., None]).reshape(WIDTH, -1)[:, :depth].T
    x = normal(9, depth) * np.float32(10) ** RANDOM.integers(-4, 5, (9, depth)).astype("f")
    x[0], x[1], x[2], x[3] = 1, -3e30, x[2] * 1e-25, normal(depth)
    shape = {"K": depth, "N": WIDTH, "bits": bits, "block_size": block, "accuracy_level": 4}
    node = helper.make_node("MatMulNBits", ["x", "w", "s"], ["y"], **shape, **MICROSOFT)
    model = fissile.compile(
        with_any_rows(make_model([node], {"x": x}, constants={"w": w, "s": scales}))
    )
    chunks = np.pad(np.abs(x), ((0, 0), (0, -depth % 32))).reshape(9, -1, 32)
    bound = chunks.max(-1).repeat(32, 1)[:, :depth] / 253 @ np.abs(real)
    whole = run_poisoned(model, {"x": x})["y"]
    assert (np.abs(whole - x @ real) <= bound).all()
    for row in range(4):
        np.testing.assert_array_equal(model.run({"x": x[row : row + 1]})["y"][0], whole[row])


def test_scales_take_16_bits_only_if_all_of_them_fit(nothing_expands):
    nodes, constants, _ = CASES["4 bits, bfloat16 scales"]
    sizes, feeds = [], {"x": normal(1, DEPTH)}
    for factor in (1, 1 + 2**-12):
        scales = constants["s"].copy()
        scales[-1, -1] *= factor
        given = make_model(nodes, feeds, constants=constants | {"s": scales})
        model = fissile.compile(given)
        assert_same_outputs(model.run(feeds), run_peer(given, feeds))
        sizes.append(packed_bytes(model))
    assert sizes[1] - sizes[0] >= scales.nbytes // 2


def test_a_rounded_input_keeps_zeros_and_nan_in_their_rows():
    model, feeds, _ = product(n_bits(4, accuracy_level=4), 5)
    feeds["x"][0], feeds["x"][1, 40], feeds["x"][2, 3], feeds["x"][3] = 0, np.nan, np.inf, 1e-42
    y = fissile.compile(model).run(feeds)["y"]
    assert not y[0].any()
    assert not np.isfinite(y[1:3]).any()
    assert np.isfinite(y[3:]).all()


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
def test_a_tied_table_is_stored_once(dtype, nothing_expands):
    rows, ids = 6000, np.array([[5999, 0, -7]])
    if dtype == "uint8":
        constants = {"w": RANDOM.integers(0, 256, (rows, 3, 16), dtype), "s": normal(rows, 3)}
        constants["flat"] = np.array([rows, 48])
        blocks = {"block_size": 32, **MICROSOFT}
        nodes = [
            helper.make_node("Reshape", ["w", "flat"], ["table"]),
            helper.make_node("GatherBlockQuantized", ["table", "ids", "s"], ["x"], **blocks),
            helper.make_node("MatMulNBits", ["x", "w", "s"], ["y"], K=DEPTH, N=rows, **blocks),
        ]
    else:
        table = normal(rows, DEPTH).astype(dtype)
        constants = {"w": table, "copy": table.T.copy()}
        nodes = [
            helper.make_node("Gather", ["w", "ids"], ["x"]),
            helper.make_node("MatMul", ["x", "copy"], ["y"]),
        ]
    given = make_model(nodes, {"ids": ids}, ("x", "y"), constants)
    model = fissile.compile(given)
    found, expected = model.run({"ids": ids}), run_peer(given, {"ids": ids})
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, atol=1e-3 * np.abs(array).max())
    assert packed_bytes(model) < 1.1 * (constants["w"].nbytes + 12 * rows)
    with pytest.raises(fissile.InputError, match="outside an axis of size 6000"):
        model.run({"ids": ids + 1})


def test_a_table_that_differs_in_one_weight_is_not_tied():
    table = normal(6000, DEPTH)
    other = table.T.copy()
    other[-1, -1] += 100
    nodes = [
        helper.make_node("Gather", ["w", "ids"], ["x"]),
        helper.make_node("MatMul", ["x", "other"], ["y"]),
    ]
    feeds = {"ids": np.array([3, 5999])}
    model = make_model(nodes, feeds, constants={"w": table, "other": other})
    assert_same_outputs(fissile.compile(model).run(feeds), run_peer(model, feeds))


@pytest.mark.parametrize(("dtype", "bits"), [("uint8", 4), ("uint8", 8), (ml_dtypes.int4, 4)])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_blockwise_lookups_agree_with_onnx_runtime(dtype, bits, has_zeros):
    per_byte = 8 // bits if dtype == "uint8" else 1
    data, zeros = (
        RANDOM.integers(0, 256, (70, -(-n // per_byte))).astype(dtype) for n in (DEPTH, 3)
    )
    inputs = data, np.array([[69, 1], [0, 8]]), normal(70, 3), zeros if has_zeros else None
    model, _ = one_node(
        "GatherBlockQuantized", *inputs, fed=0, bits=bits, block_size=32, **MICROSOFT
    )
    indices = model.graph.initializer.pop(1)
    model.graph.input.append(helper.make_tensor_value_info("x1", indices.data_type, indices.dims))
    feeds = {"x1": inputs[1]}
    assert_same_outputs(fissile.compile(model).run(feeds), run_peer(model, feeds))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.int4])
def test_a_table_with_a_scale_for_each_column_stays_narrow(dtype, nothing_expands):
    (node, _), constants, real = dequantized(dtype, (WIDTH,), axis=1)
    feeds = {"ids": np.array([[DEPTH - 1, 0], [-7, 40]])}
    nodes = [node, helper.make_node("Gather", ["real", "ids"], ["y"])]
    model = fissile.compile(make_model(nodes, feeds, constants=constants))
    assert_same(run_poisoned(model, feeds)["y"], real[feeds["ids"]].astype("f"), dtype)
    assert_all_compiled(model)
    assert packed_bytes(model) < 1.3 * DEPTH * WIDTH


@pytest.mark.parametrize("shape", [(DEPTH, 1), (DEPTH, 5), (2, DEPTH, 7)], ids=str)
def test_weights_on_the_left_stay_narrow(shape, nothing_expands):
    (node, _), constants, real = dequantized(np.int8, (WIDTH,), True, axis=0)
    feeds = {"x": normal(*shape)}
    nodes = [node, helper.make_node("MatMul", ["real", "x"], ["y"])]
    model = fissile.compile(make_model(nodes, feeds, constants=constants))
    assert_same(run_poisoned(model, feeds)["y"], (real.T @ feeds["x"]).astype("f"), shape)
    assert_all_compiled(model)
    assert packed_bytes(model) < 1.3 * DEPTH * WIDTH


def test_one_row_reads_the_float_panels_of_many(nothing_expands):
    w = normal(700, 1013)
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    model = fissile.compile(with_any_rows(make_model([node], {"x": w.T}, constants={"w": w})))
    for x in (normal(9, 700), normal(1, 700), normal(250, 700)):
        assert_same(run_poisoned(model, {"x": x})["y"], x @ w, len(x))
    assert packed_bytes(model) < 1.1 * w.nbytes
