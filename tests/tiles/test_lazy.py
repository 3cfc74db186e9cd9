import numpy as np
import pytest

import fissile
from fissile.ir.interpret import interpret
from fissile.ir.size import example
from fissile.ops.normalize import Normalize
from fissile.tiles import windows, worker
from tests.support.answers import assert_same, assert_same_outputs
from tests.support.tiles import filters, image, onnx_model, small_unet

dask = pytest.importorskip("dask", reason="needs the extra dask")
da = pytest.importorskip("dask.array", reason="needs the extra dask")
zarr = pytest.importorskip("zarr", reason="needs the extra dask")

REFERENCE = {"devices": ["reference"]}


def whole(source, x):
    return interpret(fissile.read(source, {"x": x.shape}), {"x": x})


@pytest.fixture
def models(monkeypatch):
    """The passes that this process makes for tiles."""
    made = []

    class Recorded(worker.PassRunner):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.read, self.plans = [], []
            made.append(self)

        def run(self, wanted, parts, totals):
            self.read.append(sum(part.size for part in parts))
            return super().run(wanted, parts, totals)

        def _compile(self, *graphs):
            self.plans.append(super()._compile(*graphs))
            return self.plans[-1]

    worker._runners.cache_clear()
    monkeypatch.setattr(worker, "PassRunner", Recorded)
    yield made
    worker._runners.cache_clear()


SIZE_DEPENDENT = {
    "same": ("Conv", "x w", {"auto_pad": "SAME_LOWER", "strides": [2, 3]}),
    "ceil": ("AveragePool", "x", {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}),
    "corners": (
        "Resize",
        "x  scales",
        {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
    ),
    "fraction": ("Resize", "x  scales", {"mode": "cubic", "antialias": 1}),
    "wrap": ("Pad", "x pads", {"mode": "wrap"}),
    "reflect": ("Pad", "x pads", {"mode": "reflect"}),
}


@pytest.mark.parametrize("name", SIZE_DEPENDENT)
@pytest.mark.parametrize("size", [(23, 30), (24, 29)])
def test_ops_that_depend_on_the_whole_size(name, size):
    op, inputs, attributes = SIZE_DEPENDENT[name]
    constants = {
        "w": filters(2, 3, 4, 3),
        "scales": np.float32([1, 1, 1.37, 0.6]),
        "pads": [0, 0, 9, 2, 0, 0, 1, 11],
    }
    model, x = onnx_model([(op, inputs, "y", attributes)], constants), image((2, 3, *size))
    found = fissile.map_tiles(model, da.from_array(x, (1, 2, 7, 9)), **REFERENCE)
    assert found.npartitions > 8
    assert_same(found.compute(), whole(model, x)["y"])


def test_a_tile_in_which_no_node_is_left():
    model = onnx_model([("Pad", "x pads", "y", {})], {"pads": [0, 0, 1, 0] * 2})
    x = image((1, 3, 24, 24))
    found = fissile.map_tiles(model, da.from_array(x, (1, 3, 8, 24)))
    assert_same(found.compute(), whole(model, x)["y"])


def test_tiles_are_aligned_and_outputs_scaled():
    model, x = small_unet(outputs=("y", "low")), image((1, 3, 46, 40))
    found = fissile.map_tiles(model, da.from_array(x, (1, 1, 15, 20)), **REFERENCE)
    assert found["y"].chunks == ((1,), (3,), (16, 16, 14), (20, 20))
    assert found["low"].chunks == ((1,), (4,), (8, 8, 7), (10, 10))
    assert_same_outputs(dask.compute(found)[0], whole(model, x))


def test_channels_last():
    nodes = [
        ("Transpose", "x", "planes", {"perm": [0, 3, 1, 2]}),
        ("ConvTranspose", "planes w", "up", {"strides": [2, 2], "pads": [1] * 4}),
        ("Transpose", "up", "y", {"perm": [0, 2, 3, 1]}),
    ]
    model = onnx_model(nodes, {"w": filters(3, 2, 4, 4)}, ("N", "H", "W", 3))
    x = image((2, 13, 9, 3))
    found = fissile.map_tiles(model, da.from_array(x, (1, 5, 6, 1)), **REFERENCE)
    assert found.chunks == ((1, 1), (10, 10, 6), (12, 6), (2,))
    assert_same(found.compute(), whole(model, x)["y"])


def test_chunks_below_the_halo():
    model, x = small_unet(), image((1, 3, 18, 14))
    found = fissile.map_tiles(model, da.from_array(x, (1, 3, 1, 1)), **REFERENCE)
    assert_same(found.compute(), whole(model, x)["y"])


def test_a_model_for_one_item_takes_several_or_a_bare_one():
    model, x = small_unet((1, 3, "H", "W")), image((3, 3, 20, 22))
    expected = np.concatenate([whole(model, item[None])["y"] for item in x])
    found = fissile.map_tiles(model, da.from_array(x, (2, 3, 10, 12)), **REFERENCE)
    assert_same(found.compute(), expected)
    bare = fissile.map_tiles(model, da.from_array(x[1].astype(float), 12), **REFERENCE)
    assert_same(bare.compute(), expected[1:2])


def test_one_model_and_one_plan_for_many_tiles(models):
    model, x = small_unet(), image((1, 3, 112, 96))
    for _ in range(2):
        found = fissile.map_tiles(model, da.from_array(x, (1, 3, 16, 16)), **REFERENCE)
        assert_same(found.compute(), whole(model, x)["y"])
    (made,) = models
    assert len(made.read) == 2 * 42
    assert len(made.plans) == 1
    assert made.engine.threads == 1


def test_wrapped_padding_reads_strips_and_not_the_image(models):
    nodes = [("Pad", "x pads", "padded", {"mode": "wrap"}), ("Conv", "padded w", "y", {})]
    model = onnx_model(nodes, {"w": filters(2, 3, 3, 3), "pads": [0, 0, 1, 1] * 2})
    x = image((1, 3, 40, 40))
    found = fissile.map_tiles(model, da.from_array(x, (1, 3, 10, 10)), **REFERENCE)
    assert_same(found.compute(), whole(model, x)["y"])
    assert set(models[0].read) == {3 * 12 * 12}


def test_zarr_tiles_read_for_themselves(tmp_path):
    model, x = small_unet(), image((1, 3, 30, 34))
    store = zarr.create_array(str(tmp_path), data=x, chunks=(1, 1, 16, 10))
    for array in (store, da.from_zarr(store)):
        found = fissile.map_tiles(model, array, **REFERENCE)
        assert len(found.dask.layers) == 1
        assert_same(found.compute(), whole(model, x)["y"])


def test_tiles_repeat_arithmetic_on_a_store_and_no_other_function():
    model, x = small_unet(), (255 * image((20, 22, 3))).astype("u1")
    store = zarr.create_array({}, data=x, chunks=(10, 12, 3))

    def prepared(array):
        return (array.astype("f4") / 255 - np.float32([0.4, 0.5, 0.6])).transpose(2, 0, 1)

    array = prepared(da.from_array(store, store.chunks, lock=True))
    for given, is_read_by_tiles in (array, True), (array.map_blocks(lambda v: v), False):
        found = fissile.map_tiles(model, given, **REFERENCE)
        assert (len(found.dask.layers) == 1) == is_read_by_tiles
        assert_same(found.compute(), whole(model, prepared(x)[None])["y"])


@pytest.mark.parametrize("inline", [False, True])
def test_tiles_read_through_slices_and_stacks_of_any_store(inline):
    class Dataset:
        def __init__(self, values):
            self.values, self.shape, self.dtype, self.ndim = values, values.shape, values.dtype, 2

        def __getitem__(self, region):
            return self.values[region]

    model, x = small_unet(), image((3, 24, 22))
    planes = [da.from_array(Dataset(plane), 8, inline_array=inline) for plane in x]
    found = fissile.map_tiles(model, da.stack(planes)[None, :, 4:], **REFERENCE)
    assert len(found.dask.layers) == 1
    assert_same(found.compute(), whole(model, x[None, :, 4:])["y"])


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "items"),
    [
        ("GlobalAveragePool", "c", {}, "N"),
        ("AveragePool", "c", {"kernel_shape": [20, 20]}, 1),
        ("ReduceMax", "c rows", {}, "N"),
        ("InstanceNormalization", "c ones ones", {}, 1),
    ],
)
def test_statistics_are_reductions_over_the_tiles(op, inputs, attributes, items, models):
    nodes = [
        ("Conv", "x w", "c", {"pads": [1] * 4}),
        (op, inputs, "statistic", attributes),
        ("Mul", "c statistic", "y", {}),
    ]
    constants = {"w": filters(4, 3, 3, 3), "ones": np.ones(4, "f4"), "rows": [2]}
    model, x = onnx_model(nodes, constants, (items, 3, "H", "W")), image((2, 3, 20, 20))
    found = fissile.map_tiles(model, da.from_array(x, (1, 3, 7, 7)), **REFERENCE)
    assert_same(found.compute(), np.concatenate([whole(model, item[None])["y"] for item in x]))
    assert [max(made.read) for made in models] == [3 * 9 * 9] * 2


@pytest.mark.parametrize("spills", [False, True])
def test_a_group_norm_with_a_large_mean_in_generated_code(spills, tmp_path):
    b = fissile.Builder()
    x = b.reshape(b.input("x", (1, 4, 96, 80)), (1, 2, -1))
    graph = b.build({"y": b.reshape(b.apply(Normalize((2,), 1e-5), x), (1, 4, 96, 80))})
    x, options = (
        image((1, 4, 96, 80)) + 5000,
        {"memory": "min", "spill": tmp_path} if spills else {},
    )
    found = fissile.map_tiles(graph, da.from_array(x, (1, 4, 48, 40)), **options)
    assert_same(found.compute(), interpret(graph, {"x": x})["y"])


def test_a_store_is_read_as_the_dask_array_reads_it():
    model, x = small_unet(), image((1, 3, 20, 20))
    store = zarr.create_array({}, data=x, chunks=(1, 3, 10, 10))
    doubled = da.from_array(store, store.chunks, getitem=lambda z, at, *_: z[at] * 2)
    found = fissile.map_tiles(model, doubled, **REFERENCE)
    assert_same(found.compute(), whole(model, x * 2)["y"])


def test_chunks_are_not_narrowed_to_the_declared_type():
    model, x = small_unet(), image((1, 3, 20, 20))
    misdeclared = da.from_array(x, 10).map_blocks(np.sqrt, dtype="f2")
    found = fissile.map_tiles(model, misdeclared, **REFERENCE)
    assert_same(found.compute(), whole(model, np.sqrt(x))["y"])


def test_nothing_runs_until_asked_and_then_only_what_is_needed(models):
    found = fissile.map_tiles(
        small_unet(), da.ones((1, 3, 40_000, 30_000), dtype="f4", chunks=10_000)
    )
    assert (found.shape, found.dtype, models) == ((1, 3, 40_000, 30_000), np.float32, [])
    found = fissile.map_tiles(
        small_unet(), da.ones((1, 3, 90, 90), dtype="f4", chunks=30), **REFERENCE
    )
    found[..., 40:50, 35:40].compute()
    assert len(models[0].read) == 1


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("Softmax", "c", {"axis": 3}),
        ("CumSum", "c two", {}),
    ],
)
def test_ops_that_need_a_whole_axis_run_whole_or_are_refused_by_name(op, inputs, attributes):
    nodes = [
        ("Conv", "x w", "c", {"pads": [1] * 4}),
        (op, inputs, "culprit", attributes),
        ("Mul", "c culprit", "y", {}),
    ]
    constants = {"w": filters(4, 3, 3, 3), "two": 2}
    model, x = onnx_model(nodes, constants), image((3, 3, 20, 20))
    with pytest.raises(fissile.UnsupportedError, match=r"node 'culprit' .* whole image"):
        fissile.map_tiles(model, da.ones((1, 3, 5000, 5000), dtype="f4", chunks=1000))
    small = fissile.map_tiles(model, da.from_array(x, 10), **REFERENCE)
    assert_same(small.compute(), whole(model, x)["y"])
    by_item = fissile.map_tiles(model, da.from_array(x, (1, 1, 20, 20)), **REFERENCE)
    assert by_item.npartitions == 3
    assert_same(by_item.compute(), whole(model, x)["y"])


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (lambda: image((1, 3, 8, 8)), {}, "Dask or Zarr array, not ndarray"),
        (lambda: da.ones((1, 4, 8, 8), dtype="f4"), {}, "needs the shape"),
        (lambda: da.ones((1, 3, 9, 8), dtype="f4"), {}, "node 'sum'"),
        (lambda: da.ones((1, 3, 8, 8), dtype="u1"), {}, r"must be float32, but uint8\[1x3x8x8\]"),
        (lambda: da.ones((1, 3, 0, 8), dtype="f4"), {}, "empty"),
        (lambda: da.ones(8)[da.ones(8) > 0], {}, "unknown sizes"),
        (lambda: da.ones((1, 3, 8, 8), dtype="f4"), {"thread": 2}, "no option 'thread'"),
        (lambda: da.ones((1, 3, 8, 8), dtype="f4"), {"tune": True}, "tune is for one"),
        (lambda: da.ones((1, 3, 8, 8), dtype="f4"), {"hints": {"absent": "cpu"}}, "absent"),
        (
            lambda: da.ones((1, 3, 8, 8), dtype="f4"),
            {"shapes": {"x": (1, 3, 4, 4)}},
            "given the shape",
        ),
    ],
)
def test_mistakes_show_before_anything_is_computed(array, options, message):
    with pytest.raises(fissile.InputError, match=message):
        fissile.map_tiles(small_unet(), array(), **options)


def test_a_second_input_is_refused():
    b = fissile.Builder()
    graph = b.build(b.add(b.input("a", (4, 4)), b.input("b", (4, 4))))
    with pytest.raises(fissile.UnsupportedError, match="one input, and this one has 'a', 'b'"):
        fissile.map_tiles(graph, da.ones((4, 4), dtype="f4"))


@pytest.mark.parametrize("options", [{}, {"memory": "1MiB"}, {"memory": "min"}])
def test_one_plan_for_each_pass_serves_every_tile(options, models):
    nodes = [
        ("Pad", "x pads", "padded", {"mode": "reflect"}),
        ("Conv", "padded w", "c", {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ("InstanceNormalization", "c ones ones", "norm", {}),
        ("Resize", "norm  twice", "y", {"mode": "linear"}),
    ]
    constants = {
        "pads": [0, 0, 2, 2] * 2,
        "w": filters(4, 3, 3, 3),
        "ones": np.ones(4, "f4"),
        "twice": np.float32([1, 1, 2, 2]),
    }
    model, x = onnx_model(nodes, constants), image((3, 3, 201, 134))
    found = fissile.map_tiles(model, da.from_array(x, (2, 3, 68, 64)), **options)
    assert found.numblocks == (2, 1, 4, 3)
    assert_same(found.compute(), whole(model, x)["y"])
    assert [len(made.plans) for made in models] == [1, 1]
    assert models[0].engine is models[1].engine
    widened = [n.output for n in models[0].plans[0].graph.nodes if n.output.dtype == np.float64]
    assert max(example(x.type.size) for x in widened) < 2 * 4 * 32 * 32 / 4


@pytest.mark.parametrize("kind", ["sum", "mean", "sum_squares", "product", "min", "max"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_statistic_counts_each_pixel_once(kind, sign, models):
    b = fissile.Builder()
    pooled = b.max_pool(b.input("x", (1, 2, 9, 11), "int64"), 3, stride=1, padding=1)
    graph = b.build(b.reduce(kind, pooled, (2, 3)))
    x = sign * (2 * np.random.default_rng(0).integers(1, 50, (1, 2, 9, 11)) + 1)
    found = fissile.map_tiles(graph, da.from_array(x, (1, 2, 3, 4)), **REFERENCE)
    assert_same(found.compute(), interpret(graph, {"x": x})["output"])
    assert len(models[0].plans) == 1


def test_tiles_get_plans_of_their_own_where_windows_would_cost_more(models, monkeypatch):
    monkeypatch.setattr(windows, "_PLANNING_WORK", 0)
    same = {"pads": [4] * 4}
    nodes = [("Conv", "x w", "c", same), ("Conv", "c w", "y", same)]
    model, x = onnx_model(nodes, {"w": filters(3, 3, 9, 9)}), image((1, 3, 40, 40))
    found = fissile.map_tiles(model, da.from_array(x, (1, 3, 8, 8)), **REFERENCE)
    assert_same(found.compute(), whole(model, x)["y"])
    outputs = {plan.graph.outputs["y"].shape for plan in models[0].plans}
    assert outputs == {(1, 3, 8, 8)}


def test_tiles_that_read_a_constant_image_have_their_own_plans(models):
    nodes = [("Add", "x grid", "placed", {}), ("Conv", "placed w", "y", {})]
    x = image((1, 3, 40, 40))
    model = onnx_model(nodes, {"w": filters(4, 3, 3, 3), "grid": image(x.shape, 1)})
    found = fissile.map_tiles(model, da.from_array(x, (1, 3, 24, 24)))
    assert_same(found.compute(), whole(model, x)["y"])
    assert len(models[0].plans) == 4


def test_tiles_that_sample_differently_share_their_kernels(models, monkeypatch):
    monkeypatch.setattr(windows, "_PLANNING_WORK", 0)
    corners = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    nodes = [("Conv", "x w", "c", {}), ("Resize", "c  twice", "y", corners)]
    model = onnx_model(nodes, {"w": filters(4, 3, 3, 3), "twice": np.float32([1, 1, 2, 2])})
    x = image((1, 3, 60, 60))
    found = fissile.map_tiles(model, da.from_array(x, (1, 3, 24, 60)))
    assert_same(found.compute(), whole(model, x)["y"])
    plans = models[0].plans
    assert len(plans) == 3
    convolutions = {next(iter(plan.executable.table.kernels)) for plan in plans}
    assert len(convolutions) == 1


@pytest.mark.parametrize("has_residual", [True, False])
def test_attention_over_a_small_tensor_runs_once(has_residual, models):
    b = fissile.Builder()
    skip = b.conv(b.input("x", (1, 3, 48, 40)), filters(4, 3, 3, 3), padding=1)
    low = b.max_pool(skip, 4)
    tokens = b.reshape(b.apply(Normalize((2, 3), 1e-5), low), (1, 4, -1))
    scores = b.softmax(b.matmul(b.transpose(tokens, (0, 2, 1)), tokens), 1)
    mixed = b.reshape(b.matmul(tokens, scores), low.shape)
    up = b.resize(b.add(low, mixed) if has_residual else mixed, (48, 40), mode="nearest")
    y = b.conv(b.apply(Normalize((2, 3), 1e-5), b.add(up, skip)), filters(3, 4, 3, 3), padding=1)
    graph, x = b.build({"y": y, "scores": scores}), image((1, 3, 48, 40))
    found = fissile.map_tiles(graph, da.from_array(x, (1, 3, 16, 16)), **REFERENCE)
    assert_same_outputs(dask.compute(found)[0], interpret(graph, {"x": x}))
    # The first norm, gathering, attention, the second norm, and the outputs.
    assert [len(made.read) for made in models] == [9, 9, 1, 9, 9]
    assert [len(made.plans) for made in models] == [1] * 5
