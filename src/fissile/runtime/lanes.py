"""Runs segments on several devices at once, each as soon as those that it waits for are done."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from threading import Event

from fissile.plan.program import Handoff
from fissile.plan.timeline.placement import HOST


class Lanes:
    """A thread for each device. The caller's own has the host's lane, and any that gets none."""

    def __init__(self) -> None:
        self._threads: dict[str, ThreadPoolExecutor] = {}

    def run(self, handoffs: Sequence[Handoff], segment: Callable[[int], None]) -> None:
        """The first failure is raised once every lane has stopped."""
        done = [Event() for _ in handoffs]
        failures: list[BaseException] = []

        def fail(error: BaseException) -> None:
            failures.append(error)
            for event in done:  # nobody may wait for what will never run
                event.set()

        def follow(lanes: Container[str]) -> None:
            try:
                for number, handoff in enumerate(handoffs):
                    if handoff.lane in lanes:
                        for earlier in handoff.after:
                            done[earlier].wait()
                        if failures:
                            return
                        segment(number)
                        done[number].set()
            except BaseException as error:
                fail(error)

        own, running = {HOST}, list[Future[None]]()
        try:
            for lane in dict.fromkeys(handoff.lane for handoff in handoffs if handoff.lane != HOST):
                if started := self._start(lane, partial(follow, {lane})):
                    running.append(started)
                else:
                    own.add(lane)
            follow(own)
            wait(running)
        except BaseException as error:
            fail(error)
            wait(running)
        if failures:
            raise failures[0]

    def _start(self, lane: str, work: Callable[[], None]) -> Future[None] | None:
        """None once the main thread has ended, or if the system has no thread to give."""
        if lane not in self._threads:
            self._threads[lane] = ThreadPoolExecutor(1, f"fissile-{lane}")
        try:
            return self._threads[lane].submit(work)
        except RuntimeError:
            del self._threads[lane]  # its queue may still hold the work
            return None
