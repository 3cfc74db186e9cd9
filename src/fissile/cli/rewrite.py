"""`fissile rewrite`: the transformed model as a file, kept only if it gives the same answers."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from fissile.cli.locate import locate
from fissile.cli.settings import ModelArgument, Settings, takes
from fissile.cli.terminal import note, say
from fissile.sizes import format_size


@takes("shape", "threads", "memory", "split")
def rewrite(
    model: ModelArgument,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="The .onnx file to write.")
    ],
    settings: Settings,
) -> None:
    """Write the simplified and cut model, for any runtime."""
    from fissile import api, rewriting
    from fissile.cli.difference import differences, say_differences
    from fissile.cli.samples import random_feeds
    from fissile.formats.atomic import replacing
    from fissile.formats.load import load

    path = locate(model)
    source = load(path)
    shapes = settings.shapes(source)
    graph = rewriting.rewrite(api.read(source, shapes), settings.split, settings.memory)
    data = rewriting.serialize(graph, output)
    feeds = random_feeds(source, shapes)
    expected = api.compile(source, shapes, settings.threads).run(feeds)
    with replacing(output) as draft:
        draft.write_bytes(data)
        found = differences(api.compile(draft, threads=settings.threads).run(feeds), expected)
        say_differences(found)
        if not all(difference.is_same for difference in found.values()):
            note(f"error: the new model's answers differ, so {str(output)!r} was not written")
            raise typer.Exit(1)
        # The original may be the file that is about to be replaced.
        transposes = _count_transposes(path.read_bytes()), _count_transposes(data)
    say(f"transposes: {transposes[0]} before, {transposes[1]} after")
    say(f"wrote {output} ({format_size(len(data))}, cuts: {len(graph.cuts)})")


def _count_transposes(data: bytes) -> int:
    """As the file spells them: a reader adds and removes some of its own."""
    if data[4:8] == b"TFL3":
        import tflite

        model = tflite.Model.GetRootAs(data)
        main = model.Subgraphs(0)
        operators = (main.Operators(i) for i in range(main.OperatorsLength()))
        codes = (model.OperatorCodes(operator.OpcodeIndex()) for operator in operators)
        return sum(code.BuiltinCode() == tflite.BuiltinOperator.TRANSPOSE for code in codes)
    import onnx

    return sum(node.op_type == "Transpose" for node in onnx.load_from_string(data).graph.node)
