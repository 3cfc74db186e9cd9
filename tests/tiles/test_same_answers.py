"""Tiles give the whole image's answer."""

import numpy as np
import pytest

import fissile
from fissile.ir.interpret import interpret
from tests.support.answers import assert_same, assert_same_outputs
from tests.support.files import case_names, load_case
from tests.support.graphs import (
    random_graph,
    random_integer_graph,
    random_swept_graph,
    random_volume_graph,
)

dask = pytest.importorskip("dask", reason="needs the extra dask")
da = pytest.importorskip("dask.array", reason="needs the extra dask")


def tiled(source, x, chunks, **options):
    result = fissile.map_tiles(source, da.from_array(x, chunks), **options)
    named = result if isinstance(result, dict) else {"output": result}
    return dask.compute(named, scheduler="synchronous")[0]


def uneven_chunks(rng, shape):
    """Up to four chunks of any sizes on every axis, the channels too."""
    chunks = []
    for extent in shape:
        cuts = rng.choice(np.arange(1, extent), min(extent - 1, rng.integers(1, 4)), replace=False)
        chunks.append(tuple(np.diff([0, *sorted(cuts), extent]).tolist()))
    return tuple(chunks)


def check_random_graph(seed, **options):
    rng = np.random.default_rng(seed)
    graph, feeds = random_graph(seed, size=tuple(rng.integers(24, 50, 2).tolist()))
    x = feeds["image"]
    regular = tuple(int(rng.integers(max(n // 5, 1), n // 2 + 2)) for n in x.shape)
    chunks = uneven_chunks(rng, x.shape) if seed % 2 else regular
    found = tiled(graph, x, chunks, **options)
    assert_same_outputs(found, interpret(graph, feeds))


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_with_statistics_have_no_seams(seed):
    graph, feeds = random_swept_graph(seed)
    chunks = uneven_chunks(np.random.default_rng(seed), feeds["image"].shape)
    found = tiled(graph, feeds["image"], chunks, devices=["reference"])
    assert_same_outputs(found, interpret(graph, feeds))


@pytest.mark.parametrize("seed", range(3))
def test_random_volumes_have_no_seams(seed):
    graph, feeds = random_volume_graph(seed)
    found = tiled(graph, feeds["volume"], (1, 8, 4, 5, 6), devices=["reference"])
    assert_same_outputs(found, interpret(graph, feeds))


@pytest.mark.parametrize("seed", range(1, 13))
def test_random_graphs_have_no_seams(seed):
    check_random_graph(seed, devices=["reference"])


def test_a_random_graph_has_no_seams_in_generated_code():
    check_random_graph(101)


@pytest.mark.parametrize("seed", range(2))
def test_integer_graphs_keep_every_bit(seed):
    graph, feeds = random_integer_graph(seed, batch=2)
    found = tiled(graph, feeds["image"], (1, 2, 4, 7), devices=["reference"])
    assert_same_outputs(found, interpret(graph, feeds))


@pytest.mark.parametrize("name", case_names(".onnx", "cut_") + case_names(".tflite", "tflite_int8"))
def test_hard_cases(name):
    model, inputs, expected = load_case(name)
    (x,) = inputs.values()
    chunks = tuple(n // 3 + 1 for n in x.shape)
    found = tiled(model, x, chunks, devices=["reference"])
    if len(found) > 1:
        assert_same_outputs(found, expected)
    else:
        assert_same(*found.values(), *expected.values())
