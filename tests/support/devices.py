"""OpenCL where there is some, and make-believe devices that need no driver."""

import time

import numpy as np
import pytest

from fissile.ir.op import Op
from fissile.targets import registry
from fissile.targets.reference import evaluate
from fissile.targets.registry import Target


def opencl_device():
    pytest.importorskip("pyopencl", reason="pyopencl is not installed")
    from fissile.targets.opencl.driver import devices

    if not devices():
        pytest.skip("no OpenCL driver is installed (Debian: pocl-opencl-icd)")
    return devices()[0]


class Card(Target):
    """NumPy, in a memory of its own: it sees only what the plan says to move."""

    name = "card"

    @classmethod
    def open(cls, argument, setting):
        return cls()

    def before(self, work):
        """Called as each segment starts."""

    def link(self, works, weights, store):
        runners = super().link(works, weights, store)
        return [self._apart(work, runner) for work, runner in zip(works, runners, strict=True)]

    def _apart(self, work, runner):
        def run_apart(run):
            self.before(work)
            key = (self.name, tuple(memory.nbytes for memory in run.memories))
            if key not in run.kept:
                run.kept[key] = [np.full(m.nbytes, 255, np.uint8) for m in run.memories]
            twins = run.kept[key]
            for place in work.uploads:
                place.view(twins)[...] = place.view(run.memories)
            runner(run._replace(memories=twins))
            for place in work.downloads:
                place.view(run.memories)[...] = place.view(twins)

        return run_apart


class Late(Card):
    name = "late"

    def before(self, work):
        time.sleep(0.002)


def plug_in(monkeypatch, kind, factory=evaluate, op=Op):
    """Registers a target for the length of one test."""
    registry.all_targets()
    monkeypatch.setitem(registry._TARGETS, kind.name, kind)
    monkeypatch.setitem(registry._FACTORIES, (kind.name, op), [(0, factory)])


def targets_of(model):
    return {step.target for step in model.report.steps}
