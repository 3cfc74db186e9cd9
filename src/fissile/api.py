"""The functions that users call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from fissile.formats.load import load, resolve_shapes
from fissile.ir.graph import Graph
from fissile.model import Model
from fissile.options import Options
from fissile.passes.split import Split


def compile(
    source: object,
    shapes: Mapping[str, Iterable[int]] | None = None,
    threads: int | None = None,
    memory: int | str | None = None,
    split: str | Split | Iterable[Split] | None = None,
    devices: Iterable[str] | None = None,
    hints: Mapping[str, str] | None = None,
    precision: str = "f32",
    tune: bool = False,
) -> Model:
    """Compiles a model for this machine.

    Args:
        source: A path, the bytes of an ONNX or TFLite file, an `onnx.ModelProto` or a `Graph`.
        shapes: Input shapes by name. Without them, symbolic sizes follow each call.
        threads: By default, the cores that this process may use.
        memory: The arena's budget: bytes, a size such as "96KiB" or "2 GB", or "min".
        split: Cuts in space, such as "h:1,1", "h:3@cpu,1@opencl" or "auto", or `Split` objects.
        devices: The targets that may be used, preferred first.
        hints: Where nodes should run, by name or glob.
        precision: "f32", or "bf16" to halve the weights of matrix products and convolutions.
        tune: Whether to time candidate kernels for the first input size, and cache the winners.
    """
    options = Options.checked(threads, memory, split, devices, hints, precision, tune)
    return Model(load(source), shapes, options)


def read(source: object, shapes: Mapping[str, Iterable[int]] | None = None) -> Graph:
    """A model as a graph with fixed sizes. A leading symbolic size is 1 unless `shapes` says."""
    loaded = load(source)
    return loaded.trace(resolve_shapes(loaded, shapes))
