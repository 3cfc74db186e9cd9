import json
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, product

import numpy as np
import pytest

import fissile
from fissile.cli.main import main
from fissile.formats.onnx.write import to_onnx
from fissile.ir.interpret import interpret
from fissile.runtime.cache import Cache
from tests.support.answers import assert_same_outputs
from tests.support.devices import opencl_device, targets_of
from tests.support.files import (
    IS_EXHAUSTIVE,
    SYMBOLIC_BATCH,
    VISION,
    model_path,
)
from tests.support.graphs import feeds_for

AXES = ("n", "h", "w", "cin", "cout")


@pytest.fixture(autouse=True)
def device():
    return opencl_device()


def network(name="layer"):
    b, rng = fissile.Builder(), np.random.default_rng(0)
    x = b.input(name, (2, 4, 12, 10))
    for i, shape in enumerate([(8, 4, 3, 3), (4, 8, 3, 3)]):
        with b.named(f"{name}{i}"):
            x = b.relu(b.conv(x, rng.normal(size=shape).astype("f4"), padding=1))
    graph = b.build(x)
    return graph, feeds_for(graph)


def check(graph, feeds, **options):
    model = fissile.compile(graph, threads=1, **options)
    assert_same_outputs(model.run(feeds), interpret(graph, feeds))
    return model


@pytest.mark.parametrize("axis", AXES)
def test_split_on_each_axis_with_shared_and_with_copied_memory(device, monkeypatch, axis):
    moves, move, models = [], device.move, []
    monkeypatch.setattr(device, "move", lambda *a, **k: moves.append(a) or move(*a, **k))
    for copies in ("0", "1"):
        monkeypatch.setenv("FISSILE_OPENCL_COPY", copies)
        models.append(check(*network(), split=f"{axis}:1@cpu,1@opencl"))
        assert targets_of(models[-1]) == {"cpu", "opencl"}
        moves.clear()
        models[-1].run(network()[1])
        assert bool(moves) != device.shares_memory()
    assert moves


def test_tensors_stay_on_the_device_between_nodes(device, monkeypatch):
    monkeypatch.setenv("FISSILE_OPENCL_COPY", "1")
    (graph, feeds), moves, move = network(), [], device.move
    model = check(graph, feeds, devices=["opencl"])
    monkeypatch.setattr(device, "move", lambda *a, **k: moves.append(k["upload"]) or move(*a, **k))
    model.run(feeds)
    assert moves == [True, False]


def test_runs_from_several_threads_on_read_only_inputs():
    graph, _ = network()
    model = fissile.compile(graph, devices=["opencl"], threads=1)
    batches = [feeds_for(graph, seed) for seed in range(12)]
    for feeds in batches:
        feeds["layer"].flags.writeable = False
    with ThreadPoolExecutor(3) as pool:
        for feeds, found in zip(batches, pool.map(model.run, batches), strict=True):
            assert_same_outputs(found, interpret(graph, feeds))


@pytest.mark.parametrize("copies", ["0", "1"])
def test_new_heights_grow_the_arena_and_compile_nothing(device, monkeypatch, copies):
    monkeypatch.setenv("FISSILE_OPENCL_COPY", copies)
    source = to_onnx(network()[0])
    for end in (*source.graph.input, *source.graph.output):
        end.type.tensor_type.shape.dim[2].dim_param = "height"
    model, counts = fissile.compile(source, split="h:1@cpu,1@opencl", threads=1), set()
    for height in (12, 40, 12, 90):
        graph = fissile.read(source, {"layer": (2, 4, height, 10)})
        assert_same_outputs(model.run(feeds_for(graph)), interpret(graph, feeds_for(graph)))
        counts.add(len(device._kernels))
    assert len(counts) == 1


def test_no_name_reaches_the_source(device, monkeypatch):
    texts, build = [], device.build
    monkeypatch.setattr(device, "build", lambda new: texts.extend(new) or build(new))
    check(*network('odd */ "name"\n#'), devices=["opencl"])
    assert texts
    assert not any("odd" in text for text in texts)


def test_a_node_without_a_kernel_falls_back_alone():
    b = fissile.Builder()
    graph = b.build(b.relu(b.gather(b.input("x", (5, 3)), b.input("at", (2,), "int64"))))
    feeds = {"x": np.arange(-7, 8, dtype="f4").reshape(5, 3), "at": np.array([4, -4])}
    picked, last = check(graph, feeds, devices=["opencl"]).report.steps
    assert (picked.target, last.target) == ("cpu", "opencl")
    assert picked.reason == "opencl has no kernel for this Gather of float32, int64"


@pytest.mark.parametrize("options", [{"devices": ["opencl"]}, {"split": "h:1@cpu,1@opencl"}])
def test_a_driver_error_is_a_device_error(device, monkeypatch, options):
    import pyopencl

    graph, feeds = network()
    model = check(graph, feeds, **options)

    def too_large(kernel, items, group):
        return pyopencl.enqueue_nd_range_kernel(device.queue, kernel.handle, (2**20,), (2**20,))

    with monkeypatch.context() as patch:
        patch.setattr(device, "launch", too_large)
        with pytest.raises(fissile.DeviceError, match="'opencl' failed during a run"):
            model.run(feeds)
    assert_same_outputs(model.run(feeds), interpret(graph, feeds))


def test_a_forked_process_is_refused_and_does_not_wait(device, monkeypatch):
    graph, feeds = network()
    model = check(graph, feeds, devices=["opencl"])
    monkeypatch.setattr(device, "_process", -1)
    with pytest.raises(fissile.DeviceError, match="forked"):
        model.run(feeds)


def test_work_groups_are_timed_once(device, monkeypatch, tmp_path):
    from fissile.targets.opencl import tuning

    timed, quickest = [], tuning._quickest
    monkeypatch.setattr(tuning, "_quickest", lambda *a: timed.append(quickest(*a)) or timed[-1])
    for _ in range(2):
        monkeypatch.setattr(device, "group_sizes", {})
        assert [tuning.group_sizes(device, tuning.Family.SIMPLE, Cache(tmp_path))] == timed


def test_the_commands_list_the_device_and_trace_it(device, capsys, tmp_path):
    assert main(["devices"]) == 0
    assert device.description in capsys.readouterr().out
    model, trace = tmp_path / "model.onnx", tmp_path / "trace.json"
    fissile.write(network()[0], model)
    options = ["--split", "h:1@cpu,1@opencl", "--seconds", "0", "--threads", "1"]
    assert main(["bench", str(model), "--trace", str(trace), *options]) == 0
    events = json.loads(trace.read_text())["traceEvents"]
    assert {e["args"]["target"] for e in events if e.get("cat") == "step"} == {"cpu", "opencl"}


def whole_model_trials():
    """All of them take minutes of compiling."""
    if not IS_EXHAUSTIVE:
        return [("espcn", None), ("denoiser", "h")]
    trials = product([*VISION, "denoiser", "unet"], [None, *AXES])
    return [(name, axis) for name, axis in trials if axis != "n" or name in SYMBOLIC_BATCH]


@pytest.mark.parametrize(("name", "axis"), whole_model_trials())
def test_whole_models(name, axis):
    path, shapes = model_path(f"{name}.onnx"), None
    if axis == "n":
        (x,) = fissile.read(path).inputs
        shapes = {x.name: (2, *x.shape[1:])}
    elif name in ("denoiser", "unet"):
        shapes = {"input": (1, 3, 68, 92)}
    graph = fissile.read(path, shapes)
    options = {"split": f"{axis}:3@cpu,1@opencl"} if axis else {"devices": ["opencl"]}
    model = check(graph, feeds_for(graph), **options)
    assert targets_of(model) == ({"cpu", "opencl"} if axis else {"opencl"})


def test_two_names_for_one_device_share_one_twin_of_the_arena(device, monkeypatch):
    monkeypatch.setenv("FISSILE_OPENCL_COPY", "1")
    (graph, feeds), allocate = network(), device.allocate
    model = fissile.compile(graph, threads=1, split="cout:1@opencl,1@opencl:0")
    delays = cycle((0.01, 0.05))
    monkeypatch.setattr(device, "allocate", lambda n: time.sleep(next(delays)) or allocate(n))
    assert_same_outputs(model.run(feeds), interpret(graph, feeds))
