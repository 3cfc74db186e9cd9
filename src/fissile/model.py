"""A compiled model: a plan for each set of sizes that it has met, and what they share."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fissile.dispatch.feeds import take_inputs, take_outputs
from fissile.dispatch.routes import Plan, Routes, Symbolic
from fissile.errors import Error, InputError, ModelError
from fissile.formats.load import resolve_shapes
from fissile.formats.source import NeedsData, Source, TensorInfo
from fissile.ir.types import Array, Shape, TensorType
from fissile.options import Options
from fissile.plan.report import Report
from fissile.runtime.engine import Engine
from fissile.runtime.room import new_output
from fissile.runtime.watch import Watch
from fissile.targets.cpu.machine import host

_AMPLE = 15360
"""A leading size that suits most models that cannot take 1, such as those of raw sound."""


class Model:
    """Made by `fissile.compile`. It may be run from several threads at once.

    A pickle holds the model, its options and its state. Unpickling compiles it for that machine.
    """

    def __init__(
        self, source: Source, shapes: Mapping[str, Iterable[int]] | None, options: Options
    ) -> None:
        self._source, self._options = source, options
        self._engine = Engine(host(), options.threads)
        self._routes = Routes(source, options, self._engine)
        self._latest: Plan | None = None
        self._states: dict[str, Array] = {}
        self._stateful = threading.RLock()
        self.inputs: Mapping[str, TensorInfo] = dict(source.inputs)
        """By name, in the file's order. A string in a shape is a size that follows each call."""
        self.outputs: Mapping[str, TensorInfo] = dict(source.outputs)
        self._pinned: dict[str, Shape] = {}
        is_given = shapes is not None and (not isinstance(shapes, Mapping) or len(shapes) > 0)
        if is_given or all(_is_sized(info) for info in source.inputs.values()):
            self._prepare(resolve_shapes(source, shapes), pinned=list(shapes or ()))

    def __reduce__(self) -> tuple[object, ...]:
        return Model, (self._source, self._pinned, self._options), {"_states": self._states}

    def __repr__(self) -> str:
        return f"<Model from {', '.join(self.inputs) or 'nothing'} to {', '.join(self.outputs)}>"

    def _prepare(self, shapes: Mapping[str, Shape], pinned: Sequence[str]) -> None:
        self._pinned = {name: shapes[name] for name in pinned}
        self.inputs = {
            name: replace(info, shape=shapes[name], ranked=True) if name in pinned else info
            for name, info in self.inputs.items()
        }
        try:
            graph = self._source.trace(shapes)
        except NeedsData:
            return
        except ModelError:
            if pinned or not self._takes_more_than_one():
                raise
            return
        self._latest = self._routes.prepare(graph, tuple(shapes[name] for name in self.inputs))
        if not any(map(_symbolic_axes, self.inputs.values())):
            types = self._latest.executable.program.outputs
            self.outputs = {
                name: replace(info, shape=types[name].shape, dtype=types[name].dtype, ranked=True)
                for name, info in self.outputs.items()
            }

    def _takes_more_than_one(self) -> bool:
        """Whether a model that fails with leading sizes of 1 is sound, and only needs larger."""
        shapes = {
            name: tuple(_AMPLE if isinstance(n, str) else n for n in info.shape)
            for name, info in self.inputs.items()
        }
        try:
            self._source.trace(shapes)
        except Error as error:
            return isinstance(error, NeedsData)
        return True

    @property
    def report(self) -> Report:
        """The plan for the shapes given, or for those last run."""
        return self._current().report

    def _current(self) -> Plan:
        if self._latest is None:
            self._source.trace(resolve_shapes(self._source, None))
        assert self._latest is not None, "tracing says what is missing"
        return self._latest

    def _plan_for(self, feeds: object) -> Plan:
        """The plan that a run on `feeds` would follow."""
        plan, _ = self._routes.find(take_inputs(feeds, self.inputs), self._check)
        self._latest = plan
        return plan

    def reset(self) -> None:
        """Zeroes the state that a TFLite model keeps between runs."""
        with self._stateful:
            self._states = {}

    def run(
        self, feeds: Mapping[str, object], out: Mapping[str, Array] | None = None
    ) -> dict[str, Array]:
        """The outputs by name. Those named in `out` are written into its arrays."""
        return self._run(feeds, out, None)

    def _run(
        self, feeds: object, out: Mapping[str, Array] | None, watch: Watch | None
    ) -> dict[str, Array]:
        inputs = take_inputs(feeds, self.inputs)
        plan, operands = self._routes.find(inputs, self._check)
        self._latest = plan
        given = {} if out is None else take_outputs(out, self._output_types(plan), inputs)
        if watch is not None:
            watch.begin(plan.executable.program)
        if not plan.graph.states:
            return self._execute(plan, operands, given, watch)
        with self._stateful:
            results = self._execute(plan, inputs, given, watch)
            self._states = {name: results.pop(output) for name, output in plan.graph.states.items()}
            return results

    def _output_types(self, plan: Plan) -> dict[str, TensorType]:
        return {name: plan.executable.program.outputs[name] for name in self.outputs}

    def _execute(
        self,
        plan: Plan,
        inputs: Sequence[Array],
        given: Mapping[str, Array],
        watch: Watch | None = None,
    ) -> dict[str, Array]:
        program = plan.executable.program
        if plan.graph.states:
            named = dict(zip(self.inputs, inputs, strict=True))
            inputs = [
                named[name] if name in named else self._state(name, type)
                for name, type in program.inputs.items()
            ]
        results = {
            name: given[name] if name in given else new_output(name, type)
            for name, type in program.outputs.items()
        }
        plan.executable.run([*inputs, *results.values()], watch)
        return results

    def _state(self, name: str, type: TensorType) -> Array:
        kept = self._states.get(name)
        if kept is not None and kept.shape == type.shape:
            return kept
        return np.full(
            type.shape, type.quantization.zero_point[0] if type.quantization else 0, type.dtype
        )

    def _check(self, inputs: Sequence[Array]) -> Symbolic:
        given = {name: x.shape for name, x in zip(self.inputs, inputs, strict=True)}
        shapes = resolve_shapes(self._source, given)
        for name, info in self.inputs.items():
            if info.ranked and not _symbolic_axes(info) and shapes[name] != info.shape:
                raise InputError(
                    f"input {name!r} was compiled for {info.shape}, but {shapes[name]} came"
                )
        return {name: _symbolic_axes(info) for name, info in self.inputs.items()}


def _symbolic_axes(info: TensorInfo) -> frozenset[int]:
    return frozenset(axis for axis, size in enumerate(info.shape) if isinstance(size, str))


def _is_sized(info: TensorInfo) -> bool:
    """A leading symbolic size is 1 until a call says otherwise."""
    return info.ranked and _symbolic_axes(info) <= {0}
