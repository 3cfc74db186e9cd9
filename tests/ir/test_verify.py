from dataclasses import replace

import pytest

from fissile.errors import ModelError
from fissile.ir.types import TensorType
from fissile.ir.verify import verify
from fissile.ops.builder import Builder


@pytest.fixture
def graph():
    b = Builder()
    graph = b.build(b.tanh(b.relu(b.input("x", (2, 3)))))
    verify(graph)
    return graph


@pytest.mark.parametrize(
    ("order", "cause"),
    [((1, 0), "nothing before it makes"), ((0,), "output 'output'"), ((0, 0, 1), "one producer")],
)
def test_nodes_out_of_order_missing_or_repeated(graph, order, cause):
    with pytest.raises(ModelError, match=cause):
        verify(replace(graph, nodes=tuple(graph.nodes[i] for i in order)))


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [(TensorType((3, 2)), "but is typed"), (TensorType((2, 3), order=(0, 0)), "has the order")],
)
def test_wrong_types(graph, wrong, cause):
    graph.outputs["output"].type = wrong
    with pytest.raises(ModelError, match=cause):
        verify(graph)
