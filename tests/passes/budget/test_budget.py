"""`rewrite(memory=...)`, held to the live tensors of the file that it leads to."""

import numpy as np
import pytest

import fissile
from fissile.ir.interpret import interpret
from fissile.ir.verify import verify
from fissile.ops.builder import Builder
from tests.support.answers import assert_same_outputs
from tests.support.files import model_path
from tests.support.graphs import feeds_for, random_graph
from tests.support.tangles import noise
from tests.support.tflite_files import random_feeds, run_litert
from tests.support.tflite_written import as_tflite, live_peak, run_as_tflite
from tests.support.written import run_written


def hourglass():
    b = Builder()
    y = b.relu(b.conv(b.input("x", (1, 2, 32, 32)), noise(24, 2, 3, 3), padding=1))
    y = b.conv(y, noise(24, 1, 3, 3), stride=2, padding=1, groups=24)
    return b.build(b.conv(y, noise(2, 24, 1, 1)))


def test_mobilenet_fits_500_kib_and_keeps_every_bit(tmp_path):
    data = model_path("mobilenet_v2_224_int8.tflite").read_bytes()
    original, feeds = fissile.read(data), random_feeds(data)
    graph = fissile.rewrite(original, memory="500KiB")
    fissile.write(graph, tmp_path / "small.tflite")
    small = (tmp_path / "small.tflite").read_bytes()
    assert live_peak(small, keep_inputs=True) <= 500 * 1024 < live_peak(data)
    assert_same_outputs(*run_litert(small, feeds), *run_litert(data, feeds))
    assert graph.macs == original.macs + sum(cut.added_macs for cut in graph.cuts)
    assert graph.macs < 1.1 * original.macs


def test_a_budget_that_is_too_small_names_one_that_works():
    graph = hourglass()
    with pytest.raises(fissile.BudgetError, match="does not fit in 1 KiB") as refusal:
        fissile.rewrite(graph, memory="1KiB")
    least = refusal.value.minimum
    assert least < live_peak(as_tflite(graph)) / 5
    assert live_peak(as_tflite(fissile.rewrite(graph, memory=least))) <= least
    assert live_peak(as_tflite(fissile.rewrite(graph, memory="min"))) == least


@pytest.mark.parametrize("budget", [40_000, 70_000, 120_000])
@pytest.mark.parametrize("options", [{}, {"io_layout": "nhwc", "split": "cout:1,1"}])
def test_every_budget_is_kept(budget, options):
    graph = fissile.rewrite(hourglass(), memory=budget, **options)
    assert live_peak(as_tflite(graph)) <= budget
    feeds = feeds_for(graph)
    expected = interpret(fissile.rewrite(hourglass(), **options), feeds)
    assert_same_outputs(run_as_tflite(graph, feeds), expected)
    assert_same_outputs(run_written(graph, feeds), expected)


def test_a_model_that_fits_is_not_cut():
    assert not fissile.rewrite(hourglass(), memory="1MB").cuts


def test_branches_are_reordered_before_anything_is_cut():
    b = Builder()
    x = b.input("x", (1, 8))
    wide = [b.matmul(x, noise(8, 1000) + i) for i in range(4)]
    graph = b.build(b.concat([b.matmul(y, noise(1000, 2)) for y in wide], 1))
    small = fissile.rewrite(graph, memory=5000)
    assert live_peak(as_tflite(small)) <= 5000 < live_peak(as_tflite(graph))
    assert not small.cuts


def test_random_graphs_keep_their_answers_at_their_least():
    ratios = []
    for seed in range(6):
        graph, feeds = random_graph(seed, size=(24, 20), blocks=2)
        small = fissile.rewrite(graph, memory="min")
        verify(small)
        assert_same_outputs(run_as_tflite(small, feeds), interpret(graph, feeds))
        ratios.append(live_peak(as_tflite(small)) / live_peak(as_tflite(graph)))
    assert max(ratios) <= 1
    assert np.median(ratios) < 0.8
