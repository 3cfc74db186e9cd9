import pytest

import fissile
from fissile.ir.interpret import interpret
from fissile.ops.builder import Builder
from fissile.ops.conv import Conv
from fissile.passes.gates import gate_weights
from tests.support.answers import assert_same_outputs
from tests.support.graphs import feeds_for
from tests.support.running import assert_all_compiled, run_poisoned
from tests.support.tangles import checked, noise


def excited(batch=1, side=12, kernel=1, gate=(20, 1, 1), swapped=False, also_output=False):
    b = Builder()
    x = b.conv(b.input("x", (batch, 5, side, side)), noise(20, 5, 3, 3), padding="same")
    scale = b.sigmoid(b.input("gate", (batch, *gate)))
    scaled = b.mul(scale, x) if swapped else b.mul(x, scale)
    y = b.conv(scaled, noise(24, 20, kernel, kernel), noise(24))
    return b.build({"y": y, "scaled": scaled} if also_output else {"y": y})


def moves(graph):
    *_, last = (n for n in checked(graph, gate_weights).nodes if isinstance(n.op, Conv))
    return last.inputs[1].constant is None


@pytest.mark.parametrize("swapped", [False, True])
def test_a_gate_goes_into_the_weights(swapped):
    assert moves(excited(swapped=swapped))


@pytest.mark.parametrize(
    "change",
    [{"batch": 2}, {"side": 6}, {"kernel": 3}, {"gate": (1, 12, 12)}, {"also_output": True}],
    ids=str,
)
def test_a_gate_stays_where_moving_it_would_be_wrong_or_slower(change):
    assert not moves(excited(**change))


@pytest.mark.parametrize("threads", [1, 3])
def test_gated_weights_are_computed_anew_in_each_run(threads):
    graph = excited(side=40)
    model = fissile.compile(graph, threads=threads)
    assert_all_compiled(model)
    for seed in range(2):
        feeds = feeds_for(graph, seed)
        assert_same_outputs(run_poisoned(model, feeds), interpret(graph, feeds))
