"""Throughput and worker memory of `fissile.map_tiles` as the image grows. Linux only.

python benchmarks/tiles.py denoiser.onnx --sides 2048 4096 8192
"""

import argparse
import tempfile
import time
from pathlib import Path

import dask.array as da
import distributed
import numpy as np
import zarr

import fissile


def peak_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def noise(side, chunk):
    return da.random.default_rng(0).random(
        (1, 3, side, side), np.float32, chunks=(1, 3, chunk, chunk)
    )


def stored(array, folder):
    store = zarr.create_array(folder, shape=array.shape, chunks=array.chunksize, dtype=array.dtype)
    da.store(array, store, lock=False, scheduler="synchronous")
    return da.from_zarr(store)


def read_chunk(path, shape, block_info):
    place = tuple(slice(*ends) for ends in block_info[None]["array-location"])
    return np.array(np.memmap(path, np.float32, "r", shape=shape)[place])


def mapped(array, folder):
    """The array from a raw file, through `map_blocks`."""
    path = Path(folder, "pixels")
    file = np.memmap(path, np.float32, "w+", shape=array.shape)
    da.store(array, file, lock=False, scheduler="synchronous")
    return da.map_blocks(read_chunk, path, array.shape, chunks=array.chunks, meta=array._meta)


INPUTS = {"zarr": stored, "blocks": mapped}


def measure(client, model, array):
    began = time.perf_counter()
    fissile.map_tiles(model, array).max().compute(scheduler=client)
    return time.perf_counter() - began, max(client.run(peak_bytes).values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a model with one output, for [1, 3, H, W] floats")
    parser.add_argument("--sides", type=int, nargs="+", default=[2048, 4096, 8192])
    parser.add_argument("--chunk", type=int, default=512)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS))
    given = parser.parse_args()
    print("input   side  seconds  Mpixel/s  worker peak MB")
    for kind in given.inputs:
        cluster = distributed.LocalCluster(
            n_workers=given.workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        )
        with cluster, distributed.Client(cluster) as client:
            for side in sorted(given.sides):
                with tempfile.TemporaryDirectory() as folder:
                    array = INPUTS[kind](noise(side, given.chunk), folder)
                    seconds, peak = measure(client, given.model, array)
                rate = side * side / seconds / 1e6
                print(f"{kind:6} {side:5} {seconds:8.2f} {rate:9.2f} {peak / 1e6:15.0f}")


if __name__ == "__main__":
    main()
