"""What runs in a worker: one model for each process, with a plan for each pass."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fissile.dispatch.compiled import CompiledPlan, make_plan
from fissile.dispatch.feeds import take_inputs
from fissile.errors import BudgetError, ModelError
from fissile.formats.source import GraphSource
from fissile.ir.access import Region, index, relative
from fissile.ir.graph import Graph
from fissile.ir.types import Array
from fissile.options import Options
from fissile.runtime.engine import Engine
from fissile.runtime.executable import Executable
from fissile.sizes import LEAST
from fissile.targets.cpu import CPU
from fissile.targets.cpu.machine import host
from fissile.tiles.extents import with_symbolic_extents
from fissile.tiles.grid import tiler_for
from fissile.tiles.serialisation import deserialise
from fissile.tiles.totals import Folds, PartialResults, folded, kept, masks
from fissile.tiles.windows import Window, Windows, tile_key

Totals: TypeAlias = Mapping[str, Array]
TileResult: TypeAlias = dict[str, Array] | PartialResults

KEPT_MODELS, KEPT_PLANS = 4, 64

_loading = threading.Lock()


@dataclass(frozen=True)
class TileJob:
    """The serialised graph and the options that a pass's tiles share. A worker gets them once."""

    model: str
    """A digest of all the passes, and of how they run."""
    number: int
    graph: bytes = field(compare=False, repr=False)
    sizes: Mapping[int, int] = field(compare=False)
    """For each axis of the input that is cut, a tile's usual size."""
    diagonal: Sequence[Mapping[str, Region]] = field(compare=False)
    """The tiles for whose size the plan is made."""
    options: Options = field(compare=False)
    folds: Folds = field(compare=False)


class TileRegions(NamedTuple):
    """The regions of the outputs that one tile computes, and those of the array that it reads."""

    wanted: Mapping[str, Region]
    reads: Sequence[Region]
    """Where the tile's inputs lie in the array, which may hold more items than the model takes."""
    totals: Sequence[tuple[str, Region]]
    """The regions of earlier passes' totals, which are its other inputs."""


class PassRunner:
    """Runs the tiles of one pass.

    One plan serves every tile that has a window. Any other tile runs its own restricted graph, and
    shares that plan with those that differ from it only in where they lie.
    """

    def __init__(self, job: TileJob, engine: Engine) -> None:
        graph = deserialise(job.graph)
        self.engine, self._job, name = engine, job, graph.inputs[0].name
        self._tiler = tiler_for(graph, tuple(job.sizes))
        self._windows = Windows(self._tiler, job.sizes, job.diagonal)
        self._declared = {name: GraphSource(graph).inputs[name]}
        self._own_plans: OrderedDict[Hashable, CompiledPlan] = OrderedDict()
        self._planning = threading.Lock()

    def run(
        self, wanted: Mapping[str, Region], parts: Sequence[Array], totals: Sequence[Array]
    ) -> dict[str, Array]:
        """Computes regions of the outputs from what they read of the image and of the totals."""
        tile = self._tiler.extract(wanted)
        taken = [take_inputs(part, self._declared)[0] for part in parts]
        inputs = [*taken, *map(np.ascontiguousarray, totals)]
        for window in self._windows.candidates(wanted, tile) if parts else ():
            if (results := self._run_window(window, inputs)) is not None:
                return results
        return self._own_plan(tile, bool(parts)).executable.run(inputs)

    def _run_window(self, window: Window, inputs: Sequence[Array]) -> dict[str, Array] | None:
        """The tile's results from the shared plan, or None if that refuses the window's size."""
        with self._planning:
            plan, folds = self._shared_plan, self._job.folds
        feeds = [*window.feeds(inputs), *masks(window.graph, folds, window.wanted)]
        if plan is None or not _serves(plan.executable, feeds):
            return None
        results = plan.executable.run(feeds)
        return {
            name: results[name][index(kept(folds, name, region))].copy()
            for name, region in window.wanted.items()
        }

    @cached_property
    def _shared_plan(self) -> CompiledPlan | None:
        """The plan for all windows, or None if it exceeds the budget, which a tile may yet fit."""
        windows, folds = self._windows, self._job.folds
        with suppress(BudgetError, ModelError):
            return self._compile(
                folded(windows.usual_graph(), folds, is_masked=True),
                lambda: folded(windows.symbolic_graph(), folds, is_masked=True),
            )
        return None

    def _own_plan(self, tile: Graph, reads_image: bool) -> CompiledPlan:
        key, plans = tile_key(tile), self._own_plans
        with self._planning:
            if key not in plans:
                graph, sizes = folded(tile, self._job.folds), self._job.sizes if reads_image else {}
                plans[key] = self._compile(graph, lambda: with_symbolic_extents(graph, sizes))
                if len(plans) > KEPT_PLANS:
                    plans.popitem(last=False)
            plans.move_to_end(key)
            return plans[key]

    def _compile(self, fixed: Graph, symbolic: Callable[[], Graph]) -> CompiledPlan:
        options = self._job.options
        is_cpu = options.named_devices == [CPU] and not (options.splits or options.sharing)
        if is_cpu and options.memory != LEAST and options.spill is None:
            # Code for any size has another least arena, so a refusal comes from fixed sizes.
            with suppress(BudgetError):
                return make_plan(symbolic(), options, self.engine)
        return make_plan(fixed, options, self.engine)


def _serves(executable: Executable, feeds: Sequence[Array]) -> bool:
    shapes = [x.shape for x in feeds]
    if executable.image.is_symbolic:
        return executable.accepts(shapes)
    return shapes == [x.shape for x in executable.image.inputs.values()]


@lru_cache(KEPT_MODELS)
def _runners(model: str) -> dict[TileJob, PassRunner]:
    """The runners that this process has made for the passes of a model."""
    return {}


def runner_for(job: TileJob) -> PassRunner:
    """The passes of a model share an engine, and so their arenas, code and packed weights."""
    with _loading:
        runners, options = _runners(job.model), job.options
        if job not in runners:
            engine = next((runner.engine for runner in runners.values()), None)
            runners[job] = PassRunner(job, engine or Engine(host(), options.threads, options.spill))
        return runners[job]


def _run(job: TileJob, tile: TileRegions, totals: Totals, parts: Sequence[Array]) -> TileResult:
    known = [totals[name][index(region)] for name, region in tile.totals]
    results = runner_for(job).run(tile.wanted, parts, known)
    if not job.folds:
        return results
    return {(name, kept(job.folds, name, at)): results[name] for name, at in tile.wanted.items()}


def run_from_store(job: TileJob, tile: TileRegions, totals: Totals, store: Any) -> TileResult:
    """Runs a tile that reads its own halo, so that no chunk is held for it."""
    return _run(job, tile, totals, [store[index(read)] for read in tile.reads])


def run_from_pieces(
    job: TileJob,
    tile: TileRegions,
    totals: Totals,
    places: Sequence[tuple[int, Region]],
    *pieces: Array,
) -> TileResult:
    """Runs a tile on pieces of chunks. `places` gives each piece's read, by number, and region."""
    # A Dask array's declared type is only a guess at that of its chunks.
    dtypes = {piece.dtype for piece in pieces}
    parts = [np.empty([i.size for i in read], np.result_type(*dtypes)) for read in tile.reads]
    for (read, region), piece in zip(places, pieces, strict=True):
        parts[read][index(relative(region, tile.reads[read]))] = piece
    return _run(job, tile, totals, parts)


def cut_piece(chunk: Array, region: Region) -> Array:
    """Copies a region of a chunk, so that a thin strip does not keep its chunk alive."""
    return np.array(chunk[index(region)])
