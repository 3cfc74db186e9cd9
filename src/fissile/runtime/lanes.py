"""Runs segments on several devices at once, each as soon as those that it waits for are done."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from fissile.plan.placement import HOST
from fissile.plan.program import Handoff


class Lanes:
    """A thread for each device. The host's lane is the caller's own thread."""

    def __init__(self) -> None:
        self._threads: dict[str, ThreadPoolExecutor] = {}

    def run(self, handoffs: Sequence[Handoff], segment: Callable[[int], None]) -> None:
        """The first failure is raised once every lane has stopped."""
        done: list[Future[None]] = [Future() for _ in handoffs]
        failures: list[BaseException] = []

        def follow(lane: str) -> None:
            own = [i for i, handoff in enumerate(handoffs) if handoff.lane == lane]
            try:
                for number in own:
                    for earlier in handoffs[number].after:
                        done[earlier].result()
                    if failures:
                        return
                    segment(number)
                    done[number].set_result(None)
            except BaseException as error:
                failures.append(error)
            finally:
                for number in own:  # nobody may wait for what will never run
                    if not done[number].done():
                        done[number].set_result(None)

        devices = dict.fromkeys(handoff.lane for handoff in handoffs if handoff.lane != HOST)
        running: list[Future[None]] = []
        try:
            running += (self._thread(lane).submit(follow, lane) for lane in devices)
        except BaseException as error:
            failures.append(error)
        follow(HOST)
        try:
            wait(running)
        except BaseException as error:
            failures.append(error)
            wait(running)
        if failures:
            raise failures[0]

    def _thread(self, lane: str) -> ThreadPoolExecutor:
        if lane not in self._threads:
            self._threads[lane] = ThreadPoolExecutor(1, f"fissile-{lane}")
        return self._threads[lane]
