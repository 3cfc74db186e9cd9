from functools import cache
from itertools import combinations, permutations, product
from math import inf

import numpy as np
import pytest

from fissile.errors import UnsupportedError
from fissile.formats.load import load
from fissile.ir.interpret import interpret
from fissile.ir.types import channels_last, same_layout
from fissile.ir.verify import verify
from fissile.ops.builder import Builder
from fissile.ops.elementwise import Fused, Map
from fissile.ops.matmul import MatMul
from fissile.ops.move import Concat, Pad
from fissile.ops.softmax import Softmax
from fissile.ops.views import Reshape, Slice, Transpose
from fissile.ops.visitor import visit
from fissile.ops.window import Sliding
from fissile.passes.fuse import fuse
from fissile.passes.layout.assign import assign_layouts, layout_copies
from fissile.passes.layout.demand import ANY, Demand, Want
from fissile.passes.layout.links import Demanded, layout_of, natural_link
from fissile.passes.simplify import simplify
from fissile.targets.cpu.layouts import demands as cpu
from tests.support.answers import assert_same_outputs
from tests.support.files import VISION, case_names, load_case, model_path
from tests.support.graphs import random_graph
from tests.support.tangles import checked, noise, op_names, products, tangled_graph

LAST = channels_last(4)


def strict(order_of, penalty=inf):
    """The demands of a file format, whose windows take one order and whose products another."""

    def demands(node):
        if isinstance(node.op, MatMul):
            return Demand((Want(), Want()), Want())
        if not isinstance(node.op, Sliding):
            return None
        want = Want(order_of(node.output.rank), penalty=penalty)
        return Demand((want, *[ANY] * (len(node.inputs) - 1)), want)

    return demands


nchw, nhwc = strict(lambda rank: ()), strict(channels_last)


def moved(graph):
    return sum(copy.bytes for copy in layout_copies(graph))


def assert_consistent(graph, demands):
    """Checks the orders by their strides, with none of the pass's own reasoning."""
    for x in (*graph.inputs, *graph.outputs.values()):
        assert x.type.order == tuple(range(x.rank))
    for node in graph.nodes:
        y, demand = node.output.type, demands(node)
        if isinstance(node.op, Reshape | Transpose):
            _, strides = node.op.locate(node.types[0], node.types[0].strides)
            assert all(
                n == 1 or a == b for n, a, b in zip(y.shape, strides, y.strides, strict=True)
            )
        elif demand is not None:
            for x, want in zip((*node.types, y), (*demand.inputs, demand.output), strict=True):
                order = y.order if want is None else want.order or tuple(range(x.rank))
                if want is not None and 0 < want.penalty < np.inf:
                    continue
                if want is not None and want.innermost:
                    assert any(1 in (x.shape[axis], x.strides[axis]) for axis in want.innermost)
                elif want is None or want.penalty:
                    assert same_layout(x.shape, x.order, order)
        elif isinstance(node.op, Map | Concat | Softmax | Pad | Slice) and not node.reason:
            for x in node.types:
                assert same_layout(tuple(map(min, x.shape, y.shape)), x.order, y.order)


def laid_out(graph, demands):
    result = checked(graph, lambda g: assign_layouts(g, demands))
    assert_consistent(result, demands)
    return result


def for_cpu(graph):
    return assign_layouts(fuse(simplify(graph), products), cpu)


def built(body, demands=nhwc, shape=(1, 3, 6, 6)):
    b = Builder()
    return laid_out(b.build(body(b, b.input("x", shape))), demands)


def conv(b, x, channels=6):
    return b.conv(x, noise(channels, x.shape[1], 1, 1))


@pytest.mark.parametrize("demands", [nchw, nhwc, cpu])
def test_random_graphs_get_consistent_orders_and_keep_their_answers(demands):
    for seed in range(150):
        laid_out(tangled_graph(seed), demands)


def test_all_the_passes_together():
    graphs = [tangled_graph(seed) for seed in range(150, 300)]
    for graph in graphs + [random_graph(seed)[0] for seed in range(12)]:
        assert_consistent(checked(graph, for_cpu), cpu)


def test_no_more_bytes_move_than_in_the_model_as_written():
    # In the last five, moving a transpose would make several of it.
    for seed in (*range(200), 1066, 1656, 2032, 2314, 2590):
        graph = tangled_graph(seed)
        written = sum(n.output.type.nbytes for n in graph.nodes if isinstance(n.op, Transpose))
        assert moved(assign_layouts(graph, nchw)) <= written
        assert moved(assign_layouts(simplify(graph), nchw)) <= written


def with_detours(graph, seed):
    """The same graph, with some results transposed and reshaped, passed on, and put back."""
    rng = np.random.default_rng(seed)

    def rule(b, node):
        x = b.copy(node)
        perm = rng.permutation(x.rank).tolist()
        turned = b.transpose(x, perm)
        y = b.reshape(turned, (1, *turned.shape[:-1], 1, -1)) if rng.random() < 0.5 else turned
        y = b.reshape(b.clip(y, -1e30), turned.shape)
        return b.transpose(y, np.argsort(perm).tolist()) if rng.random() < 0.6 else x

    return visit(graph, rule)


@pytest.mark.parametrize("demands", [nhwc, cpu])
def test_transposes_and_reshapes_that_cancel_move_no_bytes(demands):
    for seed in range(25):
        graph, _ = random_graph(seed, size=(8, 8), blocks=2)
        plain = moved(assign_layouts(graph, demands))
        detoured = with_detours(graph, seed)
        assert moved(laid_out(detoured, demands)) <= plain
        assert moved(assign_layouts(simplify(detoured), demands)) <= plain


def fewest_bytes(graph, demands):
    """Tries every order of every tensor, and every set of copies of it."""
    values = [*graph.inputs, *(node.output for node in graph.nodes)]
    every = {x: list(permutations(layout_of(x.shape))) for x in values}
    made = {x: [layout_of(x.shape)] for x in graph.inputs}
    reads = {x: [(Demanded.of(Want(), x.shape), x)] * graph.is_output(x) for x in values}
    for node in graph.nodes:
        y, demand = node.output, demands(node)
        made[y] = list(
            filter(Demanded.of(demand.output if demand else ANY, y.shape).accepts, every[y])
        )
        for at, x in enumerate(node.inputs):
            if x.constant is None:
                want = demand and demand.inputs[at]
                reads[x].append((Demanded.of(want, x.shape) if want else natural_link(node, at), y))

    @cache
    def copies(x, own, results):
        pairs = zip(reads[x], results, strict=True)
        unmet = [(link, result) for (link, _), result in pairs if not link.accepts(own, result)]
        for count in range(len(unmet) + 1):
            for have in combinations(every[x], count):
                if all(any(link.accepts(k, result) for k in have) for link, result in unmet):
                    return count * x.type.nbytes
        return inf

    def total(choice):
        of = dict(zip(values, choice, strict=True))
        return sum(copies(x, of[x], tuple(of[y] for _, y in reads[x])) for x in values)

    return min(map(total, product(*(made[x] for x in values))))


SMALL_MOVES = ("transpose", "transpose", "reshape", "join", "concat", "reduce", "conv", "matmul")


@pytest.mark.parametrize("demands", [nhwc, cpu])
def test_small_graphs_match_brute_force(demands):
    tried = 0
    for seed in range(200):
        shape = ((1, 6, 6, 6), (2, 6, 4), (1, 6, 3, 5))[seed % 3]
        graph = tangled_graph(seed, steps=5, shape=shape, moves=SMALL_MOVES, sides=0.3)
        spreads = [len(layout_of(node.output.shape)) for node in graph.nodes]
        if sum(spreads) <= 14 and max(spreads, default=4) <= 3:
            tried += 1
            # Permuting weights can only do better than the search, which moves data alone.
            result = assign_layouts(graph, demands)
            permutes = op_names(result).count("Transpose") > op_names(graph).count("Transpose")
            least = fewest_bytes(graph, demands)
            assert moved(result) <= least if permutes else moved(result) == least, seed
    assert tried > 60


def test_only_the_odd_input_is_converted_and_only_once():
    def body(b, x):
        side = b.input("side", (1, 6, 6, 6))
        first = conv(b, b.add(side, conv(b, x)))
        return b.reduce("mean", conv(b, b.concat([side, first], 1)), (2, 3))

    assert [copy.tensor for copy in layout_copies(built(body, cpu))] == ["side"]


def test_a_copy_is_made_where_the_tensor_is_smallest():
    def body(b, x):
        small = b.reduce("max", conv(b, x), 3)
        return b.pad(small, [(0, 0), (2, 2), (2, 2), (2, 2)])

    (copy,) = layout_copies(built(body, cpu))
    assert copy.bytes == 6 * 6 * 4
    assert "output" in copy.reason


@pytest.mark.parametrize("batch", [1, 2])
def test_a_flatten_before_a_product_permutes_the_weights(batch):
    def body(b, x):
        flat = b.flatten(conv(b, x))
        return {"a": b.matmul(flat, noise(216, 5)), "b": b.matmul(flat, noise(216, 3))}

    assert not layout_copies(built(body, cpu, (batch, 3, 6, 6)))


def test_the_weights_are_permuted_through_maps_that_are_blind_to_the_order():
    def body(b, x, scale):
        return b.matmul(b.mul(b.relu(b.flatten(conv(b, x))), scale), noise(216, 5))

    assert not layout_copies(built(lambda b, x: body(b, x, 3), cpu))
    assert len(layout_copies(built(lambda b, x: body(b, x, noise(216)), cpu))) == 1


def test_a_tensor_and_its_transposes_share_one_copy():
    def body(b, x):
        turned = b.transpose(y := conv(b, x), (0, 1, 3, 2))
        return {"y": y, "z": b.transpose(b.tanh(turned), (0, 1, 3, 2))}

    assert moved(built(body, cpu)) == 216 * 4


def test_a_reshape_that_needs_the_logical_order_gets_it_first():
    graph = built(lambda b, x: b.reshape(conv(b, x), (1, 54, 4)), cpu)
    assert op_names(graph) == ["Conv", "Map", "Reshape"]
    assert "merges axes" in layout_copies(graph)[0].reason


def test_a_vector_that_is_split_is_row_major():
    graph = built(lambda b, x: conv(b, b.reshape(x, (1, 6, 2, 3)), 2), cpu, (1, 36))
    assert op_names(graph) == ["Reshape", "Map", "Conv"]


def test_a_channel_shuffle_costs_its_own_move():
    def body(b, x):
        y = b.transpose(b.reshape(conv(b, x), (1, 2, 3, 6, 6)), (0, 2, 1, 3, 4))
        return conv(b, b.reshape(y, (1, 6, 6, 6)), 2)

    assert moved(built(body, cpu)) == 216 * 4


def test_constants_take_the_order_of_the_result():
    def body(b, x):
        return conv(b, b.mul(conv(b, x), noise(6, 6, 6)), 2)

    for graph in (built(body, cpu), for_cpu(built(body, nchw))):
        (node,) = (n for n in graph.nodes if isinstance(n.op, Map | Fused))
        assert node.inputs[-1].type.order == node.output.type.order == LAST


def test_the_boundary_can_be_channels_last():
    b = Builder()
    graph = b.build(conv(b, b.relu(b.input("x", (1, 6, 5, 4)))))
    assert len(layout_copies(assign_layouts(graph, nhwc))) == 2
    result = checked(graph, lambda g: assign_layouts(g, nhwc, LAST))
    assert not layout_copies(result)
    assert result.inputs[0].type.order == result.outputs["output"].type.order == LAST


@pytest.mark.parametrize(("penalty", "copies"), [(0.5, 0), (1.5, 2)])
def test_a_kernel_runs_in_another_order_if_that_is_cheaper_than_a_copy(penalty, copies):
    b = Builder()
    graph = b.build(conv(b, b.input("x", (1, 6, 5, 4))))
    assert len(layout_copies(assign_layouts(graph, strict(channels_last, penalty)))) == copies


def test_empty_and_scalar_tensors():
    b = Builder()
    x, number = b.input("x", (2, 0, 3)), b.input("number", ())
    empty = b.relu(b.reshape(b.transpose(x, (2, 0, 1)), (0, 6)))
    outputs = {"empty": empty, "sum": b.add(b.reduce("sum", empty, 0), b.tanh(number)), "x": x}
    assert not layout_copies(checked(b.build(outputs), for_cpu))


@pytest.mark.parametrize("name", [*VISION, "unet", "convnext_tiny", "vit_base", "minilm"])
def test_real_models_copy_only_what_must_move(name):
    source = load(model_path(f"{name}.onnx"))
    shapes = {
        key: tuple(n if isinstance(n, int) else 32 if axis else 1 for axis, n in enumerate(x.shape))
        for key, x in source.inputs.items()
    }
    graph = for_cpu(source.trace(shapes))
    verify(graph)
    assert_consistent(graph, cpu)
    assert not any(isinstance(node.op, Sliding) and products(node) for node in graph.nodes)
    # FastestDet's 80 class scores are channels-first in its output.
    assert len(layout_copies(graph)) == (name == "fastestdet")


@pytest.mark.parametrize("name", case_names(".onnx") + case_names(".tflite"))
def test_the_cases_keep_their_answers(name):
    path, feeds, expected = load_case(name)
    try:
        graph = load(path).trace({key: x.shape for key, x in feeds.items()})
    except UnsupportedError as error:
        pytest.skip(f"the reader refuses it: {error}")
    graph = for_cpu(graph)
    verify(graph)
    assert_consistent(graph, cpu)
    assert_same_outputs(interpret(graph, feeds), expected)


@pytest.mark.parametrize("name", ["mlperf_resnet8_int8", "ultraface_slim_320", "mcunet_vww_int8"])
def test_a_tflite_model_needs_no_copy(name):
    source = load(model_path(f"{name}.tflite"))
    shapes = {key: (1, *x.shape[1:]) for key, x in source.inputs.items()}
    graph = simplify(source.trace(shapes))
    assert not layout_copies(assign_layouts(graph, nhwc))
    assert not layout_copies(for_cpu(graph))
