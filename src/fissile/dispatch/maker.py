"""Makes a variant: chooses which sizes are symbols and what they are tuned for, and traces."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from fissile.dispatch.compiled import CompiledPlan, make_plan
from fissile.dispatch.store import PlanStore
from fissile.errors import BudgetError, InputError, ModelError
from fissile.formats.source import UNNAMED, Examples, NeedsData, Source, TensorInfo, Tracing
from fissile.ir.graph import Graph
from fissile.ir.size import FIRST_CAPACITY, LARGEST_SYMBOL, Scope, Symbol, typical
from fissile.ir.size.polynomial import terms_of
from fissile.ir.types import Array, Shape
from fissile.options import Options
from fissile.runtime.engine import Engine
from fissile.sizes import LEAST
from fissile.targets.cpu import CPU
from fissile.targets.reference import Reference

_LEAST_TYPICAL, _LEAST_TYPICAL_BATCH, _RANGE = 64, 4, 16
"""A plan is tuned for a power of four, and serves sizes up to `_RANGE` times that."""
_FIRST_ELEMENTS = 2**18
"""Sizes that depend on data start with so little room that their product stays about this."""


@dataclass
class VariantMaker:
    _source: Source
    _declared: Mapping[str, TensorInfo]
    _options: Options
    _engine: Engine
    _store: PlanStore | None
    _capacities: dict[str, int]
    is_first: bool = True
    """Whether the model has no plan yet."""
    needs_data: bool = False
    """Whether a trace has failed for want of the inputs' values."""

    def at_sizes(self, shapes: Mapping[str, Shape]) -> CompiledPlan:
        """The plan for exactly these shapes. Raises `NeedsData` if only a call can tell how."""
        tracing = self._tracing(Examples.GUESSED, {}, {})
        try:
            return self._plan(shapes, tracing)
        except (ModelError, InputError) as error:
            if isinstance(error, NeedsData) or not tracing.reads_data:
                raise
            raise NeedsData(f"a size depends on the model's inputs\n  {error}") from None

    def _tracing(
        self, examples: Examples, feeds: Mapping[str, Array], observed: Mapping[str, int]
    ) -> Tracing:
        first = FIRST_CAPACITY if self._options.memory is None else 2
        return Tracing(Scope(self._capacities, first), examples, feeds, observed)

    def variant(
        self,
        shapes: Mapping[str, Shape],
        examples: Examples,
        feeds: Mapping[str, Array],
        observed: Mapping[str, int],
    ) -> CompiledPlan | None:
        """None if the model cannot be traced with so much left open."""
        options = self._options
        is_first = self.is_first
        may_spill = options.spill is not None and options.memory is not None
        has_fixed_code = may_spill or (is_first and (options.tune or options.memory == LEAST))
        is_portable = set(options.named_devices) <= {CPU, Reference.name} and not options.sharing
        try:
            if examples is not Examples.EXACT and is_portable and not has_fixed_code:
                # Code for any size has another least arena, so a refusal comes from fixed sizes.
                with suppress(BudgetError):
                    return self._general(
                        shapes, lambda: self._tracing(examples, feeds, observed), is_first
                    )
            return self._plan(shapes, self._tracing(examples, feeds, observed))
        except (ModelError, InputError) as error:
            if examples is Examples.EXACT:
                raise
            if isinstance(error, NeedsData):
                self.needs_data = True
            return None

    def _general(
        self, shapes: Mapping[str, Shape], begin: Callable[[], Tracing], is_first: bool
    ) -> CompiledPlan:
        tracing = begin()
        symbols = self._symbols(tracing.scope, shapes)
        graph = self._source.trace(_with_symbols(shapes, symbols), tracing)
        if is_first and any(symbol.is_pinned for symbol in symbols.values()):
            # A model that holds a size to one value is likely to be given no other.
            free, tracing = [at for at, symbol in symbols.items() if not symbol.is_pinned], begin()
            symbols = {
                at: x for at, x in self._symbols(tracing.scope, shapes).items() if at in free
            }
            tracing.scope.symbols[:] = dict.fromkeys(symbols.values())
            graph = self._source.trace(_with_symbols(shapes, symbols), tracing)
        with suppress(BudgetError):
            tracing.scope.tune_for({x: x.typical for x in symbols.values()})
            return self._planned(graph, tracing)
        tracing.scope.tune_for({x: x.example for x in symbols.values()})
        return self._planned(graph, tracing)

    def _symbols(self, scope: Scope, shapes: Mapping[str, Shape]) -> dict[tuple[str, int], Symbol]:
        """By input and axis. Sizes of 0 and 1 stay as they are, since they change what ops do."""
        shared: dict[object, Symbol] = {}
        found = {}
        for name, info in self._declared.items():
            for axis, size in enumerate(shapes[name]):
                label = info.shape[axis] if axis < len(info.shape) else UNNAMED
                if not isinstance(label, str) or size < 2:
                    continue
                label = f"{name}[{axis}]" if label == UNNAMED else label
                if (label, size) not in shared:
                    symbol = shared[label, size] = scope.symbol(label, size, low=2)
                    is_batch = axis == 0 and len(shapes[name]) > 1
                    symbol.typical = self._typical(size, is_batch)
                    symbol.high = min(_RANGE * symbol.typical, LARGEST_SYMBOL)
                found[name, axis] = shared[label, size]
        return found

    def _typical(self, size: int, is_batch: bool) -> int:
        """Calls of about the same size get the same plan, and so find its code in the cache."""
        if self._options.memory == LEAST:
            return size
        bits = (size - 1).bit_length()
        if self._options.memory is not None:
            return 2**bits  # type: ignore[no-any-return]
        return max(1 << bits + bits % 2, _LEAST_TYPICAL_BATCH if is_batch else _LEAST_TYPICAL)

    def _plan(self, shapes: Mapping[str, Shape], tracing: Tracing) -> CompiledPlan:
        return self._planned(self._source.trace(shapes, tracing), tracing)

    def _planned(self, graph: Graph, tracing: Tracing) -> CompiledPlan:
        scope, options = tracing.scope, self._options
        if tracing.reads_data:
            shared = round(_FIRST_ELEMENTS ** (1 / _data_degree(graph)))
            scope.first_capacity = min(scope.first_capacity, max(shared, 2))
        for symbol in scope.symbols:
            if symbol.is_data:
                room = scope.capacity_for(symbol)
                scope.tune_for(
                    {symbol: room if symbol.limit is None else min(room, typical(symbol.limit))}
                )
        sizes = (size for info in self._declared.values() for size in info.shape[1:])
        options = replace(options, has_open_sizes=any(isinstance(size, str) for size in sizes))
        if graph.scope is not None or not self.is_first:
            options = replace(options, tune=False)  # only the first size is worth timing
        if graph.scope is not None and options.sharing:
            remark = 'split="auto" had no effect, since the model has a loop or a size from data'
            options = replace(options, sharing=(), remarks=(remark,))
        tracing.check_guesses()
        with _budget_depends_on_data(tracing):
            plan = make_plan(
                graph,
                options,
                self._engine,
                self._store.blobs if self._store else None,
                tracing.feeds,
            )
        tracing.check_guesses()
        return plan


def _data_degree(graph: Graph) -> int:
    """The most sizes that depend on data which one tensor multiplies together, and at least 1."""
    sizes = {node.output.type.size for node in graph.nodes}
    degrees = (
        sum(any(symbol.is_data for symbol in atom.symbols) for atom in monomial)
        for size in sizes
        for monomial in terms_of(size)
    )
    return max([1, *degrees])


def _with_symbols(
    shapes: Mapping[str, Shape], symbols: Mapping[tuple[str, int], Symbol]
) -> dict[str, Shape]:
    return {
        name: tuple(
            symbols[name, a].size if (name, a) in symbols else n for a, n in enumerate(shape)
        )
        for name, shape in shapes.items()
    }


@contextmanager
def _budget_depends_on_data(tracing: Tracing) -> Iterator[None]:
    try:
        yield
    except BudgetError as error:
        if not any(symbol.capacity for symbol in tracing.scope.symbols):
            raise
        advice = "a size depends on data, so other inputs may need more\n  --memory min always runs"
        raise BudgetError(f"{error}\n  {advice}", error.minimum) from None
