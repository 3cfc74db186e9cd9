"""`fissile.map_tiles`: a model's tiles as a Dask graph."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from hashlib import blake2b
from importlib.util import find_spec
from inspect import signature
from itertools import accumulate, product
from operator import getitem
from typing import Any

import numpy as np

from fissile import compiler
from fissile.dispatch.feeds import take_inputs
from fissile.errors import InputError, UnsupportedError, missing_extra
from fissile.formats.load import load, parse_shapes, resize, resolve_shapes
from fissile.formats.source import NeedsData, Source
from fissile.ir.access import Interval, Region, intersection, relative
from fissile.ir.graph import Graph
from fissile.ir.types import Shape, TensorType
from fissile.options import Options
from fissile.targets.cpu.machine import host
from fissile.tiles.chunks import Chunks
from fissile.tiles.grid import TileGrid, make_grid
from fissile.tiles.passes import Pass, passes_of
from fissile.tiles.serialisation import serialise
from fissile.tiles.stores import is_zarr, store_behind
from fissile.tiles.totals import assembled, merged
from fissile.tiles.worker import TileJob, TileRegions, cut_piece, run_from_pieces, run_from_store
from fissile.tiles.wrapping import unwrap

_MERGED = 16
"""The number of partial results that one task merges."""


def map_tiles(source: object, array: Any, **compile_options: Any) -> Any:
    """Runs a model over a Dask array in tiles, and returns the lazy output.

    The result equals that of running the whole array at once, whatever its chunks. Each statistic
    of the whole image, such as an instance norm, takes a further pass over the array. A model with
    several outputs gives a dict of Dask arrays; compute them together, as they share their tiles.

    Args:
        source: A model with one input, as `fissile.compile` takes it.
        array: A Dask or Zarr array in the layout of the model's input.
        compile_options: Those of `fissile.compile`. They apply to each tile, and `threads`
            defaults to 1, since Dask already runs a task on every core.
    """
    require_extra("dask")
    shapes = parse_shapes(compile_options.pop("shapes", None))
    key = compile_options.pop("signature", None)
    options = _checked(compile_options)
    model = resize(load(source, key), shapes)
    array = _as_input(array, model)
    items, graph = _trace(model, array, shapes)
    # Quantisation is folded and hints are matched before slices come between the nodes.
    graph = unwrap(compiler.transform(graph, replace(options, splits=(), sharing=()), host().lanes))
    chunk, options = tuple(map(max, array.chunks)), replace(options, hints={})
    tasks = _Tasks(array, items)
    passes = passes_of(graph, chunk)
    *earlier, last = _jobs(passes, chunk, options)
    for number, (job, grid) in enumerate(earlier, 1):
        tasks.add_totals(job, grid, {x.name for each in passes[number:] for x in each.graph.inputs})
    outputs = tasks.add_outputs(*last)
    return outputs if len(outputs) > 1 else next(iter(outputs.values()))


def _jobs(passes: Sequence[Pass], chunk: Shape, options: Options) -> list[tuple[TileJob, TileGrid]]:
    graphs = [serialise(each.graph) for each in passes]
    grids = [make_grid(each.graph, chunk) for each in passes]
    hashes = [blake2b(graph).digest() for graph in graphs]
    model = _token(hashes, [grid.sizes for grid in grids], [x.folds for x in passes], options)
    return [
        (TileJob(model, number, graph, grid.sizes, grid.diagonal(), options, each.folds), grid)
        for number, (each, graph, grid) in enumerate(zip(passes, graphs, grids, strict=True))
    ]


def require_extra(*packages: str) -> None:
    if missing := [name for name in packages if find_spec(name) is None]:
        raise missing_extra("dask", f"running in tiles needs {' and '.join(missing)}")


def _checked(given: Mapping[str, Any]) -> Options:
    known = signature(Options.checked).parameters
    if unknown := [name for name in given if name not in known]:
        raise InputError(f"there is no option {unknown[0]!r}; there are {', '.join(known)}")
    if given.get("tune"):
        raise InputError("tune is for one input size, and tiles share code among several")
    threads = given.get("threads")
    return Options.checked(**{**given, "threads": 1 if threads is None else threads})


def _as_input(array: Any, model: Source) -> Any:
    import dask.array as da

    if len(model.inputs) != 1:
        names = ", ".join(map(repr, model.inputs)) or "none"
        raise UnsupportedError(f"tiles need a model with one input, and this one has {names}")
    ((name, info),) = model.inputs.items()
    array = da.from_zarr(array) if is_zarr(array) else array
    if not isinstance(array, da.Array):
        raise InputError(
            f"tiles need a Dask or Zarr array, not {type(array).__name__}\n"
            "  make one with dask.array.from_array(x, chunks=...)"
        )
    if np.isnan(array.shape).any():
        raise InputError("the array's chunks have unknown sizes\n  call compute_chunk_sizes()")
    came = TensorType(array.shape, array.dtype)
    if not array.size:
        raise InputError(f"the array is empty: {came}")
    try:
        take_inputs({name: np.zeros(0, array.dtype)}, {name: replace(info, shape=(0,))})
    except InputError:
        raise InputError(f"input {name!r} must be {info.dtype.name}, but {came} came") from None
    if array.ndim + 1 != len(info.shape):
        return array
    # Unlike an index, this keeps the array in a form that `store_behind` can see through.
    return array.map_blocks(np.expand_dims, 0, new_axis=0, dtype=array.dtype)


def _trace(model: Source, array: Any, shapes: Any) -> tuple[int, Graph]:
    """How many times the array holds the graph's input along its first axis, and the graph."""
    ((name, info),) = model.inputs.items()
    shape: Shape = tuple(map(int, array.shape))
    items = shape[0] if info.shape[:1] == (1,) and len(shape) == len(info.shape) else 1
    shape = (1, *shape[1:]) if items > 1 else shape
    if shapes and (given := resolve_shapes(model, shapes)[name]) != shape:
        raise InputError(f"input {name!r} was given the shape {given}, but the array has {shape}")
    try:
        graph = model.trace(resolve_shapes(model, {name: shape}))
    except NeedsData as error:
        raise UnsupportedError(f"the model cannot run in tiles: {error}") from None
    if graph.states:
        state = next(iter(graph.states))
        raise UnsupportedError(f"the model cannot run in tiles: it keeps the state {state!r}")
    for output, x in graph.outputs.items():
        if not x.type.size:
            raise InputError(f"output {output!r} would be empty: {x.type}")
        if items > 1 and x.shape[:1] != (1,):
            raise InputError(
                f"the model takes one item and the array has {items}, "
                f"but output {output!r} ({x.type}) has no axis to stack them on"
            )
    return items, graph


class _Tasks:
    """The tasks of all passes: those that run tiles, bring them their inputs, and sum them up."""

    def __init__(self, array: Any, items: int) -> None:
        from dask.task_spec import DataNode

        self._array, self._items, self._store = array, items, store_behind(array)
        self._edges = [[0, *accumulate(sizes)] for sizes in array.chunks]
        self._token = _token(array.name, array.chunks)
        """Stands for the array and all the passes so far."""
        self._store_key = f"store-{self._token}"
        self._layer: dict[Any, Any] = {}
        self._totals: list[Any] = [DataNode(None, {})] * items
        """For each item, the totals of the passes so far."""
        self._chunks = Chunks(array, self._layer)
        if self._store is not None:
            self._layer[self._store_key] = DataNode(self._store_key, self._store)

    def add_totals(self, job: TileJob, grid: TileGrid, needed: set[str]) -> None:
        """Adds a pass whose tiles are merged in a tree. Later passes read the totals `needed`."""
        from dask.task_spec import DataNode

        tiles, folds = list(self._add_tiles(job, grid)), DataNode(None, job.folds)
        for item in range(self._items):
            level = [tile for own, _, tile in tiles if own == item]
            while len(level) > 1:
                groups = (level[at : at + _MERGED] for at in range(0, len(level), _MERGED))
                level = [self._add("merge", merged, folds, *group) for group in groups]
            earlier = self._totals[item], DataNode(None, needed)
            self._totals[item] = self._add("totals", assembled, *earlier, *level)

    def add_outputs(self, job: TileJob, grid: TileGrid) -> dict[str, Any]:
        """Adds the last pass, and gives its Dask arrays."""
        import dask.array as da
        from dask.highlevelgraph import HighLevelGraph
        from dask.task_spec import Task

        tiles, results = list(self._add_tiles(job, grid)), grid.tiler.graph.outputs
        names = {name: f"output{i}-{self._token}" for i, name in enumerate(results)}
        for item, positions, tile in tiles:
            for name, position in positions.items():
                key = (names[name], item, *position[1:]) if item else (names[name], *position)
                self._layer[key] = Task(key, getitem, tile, name)
        outputs, dependencies = {}, [self._array] if self._store is None else []
        for name, x in results.items():
            chunks = tuple(tuple(chunk.size for chunk in axis) for axis in grid.chunks[name])
            chunks = ((1,) * self._items, *chunks[1:]) if self._items > 1 else chunks
            graph = HighLevelGraph.from_collections(names[name], self._layer, dependencies)
            meta = np.empty((0,) * x.rank, x.dtype)
            outputs[name] = da.Array(graph, names[name], chunks, meta=meta)
        return outputs

    def _add(self, kind: str, function: Callable[..., object], *arguments: object) -> Any:
        """Adds a task, and returns a reference to it."""
        from dask.task_spec import Task, TaskRef

        key = f"{kind}-{self._token}", len(self._layer)
        self._layer[key] = Task(key, function, *arguments)
        return TaskRef(key)

    def _add_tiles(
        self, job: TileJob, grid: TileGrid
    ) -> Iterator[tuple[int, dict[str, Shape], Any]]:
        """Yields each tile's item, the position of its chunk in each output, and its task."""
        from dask.task_spec import DataNode, TaskRef

        self._token, key = _token(self._token, job.model), f"model-{_token(job.model, job.number)}"
        self._chunks.start_pass(self._token)
        self._layer[key], image = DataNode(key, job), grid.tiler.graph.inputs[0]
        for blocks in grid.tiles():
            wanted = {name: region for name, (_, region) in blocks.items()}
            inputs = grid.tiler.trace_outputs(wanted)[0]
            reads = [region for x, region in inputs if x is image]
            totals = [(x.name, region) for x, region in inputs if x is not image]
            for item in range(self._items):
                moved = [(Interval(item, item + 1), *read[1:]) for read in reads] if item else reads
                tile = self._add_tile(TaskRef(key), TileRegions(wanted, moved, totals), item)
                yield item, {name: at for name, (at, _) in blocks.items()}, tile

    def _add_tile(self, job: Any, tile: TileRegions, item: int) -> Any:
        from dask.task_spec import DataNode, TaskRef

        shared = job, DataNode(None, tile), self._totals[item]
        if self._store is not None:
            return self._add("tile", run_from_store, *shared, TaskRef(self._store_key))
        places: list[tuple[int, Region]] = []
        pieces: list[Any] = []
        for i, read in enumerate(tile.reads):
            for at, chunk, region in _overlaps(self._edges, read):
                piece = self._chunks.task(at, self._totals[item])
                if region != chunk:
                    # Cut where the chunk lies, so that only the strip travels.
                    inner = DataNode(None, relative(region, chunk))
                    piece = self._add("halo", cut_piece, piece, inner)
                places.append((i, region))
                pieces.append(piece)
        return self._add("tile", run_from_pieces, *shared, DataNode(None, places), *pieces)


def _token(*parts: object) -> str:
    return blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def _overlaps(
    edges: Sequence[Sequence[int]], read: Region
) -> Iterator[tuple[tuple[int, ...], Region, Region]]:
    """Each chunk that a region meets: its position, its own region, and the common part."""
    axes = list(zip(edges, read, strict=True))
    spans = (range(bisect_right(e, start) - 1, bisect_left(e, stop)) for e, (start, stop) in axes)
    for at in product(*spans):
        chunk = tuple(Interval(e[i], e[i + 1]) for e, i in zip(edges, at, strict=True))
        yield at, chunk, intersection(chunk, read)
