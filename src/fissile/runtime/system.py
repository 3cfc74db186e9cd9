"""Everything that depends on the operating system, each with a portable fallback."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from fissile.ir.types import UINT8, Array

_HUGE_PAGE = 2**21


def usable_cores() -> int:
    """Those of this process's affinity, and no more than its cgroup's quota pays for."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(min([cores or 1, *_quotas(Path("/sys/fs/cgroup"))]), 1)


def _quotas(root: Path) -> list[int]:
    folders = [root]
    with suppress(OSError, IndexError):
        own = Path(Path("/proc/self/cgroup").read_text().split("0::/")[1].strip())
        folders += [root / part for part in (own, *own.parents)]
    files = [[folder / "cpu.max"] for folder in folders]
    files.append([root / "cpu" / "cpu.cfs_quota_us", root / "cpu" / "cpu.cfs_period_us"])
    found = []
    for paths in files:
        with suppress(OSError, ValueError):  # "max" is no number, and means no quota
            quota, period = map(int, " ".join(path.read_text() for path in paths).split())
            if quota > 0:
                found.append(-(-quota // period))
    return found


def processor_name() -> str:
    import platform

    with suppress(OSError, IndexError):
        line = Path("/proc/cpuinfo").read_text().split("model name", 1)[1].splitlines()[0]
        return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def peak_resident_bytes() -> int | None:
    """The most memory that this process has held, where the system tells."""
    with suppress(OSError, IndexError):  # on Linux, getrusage also counts the parent's
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


@cache
def _physical_bytes() -> int:
    with suppress(AttributeError, OSError, ValueError):
        if (nbytes := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")) > 0:
            return nbytes
    return sys.maxsize  # Windows promises no memory that it lacks


def require_memory(nbytes: int) -> None:
    if nbytes > _physical_bytes():
        raise MemoryError(f"{nbytes} bytes are more than this machine has")


def allocate(nbytes: int) -> Array:
    """Page-aligned bytes, in huge pages where there are such, which spares the TLB."""
    require_memory(nbytes)
    slack = _HUGE_PAGE if nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE") else 0
    private = {"flags": mmap.MAP_PRIVATE} if sys.platform != "win32" else {}
    try:
        pages = mmap.mmap(-1, max(nbytes, 1) + slack, **private)
    except (OSError, OverflowError):
        raise MemoryError(f"{nbytes} bytes are more than this machine can give") from None
    memory = np.frombuffer(pages, UINT8)
    start = -address(memory) % slack if slack else 0
    if slack:
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % _HUGE_PAGE)
    return memory[start : start + nbytes]


def address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def function_address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def yield_function() -> int:
    """The address of a C function that offers this thread's core to another."""
    if sys.platform == "win32":
        return function_address(ctypes.windll.kernel32.SwitchToThread)
    return function_address(ctypes.CDLL(None).sched_yield)


def is_private(status: os.stat_result) -> bool:
    """Whether only this user can have written a file."""
    return not hasattr(os, "getuid") or (status.st_uid == os.getuid() and not status.st_mode & 0o22)
