"""Everything that depends on the operating system, each with a portable fallback."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROOT = Path("/")
"""Where Linux has /proc and /sys. Other systems have neither, so they read as empty."""
HUGE_PAGE = 2**21
first_byte: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer
"""Raises TypeError or ValueError unless the array is writeable, row-major and not empty."""


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8", "surrogateescape").strip()
    except OSError:
        return ""


def _field(file: str, name: str) -> str:
    """From the first line of the form "name: value" in a file of /proc."""
    for line in _read(ROOT / "proc" / file).splitlines():
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value.strip()
    return ""


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups and of all above them, since each one's limit holds.

    Some may not exist: a container often has its own group mounted as the topmost.
    """
    mount = ROOT / "sys/fs/cgroup"
    own = {mount: "", mount / controller: ""}
    for line in _read(ROOT / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:  # version 2 has one tree for all
            own[mount] = path
        elif controller in controllers.split(","):
            own[mount / controller] = path
    for top, path in own.items():
        group = Path(path.lstrip("/"))
        yield from (top / part for part in (group, *group.parents))


# The processor


def usable_cores() -> int:
    """Those of this process's affinity, and no more than its cgroup's quota pays for."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in _control_groups("cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if not quota:
            quota, period = _read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")
        if quota.isdecimal() and period.isdecimal():  # "max" and "-1" mean no quota
            limits.append(-(-int(quota) // int(period)))
    return max(min(limits), 1)


def processor_name() -> str:
    import platform

    return _field("cpuinfo", "model name") or platform.processor() or platform.machine()


def data_cache_bytes() -> dict[int, int]:
    """By level, where the system tells."""
    sizes = {}
    for folder in (ROOT / "sys/devices/system/cpu/cpu0/cache").glob("index*"):
        level, kibibytes = _read(folder / "level"), _read(folder / "size").removesuffix("K")
        if _read(folder / "type") != "Instruction" and level.isdecimal() and kibibytes.isdecimal():
            sizes[int(level)] = int(kibibytes) * 1024
    return sizes


def has_arm_dot_product() -> bool:
    """To be asked on Arm only. Every Mac with such a processor has the instruction."""
    return sys.platform == "darwin" or "asimddp" in _field("cpuinfo", "Features").split()


# Memory


def peak_resident_bytes() -> int | None:
    """The most memory that this process has held, where the system tells."""
    if peak := _field("self/status", "VmHWM"):  # on Linux, getrusage also counts the parent's
        return int(peak.split()[0]) * 1024
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


@cache
def usable_bytes() -> int:
    """The machine's physical memory, and no more than this process's cgroup may take."""
    limits = [sys.maxsize]  # Windows has neither figure, and promises no memory that it lacks
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for group in _control_groups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdecimal():  # "max" means no limit
            limits.append(int(limit))
    return min(limit for limit in limits if limit > 0)


def require_memory(nbytes: int) -> None:
    if nbytes > usable_bytes():
        raise MemoryError(f"{nbytes} bytes are more than this process may use")


def allocate(nbytes: int) -> NDArray[Any]:
    """Page-aligned bytes, in huge pages where there are such, which spares the TLB."""
    require_memory(nbytes)
    slack = HUGE_PAGE if nbytes >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE") else 0
    private = {"flags": mmap.MAP_PRIVATE} if sys.platform != "win32" else {}
    try:
        pages = mmap.mmap(-1, max(nbytes, 1) + slack, **private)
    except (OSError, OverflowError):
        raise MemoryError(f"{nbytes} bytes are more than this machine can give") from None
    memory = np.frombuffer(pages, np.uint8)
    start = -address(memory) % slack if slack else 0
    if slack:
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % HUGE_PAGE)
    return memory[start : start + nbytes]


def prefer_huge_pages(pages: mmap.mmap) -> None:
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)


@cache
def madvise_function() -> int:
    """The address of C's `madvise`, or 0 where there is none."""
    return function_address(ctypes.CDLL(None).madvise) if hasattr(mmap, "MADV_DONTNEED") else 0


def release_pages(start: int, nbytes: int) -> None:
    """Takes the pages of a mapped file out of resident memory. The file keeps their contents."""
    if madvise_function():
        span = (ctypes.c_void_p(start), ctypes.c_size_t(nbytes))
        ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)


def address(array: NDArray[Any]) -> int:
    try:  # several times quicker, but only for what is writeable and contiguous
        return ctypes.addressof(first_byte(array))
    except (TypeError, ValueError):
        return int(array.__array_interface__["data"][0])


# Native code

compiling = threading.RLock()
"""Held while a model is traced, planned or linked. A fork waits for it, since the child would
inherit LLVM's locks and half-made plans without the thread that was to finish them."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compiling.acquire,
        after_in_parent=compiling.release,
        after_in_child=compiling.release,
    )


def release_code_pages(library: str) -> None:
    """Takes a shared library's code out of resident memory, until it is next run."""
    if sys.platform == "linux":
        for start, end in _code_spans(library):
            release_pages(start, end - start)


@cache
def _code_spans(library: str) -> list[tuple[int, int]]:
    """Only code is never written, and so can be read from its file again."""
    rows = (line.split(maxsplit=5) for line in _read(ROOT / "proc/self/maps").splitlines())
    spans = (row[0] for row in rows if row[1] == "r-xp" and library in row[-1])
    return [(int(start, 16), int(end, 16)) for start, end in (x.split("-") for x in spans)]


def function_address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def yield_function() -> int:
    """The address of a C function that offers this thread's core to another."""
    if sys.platform == "win32":
        return function_address(ctypes.windll.kernel32.SwitchToThread)
    return function_address(ctypes.CDLL(None).sched_yield)


# Files


@dataclass(frozen=True)
class FileMapping:
    """The byte of a file that lies at some address."""

    file: tuple[int, int]
    """Its device and inode."""
    offset: int
    writes_through: bool
    """False if a write goes to a private copy of the page."""


def file_identity(path: str | Path) -> tuple[int, int] | None:
    """The device and inode, which all names of a file share. None if there is no such file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def file_stamp(status: os.stat_result) -> str | None:
    """What differs after any write to a file, or after a crash. Windows keeps no such time."""
    times = (status.st_mtime_ns, status.st_ctime_ns)
    stamp = f"{status.st_dev} {status.st_ino} {status.st_size} {times} {_boot()}"
    return None if sys.platform == "win32" else stamp


@cache
def _boot() -> str:
    return _read(ROOT / "proc/sys/kernel/random/boot_id")


def file_mapping(at: int) -> FileMapping | None:
    """What is mapped at an address, if that is a file and the system tells."""
    for line in _read(ROOT / "proc/self/maps").splitlines():
        span, access, offset, device, inode, *name = line.split(maxsplit=5)
        start, end = (int(bound, 16) for bound in span.split("-"))
        if start <= at < end and int(inode):
            # On layered file systems the table's numbers are not those that `stat` gives, so
            # they serve only for a file that has lost its name.
            major, minor = (int(number, 16) for number in device.split(":"))
            file = file_identity(name[0]) or (os.makedev(major, minor), int(inode))
            return FileMapping(file, int(offset, 16) + at - start, access.endswith("s"))
    return None


def is_private(status: os.stat_result) -> bool:
    """Whether only this user can have written a file. On Windows, that is left to its folder."""
    return not hasattr(os, "getuid") or (status.st_uid == os.getuid() and not status.st_mode & 0o22)


def renames_mapped_files() -> bool:
    """Whether a file can take another's place while an array still lies in it."""
    return sys.platform != "win32"
