"""Whatever the planner chooses, the answer is that of the whole graph."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import fissile
from fissile.ir.interpret import interpret
from fissile.ops.blocks import BlockReduce
from fissile.ops.elementwise import core_of
from fissile.ops.reduce import Reduction
from fissile.plan.groups.config import USUAL_STAGES
from fissile.plan.groups.fusion import Fusion
from fissile.plan.planner import Planner
from fissile.plan.timeline.join import Join
from fissile.targets.offer import BATCH, COLUMNS
from tests.support.answers import assert_same_outputs
from tests.support.files import IS_EXHAUSTIVE
from tests.support.graphs import (
    feeds_for,
    random_graph,
    random_integer_graph,
    random_long_graph,
    random_swept_graph,
    random_volume_graph,
)
from tests.support.running import program_of, run_poisoned


def chain(height, width, channels=16, layers=4, batch=1, pooled=False):
    rng, b = np.random.default_rng(0), fissile.Builder()
    x = b.input("x", (batch, 3, height, width))
    for _ in range(layers):
        x = b.relu(b.conv(x, rng.normal(size=(channels, x.shape[1], 3, 3)) / 8, padding=1))
    x = b.reduce("mean", x, (2, 3)) if pooled else b.conv(x, rng.normal(size=(3, channels, 1, 1)))
    return b.build(x)


def assert_right(graph, **options):
    feeds, model = feeds_for(graph), fissile.compile(graph, **options)
    assert_same_outputs(run_poisoned(model, feeds), interpret(graph, feeds))
    return model


@pytest.mark.parametrize("seed", range(12 if IS_EXHAUSTIVE else 6))
def test_least_memory_keeps_the_answer(seed):
    graph, _ = random_graph(seed)
    least = assert_right(graph, memory="min", threads=1 + seed % 3)
    usual = fissile.compile(graph, threads=1 + seed % 3)
    assert least.report.arena_bytes <= usual.report.arena_bytes


def randomise_costs(seed, monkeypatch, per_group=0):
    """Random costs reach the bands, strips and thread counts that the real ones seldom choose.

    A cost `per_group` favours long groups.
    """
    rng, real = np.random.default_rng(seed), Fusion.groups_ending_at

    def at_random(*arguments):
        for candidates in real(*arguments):
            possible = np.isfinite(candidates.cycles)
            cycles = per_group + rng.random(len(possible))
            yield replace(candidates, cycles=np.where(possible, cycles, np.inf))

    monkeypatch.setattr(Fusion, "groups_ending_at", at_random)


@pytest.mark.parametrize("seed", range(100, 124 if IS_EXHAUSTIVE else 114))
def test_any_grouping_keeps_the_answer(seed, monkeypatch):
    randomise_costs(seed, monkeypatch)
    graph, _ = random_integer_graph(seed) if seed % 6 == 0 else random_graph(seed)
    assert_right(graph, memory="1GiB", threads=1 + seed % 3)


@pytest.mark.parametrize("seed", range(6))
def test_a_running_sum_is_exact_however_it_is_cut(seed, monkeypatch):
    randomise_costs(seed, monkeypatch)
    graph, _ = random_integer_graph(seed, batch=1 + seed % 2, is_classifier=True)
    model = assert_right(graph, memory="1GiB", threads=1 + seed % 3)
    assert any(stage.offer.name == "running sum" for stage in program_of(model).stages)


def test_a_pool_of_integers_needs_no_whole_row():
    b, rng = fissile.Builder(), np.random.default_rng(0)
    weights = rng.integers(-9, 9, (32, 3, 3, 3), "int8")
    x = b.cast(b.conv(b.input("x", (1, 3, 40, 500), "int8"), weights, padding=1), "int8")
    model = assert_right(b.build(b.average_pool(x, (40, 500))), memory="min", threads=1)
    assert model.report.arena_bytes <= 512


GENERATORS = {
    "image": random_swept_graph,
    "chain": random_long_graph,
    "volume": partial(random_volume_graph, statistics=True),
}


def mechanisms_in(program):
    """Those that the plan really uses."""
    fused = [group.stages for group in program.groups if len(group.stages) > 1]
    ops = [core_of(stage.node.op) for stages in fused for stage in stages]
    found = {
        "norm": any(isinstance(x, BlockReduce) and x.kind is Reduction.SUM_SQUARES for x in ops),
        "outputs": len(program.outputs) > 1,
        "join": any(isinstance(op, Join) for op in ops),
        "long": any(len(stages) > USUAL_STAGES + 16 for stages in fused),
        "volume": any(stages[-1].node.output.rank == 5 for stages in fused),
        "sweeps": any("computed again" in stage.reason for stage in program.stages),
        "spill": program.spill_bytes > 0,
    }
    return {name for name, is_used in found.items() if is_used}


def cut_at_random(kind, seed, spill, monkeypatch):
    """Runs a random graph in random sweeps, or with all tensors of some size spilled."""

    def one_search(planner, budget):
        if spill:
            return [[planner._spilling(1024)]]
        count = len(planner._sweeps)
        return [[planner._sweeping(seed // 4 % count)] if count else planner._plain]

    randomise_costs(seed, monkeypatch, per_group=kind == "chain")
    monkeypatch.setattr(Planner, "_searches", one_search)
    # These tensors are small, and only small windows shorten their bands and strips.
    for name in ("emit.paging.BLOCK_BYTES", "groups.spilling.BLOCK_BYTES"):
        monkeypatch.setattr(f"fissile.plan.{name}", 2048)
    monkeypatch.setattr("fissile.plan.groups.spilling._LONGEST_ROW", 512)
    graph, _ = GENERATORS[kind](seed)
    model = assert_right(graph, memory="1GiB", threads=1 + seed % 3, spill=spill)
    return mechanisms_in(program_of(model))


@pytest.mark.parametrize(
    ("kind", "seed", "mechanisms"),
    [
        ("image", 1, "norm outputs spill"),
        ("image", 4, "norm outputs join sweeps"),
        ("chain", 0, "norm outputs join long"),
        ("chain", 3, "norm outputs spill"),
        ("volume", 357, "volume norm outputs spill"),
        ("volume", 6, "volume norm join sweeps"),
    ],
)
def test_any_sweeps_or_spills_keep_the_answer(kind, seed, mechanisms, monkeypatch, tmp_path):
    spill = tmp_path if "spill" in mechanisms else None
    assert cut_at_random(kind, seed, spill, monkeypatch) >= set(mechanisms.split())


@pytest.mark.parametrize("seed", range(4))
def test_any_grouping_of_a_volume_keeps_the_answer(seed, monkeypatch):
    randomise_costs(seed, monkeypatch)
    graph, _ = random_volume_graph(seed)
    assert_right(graph, memory="min" if seed % 4 == 3 else "1GiB", threads=1 + seed % 3)


def test_a_volume_streams_planes_in_strips_of_its_height_and_width():
    rng, b = np.random.default_rng(0), fissile.Builder()
    x = b.input("x", (1, 1, 12, 64, 64))
    for _ in range(3):
        x = b.relu(b.conv(x, rng.normal(size=(16, x.shape[1], 3, 3, 3)) / 20, padding=1))
    model = assert_right(b.build(x), memory="400KiB", threads=1)
    (group,) = program_of(model).groups
    assert max(group.steps[BATCH], group.steps[COLUMNS]) < 64
    assert model.report.arena_bytes <= 400 * 1024 < 3 * 64 * 64 * 16 * 4
    assert 1 < model.report.macs / model.report.macs_uncut < 1.3


@pytest.mark.parametrize("threads", [1, 3])
def test_the_minimum_of_a_refused_budget_compiles(threads):
    graph = chain(40, 50)
    with pytest.raises(fissile.BudgetError, match="does not fit in 64 B") as refusal:
        fissile.compile(graph, memory=64, threads=threads)
    minimum = refusal.value.minimum
    assert assert_right(graph, memory=minimum, threads=threads).report.arena_bytes <= minimum
    assert fissile.compile(graph, memory="min", threads=threads).report.arena_bytes == minimum


def test_rings_recompute_nothing():
    model = assert_right(chain(200, 24), memory="20KiB", threads=1)
    assert model.report.arena_bytes <= 20 * 1024 < 200 * 24 * 16 * 4
    assert model.report.macs == model.report.macs_uncut


def test_wide_rows_run_in_strips():
    model = assert_right(chain(12, 2000), memory="64KiB", threads=2)
    assert model.report.arena_bytes <= 64 * 1024 < 2000 * 16 * 4
    assert 1 < model.report.macs / model.report.macs_uncut < 1.3


def test_a_batch_runs_one_item_at_a_time():
    one, many = (assert_right(chain(20, 20, batch=n), memory="min", threads=1) for n in (1, 5))
    assert many.report.arena_bytes == one.report.arena_bytes


def test_a_global_pool_does_not_need_its_whole_input():
    model = assert_right(chain(300, 60, pooled=True), memory="96KiB", threads=2)
    assert model.report.arena_bytes <= 96 * 1024 < 300 * 60 * 16 * 4 // 10


def test_the_program_does_not_grow_with_the_image():
    small, large = (fissile.compile(chain(n, 64), memory="40KiB", threads=1) for n in (200, 2000))
    assert len(program_of(large).stages) == len(program_of(small).stages)
    assert len(program_of(large).groups) == len(program_of(small).groups)


def test_elementwise_work_overwrites_its_input():
    b = fissile.Builder()
    x = b.conv(b.input("x", (1, 3, 30, 30)), np.ones((16, 3, 3, 3)) / 9, padding=1)
    for _ in range(3):  # each mean needs all of x, so none of this can stream
        x = b.tanh(b.sub(x, b.reduce("mean", x, (2, 3))))
    model = assert_right(b.build(b.reduce("max", x, 2)), memory="min", threads=1)
    assert model.report.arena_bytes < 1.1 * x.type.nbytes


def test_matrix_products_stream_a_single_row_at_a_time():
    rng, b = np.random.default_rng(0), fissile.Builder()
    wide = b.tanh(b.matmul(b.input("x", (100, 32)), rng.normal(size=(32, 1024))))
    model = assert_right(
        b.build(b.matmul(wide, rng.normal(size=(1024, 8)))), memory="min", threads=1
    )
    assert model.report.arena_bytes == 4 * 1024
