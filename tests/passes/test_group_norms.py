import pytest

import fissile
from fissile.ir.interpret import interpret
from fissile.ops.builder import Builder
from fissile.ops.normalize import Normalize
from fissile.passes.group_norms import unflatten_group_norms
from tests.support.answers import assert_same_outputs
from tests.support.graphs import feeds_for
from tests.support.running import run_poisoned
from tests.support.tangles import checked, noise


def flat_norm(b, x, groups):
    flat = b.reshape(x, (x.shape[0], groups, -1))
    return b.reshape(b.apply(Normalize((2,), 1e-5), flat), x.shape)


@pytest.mark.parametrize("groups", [1, 2, 4, 5, 10, 20, 40])
def test_a_group_norm_between_convolutions_needs_no_transpose(groups):
    b = Builder()
    x = b.conv(b.input("x", (2, 3, 9, 11)), noise(40, 3, 3, 3), 50 * noise(40))
    y = b.add(b.mul(flat_norm(b, x, groups), noise(40, 1, 1)), noise(40, 1, 1))
    graph = b.build(b.conv(b.relu(y), noise(2, 40, 3, 3)))
    model, feeds = fissile.compile(graph, threads=2), feeds_for(graph)
    assert not model.report.transposes
    assert_same_outputs(run_poisoned(model, feeds), interpret(graph, feeds))


@pytest.mark.parametrize("groups", [2, 4, 6, 8, 24])
def test_groups_that_cut_through_a_channel_keep_their_answers(groups):
    b = Builder()
    checked(b.build(flat_norm(b, b.input("x", (2, 6, 4, 5)), groups)), unflatten_group_norms)
