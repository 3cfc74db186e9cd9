"""A model that was changed at random gives the reference's answers, or an error of ours."""

import numpy as np
import pytest
from onnx.helper import make_node

import fissile
from fissile.ir.interpret import interpret
from tests.support.answers import assert_same_outputs
from tests.support.mutants import feeds_of, mutant, written
from tests.support.onnx_files import make_model, one_node

NETWORKS, READ, COMPILED = 5, 60, 3


def is_comparable(graph):
    """The reference multiplies an infinite weight by padding, which kernels skip."""
    tensors = [x for node in graph.nodes for x in (*node.inputs, node.output)]
    return all(x.type.size < 10**5 for x in tensors) and all(
        np.isfinite(x.array).all() for x in tensors if x.constant is not None
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(NETWORKS))
def test_a_mutant_is_right_or_refused(seed):
    rng, graphs = np.random.default_rng(seed), []
    for _ in range(READ):
        try:
            graphs.append(fissile.read(mutant(written(seed), rng)))
        except fissile.Error:
            continue
    assert COMPILED <= len(graphs) < READ
    for graph in [*filter(is_comparable, graphs)][:COMPILED]:
        feeds = feeds_of(graph, rng)
        assert_same_outputs(fissile.compile(graph, threads=1).run(feeds), interpret(graph, feeds))


@pytest.mark.parametrize("attribute", [{"epsilon": [0.1, 0.2]}, {"epsilon": "1"}, {"axis": 0.5}])
def test_an_attribute_of_the_wrong_type_is_refused(attribute):
    model, _ = one_node("LayerNormalization", np.ones((2, 4), "f"), np.ones(4, "f"), **attribute)
    with pytest.raises(fissile.ModelError, match="has the wrong type"):
        fissile.compile(model)


def test_an_output_that_turns_out_to_be_a_sequence_is_refused():
    model = make_model([make_node("SequenceConstruct", ["x"], ["y"])], {"x": np.ones(2)})
    with pytest.raises(fissile.UnsupportedError, match="'y' is no tensor"):
        fissile.compile(model)
