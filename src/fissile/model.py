"""A compiled model: a plan for each set of sizes that it has met, and what they share."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fissile import compiler
from fissile.errors import InputError
from fissile.feeds import take_inputs, take_outputs
from fissile.formats.load import resolve_shapes
from fissile.formats.source import NeedsData, Source, TensorInfo
from fissile.ir.graph import Graph
from fissile.ir.types import Array, Shape, TensorType
from fissile.options import Options
from fissile.plan.report import Report, make_report
from fissile.runtime.engine import Engine
from fissile.runtime.executable import Executable
from fissile.runtime.watch import Watch
from fissile.targets.cpu.machine import host

MOST_PLANS = 256


@dataclass
class Plan:
    graph: Graph
    executable: Executable
    is_guard: bool
    """A guard computes a value that later shapes depend on. Its answer picks the next plan."""

    @cached_property
    def report(self) -> Report:
        return make_report(self.graph, self.executable.program)


class Model:
    """Made by `fissile.compile`. It may be run from several threads at once."""

    def __init__(
        self, source: Source, shapes: Mapping[str, Iterable[int]] | None, options: Options
    ) -> None:
        self._source, self._options = source, options
        self._engine = Engine(host(), options.threads)
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._latest: Plan | None = None
        self._first_shapes: Mapping[str, Shape] | None = None
        self._states: dict[str, Array] = {}
        self._planning, self._stateful = threading.RLock(), threading.RLock()
        self.inputs: Mapping[str, TensorInfo] = dict(source.inputs)
        """By name, in the file's order. A string in a shape is a size that follows each call."""
        self.outputs: Mapping[str, TensorInfo] = dict(source.outputs)
        if shapes or all(_is_sized(info) for info in source.inputs.values()):
            self._prepare(resolve_shapes(source, shapes), pinned=list(shapes or ()))

    def _prepare(self, shapes: Mapping[str, Shape], pinned: Sequence[str]) -> None:
        self.inputs = {
            name: replace(info, shape=shapes[name], ranked=True) if name in pinned else info
            for name, info in self.inputs.items()
        }
        try:
            graph = self._source.trace(shapes)
        except NeedsData:
            return
        self._latest = self._plan(
            (tuple(shapes[name] for name in self.inputs),), graph, shapes, is_guard=False
        )
        if not any(map(_symbolic_axes, self.inputs.values())):
            types = self._latest.executable.program.outputs
            self.outputs = {
                name: replace(info, shape=types[name].shape, ranked=True)
                for name, info in self.outputs.items()
            }

    @property
    def report(self) -> Report:
        """The plan for the shapes given, or for those last run."""
        return self._current().report

    def _current(self) -> Plan:
        if self._latest is None:
            self._source.trace(resolve_shapes(self._source, None))
        assert self._latest is not None, "tracing says what is missing"
        return self._latest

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
        plan = self._latest = self._find(inputs)
        given = {} if out is None else take_outputs(out, self._output_types(plan), inputs)
        if watch is not None:
            watch.begin(plan.executable.program)
        if not plan.graph.states:
            return self._execute(plan, inputs, given, watch)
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
            name: given[name] if name in given else np.empty(type.shape, type.dtype)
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

    def _find(self, inputs: Sequence[Array]) -> Plan:
        """A plan's key is the input shapes, then the answer of each guard before it."""
        key: tuple[Hashable, ...] = (tuple([x.shape for x in inputs]),)
        while (plan := self._plans.get(key)) is not None and plan.is_guard:
            key += (_fingerprint(self._execute(plan, inputs, {})),)
        if plan is None:
            with self._planning:
                return self._trace(inputs)
        return plan

    def _trace(self, inputs: Sequence[Array]) -> Plan:
        shapes = self._checked_shapes(inputs)
        key: list[Hashable] = [tuple(shapes.values())]

        def resolve(guard: Graph) -> dict[str, Array]:
            answer = self._execute(self._plan(tuple(key), guard, shapes, is_guard=True), inputs, {})
            key.append(_fingerprint(answer))
            return answer

        graph = self._source.trace(shapes, resolve)
        return self._plan(tuple(key), graph, shapes, is_guard=False)

    def _checked_shapes(self, inputs: Sequence[Array]) -> dict[str, Shape]:
        shapes = resolve_shapes(
            self._source, {name: x.shape for name, x in zip(self.inputs, inputs, strict=True)}
        )
        for name, info in self.inputs.items():
            if info.ranked and not _symbolic_axes(info) and shapes[name] != info.shape:
                raise InputError(
                    f"input {name!r} was compiled for {info.shape}, but {shapes[name]} came"
                )
        return {name: shapes[name] for name in self.inputs}

    def _plan(
        self, key: Hashable, graph: Graph, shapes: Mapping[str, Shape], is_guard: bool
    ) -> Plan:
        if key in self._plans:
            return self._plans[key]
        # The first size gets code with every extent constant, and all later sizes share theirs.
        self._first_shapes = self._first_shapes or shapes
        symbolic = None
        if shapes != self._first_shapes:
            symbolic = {name: _symbolic_axes(info) for name, info in self.inputs.items()}
        # A guard is a fragment, which need not have the nodes that splits and hints name.
        options = replace(self._options, splits=(), hints={}) if is_guard else self._options
        graph = compiler.optimise(graph, options, self._engine.machine)
        program = compiler.plan(graph, options, self._engine.machine, symbolic)
        plan = self._plans[key] = Plan(graph, Executable(program, self._engine), is_guard)
        if len(self._plans) > MOST_PLANS:
            self._plans.popitem(last=False)
        return plan


def _symbolic_axes(info: TensorInfo) -> frozenset[int]:
    return frozenset(axis for axis, size in enumerate(info.shape) if isinstance(size, str))


def _is_sized(info: TensorInfo) -> bool:
    """A leading symbolic size is 1 until a call says otherwise."""
    return info.ranked and _symbolic_axes(info) <= {0}


def _fingerprint(answer: Mapping[str, Array]) -> Hashable:
    return tuple((x.shape, x.tobytes()) for x in answer.values())
