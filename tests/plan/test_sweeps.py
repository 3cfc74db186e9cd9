"""Budgets for networks that are deep, have several outputs, or take statistics of the image."""

import errno
import os

import numpy as np
import pytest

import fissile
from fissile import compiler
from fissile.api import dispatcher_of
from fissile.formats.source import GraphSource
from fissile.ir.interpret import interpret
from fissile.ops.expression import Fn, call
from fissile.ops.normalize import Normalize
from fissile.options import Options
from fissile.targeting import plan_for_target
from fissile.targets.cpu.machine import host
from tests.support.answers import assert_same
from tests.support.tiles import filters, image, onnx_model

SHAPE = (1, 3, 150, 64)
TENSOR_BYTES = 8 * 150 * 64 * 4


def convolved(b, rng, x, channels=8, stride=1):
    weights = rng.normal(0, (9 * x.shape[1]) ** -0.5, (channels, x.shape[1], 3, 3))
    return b.conv(x, weights.astype("f"), stride=stride, padding=1)


def instance_norm(b, rng, x):
    return b.apply(Normalize((2, 3), 1e-5), x)


def group_norm(b, rng, x):
    return b.reshape(b.apply(Normalize((2,), 1e-5), b.reshape(x, (1, 4, -1))), x.shape)


def groups_last(b, rng, x):
    """A group norm as TFLite files spell it."""
    pixels = b.transpose(x, (0, 2, 3, 1))
    groups = b.reshape(pixels, (*pixels.shape[:3], 2, -1))
    centred = b.sub(groups, b.reduce("mean", groups, (1, 2, 4)))
    variance = b.reduce("mean", b.mul(centred, centred), (1, 2, 4))
    scaled = b.map(lambda v, s: v / call(Fn.SQRT, s + 1e-5), centred, variance)
    return b.transpose(b.reshape(scaled, pixels.shape), (0, 3, 1, 2))


def squeeze_excite(b, rng, x):
    weights = rng.normal(0, 1, (8, 8, 1, 1)).astype("f")
    return b.mul(x, b.sigmoid(b.conv(b.reduce("mean", x, (2, 3)), weights)))


def network(statistic, layers=2):
    b, rng = fissile.Builder(), np.random.default_rng(0)
    x = convolved(b, rng, b.input("x", SHAPE))
    for _ in range(layers):
        x = b.add(x, b.relu(statistic(b, rng, convolved(b, rng, x))))
    return b.build(convolved(b, rng, x, 3))


def planned(graph, **given):
    options = Options.checked(threads=1, **given)
    return compiler.plan(compiler.optimise(graph, options, host()), options, host())


def agreeing(graph, x=None, **options):
    """The report of a model that has given the right outputs."""
    (declared,) = graph.inputs
    feeds = {"x": np.random.default_rng(1).random(declared.shape, "f") if x is None else x}
    model = fissile.compile(graph, **options)
    found = model.run(feeds)
    for name, expected in interpret(graph, feeds).items():
        assert_same(found[name], expected, name)
    assert model.report.arena_bytes <= options["memory"]
    return model.report


@pytest.mark.parametrize(
    ("statistic", "threads"),
    [(group_norm, 1), (groups_last, 2), (squeeze_excite, 2)],
)
def test_statistics_need_no_whole_image(statistic, threads):
    report = agreeing(network(statistic), threads=threads, memory=TENSOR_BYTES // 3)
    assert 1.2 < report.macs / report.macs_uncut < 4
    assert any("--spill" in step.reason for step in report.steps)
    assert any("checkpoint" in tensor.reason for tensor in report.whole)


@pytest.mark.parametrize(
    ("shape", "axes"), [((5, 2, 40, 41), (2, 3)), ((3, 40, 41), (0, 1, 2)), ((2, 2, 9000), (2,))]
)
def test_a_norm_keeps_a_large_mean_and_what_is_not_finite(shape, axes):
    b = fissile.Builder()
    graph = b.build(b.apply(Normalize(axes, 1e-5), b.input("x", shape)))
    x = np.random.default_rng(0).normal(50_000, 1, shape).astype("f")
    if len(shape) == 4:
        x[:3, 0, 7, 7] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        agreeing(graph, x, threads=1, memory=2**17)


def test_one_plan_with_norms_serves_several_sizes():
    nodes = [
        ("Conv", "x w", "wide", {"pads": [1] * 4}),
        ("InstanceNormalization", "wide ones ones", "normal", {}),
        ("Conv", "normal v", "y", {}),
    ]
    constants = {"w": filters(8, 3, 3, 3), "v": filters(1, 8, 1, 1), "ones": np.ones(8, "f")}
    source = onnx_model(nodes, constants)
    model = fissile.compile(source, threads=1, memory=2**17)
    for size in (200, 90), (131, 127), (256, 65):
        x = image((1, 3, *size))
        expected = interpret(fissile.read(source, {"x": x.shape}), {"x": x})
        assert_same(model.run(x)["y"], expected["y"])
        assert model.report.arena_bytes <= 2**17
    assert dispatcher_of(model).variants().compiled == 1


def test_spilling_repeats_no_work_and_leaves_no_file(tmp_path):
    report = agreeing(
        network(instance_norm, 1), threads=2, memory=TENSOR_BYTES // 3, spill=tmp_path
    )
    assert report.macs < 1.2 * report.macs_uncut
    assert report.spill_bytes >= TENSOR_BYTES
    assert any(x.spilled and "is read after" in x.reason for x in report.whole)
    assert not list(tmp_path.iterdir())


def test_a_tensor_that_waits_for_a_norm_says_so():
    b, rng = fissile.Builder(), np.random.default_rng(0)
    x = convolved(b, rng, b.input("x", (1, 3, 40, 64)))
    whole = planned(b.build(instance_norm(b, rng, x)), memory=2**30).whole
    assert "is read after" in max(whole, key=lambda tensor: tensor.bytes).reason


def test_a_budget_with_room_spills_nothing(tmp_path):
    assert planned(network(instance_norm, 1), memory=2**30, spill=tmp_path).spill_bytes == 0


def test_a_built_model_cannot_spill(tmp_path):
    source, options = GraphSource(network(instance_norm, 1)), Options.checked(spill=tmp_path)
    with pytest.raises(fissile.UnsupportedError, match="--spill"):
        plan_for_target(source, {}, "host", options)
    with pytest.raises(fissile.BudgetError) as refusal:
        plan_for_target(source, {}, "host", Options.checked(memory=100))
    assert "--spill" not in str(refusal.value)


@pytest.mark.skipif(not hasattr(os, "posix_fallocate"), reason="it needs posix_fallocate")
def test_a_full_disk_is_a_clear_error(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model = fissile.compile(
        network(instance_norm, 1), threads=2, memory=TENSOR_BYTES // 3, spill=tmp_path
    )
    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(fissile.InputError, match=r"cannot spill .* No space left"):
        model.run(np.zeros(SHAPE, "f"))


def test_a_refusal_mentions_spilling_and_names_the_least_arena():
    graph = network(instance_norm, 1)
    with pytest.raises(fissile.BudgetError, match="--spill") as refusal:
        planned(graph, memory=100)
    minimum = refusal.value.minimum
    assert planned(graph, memory=minimum).arena_bytes <= minimum
    assert planned(graph, memory="min").arena_bytes == minimum


def test_several_outputs_come_from_one_stream():
    b, rng = fissile.Builder(), np.random.default_rng(0)
    trunk = b.relu(convolved(b, rng, b.relu(convolved(b, rng, b.input("x", (1, 3, 151, 64))))))
    fine = convolved(b, rng, trunk, 3)
    outputs = {
        "fine": fine,
        "coarse": convolved(b, rng, trunk, 2, 2),
        "sharp": convolved(b, rng, fine, 1),
    }
    report = agreeing(b.build(outputs), threads=2, memory=TENSOR_BYTES // 4)
    assert report.macs < 1.2 * report.macs_uncut


def test_a_long_skip_does_not_keep_its_concat_alive():
    def least(through_concat):
        b, rng = fissile.Builder(), np.random.default_rng(0)
        first = convolved(b, rng, b.input("x", SHAPE), 4)
        part = first if through_concat else convolved(b, rng, first, 4)
        x = b.concat([part, convolved(b, rng, part, 60)], 1)
        for _ in range(10):
            x = convolved(b, rng, x, 4)
        return planned(b.build(b.add(x, first)), memory="min").arena_bytes

    assert least(through_concat=True) <= least(through_concat=False)


@pytest.mark.parametrize("heads", [1, 2])
def test_a_group_may_have_any_length(heads):
    b, rng = fissile.Builder(), np.random.default_rng(0)
    x = first = convolved(b, rng, b.input("x", (1, 3, 2000, 2)), 4)
    weights = rng.normal(0, 0.3, (4, 4, 3, 1)).astype("f")
    for _ in range(66):
        x = b.tanh(b.conv(x, weights, padding=((1, 1), (0, 0))))
    x = b.add(x, first)
    graph = b.build({f"y{i}": convolved(b, rng, x, 1) for i in range(heads)})
    agreeing(graph, threads=1, memory=2000 * 2 * 4 * 4 // 2)
