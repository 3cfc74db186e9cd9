"""Tries each device alone, then splits in proportion to their speeds, and keeps what wins."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from typing import TypeAlias

from fissile import compiler
from fissile.errors import BudgetError, InputError
from fissile.ir.graph import Graph
from fissile.options import Options
from fissile.passes.split import Split
from fissile.runtime.engine import Engine
from fissile.system import usable_cores
from fissile.targets.registry import Setting, open_target
from fissile.tuning.stretches import Stretch, find_stretches, first_axis
from fissile.tuning.trial import Timing, Trial, race

LEAST_GAIN = 3e-4
"""Seconds. Handing work to another device and waiting for it would use up anything less."""
LEAST_SHARE = 0.03
MARGIN = 0.97
"""Sharing must be this much quicker, or the timer's noise could have chosen it."""
IMAGE_AXES, CHANNEL_AXES = ("n", "h", "w"), ("cout", "cin")

Splits: TypeAlias = dict[int, Split]
"""By the number of the stretch."""


def settle(graph: Graph, options: Options, engine: Engine) -> Options:
    """`options` with the splits that "auto" comes to, and the device for what stays whole."""
    devices, plain = options.sharing, replace(options, sharing=())
    if len(devices) < 2:
        return plain
    key = "auto" + fingerprint(graph, options, engine)
    if (kept := engine.cache.get(key)) is not None:
        home, splits = json.loads(kept)
        return replace(plain, devices=(home,), splits=tuple(Split(*fields) for fields in splits))
    try:
        # With an engine of its own, the largest trial's arena does not stay with the model.
        best = _Search(graph, plain, devices, Engine(engine.machine, engine.threads)).best()
    except InputError:  # made-up inputs do not suit the model, so it cannot be timed
        return plain
    fields = [(cut.axis, cut.shares, cut.devices, cut.nodes) for cut in best.splits]
    engine.cache.put(key, json.dumps([best.devices[0], fields]).encode())
    return best


def _version() -> str:
    try:
        return metadata.version("fissile")
    except metadata.PackageNotFoundError:
        return ""


def fingerprint(graph: Graph, options: Options, engine: Engine) -> str:
    """Of all that a measured time depends on."""
    nodes = [(node.names, node.op, *map(str, node.types)) for node in graph.nodes]
    targets = (open_target(name, Setting(engine.machine)) for name in options.sharing)
    devices = [(target.description, target.transfer_cycles(2**20)) for target in targets]
    facts = (_version(), engine.machine, usable_cores(), devices, options, nodes)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


class _Search:
    def __init__(
        self, graph: Graph, options: Options, devices: Sequence[str], engine: Engine
    ) -> None:
        self._graph, self._options, self._devices, self._engine = graph, options, devices, engine
        self._simple = compiler.transform(graph, options, engine.machine.lanes)
        self._stretches = find_stretches(self._simple)

    def _trial(self, home: str, splits: Splits) -> Trial:
        ordered = tuple(splits[number] for number in sorted(splits))
        options = replace(self._options, devices=(home,), splits=ordered)
        return Trial(self._graph, options, self._engine)

    def _singles(self) -> dict[str, Trial]:
        """Each device that can keep to the budget by itself."""
        trials, refusals = {}, []
        for name in self._devices:
            try:
                trials[name] = self._trial(name, {})
            except BudgetError as error:
                refusals.append(error)
        if not trials:
            raise min(refusals, key=lambda error: error.minimum)
        return trials

    def best(self) -> Options:
        singles = self._singles()
        alone = {name: trial.timings(self._stretches) for name, trial in singles.items()}
        totals = {name: sum(t.seconds for t in timings) for name, timings in alone.items()}
        home = min(totals, key=totals.__getitem__)
        finalists = [trial for name, trial in singles.items() if totals[name] <= 1.5 * totals[home]]
        del singles
        winners: dict[int, tuple[float, Split]] = {}
        for axes in (IMAGE_AXES, CHANNEL_AXES):
            splits = self._proposed(axes, alone, home)
            for _ in range(3):
                timings = self._timed(home, splits)
                for number, timing in timings.items():
                    to_beat = MARGIN * alone[home][number].seconds
                    if timing.seconds < winners.get(number, (to_beat,))[0]:
                        winners[number] = timing.seconds, splits[number]
                splits = {
                    number: _balanced(splits[number], timing)
                    for number, timing in timings.items()
                    if _may_improve(timing, alone[home][number].seconds)
                }
        if winners:
            try:
                finalists.append(self._trial(home, {i: cut for i, (_, cut) in winners.items()}))
            except BudgetError:
                winners = {}
        if len(finalists) == 1:
            return finalists[0].options
        times = race(finalists)
        times[-1] /= MARGIN if winners else 1
        return finalists[times.index(min(times))].options

    def _timed(self, home: str, splits: Splits) -> dict[int, Timing]:
        try:
            timings = self._trial(home, splits).timings(self._stretches) if splits else []
        except BudgetError:
            return {}
        return {number: timings[number] for number in splits}

    def _proposed(
        self, axes: Sequence[str], alone: Mapping[str, Sequence[Timing]], home: str
    ) -> Splits:
        splits = {}
        for number, stretch in enumerate(self._stretches):
            speeds = {name: 1 / max(found[number].seconds, 1e-9) for name, found in alone.items()}
            speeds = {k: v for k, v in speeds.items() if v >= LEAST_SHARE * sum(speeds.values())}
            gain = alone[home][number].seconds - 1 / sum(speeds.values())
            if (
                len(speeds) > 1
                and gain > LEAST_GAIN
                and (axis := self._axis(stretch, axes, speeds))
            ):
                splits[number] = _split(axis, speeds, stretch.names)
        return splits

    def _axis(
        self, stretch: Stretch, axes: Sequence[str], devices: Mapping[str, float]
    ) -> str | None:
        """A cut of the channels makes the devices meet after each layer, so it is seldom tried."""
        graph, pieces = self._simple, len(devices)
        is_needless = axes == CHANNEL_AXES and not stretch.weighty
        if is_needless and first_axis(graph, stretch, IMAGE_AXES, pieces):
            return None
        return first_axis(graph, stretch, axes, pieces)


def _split(axis: str, speeds: Mapping[str, float], names: Sequence[str] | None) -> Split:
    total = sum(speeds.values())
    shares = [max(round(1000 * speed / total), 1) for speed in speeds.values()]
    return Split(axis, shares, list(speeds), names)


def _may_improve(timing: Timing, whole: float) -> bool:
    """Whether the pieces end far apart, and would beat the whole if they ended together."""
    spent = [seconds for seconds in timing.busy.values() if seconds] or [0]
    excess = max(spent) - sum(spent) / len(spent)
    return excess > 0.02 * timing.seconds and timing.seconds - 2 * excess < whole


def _balanced(cut: Split, timing: Timing) -> Split:
    """With shares in proportion to the speeds that the devices had side by side."""
    shares = dict(zip(cut.devices or (), cut.shares, strict=True))
    if not all(timing.busy.get(name) for name in shares):
        return cut
    return _split(cut.axis, {k: v / timing.busy[k] for k, v in shares.items()}, cut.nodes)
