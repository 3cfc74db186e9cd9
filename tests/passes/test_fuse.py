import pytest

from fissile.ops.builder import Builder
from fissile.ops.elementwise import Fused, Map
from fissile.ops.expression import Fn, call
from fissile.passes.fuse import LARGEST_EXPRESSION, MOST_FUSED_INPUTS, fuse
from tests.support.graphs import random_graph, random_integer_graph
from tests.support.tangles import checked, noise, op_names, products, tangled_graph


def fused(body, takes_epilogue=products):
    b = Builder()
    graph = b.build(body(b, b.input("x", (1, 6, 8, 10))))
    return checked(graph, lambda g: fuse(g, takes_epilogue))


def conv(b, x, kernel=3):
    return b.conv(x, noise(6, 6, kernel, kernel) / 6, noise(6), padding="same")


def costly_work(graph):
    """How many times a transcendental function is computed in a run."""
    total = 0
    for node in graph.nodes:
        op = node.op.epilogue if isinstance(node.op, Fused) else node.op
        if isinstance(op, Map):
            calls = sum(x.fn in (Fn.TANH, Fn.SIGMOID) for x in op.body.walk())
            total += calls * node.output.type.size
    return total


@pytest.mark.parametrize("takes_epilogue", [products, lambda node: True])
def test_random_graphs_keep_their_answers_and_do_no_more_work(takes_epilogue):
    graphs = [tangled_graph(seed) for seed in range(150)]
    graphs += [make(seed)[0] for seed in range(8) for make in (random_graph, random_integer_graph)]
    for graph in graphs:
        result = checked(graph, lambda g: fuse(g, takes_epilogue))
        assert result.macs <= graph.macs
        assert costly_work(result) <= costly_work(graph)


@pytest.mark.parametrize(
    "activation",
    [
        lambda b, x: b.mul(x, b.sigmoid(x)),
        lambda b, x: b.div(b.mul(x, b.clip(b.add(x, 3), 0, 6)), 6),
        lambda b, x: b.mul(b.mul(x, 0.5), b.add(b.map(lambda v: call(Fn.ERF, v), x), 1)),
    ],
)
def test_a_diamond_is_one_map_or_one_epilogue(activation):
    assert op_names(fused(activation)) == ["Map"]
    assert op_names(fused(lambda b, x: activation(b, conv(b, x)))) == ["Conv+Map"]
    unwilling = fused(lambda b, x: activation(b, conv(b, x)), lambda node: False)
    assert op_names(unwilling) == ["Conv", "Map"]


def test_a_residual_goes_to_the_last_producer_and_the_other_keeps_its_bias():
    def body(b, x):
        early = b.tanh(conv(b, x, 1))
        return b.relu(b.add(conv(b, x), early))

    first, second = fused(body).nodes
    assert repr(first.op.epilogue.body) == "tanh(add(x0, x1))"
    assert second.inputs[-1] is first.output


def test_a_result_with_other_readers_ends_the_epilogue():
    def body(b, x):
        y = b.relu(conv(b, x))
        return b.mul(y, b.sigmoid(b.reduce("mean", y, (2, 3))))

    assert op_names(fused(body)) == ["Conv+Map", "Reduce", "Map", "Map"]
    assert op_names(fused(lambda b, x: {"y": (y := conv(b, x)), "z": b.relu(y)})) == [
        *("Conv+Map", "Map")
    ]


def test_an_epilogue_never_broadcasts_its_core():
    graph = fused(lambda b, x: b.mul(x, conv(b, b.reduce("mean", x, (2, 3)), 1)))
    assert op_names(graph) == ["Reduce", "Conv+Map", "Map"]


def test_maps_cross_views_to_reach_their_producer():
    def head(b, x):
        rows = b.reshape(b.transpose(conv(b, x), (0, 2, 3, 1)), (1, 80, 6))
        return b.mul(rows, b.sigmoid(b.add(rows, noise(1, 6))))

    def linear(b, x):
        rows = b.matmul(b.reshape(x, (48, 10)), noise(10, 10))
        return b.add(b.add(b.reshape(rows, x.shape), noise(10)), x)

    assert op_names(fused(head)) == ["Conv+Map", "Transpose", "Reshape"]
    assert op_names(fused(linear)) == ["Reshape", "MatMul+Map", "Reshape"]


def test_nothing_fuses_across_devices():
    def body(b, x):
        with b.named("near", device="cpu"):
            y = conv(b, x)
        with b.named("far", device="opencl"):
            return b.relu(b.tanh(y))

    found = [(node.op.name, node.device) for node in fused(body).nodes]
    assert found == [("Conv+Map", "cpu"), ("Map", "opencl")]


def test_expressions_and_operands_are_capped():
    def diamonds(b, x):
        for _ in range(40):
            x = b.add(x, b.tanh(x))
        return x

    def sums(b, x):
        for size in range(1, 30):
            x = b.add(x, noise(size, 10)[-1])
        return x

    for body in (diamonds, sums):
        nodes = fused(body).nodes
        assert 1 < len(nodes) < 12
        assert all(n.op.body.size <= LARGEST_EXPRESSION for n in nodes)
        assert all(len(n.inputs) <= MOST_FUSED_INPUTS for n in nodes)
