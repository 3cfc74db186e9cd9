"""`split="auto"`, on devices whose times are made up, so that no test depends on a clock."""

import numpy as np
import onnx
import pytest

import fissile
from fissile.ir.interpret import interpret
from fissile.tuning import auto_split
from fissile.tuning.sections import find_sections
from fissile.tuning.trial import Timing, Trial
from tests.support.answers import assert_same_outputs
from tests.support.devices import Card, plug_in
from tests.support.graphs import feeds_for

DEVICES = ["reference", "card"]
LOOKUP_FROM_A_HUNDRED = onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["": 18]>
    lookup (int64[1] id) => (float[1] y) <int64 first = {100}, float[2] table = {5, 7}> {
        index = Sub(id, first)
        y = Gather(table, index)
    }
""")


def network():
    """A large image, a small one with large weights, and a tiny head."""
    b, rng = fissile.Builder(), np.random.default_rng(0)
    x = b.input("x", (1, 8, 32, 32))

    def conv(name, x, channels, **geometry):
        weights = rng.normal(size=(channels, x.shape[1], 3, 3)).astype("f4") / 8
        with b.named(name):
            return b.relu(b.conv(x, weights, padding=1, **geometry))

    x = conv("wide 2", conv("wide 1", x, 8), 8)
    x = conv("deep 2", conv("deep 1", x, 128, stride=8), 128)
    with b.named("head"):
        return b.build(b.reduce("mean", x, (2, 3)))


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """Sets each device's seconds for a whole section, and what sharing it costs on each axis."""
    monkeypatch.setenv("FISSILE_CACHE", str(tmp_path))
    plug_in(monkeypatch, Card)
    trials = []

    def set_times(alone, overhead):
        def timings(self, sections):
            trials.append(self.options)
            cuts, found = {cut.nodes: cut for cut in self.options.splits}, []
            for section in sections:
                scale = 1e-6 if section.names == ("head",) else 1
                if (cut := cuts.get(section.names)) is None:
                    found.append(Timing(scale * alone[self.options.devices[0]], {}))
                    continue
                pieces = zip(cut.devices, cut.shares, strict=True)
                busy = {name: alone[name] * share / sum(cut.shares) for name, share in pieces}
                found.append(Timing(max(busy.values()) + overhead[cut.axis], busy))
            return found

        def median_times(finalists):
            sections = find_sections(network())
            return [sum(t.seconds for t in timings(trial, sections)) for trial in finalists]

        monkeypatch.setattr(Trial, "timings", timings)
        monkeypatch.setattr(auto_split, "median_times", median_times)
        return trials

    return set_times


def compiled(**options):
    graph = network()
    model = fissile.compile(graph, split="auto", **{"devices": DEVICES} | options)
    assert_same_outputs(model.run(feeds_for(graph)), interpret(graph, feeds_for(graph)))
    return model


def test_each_section_gets_its_own_axis_and_shares_follow_the_speeds(clock):
    clock({"reference": 1, "card": 3}, {"h": 0.1, "cout": 0.01})
    cuts = {name: cut for cut in compiled().report.cuts for name in cut.nodes}
    assert (cuts["wide 1"].axis, cuts["wide 1"].sizes) == ("h", (24, 8))
    assert (cuts["deep 2"].axis, cuts["deep 2"].sizes) == ("cout", (96, 32))
    assert cuts["deep 2"].devices == tuple(DEVICES)
    assert "head" not in cuts


def test_where_sharing_loses_the_quickest_device_has_it_all(clock):
    clock({"reference": 2, "card": 1}, {"h": 5, "cout": 5})
    report = compiled().report
    assert not report.cuts
    assert {step.target for step in report.steps} == {"card"}


def test_a_split_that_loses_one_race_is_dropped(clock, monkeypatch):
    clock({"reference": 1, "card": 2}, {"h": 0.1, "cout": 0.2})
    races = iter([[1, 0.9], [1, 1.08], [1, 0.9]])
    monkeypatch.setattr(auto_split, "median_times", lambda finalists: next(races))
    assert not compiled().report.cuts


@pytest.mark.parametrize("seed", range(4))
def test_whatever_the_trials_promise_the_races_decide(clock, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    clock(dict(zip(DEVICES, rng.uniform(1, 1.4, 2), strict=True)), {"h": 0.1, "cout": 0.1})
    seconds = dict(zip([*DEVICES, "shared"], rng.permutation([1, 1.08, 1.2]), strict=True))

    def race(finalists):
        return [seconds["shared" if x.options.splits else x.options.devices[0]] for x in finalists]

    monkeypatch.setattr(auto_split, "median_times", race)
    report = compiled().report
    assert seconds["shared" if report.cuts else report.steps[0].target] == 1


def test_the_trials_run_on_the_first_real_input(clock, monkeypatch):
    clock({"reference": 1, "card": 1}, {"h": 0.1, "cout": 0.2})
    given, feeds = [], feeds_for(network())
    monkeypatch.setattr(Trial, "run", lambda trial: given.extend(trial._inputs))
    model = fissile.compile(network(), split="auto", devices=DEVICES)
    assert not given
    model.run(feeds)
    assert given
    assert all(np.array_equal(x, feeds["x"]) for x in given)


def test_a_report_before_any_call_is_of_a_timed_plan(clock):
    clock({"reference": 1, "card": 1}, {"h": 0.1, "cout": 0.2})
    assert fissile.compile(network(), split="auto", devices=DEVICES).report.cuts


def test_the_result_is_cached(clock):
    trials = clock({"reference": 1, "card": 1}, {"h": 0.1, "cout": 0.2})
    first = compiled().report
    trials.clear()
    assert compiled().report.cuts == first.cuts != ()
    assert not trials


def test_a_hinted_node_stays_where_it_was_put(clock):
    clock({"reference": 1, "card": 1}, {"h": 0.1, "cout": 0.2})
    steps = compiled(hints={"wide 1": "card"}).report.steps
    assert {step.target for step in steps if "wide 1" in step.nodes} == {"card"}


def test_with_real_times_the_answers_hold(monkeypatch):
    monkeypatch.setenv("FISSILE_CACHE", "off")
    monkeypatch.setattr("fissile.tuning.trial.MOST_RUNS", 3)
    monkeypatch.setattr(auto_split, "LEAST_GAIN", 0)
    plug_in(monkeypatch, Card)
    compiled()


def test_one_device_has_nothing_to_share():
    assert not compiled(devices=["reference"]).report.cuts


def test_a_file_cannot_be_cut_by_timing():
    with pytest.raises(fissile.UnsupportedError, match="auto"):
        fissile.rewrite(network(), split="auto")


@pytest.mark.parametrize(
    ("options", "said"),
    [({"split": "auto", "devices": ["cpu", "reference"]}, "auto"), ({"tune": True}, "tune")],
)
def test_the_report_says_when_a_model_could_not_be_timed(monkeypatch, options, said):
    monkeypatch.setenv("FISSILE_CACHE", "off")
    model = fissile.compile(LOOKUP_FROM_A_HUNDRED, **options)
    assert model.report.steps
    for step in model.report.steps:
        assert said in step.reason
        assert "made-up input" in step.reason
    assert model.run({"id": np.array([101])})["y"].tolist() == [7]


def test_a_model_that_fails_on_a_made_up_input_is_timed_on_the_first_good_one(monkeypatch):
    monkeypatch.setenv("FISSILE_CACHE", "off")
    monkeypatch.setattr("fissile.tuning.trial.MOST_RUNS", 3)
    model = fissile.compile(LOOKUP_FROM_A_HUNDRED, split="auto", devices=["cpu", "reference"])
    with pytest.raises(fissile.InputError):
        model.run({"id": np.array([7])})
    assert model.run({"id": np.array([101])})["y"].tolist() == [7]
    assert not any("made-up" in step.reason for step in model.report.steps)
