"""Keeps the pages of mapped files out of the process's resident memory."""

from __future__ import annotations

import mmap
import threading
import time
from contextlib import suppress
from weakref import WeakSet

_RELEASE_SECONDS = 0.002


class PageReleaser:
    """A thread that keeps handing pages back to the system, which retains their contents.

    Only the pages that were touched in the last moment are resident, in whatever order decoders,
    kernels and encoders visit them.
    """

    def __init__(self) -> None:
        self._mappings: WeakSet[mmap.mmap] = WeakSet()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._repeat, name="fissile-pages", daemon=True)

    def watch(self, mapping: mmap.mmap) -> None:
        """The mapping must be shared, since a private one would lose what was written."""
        if not hasattr(mmap, "MADV_DONTNEED"):
            return
        with self._lock:
            self._mappings.add(mapping)
            if self._thread.ident is None:
                # With no thread to spare, the system takes the pages when it needs them.
                with suppress(RuntimeError):
                    self._thread.start()

    def close(self) -> None:
        self._closed.set()

    def release(self) -> None:
        with self._lock:
            for mapping in self._mappings:
                mapping.madvise(mmap.MADV_DONTNEED)

    def _repeat(self) -> None:
        """A release takes longer for a vast file, and then comes less often."""
        spent = 0.0
        while not self._closed.wait(max(_RELEASE_SECONDS, 2 * spent)):
            began = time.thread_time()
            self.release()
            spent = time.thread_time() - began
