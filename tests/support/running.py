"""Runs compiled models so that a read of anything unwritten shows in the answer."""

import numpy as np

from fissile.api import dispatcher_of


def program_of(model):
    return dispatcher_of(model).current_plan().program


def run_poisoned(model, feeds):
    """Runs in an arena of NaN, with outputs that start as NaN, and checks the bytes after it."""
    shaped = model.run(feeds)
    size, margin = model.report.arena_bytes, 4096
    workspace = dispatcher_of(model).engine.borrow()
    workspace.reserve(size + margin, 0)
    workspace.arena[:] = 0xFF
    dispatcher_of(model).engine.release(workspace)
    out = {name: np.empty_like(array) for name, array in shaped.items()}
    for array in out.values():
        array.reshape(-1).view(np.uint8)[:] = 0xFF
    results = model.run(feeds, out=out)
    assert (workspace.arena[size:] == 0xFF).all(), "the run wrote past its arena"
    return results


def assert_all_compiled(model):
    assert [step for step in model.report.steps if step.target != "cpu"] == []
