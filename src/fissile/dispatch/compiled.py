"""A traced graph, compiled and linked for this machine."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from fissile import compiler
from fissile.dispatch.plan import Plan
from fissile.errors import UnsupportedError
from fissile.ir.graph import Graph
from fissile.ir.types import Array
from fissile.options import Options
from fissile.passes.caches import give_caches_room
from fissile.plan.report import Report, make_report
from fissile.runtime.blobs import Blobs
from fissile.runtime.engine import Engine
from fissile.runtime.linked import LinkedProgram


class CompiledPlan(Plan):
    """A plan that still has its program, and the `graph` that the passes left."""

    executable: LinkedProgram

    def __init__(
        self, graph: Graph, executable: LinkedProgram, is_provisional: bool = False
    ) -> None:
        super().__init__(executable, graph.states)
        self.graph, self.program = graph, executable.program
        self.is_provisional = is_provisional
        """Whether it only stands in until a call brings inputs on which the model can be timed."""
        if is_provisional:
            self.direct = None

    @cached_property
    def general_report(self) -> Report:
        """Its numbers may be symbolic."""
        return make_report(self.graph, self.program)

    @property
    def report(self) -> Report:
        if self.program.scope is None:
            return self.general_report
        return self.executable.latest_binding()(self.general_report)


def make_plan(
    graph: Graph,
    options: Options,
    engine: Engine,
    blobs: Blobs | None = None,
    feeds: Mapping[str, Array] | None = None,
) -> CompiledPlan:
    is_provisional = False
    try:
        if options.sharing:
            from fissile.tuning.auto_split import choose_splits

            chosen = choose_splits(graph, options, engine, feeds or {})
            options, is_provisional = chosen, chosen.remarks != options.remarks
        if options.tune:
            from fissile.tuning.kernels import tune

            options = tune(graph, options, engine)
        graph = give_caches_room(compiler.optimise(graph, options, engine.machine))
        program = compiler.plan(graph, options, engine.machine)
        is_frugal = options.memory is not None
        return CompiledPlan(graph, LinkedProgram(program, engine, is_frugal, blobs), is_provisional)
    except MemoryError:
        raise UnsupportedError("there is not enough memory to compile the model") from None
