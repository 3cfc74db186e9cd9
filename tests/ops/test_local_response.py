import numpy as np
import pytest

import fissile
from fissile.ops.local_response import local_response
from tests.support.answers import assert_same


@pytest.mark.parametrize("reach", [(0, 0), (2, 2), (1, 2), (9, 10), (500, 500)])
@pytest.mark.parametrize("axis", [1, 3])
def test_narrow_and_wide_windows(axis, reach):
    x = np.random.default_rng(0).normal(size=(2, 21, 3, 19)).astype(np.float32)
    b = fissile.Builder()
    graph = b.build(local_response(b, b.input("x", x.shape), axis, reach, 2.0, 0.3, 0.75))
    squares = np.moveaxis(x * x, axis, 0)
    sums = [squares[max(i - reach[0], 0) : i + reach[1] + 1].sum(0) for i in range(len(squares))]
    expected = x / (2 + 0.3 * np.stack(sums, axis)) ** 0.75
    assert_same(fissile.compile(graph, threads=1).run({"x": x})["output"], expected)
