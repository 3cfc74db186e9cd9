"""Computes a Dask array's chunks again for each pass, so that none is held from one to the next."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable
from functools import cached_property
from typing import Any

from fissile.ir.types import Shape


class Chunks:
    """The tasks that give each pass the chunks of `array`.

    The first pass uses the array's own. A later one gets copies, which are added to `layer` and
    wait for the totals before it. Data is not copied, nor is a task that all chunks depend on, such
    as one that opens a file or takes the array's mean.
    """

    def __init__(self, array: Any, layer: dict[Any, Any]) -> None:
        self._array, self._layer, self._token = array, layer, ""
        self._copied: set[Hashable] = set()

    def start_pass(self, token: str) -> None:
        self._token, self._copied = token, set()

    def task(self, position: Shape, totals: Any) -> Any:
        """A reference to a chunk, for a tile that takes `totals`."""
        from dask.task_spec import Task, TaskRef

        chunk = self._array.name, *position
        if not isinstance(totals, TaskRef) or chunk not in self._repeatable:
            return TaskRef(chunk)
        for key in _ancestors(self._repeatable, [chunk], self._copied):
            task, name = self._repeatable[key], self._name(key)
            if copies := {x: self._name(x) for x in task.dependencies if x in self._repeatable}:
                self._layer[name] = task.substitute(copies, key=name)
            else:
                self._layer[name] = Task(name, _first, task, totals)
            self._copied.add(key)
        return TaskRef(self._name(chunk))

    def _name(self, key: Hashable) -> Hashable:
        from dask.utils import key_split

        return f"{key_split(key)}-{self._token}", self._numbers[key]

    @cached_property
    def _numbers(self) -> dict[Hashable, int]:
        return {key: number for number, key in enumerate(sorted(self._repeatable, key=str))}

    @cached_property
    def _repeatable(self) -> dict[Hashable, Any]:
        """The array's tasks that may be copied."""
        from dask._task_spec import convert_legacy_graph
        from dask.task_spec import DataNode

        array = self._array
        tasks = convert_legacy_graph(dict(array.dask))
        corners = (0,) * array.ndim, tuple(n - 1 for n in array.numblocks)
        first, last = (_ancestors(tasks, [(array.name, *at)]) for at in corners)
        shared = first & last
        return {k: t for k, t in tasks.items() if k not in shared and not isinstance(t, DataNode)}


def _ancestors(
    tasks: dict[Hashable, Any], keys: Iterable[Hashable], known: Container[Hashable] = ()
) -> set[Hashable]:
    """These keys and the tasks that they depend on, up to those `known`."""
    found, pending = set(), list(keys)
    while pending:
        if (key := pending.pop()) in tasks and key not in found and key not in known:
            found.add(key)
            pending += tasks[key].dependencies
    return found


def _first(result: object, _: object) -> object:
    return result
