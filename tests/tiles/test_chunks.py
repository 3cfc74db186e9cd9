"""Arrays that tiles cannot read by themselves."""

import weakref
from collections import Counter

import numpy as np
import pytest

import fissile
from fissile.ir.interpret import interpret
from fissile.ops.normalize import Normalize
from tests.support.answers import assert_same
from tests.support.tiles import filters, image

dask = pytest.importorskip("dask", reason="needs the extra dask")
da = pytest.importorskip("dask.array", reason="needs the extra dask")

SIDE, PASSES = 4, 3


def two_norms(shape):
    b = fissile.Builder()
    x = b.input("x", shape)
    for _ in range(PASSES - 1):
        x = b.apply(Normalize((2, 3), 1e-5), b.conv(x, filters(1, 1, 3, 3), padding=1))
    return b.build(x)


def check(array, x):
    graph = two_norms(x.shape)
    found = fissile.map_tiles(graph, array, devices=["reference"]).compute(scheduler="synchronous")
    assert_same(found, interpret(graph, {"x": x})["output"])


@pytest.mark.parametrize("made_by", ["map_blocks", "from_delayed"])
def test_no_chunk_is_held_between_passes(made_by):
    count, x = 40, image((1, 1, SIDE, 40 * SIDE))
    chunks, held = [], []

    def read(at):
        chunk = x[..., at * SIDE : (at + 1) * SIDE].copy()
        chunks.append(weakref.ref(chunk))
        held.append(sum(each() is not None for each in chunks))
        return chunk

    if made_by == "map_blocks":
        sizes, meta = (1, 1, SIDE, (SIDE,) * count), np.empty((0,) * 4, "f4")
        array = da.map_blocks(lambda block_id=None: read(block_id[3]), chunks=sizes, meta=meta)
    else:
        parts = [dask.delayed(read)(at) for at in range(count)]
        array = da.block([da.from_delayed(part, (1, 1, SIDE, SIDE), "f4") for part in parts])
    check(array, x)
    assert len(chunks) == PASSES * count
    assert max(held) < count / 2


def test_what_all_chunks_depend_on_is_computed_once():
    calls, x = Counter(), image((1, 1, 12, 12))

    def counted(chunk, name):
        calls[name] += 1
        return chunk

    stored = da.from_array(x, SIDE)
    mean = stored.map_blocks(counted, "for the mean", meta=stored._meta).mean()
    check(stored.map_blocks(counted, "own", meta=stored._meta) - mean, x - x.mean())
    assert calls == {"for the mean": 9, "own": 9 * PASSES}


def test_random_and_rechunked_arrays_are_the_same_in_each_pass():
    array = da.random.default_rng(0).random((1, 1, 14, 13), np.float32, chunks=5)
    array = array[..., 1:, ::-1].rechunk(SIDE)
    check(array, array.compute())
