"""What stands behind a `Model`: its plans, its state, and what the plans share."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar, cast

from fissile.dispatch.cached_source import CachedSource
from fissile.dispatch.feeds import take_inputs, take_outputs
from fissile.dispatch.plan import Plan
from fissile.dispatch.selection import Selection
from fissile.dispatch.store import PlanStore
from fissile.dispatch.variants import Variants
from fissile.errors import InputError, ModelError
from fissile.formats.load import resolve_shapes
from fissile.formats.source import NeedsData, Source, TensorInfo
from fissile.ir.draws import DRAWS, NEXT_DRAWS, draws_for
from fissile.ir.types import Array, Shape, TensorType, initial_state
from fissile.options import Options
from fissile.runtime.engine import Engine
from fissile.targets.cpu.machine import host

if TYPE_CHECKING:
    from fissile.dispatch.compiled import CompiledPlan
    from fissile.plan.report import Report
    from fissile.runtime.cancellation import Cancellation
    from fissile.runtime.direct import DirectCall
    from fissile.runtime.profiler import Profiler

T = TypeVar("T")


class Dispatcher:
    """Takes each call to the plan for its sizes. Several threads may call it at once.

    Unless it `checks_scalars`, an input that is declared as a scalar may have any shape.
    """

    def __init__(
        self,
        source: Source,
        shapes: Mapping[str, Iterable[int]] | None,
        options: Options,
        checks_scalars: bool = True,
    ) -> None:
        self.source, self.options, self._checks_scalars = source, options, checks_scalars
        self.engine = Engine(host(), options.threads, options.spill)
        self._store = (
            PlanStore(source, options, self.engine) if isinstance(source, CachedSource) else None
        )
        self._variants: dict[tuple[tuple[str, ...], frozenset[str] | None], Variants] = {}
        """By the inputs that are fed, which may include some that have defaults, and by the
        outputs that are wanted, unless that is all of them."""
        self._runs = 0
        self.has_entropy = True
        """If not, unseeded draws are repeatable too, so that two ways to run can be compared."""
        self._latest: Plan | None = None
        self._untimed: Callable[[], Plan] | None = None
        """Makes the plan of `split="auto"` on made-up inputs, if it is asked for before a call."""
        self.direct: DirectCall | None = None
        """The latest plan's quick way to all the outputs, which a caller may try before `run`."""
        self._states: dict[str, Array] = {}
        self._stateful = threading.RLock()
        self.inputs: Mapping[str, TensorInfo] = dict(source.inputs)
        self.outputs: Mapping[str, TensorInfo] = dict(source.outputs)
        self._defaults = dict(source.defaults)
        self._pinned: dict[str, Shape] = {}
        """The shapes that the user gave. They no longer follow each call."""
        is_given = shapes is not None and (not isinstance(shapes, Mapping) or len(shapes) > 0)
        if is_given or all(_is_sized(info) for info in source.inputs.values()):
            self._prepare(resolve_shapes(source, shapes), pinned=list(shapes or ()))

    def __reduce__(self) -> tuple[object, ...]:
        kept = {"_states": self._states, "_runs": self._runs}
        return Dispatcher, (self.source, self._pinned, self.options, self._checks_scalars), kept

    def _prepare(self, shapes: Mapping[str, Shape], pinned: Sequence[str]) -> None:
        """Plans before the first call, unless only a call can tell which plan is needed."""
        self._pinned = {name: shapes[name] for name in pinned}
        self.inputs, self._defaults = (
            {
                name: replace(info, shape=shapes[name], ranked=True) if name in pinned else info
                for name, info in declared.items()
            }
            for declared in (self.inputs, self._defaults)
        )
        is_symbolic = any(map(_symbolic_axes, self.inputs.values()))
        try:
            fed = {
                name: info
                for name, info in {**self.inputs, **self._defaults}.items()
                if name in shapes
            }
            if self.options.sharing:  # the first call brings the inputs to time it on
                plan = self._unshared(fed).prepare(shapes)
                self._untimed = partial(self.variants(fed).prepare, shapes)
            else:
                self._set_latest(plan := self.variants(fed).prepare(shapes))
        except NeedsData:
            return
        except ModelError:
            if is_symbolic:  # A leading size was taken as 1, and a call may bring one that suits.
                return
            raise
        image = plan.executable.image
        types = image.outputs
        self.outputs = {
            name: replace(info, dtype=types[name].dtype)
            if is_symbolic or name in image.varying
            else replace(info, shape=types[name].shape, dtype=types[name].dtype, ranked=True)
            for name, info in self.outputs.items()
        }

    def _unshared(self, declared: Mapping[str, TensorInfo]) -> Variants:
        """Plans for the CPU alone, which show the outputs' types and the model's faults."""
        options = replace(self.options, sharing=(), devices=Options.devices, tune=False)
        return Variants(self.source, declared, options, self.engine)

    def variants(
        self,
        declared: Mapping[str, TensorInfo] | None = None,
        wanted: Collection[str] | None = None,
    ) -> Variants:
        """The plans for calls that feed these inputs, or just those without defaults."""
        declared = self.inputs if declared is None else declared
        some = frozenset(wanted) if wanted and len(self.outputs) > 1 else None
        key = tuple(declared), some if some and len(some) < len(self.outputs) else None
        if (found := self._variants.get(key)) is None:
            source = Selection(self.source, key[1]) if key[1] else self.source
            new = Variants(source, declared, self.options, self.engine, self._store)
            found = self._variants.setdefault(key, new)
        return found

    @property
    def report(self) -> Report:
        return self._latest_plan().report

    def current_plan(self) -> CompiledPlan:
        """The plan for the shapes given, or for those last run.

        A plan from the cache has no program to show, so tools give the dispatcher a parsed source.
        """
        assert self._store is None
        return cast("CompiledPlan", self._latest_plan())

    def _set_latest(self, plan: Plan) -> None:
        gives_all = len(plan.executable.image.outputs) == len(self.outputs)
        self._latest, self.direct = plan, plan.direct if gives_all else None

    def _latest_plan(self) -> Plan:
        if self._latest is None and self._untimed is not None:
            self._set_latest(self._untimed())
        if self._latest is None:
            self.source.trace(resolve_shapes(self.source, self._pinned))
        assert self._latest is not None, "tracing says what is missing"
        return self._latest

    def plan_for(self, feeds: object) -> CompiledPlan:
        """The plan that a run on `feeds` would follow. It becomes the current one."""
        self.output_types(feeds)
        return self.current_plan()

    def output_types(self, feeds: object) -> dict[str, TensorType]:
        """Those of a run on `feeds`. Where they depend on data, it takes a run to tell."""
        declared, inputs = self._take(feeds)
        draws = draws_for(self._runs, self.has_entropy) if self.source.is_random else None

        def use(plan: Plan) -> dict[str, TensorType]:
            types = plan.executable.output_types(self._operands(plan, declared, inputs, draws))
            self._set_latest(plan)
            return {name: types[name] for name in self.outputs}

        return self._attempt(declared, inputs, draws, use)

    def reset(self) -> None:
        with self._stateful:
            self._states, self._runs = {}, 0

    def run(
        self,
        feeds: object,
        out: Mapping[str, Array] | None = None,
        profiler: Profiler | None = None,
        wanted: Collection[str] | None = None,
        cancellation: Cancellation | None = None,
    ) -> dict[str, Array]:
        """As `Model.run`. A `profiler` is told the run's progress and times.

        With `wanted`, only those outputs are computed.
        """
        if cancellation is not None:
            cancellation.check()
        declared, inputs = self._take(feeds)
        given = None if out is None else partial(self._take_outputs, out, inputs)
        draws = draws_for(self._count_run(), self.has_entropy) if self.source.is_random else None

        def use(plan: Plan) -> dict[str, Array]:
            run, states = plan.executable.run, plan.states
            if not states:
                results = run(inputs, given, profiler, cancellation)
            elif draws is not None:  # Each run has its own draws, so runs need not take turns.
                results = run([*inputs, draws], given, profiler, cancellation)
                del results[NEXT_DRAWS]
            else:
                with self._stateful:
                    results = run(
                        self._operands(plan, declared, inputs, draws), given, profiler, cancellation
                    )
                    self._states = {name: results.pop(output) for name, output in states.items()}
            self._set_latest(plan)
            return results

        return self._attempt(declared, inputs, draws, use, wanted)

    def _take(self, feeds: object) -> tuple[Mapping[str, TensorInfo], list[Array]]:
        declared = self.inputs
        if self._defaults and isinstance(feeds, Mapping):
            declared = {**declared, **{x: y for x, y in self._defaults.items() if x in feeds}}
        return declared, take_inputs(feeds, declared)

    def _attempt(
        self,
        declared: Mapping[str, TensorInfo],
        inputs: Sequence[Array],
        draws: Array | None,
        use: Callable[[Plan], T],
        wanted: Collection[str] | None = None,
    ) -> T:
        variants = self.variants(declared, wanted)
        if (plan := variants.fixed.get(tuple([x.shape for x in inputs]))) is not None:
            return use(plan)

        def feeds() -> dict[str, Array]:
            self._check(declared, inputs)
            named = dict(zip(declared, inputs, strict=True))
            return {**self._states, **named, **({} if draws is None else {DRAWS: draws})}

        return variants.attempt(inputs, use, feeds)

    def _count_run(self) -> int:
        with self._stateful:
            self._runs += 1
            return self._runs - 1

    def _take_outputs(
        self, out: object, inputs: Sequence[Array], types: Mapping[str, TensorType]
    ) -> dict[str, Array]:
        shown = {name: types[name] for name in self.outputs if name in types}
        return take_outputs(out, shown, inputs, self.source.files)

    def _operands(
        self, plan: Plan, names: Iterable[str], inputs: Sequence[Array], draws: Array | None
    ) -> list[Array]:
        """The plan's inputs: the caller's, and the states."""
        named = dict(zip(names, inputs, strict=True)) | ({} if draws is None else {DRAWS: draws})
        return [
            named[name] if name in named else self._state(name, type)
            for name, type in plan.executable.image.inputs.items()
        ]

    def _state(self, name: str, type: TensorType) -> Array:
        kept = self._states.get(name)
        return kept if kept is not None and kept.shape == type.shape else initial_state(type)

    def _check(self, declared: Mapping[str, TensorInfo], inputs: Sequence[Array]) -> None:
        """Refuses shapes that the model cannot take."""
        given = {name: x.shape for name, x in zip(declared, inputs, strict=True)}
        if not self._checks_scalars:
            given |= {name: () for name, info in declared.items() if info.ranked and not info.shape}
        shapes = resolve_shapes(self.source, given)
        for name, info in declared.items():
            if info.ranked and not _symbolic_axes(info) and shapes[name] != info.shape:
                raise InputError(
                    f"input {name!r} was compiled for {info.shape}, but {shapes[name]} came"
                )


def _symbolic_axes(info: TensorInfo) -> frozenset[int]:
    return frozenset(axis for axis, size in enumerate(info.shape) if isinstance(size, str))


def _is_sized(info: TensorInfo) -> bool:
    """A leading symbolic size is 1 until a call says otherwise."""
    return info.ranked and _symbolic_axes(info) <= {0}
