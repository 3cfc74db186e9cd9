"""A graph cut any way equals the uncut graph, in fissile and, once written, in ONNX Runtime."""

import numpy as np
import pytest

from fissile.errors import InputError
from fissile.formats.load import load, resolve_shapes
from fissile.formats.onnx.write import expressible
from fissile.ir.interpret import interpret
from fissile.ir.verify import verify
from fissile.passes.simplify import simplify
from fissile.passes.split import Split, parse_splits, split
from tests.support.answers import assert_same_outputs
from tests.support.files import case_names, load_case, model_path
from tests.support.graphs import feeds_for, random_graph, random_integer_graph
from tests.support.written import run_written

AXES = ("n", "h", "w", "cin", "cout")


def cuts_of(graph, rng):
    """Every axis in a random ratio, then one-row pieces, then several axes at once."""
    for axis in AXES:
        pieces = 2 if axis == "n" else rng.integers(2, 4)
        yield [Split(axis, rng.integers(1, 6, pieces))]
    yield [Split("h", [1] * min(graph.nodes[1].output.shape[2], 9))]
    yield [Split(axis, (1, 1)) for axis in rng.permutation(AXES[1:])[:2]]


def assert_cuts_agree(graph, feeds, seed):
    expected, rng = interpret(graph, feeds), np.random.default_rng(seed)
    for splits in cuts_of(graph, rng):
        cut = split(graph, splits, lanes=4, expressible=expressible if seed % 2 else None)
        verify(cut)
        assert {record.axis for record in cut.cuts} == {request.axis for request in splits}
        assert cut.macs == graph.macs + sum(record.added_macs for record in cut.cuts)
        assert_same_outputs(interpret(cut, feeds), expected)
        assert_same_outputs(run_written(cut, feeds), expected)


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs(seed):
    assert_cuts_agree(*random_graph(seed, batch=2 + seed % 2), seed)


@pytest.mark.parametrize("seed", range(6))
def test_integer_graphs_keep_every_bit(seed):
    assert_cuts_agree(*random_integer_graph(seed, batch=2), seed)


@pytest.mark.parametrize("name", case_names(".onnx", "cut_"))
def test_the_hard_cases(name):
    path, feeds, expected = load_case(name)
    graph = simplify(load(path).trace({key: x.shape for key, x in feeds.items()}))
    for text in ("h:1,1", "h:3,1,2", "w:1,4", "w:1,1,1,1,1", "cin:1,1", "cout:2,1,1"):
        cut = split(graph, parse_splits(text), expressible=expressible)
        assert_same_outputs(interpret(cut, feeds), expected)
        assert_same_outputs(run_written(cut, feeds), expected)
    if all(len(x) == 1 for x in feeds.values()):
        with pytest.raises(InputError, match="N has size 1"):
            split(graph, parse_splits("n:1,1"))


@pytest.mark.parametrize("name", ["fastestdet", "ultraface_rfb_320"])
def test_real_models_are_cut_through_and_through(name):
    source = load(model_path(f"{name}.onnx"))
    graph = simplify(source.trace(resolve_shapes(source, None)))
    feeds = feeds_for(graph)
    expected = run_written(graph, feeds)
    for text in ("h:3,1", "w:1,1", "cin:1,1", "cout:1,1"):
        cut = split(graph, parse_splits(text), expressible=expressible)
        assert sum(node.macs for node in cut.nodes if node.reason) < 0.05 * graph.macs
        assert cut.macs < 1.15 * graph.macs
        assert_same_outputs(run_written(cut, feeds), expected)
