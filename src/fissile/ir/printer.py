"""A graph as text for people, and as Graphviz. Names from a model stay text in both."""

from __future__ import annotations

from dataclasses import MISSING, fields
from enum import Enum

from fissile.ir.graph import Graph, Value
from fissile.ir.op import Op


def printable(text: str) -> str:
    """Spells out the control characters that a terminal would act on."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def describe(op: Op) -> str:
    """The op's name, with the fields that differ from their defaults."""
    shown = []
    for field in fields(op):
        value = getattr(op, field.name)
        if field.repr and (field.default is MISSING or value != field.default):
            shown.append(f"{field.name}={_field_text(value)}")
    return f"{op.name}<{', '.join(shown)}>" if shown else op.name


def _field_text(value: object) -> str:
    if isinstance(value, Op):
        return describe(value)
    return value.name.lower() if isinstance(value, Enum) else str(value)


def _mention(value: Value) -> str:
    return f"const {value.type}" if value.constant is not None else f"%{value.name}"


def as_text(graph: Graph) -> str:
    lines = [f"input %{x.name}: {x.type}" for x in graph.inputs]
    for node in graph.nodes:
        call = f"{describe(node.op)}({', '.join(map(_mention, node.inputs))})"
        lines.append(f"%{node.output.name}: {node.output.type} = {call}")
    lines += [f"output {name} = {_mention(value)}" for name, value in graph.outputs.items()]
    return "\n".join(map(printable, lines))


def as_dot(graph: Graph) -> str:
    def label(*parts: object) -> str:
        safe = (printable(str(p)).replace("\\", "\\\\").replace('"', '\\"') for p in parts)
        return 'label="' + "\\n".join(safe) + '"'

    ids = {x: f"v{i}" for i, x in enumerate([*graph.inputs, *(n.output for n in graph.nodes)])}

    def edge(value: Value, to: str) -> list[str]:
        return [f"{ids[value]} -> {to} [{label(value.type)}]"] if value in ids else []

    lines = [f"{ids[x]} [{label(x.name)}]" for x in graph.inputs]
    for node in graph.nodes:
        lines.append(f"{ids[node.output]} [shape=box {label(node.op.name, node.name)}]")
        for value in node.inputs:
            lines += edge(value, ids[node.output])
    for i, (name, value) in enumerate(graph.outputs.items()):
        lines += [f"out{i} [{label(name)}]", *edge(value, f"out{i}")]
    return "digraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"
