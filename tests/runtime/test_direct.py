"""A call that skips the dispatcher gives what the dispatcher would."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fissile
from fissile.api import dispatcher_of

TABLE = np.arange(12, dtype=np.float32).reshape(3, 4)
X, ROWS = np.ones((2, 4), np.float32), np.array([2, 0])


@pytest.fixture(scope="module")
def model():
    b = fissile.Builder()
    rows = b.gather(b.constant(TABLE), b.input("rows", (2,), np.int64), 0)
    y = b.add(rows, b.input("x", (2, 4)))
    return fissile.compile(b.build({"y": y, "rows taken": rows}), threads=1)


def test_each_call_gets_arrays_of_its_own(model):
    run = dispatcher_of(model).direct.run
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda n: run({"x": n * X, "rows": ROWS}), range(200)))
    for n, results in enumerate(found):
        assert list(results) == ["y", "rows taken"]
        np.testing.assert_array_equal(results["y"], TABLE[ROWS] + n)


@pytest.mark.parametrize(
    "change",
    [
        {"x": X.reshape(4, 2)},
        {"x": X.view(np.int32)},
        {"x": X.astype(">f4")},
        {"x": np.asfortranarray(X)},
        {"x": np.ones((2, 8), np.float32)[:, ::2]},
        {"x": np.zeros(33, np.uint8)[1:].view(np.float32).reshape(2, 4)},
        {"x": X.tolist()},
        {"extra": X},
    ],
)
def test_what_the_kernels_cannot_read_is_declined(model, change):
    assert dispatcher_of(model).direct.run({"x": X, "rows": ROWS} | change) is None


def test_a_kernel_s_refusal_is_raised_and_forgotten(model):
    run = dispatcher_of(model).direct.run
    with pytest.raises(fissile.InputError):
        run({"x": X, "rows": np.array([0, 3])})
    np.testing.assert_array_equal(run({"x": X, "rows": ROWS})["rows taken"], TABLE[ROWS])


def test_calls_that_take_turns_on_one_workspace_each_get_their_own_program():
    b = fissile.Builder()
    x = b.input("x", (3,))
    model = fissile.compile(b.build({"twice": b.add(x, x), "square": b.mul(x, x)}), threads=1)
    feeds = {"x": np.float32([1, 3, 4])}
    for _ in range(2):
        assert dispatcher_of(model).run(feeds, wanted=["square"])["square"].tolist() == [1, 9, 16]
        dispatcher_of(model).run(feeds)
        for _ in range(2):
            assert dispatcher_of(model).direct.run(feeds)["twice"].tolist() == [2, 6, 8]
