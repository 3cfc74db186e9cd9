"""A growing output reuses memory, but never any that its caller can still reach."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fissile
from fissile.runtime.caches import prefix_of
from tests.support.onnx_files import parsed

WIDTH, START = 512, 100


@pytest.fixture(scope="module")
def step():
    """A `past` is a new array in each step, as in beam search, so it cannot grow in place."""
    text = (
        f"(float[n,{WIDTH}] past, float[1,{WIDTH}] new) => (y) {{ y = Concat<axis=0>(past, new) }}"
    )
    model = fissile.compile(parsed(text), threads=1)
    return lambda past, fill: model.run({"past": past.copy(), "new": rows([fill])})["y"]


def rows(fills):
    return np.repeat(np.float32(fills)[:, None], WIDTH, 1)


def test_a_decoding_loop_alternates_between_two_buffers(step):
    cache, buffers = rows(range(START)), set()
    for i in range(START, START + 10):
        cache = step(cache, i)
        if (memory := prefix_of(cache).buffer.array.base) is not None:
            buffers.add((cache.ctypes.data, memory.nbytes))
    assert len(buffers) == 2
    assert type(cache) is np.ndarray
    np.testing.assert_array_equal(cache, rows(range(START + 10)))


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[3:].T, memoryview, np.from_dlpack])
def test_what_a_caller_keeps_or_changes_stays_so(step, keep):
    cache, kept = rows(range(START)), []
    for i in range(START, START + 8):
        older, cache = cache, step(cache, i)
        older[:] = -i
        kept.append(keep(older))
    np.testing.assert_array_equal(cache, rows(range(START + 8)))
    for i, older in enumerate(kept, START):
        assert (np.asarray(older) == -i).all()


def test_beams_on_several_threads_share_a_past(step):
    shared = step(step(rows(range(START)), START), START + 1)

    def beam(number):
        cache = shared
        for _ in range(40):
            cache = step(cache, -number)
        return cache

    with ThreadPoolExecutor(3) as pool:
        for number, cache in enumerate(pool.map(beam, range(6))):
            np.testing.assert_array_equal(cache, rows([*range(START + 2), *[-number] * 40]))
