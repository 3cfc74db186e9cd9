"""Budgets and a device's own limits, checked against the buffers that the driver is asked for."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import fissile
from fissile.api import dispatcher_of
from fissile.formats.onnx.write import to_onnx
from fissile.ir.interpret import interpret
from fissile.ops.expression import Fn, call
from fissile.ops.normalize import Normalize
from fissile.runtime.cache import Cache
from fissile.targets.opencl.tuning import group_sizes
from fissile.targets.opencl.writer import Family
from fissile.targets.work import PREFETCHED
from tests.support.answers import assert_same_outputs
from tests.support.devices import opencl_device, targets_of
from tests.support.graphs import feeds_for

SIDE = 96
IMAGE_BYTES = 4 * 3 * SIDE * SIDE


@pytest.fixture
def device():
    return opencl_device()


@pytest.fixture
def buffers(device, monkeypatch):
    """The size of each buffer that is made from here on, without those of weights."""
    sizes, allocate, wrap = [], device.allocate, device.wrap
    fissile.compile(network(), devices=["opencl"], threads=1).run(feeds_for(network()))
    for family in Family:  # Timing these takes a buffer of its own, once for each device.
        group_sizes(device, family, Cache.default())
    monkeypatch.setattr(device, "allocate", lambda n: sizes.append(n) or allocate(n))
    monkeypatch.setattr(device, "wrap", lambda x: sizes.append(x.nbytes) or wrap(x))
    return sizes


def network(side=SIDE):
    b, rng = fissile.Builder(), np.random.default_rng(0)
    x = b.input("x", (1, 3, side, side))
    wide = b.relu(b.conv(x, rng.normal(size=(16, 3, 3, 3)).astype("f4"), padding=1))
    return b.build({"y": b.add(b.conv(wide, rng.normal(size=(3, 16, 1, 1)).astype("f4")), x)})


def check(graph, **options):
    model, feeds = (
        fissile.compile(graph, devices=["opencl"], threads=1, **options),
        feeds_for(graph),
    )
    assert_same_outputs(model.run(feeds), interpret(graph, feeds))
    assert targets_of(model) == {"opencl"}
    return model.report


def limit_buffers(device, monkeypatch, nbytes):
    monkeypatch.setattr(device, "profile", replace(device.profile, largest_buffer=nbytes))


@pytest.mark.parametrize("budget", [IMAGE_BYTES, 6 * IMAGE_BYTES])
def test_a_budget_bounds_all_twins(buffers, monkeypatch, budget):
    """The larger would hold the arena of the uncut model, but not with the images beside it."""
    monkeypatch.setenv("FISSILE_OPENCL_COPY", "1")
    report = check(network(), memory=budget)
    assert 0 < sum(buffers) <= budget
    assert report.macs <= 1.3 * report.macs_uncut


@pytest.mark.parametrize("copies", ["0", "1"])
def test_no_buffer_passes_the_largest_that_the_device_allows(device, buffers, monkeypatch, copies):
    monkeypatch.setenv("FISSILE_OPENCL_COPY", copies)
    limit_buffers(device, monkeypatch, IMAGE_BYTES - 1)
    check(network())
    assert 0 < max(buffers) < IMAGE_BYTES


def test_the_twins_of_a_small_image_do_not_stay_beside_the_tiles_of_a_large_one(
    device, monkeypatch
):
    monkeypatch.setenv("FISSILE_OPENCL_COPY", "1")
    source, budget = to_onnx(network()), 2 * IMAGE_BYTES
    for end in (*source.graph.input, *source.graph.output):
        end.type.tensor_type.shape.dim[2].dim_param = "height"
    model = fissile.compile(source, devices=["opencl"], threads=1, memory=budget)
    for height in (SIDE, 16, SIDE):
        model.run(np.ones((1, 3, height, SIDE), "f4"))
    with dispatcher_of(model).engine.borrowed(Exception) as workspace:
        (twins,) = workspace.kept.values()
    assert set(twins) == {0, PREFETCHED}


def test_a_tensor_that_waits_for_a_statistic_is_spilled(buffers, monkeypatch, tmp_path):
    monkeypatch.setenv("FISSILE_OPENCL_COPY", "1")
    b, weights = fissile.Builder(), np.random.default_rng(0).normal(size=(8, 3, 1, 1)).astype("f4")
    wide = b.conv(b.input("x", (1, 3, SIDE, SIDE)), weights)
    graph = b.build({"y": b.mul(wide, b.reduce("max", wide, (2, 3)))})
    report = check(graph, memory=IMAGE_BYTES, spill=tmp_path)
    assert 0 < sum(buffers) <= IMAGE_BYTES
    assert report.macs == report.macs_uncut


def with_statistics():
    """A global pool, and then a norm of numbers that have a large mean."""
    b, rng = fissile.Builder(), np.random.default_rng(0)
    wide = b.conv(b.input("x", (1, 3, SIDE, SIDE)), rng.normal(size=(8, 3, 3, 3)), padding=1)
    gated = b.mul(wide, b.reduce("max", wide, (2, 3)))
    return b.build({"y": b.apply(Normalize((2, 3), 1e-5), b.add(gated, b.constant(300.0, "f4")))})


def test_statistics_keep_to_the_largest_buffer_with_no_budget(device, buffers, monkeypatch):
    limit_buffers(device, monkeypatch, IMAGE_BYTES)
    check(with_statistics())
    assert 0 < max(buffers) <= IMAGE_BYTES


def test_without_doubles_only_the_totals_of_a_norm_leave_the_device(device, monkeypatch):
    monkeypatch.setenv("FISSILE_OPENCL_COPY", "1")
    monkeypatch.setattr(device, "profile", replace(device.profile, doubles=False))
    graph, feeds = with_statistics(), feeds_for(with_statistics())
    model = fissile.compile(graph, devices=["opencl"], threads=1, memory=IMAGE_BYTES)
    assert_same_outputs(model.run(feeds), interpret(graph, feeds))
    groups = dispatcher_of(model).current_plan().program.groups
    on_cpu = [x.node for group in groups if group.target == "cpu" for x in group.stages]
    assert max(x.type.size for node in on_cpu for x in node.inputs) <= 8 * SIDE


def test_without_spilling_a_tensor_that_waits_is_computed_again(buffers, monkeypatch):
    monkeypatch.setenv("FISSILE_OPENCL_COPY", "1")
    graph = with_statistics()
    report = check(graph, memory=IMAGE_BYTES)
    assert 0 < sum(buffers) <= IMAGE_BYTES
    assert report.macs == 3 * report.macs_uncut
    with pytest.raises(fissile.BudgetError, match="--spill") as refusal:
        check(graph, memory=1024)
    assert refusal.value.minimum <= sum(buffers)


def test_an_upload_waits_only_until_the_one_before_it_has_left_its_buffer(device, monkeypatch):
    monkeypatch.setenv("FISSILE_OPENCL_COPY", "1")
    model = fissile.compile(network(), devices=["opencl"], threads=1, memory=IMAGE_BYTES)
    tiles, launch, prefetch = [], device.launch, device.prefetch

    def launched(*arguments):
        tiles[-1][1].append(launch(*arguments))
        return tiles[-1][1][-1]

    def prefetched(buffer, host, parts, after):
        tiles.append((after, []))
        return prefetch(buffer, host, parts, after)

    monkeypatch.setattr(device, "launch", launched)
    monkeypatch.setattr(device, "prefetch", prefetched)
    model.run(feeds_for(network()))
    assert len(tiles) > 2
    for (_, kernels), (after, _) in pairwise(tiles):
        assert len(kernels) > 1
        assert after == kernels[:1]


def test_a_refusal_names_a_budget_that_fits(device, monkeypatch):
    monkeypatch.setenv("FISSILE_OPENCL_COPY", "1")
    b = fissile.Builder()
    graph = b.build(b.reduce("sum", b.input("x", (64, 64)), (0, 1)))
    with pytest.raises(fissile.BudgetError) as refusal:
        check(graph, memory=1024)
    check(graph, memory=refusal.value.minimum)


def test_what_cannot_be_cut_to_fit_is_refused_while_compiling(device, monkeypatch):
    limit_buffers(device, monkeypatch, 1024)
    b = fissile.Builder()
    graph = b.build(b.reduce("sum", b.input("x", (4096,)), (0,)))
    with pytest.raises(fissile.UnsupportedError, match="a buffer of 16 KiB on 'opencl'"):
        assert fissile.compile(graph, devices=["opencl"], threads=1).report


def test_weights_that_no_buffer_holds_fall_back(device, monkeypatch):
    limit_buffers(device, monkeypatch, 1024)
    b = fissile.Builder()
    graph = b.build(b.matmul(b.input("x", (2, 32)), b.constant(np.ones((32, 32), "f4"))))
    assert targets_of(fissile.compile(graph, devices=["opencl"], threads=1)) == {"cpu"}


def test_a_quantiser_needs_exact_division(device, monkeypatch):
    b, x = fissile.Builder(), (np.arange(-64, 64, dtype="f4") + 0.5) * np.float32(0.3)
    graph = b.build({"y": b.map(lambda v: call(Fn.ROUND, v / 0.3), b.input("x", x.shape))})
    for doubles in {device.profile.doubles, False}:
        inexact = replace(device.profile, divides_exactly=False, doubles=doubles)
        with monkeypatch.context() as patch:
            patch.setattr(device, "profile", inexact)
            model = fissile.compile(graph, devices=["opencl"], threads=1)
            np.testing.assert_array_equal(model.run(x)["y"], np.rint(x / np.float32(0.3)))
            assert targets_of(model) == {"opencl" if doubles else "cpu"}
