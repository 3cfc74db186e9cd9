"""A transformed graph, and its file, for any runtime."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from fissile.compiler import transform
from fissile.errors import InputError, UnsupportedError
from fissile.formats.atomic import write_atomically
from fissile.ir.graph import Graph
from fissile.options import Options
from fissile.passes.split import Split

LANES = 16
"""Channels are cut at multiples of the widest vector, since a file may run on any processor."""


def rewrite(
    graph: Graph,
    split: str | Split | Iterable[Split] | None = None,
    memory: int | str | None = None,
    io_layout: str | None = None,
) -> Graph:
    """The same function, simplified and cut, in ops that a file can hold.

    Args:
        graph: From `fissile.read` or `fissile.Builder`.
        split: Cuts in space, such as "h:1,1" or "cout:2,1,1", or `Split` objects.
        memory: A budget for the tensors that are alive at once.
        io_layout: "nchw" or "nhwc", for the images among the inputs and outputs.
    """
    from fissile.formats.onnx.write import expressible

    _require_graph(graph)
    for name, given in (("memory", memory), ("io_layout", io_layout)):
        if given is not None:
            raise UnsupportedError(f"rewriting with {name}={given!r} is not available")
    return transform(graph, Options.checked(split=split), LANES, expressible)


def write(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Saves a graph in the format that the path's extension names: whole, or not at all."""
    write_atomically(path, serialize(graph, path))


def serialize(graph: Graph, path: str | os.PathLike[str]) -> bytes:
    """What `write` puts in the file."""
    from fissile.formats.onnx.write import to_onnx

    _require_graph(graph)
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"a graph is written to a path, not to {type(path).__name__}")
    if Path(path).suffix.lower() != ".onnx":
        raise InputError(f"cannot tell a format from {os.fspath(path)!r}\n  end it with .onnx")
    return bytes(to_onnx(graph).SerializeToString())


def _require_graph(graph: object) -> None:
    if not isinstance(graph, Graph):
        raise InputError(
            f"a fissile.Graph is needed, not {type(graph).__name__}\n  fissile.read makes one"
        )
