"""Tasks release the scratch file's pages behind them, so only a small window is resident."""

import ctypes
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import fissile
from fissile import system
from fissile.ir.interpret import interpret
from fissile.runtime import spill
from tests.support.answers import assert_same_outputs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc/self/smaps")


def resident_bytes(mapped):
    """Of the mapping that starts at this array."""
    entry = rf"^{system.address(mapped):x}-.*?^Rss: *(\d+)"
    return 1024 * int(re.search(entry, Path("/proc/self/smaps").read_text(), re.M | re.S)[1])


@pytest.mark.parametrize(
    ("shape", "threads", "is_flipped"),
    [
        ((1, 1, 1024, 1024), 2, False),
        ((1, 1, 1024, 1024), 1, True),
        ((16, 1, 256, 256), 1, False),
        ((1, 1, 2, 1024, 512), 1, False),
        ((1, 1, 2**20), 1, False),
    ],
)
def test_only_a_window_of_the_file_is_resident(shape, threads, is_flipped, tmp_path, monkeypatch):
    files, ranges, resident, open_file = [], [], [], spill.scratch_file

    def kept_file(*arguments):
        files.append(open_file(*arguments))
        return files[-1]

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    def madvise(start, nbytes, _):
        resident.append(resident_bytes(files[0]))
        ranges.append((start - system.address(files[0]), nbytes))
        system.release_pages(start, nbytes)
        return 0

    monkeypatch.setattr(spill, "scratch_file", kept_file)
    monkeypatch.setattr(system, "madvise_function", lambda: system.function_address(madvise))
    b, rng = fissile.Builder(), np.random.default_rng(0)
    kernel, folded = [1] * (len(shape) - 2), (0, *range(2, len(shape)))
    wide = b.conv(b.input("x", shape), rng.normal(size=(16, 1, *kernel)))
    gated = b.mul(
        b.slice(wide, 2, None, None, -1) if is_flipped else wide, b.reduce("max", wide, folded)
    )
    graph, feeds = b.build(b.conv(gated, np.ones((1, 16, *kernel)))), {"x": rng.random(shape, "f")}
    model = fissile.compile(graph, threads=threads, memory="2MiB", spill=tmp_path)
    assert_same_outputs(model.run(feeds), interpret(graph, feeds))

    assert model.report.spill_bytes >= 2**26
    assert all(0 <= start < start + nbytes <= len(files[0]) for start, nbytes in ranges)
    assert 0 < max(resident) <= threads * 10 * 2**20
    assert resident_bytes(files[0]) == 0
