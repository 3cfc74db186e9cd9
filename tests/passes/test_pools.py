import numpy as np
import pytest

import fissile
from fissile.ir.interpret import interpret
from fissile.ops.builder import Builder
from fissile.ops.pool import MaxPool
from fissile.passes.pools import separate_pools
from tests.support.graphs import feeds_for
from tests.support.running import run_poisoned


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(
    ("op", "pools"),
    [
        (MaxPool((1, 1), (1, 1), ((6, 6), (6, 6)), (13, 13)), 2),
        (MaxPool((2, 3), (1, 2), ((0, 3), (5, 1)), (7, 6)), 2),
        (MaxPool((2, 2), (1, 1), ((1, 1), (1, 1)), (3, 3)), 1),
        (MaxPool((8, 8), (1, 1), ((0, 0), (0, 0)), (8, 8)), 1),
    ],
)
def test_a_pool_is_taken_by_axes_where_its_windows_overlap_much(op, pools, dtype):
    b = Builder()
    graph = b.build(b.apply(op, b.input("x", (2, 9, 17, 23), dtype)))
    assert len(separate_pools(graph).nodes) == pools
    feeds = feeds_for(graph)
    found = run_poisoned(fissile.compile(graph, threads=2), feeds)
    np.testing.assert_equal(found, interpret(graph, feeds))
