"""What the cut graph looks like, and what the report says of it."""

from collections import Counter

import numpy as np
import pytest

from fissile.errors import InputError
from fissile.formats.onnx.write import expressible
from fissile.ir.graph import Cut
from fissile.ir.interpret import interpret
from fissile.ops.builder import Builder
from fissile.passes.split import Split, parse_splits, split
from tests.support.answers import assert_same_outputs
from tests.support.graphs import feeds_for
from tests.support.written import op_types

RNG = np.random.default_rng(0)


def layer(b, name, x, channels, kernel=3, groups=1, **geometry):
    weights = RNG.normal(size=(channels, x.shape[1] // groups, kernel, kernel)) / 8
    with b.named(name):
        bias = RNG.normal(size=channels)
        return b.relu(b.conv(x, weights, bias, groups=groups, padding=kernel // 2, **geometry))


def chain(shape, *layers):
    b = Builder()
    x = b.input("x", shape)
    for i, options in enumerate(layers):
        x = layer(b, f"conv{i}", x, **{"channels": shape[1], **options})
    return b.build(x)


def cut(graph, request, **options):
    result, feeds = split(graph, parse_splits(request), **options), feeds_for(graph)
    assert_same_outputs(interpret(result, feeds), interpret(graph, feeds))
    return result


def nodes(graph, op_name):
    return [node for node in graph.nodes if node.op.name == op_name]


def test_one_overlapping_split_feeds_a_run_and_one_concat_ends_it():
    result = cut(chain((1, 4, 32, 8), {}, {}, {}), "h:3@cpu,1@opencl")
    row = 8 * 4 * 4 * 9
    names = ("conv0", "conv1", "conv2")
    assert result.cuts == (Cut("h", (24, 8), (0, 3), (3, 0), ("cpu", "opencl"), names, 6 * row),)
    assert [len(nodes(result, name)) for name in ("Slice", "Conv", "Concat")] == [2, 6, 1]
    pieces = [(node.device, node.names, node.op.pads[0]) for node in nodes(result, "Conv")]
    assert pieces == [
        *(("cpu", (name,), (1, 0)) for name in names),
        *(("opencl", (name,), (0, 1)) for name in names),
    ]


def test_the_halo_is_traced_through_strides_and_dilations():
    graph = chain((1, 2, 8, 50), {"stride": 2}, {"kernel": 5}, {"kernel": 1, "stride": 2})
    (record,) = cut(graph, "w:1,1").cuts
    # Outputs 0..6 read 0..14 of the second layer's input, so 0..29 of the image; 7.. read 23..
    assert (record.sizes, record.overlap_before, record.overlap_after) == ((28, 22), (0, 5), (2, 0))


def test_dear_layers_exchange_only_their_halos():
    graph = chain((1, 128, 8, 8), {}, {}, {})
    result = cut(graph, "h:1,1")
    assert result.macs == graph.macs
    assert [record.nodes for record in result.cuts] == [("conv0",), ("conv1",), ("conv2",)]
    joins = [[x.shape[2] for x in node.inputs] for node in nodes(result, "Concat")]
    assert joins == [[4, 1], [1, 4], [4, 1], [1, 4], [4, 4]]


def test_h_is_found_behind_transposes():
    b = Builder()
    x = b.tanh(b.input("x", (1, 20, 12, 3)))
    graph = b.build(b.transpose(layer(b, "conv", b.transpose(x, (0, 3, 1, 2)), 4), (0, 2, 3, 1)))
    result = cut(graph, "h:1,1")
    assert [record.sizes for record in result.cuts] == [(10, 10)]
    assert [node.op.axis for node in nodes(result, "Concat")] == [1]


def test_a_global_mean_is_summed_from_the_pieces_without_their_overlap():
    b = Builder()
    x = layer(b, "conv", b.input("x", (1, 3, 16, 8)), 4)
    gated = b.mul(x, b.reduce("mean", x, (2, 3)))
    result = cut(b.build(layer(b, "last", gated, 4)), "h:3,1")
    assert [node.inputs[0].shape[2] for node in nodes(result, "Reduce")] == [12, 4]


def test_c_out_carries_on_through_depthwise_and_elementwise_nodes():
    graph = chain((1, 8, 6, 6), {"channels": 64, "kernel": 1}, {"channels": 64, "groups": 64})
    result = cut(graph, "cout:2,1,1")
    assert [(r.sizes, r.nodes) for r in result.cuts] == [((32, 16, 16), ("conv0", "conv1"))]
    assert Counter(op_types(result)) == {"Conv": 6, "Relu": 6, "Concat": 1}


@pytest.mark.parametrize(
    ("channels", "request_", "sizes"),
    [
        (100, "1,1", (48, 52)),
        (32, "3,1", (24, 8)),
        (3, "9,1,1", (1, 1, 1)),
        (160, "1,2", (48, 112)),
    ],
)
def test_channel_pieces_fill_vectors_where_the_ratio_allows(channels, request_, sizes):
    graph = chain((1, 2, 2, 2), {"channels": channels})
    assert cut(graph, f"cout:{request_}").cuts[0].sizes == sizes


def test_c_in_adds_the_bias_and_activates_once():
    result = cut(chain((1, 32, 5, 5), {}), "cin:1,1")
    assert result.cuts[0].sizes == (16, 16)
    assert Counter(op_types(result)) == {"Slice": 2, "Conv": 2, "Add": 2, "Relu": 1}


@pytest.mark.parametrize("axis", ["cin", "cout"])
def test_grouped_convolutions_and_products_are_cut(axis):
    b = Builder()
    x = b.flatten(layer(b, "grouped", b.input("x", (1, 12, 2, 2)), 8, groups=4))
    result = cut(b.build(b.matmul(x, RNG.normal(size=(32, 6)))), f"{axis}:3,1")
    assert [node.op.groups for node in nodes(result, "Conv")] == [3, 1]
    assert len(nodes(result, "MatMul")) == 2


@pytest.mark.parametrize(("axis", "sizes"), [("cin", (4, 2, 2)), ("cout", (6, 3, 3))])
def test_more_pieces_than_groups_cut_each_group(axis, sizes):
    result = cut(chain((1, 16, 4, 4), {"channels": 24, "groups": 2}), f"{axis}:2,1,1", lanes=1)
    assert [record.sizes for record in result.cuts] == [sizes, sizes]


def test_only_the_named_nodes_are_cut():
    graph = chain((1, 4, 12, 8), {}, {}, {})
    result = cut(graph, Split("h", (1, 1), nodes=["conv[12]"]))
    assert [record.nodes for record in result.cuts] == [("conv1", "conv2")]
    assert [node.name for node in nodes(result, "Conv")].count("conv0") == 1
    with pytest.raises(InputError, match="'dense', which matches no node"):
        cut(graph, Split("h", (1, 1), nodes=["conv0", "dense"]))


def test_a_node_that_stays_whole_says_why():
    b = Builder()
    x = b.softmax(layer(b, "conv", b.input("x", (1, 3, 8, 8)), 4), axis=2)
    (softmax,) = nodes(cut(b.build(x), "h:1,1"), "Softmax")
    assert softmax.reason == "not split on H: it needs all of H at once"


def test_cutting_nothing_is_an_error_that_says_why():
    with pytest.raises(InputError, match="'conv0': N has size 1, too small for 2 pieces"):
        cut(chain((1, 4, 8, 8), {}), "n:1,1")


@pytest.mark.parametrize(("corners", "pieces"), [(True, 1), (False, 2)])
def test_a_piece_that_onnx_cannot_express_stays_whole(corners, pieces):
    b = Builder()
    x = layer(b, "conv", b.input("x", (1, 3, 9, 8)), 4)
    graph = b.build(b.resize(x, (18, 16), mode="linear", align_corners=corners))
    assert len(nodes(cut(graph, "h:1,1"), "Resize")) == 2
    result = cut(graph, "h:1,1", expressible=expressible)
    assert op_types(result).count("Resize") == pieces
    assert ("align_corners" in nodes(result, "Resize")[0].reason) == corners
