"""Models travel to other processes, and leave nothing behind."""

import copy
import gc
import multiprocessing
import pickle
import sys
import threading
import weakref
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from onnx.helper import make_node

import fissile
from fissile.api import dispatcher_of
from tests.support.answers import assert_same_outputs
from tests.support.onnx_files import info, make_model

X = {"x": np.linspace(-1, 1, 3 * 8 * 8, dtype=np.float32).reshape(1, 3, 8, 8)}


def network():
    b = fissile.Builder()
    weights = np.random.default_rng(0).normal(size=(64, 3, 3, 3))
    return b.build(b.relu(b.conv(b.input("x", X["x"].shape), weights, padding=1)))


def test_a_model_runs_in_a_worker_without_its_file(tmp_path):
    models = [fissile.compile(network(), threads=1)]
    for path in (tmp_path / "model.onnx", tmp_path / "model.tflite"):
        fissile.write(network(), path)
        models.append(fissile.compile(path, threads=1))
        path.unlink()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for model in models:
            assert_same_outputs(pool.submit(model.run, X).result(), model.run(X))


def test_a_copy_keeps_the_shapes_and_options():
    proto = make_model([make_node("Relu", ["x"], ["y"])], {})
    proto.graph.input.append(info("x", shape=["n", "m"]))
    model = copy.deepcopy(fissile.compile(proto, {"x": iter((2, 3))}, devices="reference"))
    assert model.inputs["x"].shape == (2, 3)
    assert [step.target for step in model.report.steps] == ["reference"]
    assert copy.deepcopy(fissile.compile(proto)).inputs["x"].shape == ("n", "m")


def test_a_copy_goes_on_from_the_same_state():
    b = fissile.Builder()
    total = b.add(b.input("x", (2,)), b.input("before", (2,)))
    graph = b.finish({"y": total, "after": total}, {"before": "after"})
    model, feeds = fissile.compile(graph, threads=1), {"x": [1.0, 2.0]}
    model.run(feeds)
    assert copy.deepcopy(model).run(feeds)["y"].tolist() == [2, 4]
    assert model.run(feeds)["y"].tolist() == [2, 4]


def test_a_graph_may_be_deeper_than_the_stack():
    b = fissile.Builder()
    x = b.input("x", (2,))
    for _ in range(2 * sys.getrecursionlimit()):
        x = b.tanh(x)
    graph = b.build(x)
    assert str(pickle.loads(pickle.dumps(graph))) == str(graph)


def test_dropped_models_leave_no_code_memory_or_threads():
    before, held = set(threading.enumerate()), []
    for _ in range(10):
        model = fissile.compile(network(), threads=2)
        model.run(X)
        engine = dispatcher_of(model).engine
        held += map(weakref.ref, (model, engine.loader, engine.idle[0].arena))
    del model, engine
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()
    gc.collect()
    assert not any(reference() is not None for reference in held)


def test_runs_leave_no_objects():
    model = fissile.compile(network(), threads=1)

    def blocks_after(runs):
        for _ in range(runs):
            model.run(X)
        gc.collect()
        return sys.getallocatedblocks()

    warm = blocks_after(100)
    assert blocks_after(3000) - warm < 300
