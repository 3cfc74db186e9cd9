"""Views and concats cost no step where strides can express them, and one copy where not."""

import numpy as np

import fissile
from fissile.ir.interpret import interpret
from tests.support.answers import assert_same_outputs
from tests.support.graphs import feeds_for
from tests.support.running import run_poisoned


def kernels(graph):
    model, feeds = fissile.compile(graph, threads=2), feeds_for(graph)
    assert_same_outputs(run_poisoned(model, feeds), interpret(graph, feeds))
    return [step.kernel.split()[0] for step in model.report.steps]


def pointwise(b, x, channels, seed):
    return b.conv(x, np.random.default_rng(seed).normal(size=(channels, x.shape[1], 1, 1)))


def test_concat_and_split_move_nothing():
    b = fissile.Builder()
    x = b.input("x", (1, 3, 9, 7))
    joined = b.concat([b.relu(pointwise(b, x, 20, 0)), b.relu(pointwise(b, x, 12, 1))], 1)
    first, second = b.split(joined, [8, 24], 1)
    graph = b.build({"a": pointwise(b, first, 2, 2), "b": pointwise(b, second, 2, 3)})
    assert kernels(graph) == ["pointwise"] * 4


def test_detection_heads_write_straight_into_the_output():
    b = fissile.Builder()
    x = b.input("x", (1, 3, 6, 5))
    heads = [b.transpose(pointwise(b, x, 12, seed), (0, 2, 3, 1)) for seed in (0, 1)]
    graph = b.build(b.concat([b.reshape(head, (1, -1, 4)) for head in heads], 1))
    assert kernels(graph) == ["pointwise"] * 2


def test_repeats_are_written_straight_into_the_output():
    b = fissile.Builder()
    y = b.tanh(b.input("x", (3, 1, 5)))
    tiled, again = (b.reshape(b.expand(y, (3, n, 5)), (3, 5 * n)) for n in (2, 4))
    graph = b.build({"tiled": tiled, "joined": b.concat([again, np.ones((1, 20))], 0)})
    assert kernels(graph).count("copy") == 3


def test_a_tensor_that_is_wanted_in_several_places_is_copied():
    b = fissile.Builder()
    x = b.input("x", (2, 5))
    y = b.tanh(x)
    outputs = {"y": y, "again": y, "x": x, "twice": b.concat([y, np.ones((1, 5)), y], 0)}
    assert len(kernels(b.build(outputs | {"constant": b.constant([1.0, 2.0])}))) == 7


def test_empty_tensors_need_no_step():
    b = fissile.Builder()
    assert kernels(b.build(b.relu(b.input("x", (3, 0, 2))))) == []
