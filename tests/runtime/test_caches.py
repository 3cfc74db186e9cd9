"""A cache that is fed back grows in place, and no array that a caller holds ever changes."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fissile
from fissile.api import dispatcher_of
from tests.support.answers import assert_same_outputs
from tests.support.onnx_files import parsed, run_peer

HEADS, SIZE, START = 4, 32, 70
RANDOM = np.random.default_rng(0)
STEP = f"""(float[b,{HEADS},n,{SIZE}] past, float[b,{HEADS},m,{SIZE}] new) => (present, total) {{
    present = Concat<axis=2>(past, new)
    total = ReduceSum<keepdims=0>(present, rows)
}}"""


def rows(fills):
    heads = np.arange(HEADS, dtype="f")[:, None, None] * 1000
    return np.tile(np.float32(fills)[:, None], (1, HEADS, 1, SIZE)) + heads


@pytest.fixture(scope="module")
def model():
    return fissile.compile(parsed(STEP, rows=np.int64([2])), threads=2)


@pytest.fixture
def step(model):
    def run(past, *fills, **options):
        results = model.run({"past": past, "new": rows(fills)}, **options)
        np.testing.assert_array_equal(results["present"], np.concatenate([past, rows(fills)], 2))
        np.testing.assert_array_equal(results["total"], results["present"].sum(2))
        return results["present"]

    return run


@pytest.fixture
def growing(step):
    """A cache that has been fed back once."""
    return step(step(rows(range(START)), START), START + 1)


def test_a_decoding_loop_seldom_moves_its_cache(model, step):
    cache, places = rows(range(START)), []
    for i in range(START, 1000):
        cache = step(cache, i)
        places.append(cache.ctypes.data)
    assert np.count_nonzero(np.diff(places)) == 2
    assert dispatcher_of(model).variants().compiled <= 2
    np.testing.assert_array_equal(cache, rows(range(1000)))


def test_an_output_is_plain_until_it_is_fed_back(step):
    first = step(rows(range(START)), START)
    assert first.flags.c_contiguous
    first[:, :, 3] = -1
    second = step(first, 5)
    first[:] = 0
    np.testing.assert_array_equal(second[:, :, 3], -1)


def test_arrays_that_share_memory_cannot_be_written(step, growing):
    newer = step(growing, 1)
    assert np.shares_memory(growing, newer)
    for array in (growing, newer, newer[0]):
        with pytest.raises(ValueError, match="read-only"):
            array[...] = 0
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(newer)), newer)


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[:, 1:].T, memoryview])
def test_a_past_that_is_fed_twice_leaves_the_first_result_alone(step, growing, keep):
    kept = keep(step(step(growing, 1), 2))
    before = np.array(kept)
    assert not np.shares_memory(step(growing, -1, -2, -3), growing)
    np.testing.assert_array_equal(kept, before)
    del kept
    assert np.shares_memory(step(growing, -1), growing)


def test_a_part_of_a_cache_can_be_fed(step, growing):
    before = growing.copy()
    step(growing[:, :, :-2], -1)
    step(growing[:, ::-1], -1)
    np.testing.assert_array_equal(growing, before)


def test_more_new_rows_than_there_is_room_for(step, growing):
    step(step(growing, *range(500)), 1)


def test_an_array_of_the_caller_takes_the_output(step, growing):
    out = np.zeros((1, HEADS, START + 3, SIZE), "f")
    assert step(growing, 1, out={"present": out}) is out


def test_other_models_take_a_growing_cache(growing):
    text = "(float[a,b,c,d] x) => (y) { y = Concat<axis=1>(x, x) }"
    for shapes in (None, {"x": growing.shape}):
        result = fissile.compile(parsed(text), shapes).run(growing)["y"]
        np.testing.assert_array_equal(result, np.concatenate([growing, growing], 1))


def test_beams_on_several_threads_share_a_past(step, growing):
    def beam(number):
        cache = growing
        for _ in range(40):
            cache = step(cache, -number)
        return cache

    with ThreadPoolExecutor(3) as pool:
        for number, cache in enumerate(pool.map(beam, range(6))):
            np.testing.assert_array_equal(cache, rows([*range(START + 2), *[-number] * 40]))


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize(
    "other",
    ["Flatten<axis=0>(y)", "Transpose(y)", "Flatten<axis=0>(past)", "Identity(y)", "Softmax(y)"],
)
def test_any_axis_grows_whatever_else_reads_it(axis, other):
    old, added = ("".join(f"{x if a == axis else 24}," for a in range(3))[:-1] for x in "nm")
    text = f"""(float[{old}] past, float[{added}] new) => (z, y) {{
        y = Concat<axis={axis}>(past, new)
        z = {other}
    }}"""
    model = fissile.compile(file := parsed(text))
    past = RANDOM.standard_normal([20 if a == axis else 24 for a in range(3)], "f")
    for turn in range(4):
        feeds = {"past": past, "new": past.take([turn, 5], axis)}
        results = model.run(feeds)
        assert_same_outputs(results, run_peer(file, feeds))
        # Of two names for one tensor, the first gets the room.
        present = results["z" if other == "Identity(y)" else "y"]
        assert np.shares_memory(present, past) == (turn >= 2)
        past = present


GROUP_QUERY = """(float[b,m,256] q, float[b,m,128] k, float[b,2,n,64] keys, float[b,2,n,64] values,
    int32[b] last, float[t] mask) => (y, all_keys, all_values) {
    length = Shape(mask)
    total = Cast<to=6>(length)
    y, all_keys, all_values = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(
        q, k, k, keys, values, last, total)
}"""


@pytest.mark.parametrize("missing", [[0], [0, 0], [0, 9]], ids=["one", "batch", "padded batch"])
def test_group_query_attention_keeps_every_older_cache(missing):
    file = parsed(GROUP_QUERY)
    file.opset_import.add(domain="com.microsoft", version=1)
    model, batch = fissile.compile(file), len(missing)
    keys, values = RANDOM.standard_normal((2, batch, 2, START, 64), "f")
    history = []
    for length in range(START, START + 5):
        q, k = (RANDOM.standard_normal((batch, 1, width), "f") for width in (256, 128))
        feeds = {"q": q, "k": k, "keys": keys, "values": values}
        feeds |= {"last": length - np.int32(missing), "mask": np.ones(length + 1, "f")}
        results = model.run(feeds)
        assert_same_outputs(results, run_peer(file, feeds))
        keys, values = results["all_keys"], results["all_values"]
        history.append((keys, keys.copy()))
    assert np.shares_memory(keys, history[-2][0]) == (not any(missing))
    for array, copy in history:
        np.testing.assert_array_equal(array, copy)
