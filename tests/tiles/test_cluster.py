"""Two worker processes on loopback."""

import os
import signal
import sys

import numpy as np
import pytest

import fissile
from fissile.cli.main import main
from tests.support.answers import assert_same
from tests.support.files import model_path
from tests.support.tiles import filters, image, onnx_model, small_unet

distributed = pytest.importorskip("distributed", reason="needs the extra dask")
da = pytest.importorskip("dask.array", reason="needs the extra dask")
zarr = pytest.importorskip("zarr", reason="needs the extra dask")


@pytest.fixture(scope="module")
def cluster():
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        ) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def client(cluster):
    cluster.wait_for_workers(2, timeout=120)
    return cluster


def whole(model, x):
    (result,) = fissile.compile(model, threads=1, devices=["reference"]).run(x).values()
    return result


def models_made(client):
    def count():
        from fissile.tiles.worker import _runners

        return _runners.cache_info().misses

    return client.run(count)


@pytest.mark.parametrize("name", ["denoiser.onnx", "unet.onnx"])
def test_two_workers_give_the_whole_answer_and_compile_once(client, name):
    model, x = model_path(name), image((1, 3, 84, 100))
    before = models_made(client)
    found = fissile.map_tiles(model, da.from_array(x, (1, 3, 50, 50)))
    assert_same(found.compute(scheduler=client), whole(model, x))
    assert {made - before[worker] for worker, made in models_made(client).items()} <= {0, 1}


@pytest.mark.parametrize("is_persisted", [False, True])
def test_each_pass_gets_the_chunks_of_any_array(client, is_persisted):
    nodes = [("GlobalMaxPool", "x", "top", {}), ("Div", "x top", "y", {})]
    model, x = onnx_model(nodes, {}), image((1, 3, 8, 80))
    array = da.from_array(x, 4).map_blocks(np.sqrt)
    array = client.persist(array) if is_persisted else array
    found = fissile.map_tiles(model, array.map_blocks(np.square), devices=["reference"])
    assert_same(found.compute(scheduler=client), whole(model, x))


def test_a_worker_killed_midway(client, tmp_path):
    model, x, mark = small_unet(), image((1, 3, 96, 96)), tmp_path / "killed"

    def die_once(block, block_id=None):
        if block_id == (0, 0, 2, 2) and not mark.exists():
            mark.write_text(str(os.getpid()))
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        return block

    found = fissile.map_tiles(model, da.from_array(x, (1, 3, 24, 24)), devices=["reference"])
    found = found.map_blocks(die_once, meta=found._meta)
    assert_same(found.compute(scheduler=client), whole(model, x))
    assert int(mark.read_text()) not in client.run(os.getpid).values()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from Linux's /proc")
def test_workers_do_not_grow_with_the_image(client, tmp_path):
    def peak_bytes():
        with open("/proc/self/status") as status:
            return 1024 * int(status.read().split("VmHWM:")[1].split()[0])

    model = tmp_path / "model.onnx"
    nodes = [("Conv", "x w", "y", {"pads": [1] * 4})]
    model.write_bytes(onnx_model(nodes, {"w": filters(3, 3, 3, 3)}))
    peaks = []
    for side in (1536, 4608):  # 28 MB and 255 MB, never stored: every chunk is the fill value
        origin, target = tmp_path / f"in{side}.zarr", tmp_path / f"out{side}.zarr"
        shape, chunks = (1, 3, side, side), (1, 3, 512, 512)
        zarr.create_array(str(origin), shape=shape, chunks=chunks, dtype="f4", fill_value=1)
        arguments = ["run", model, origin, "-o", target, "--scheduler", client.scheduler.address]
        assert main([*map(str, arguments)]) == 0
        corner = zarr.open_array(str(target))[..., -8:, -8:]
        assert_same(corner, whole(model, np.ones((1, 3, 9, 9), "f4"))[..., 1:, 1:])
        peaks.append(max(client.run(peak_bytes).values()))
    assert peaks[1] - peaks[0] < 30e6
