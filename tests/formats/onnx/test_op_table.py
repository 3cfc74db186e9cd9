"""The table in docs/ops.md. Run this file as a script to write it again."""

from pathlib import Path

from onnx import defs

from fissile.formats.onnx.functions import standard_schema
from fissile.formats.onnx.registry import MICROSOFT, NEWEST_OPSET, all_rules

PAGE = Path(__file__).resolve().parents[3] / "docs" / "ops.md"
START, END = "<!-- generated: ONNX ops -->\n", "<!-- end: ONNX ops -->\n"


def table():
    ruled = {op for domain, op in all_rules() if not domain} | {"Constant"}
    schemas = (s for s in defs.get_all_schemas_with_history() if s.since_version <= NEWEST_OPSET)
    others = {schema.name for schema in schemas if not schema.domain} - ruled
    expanded = {op for op in others if standard_schema(op, NEWEST_OPSET)}
    rows = {
        "by a rule": ruled,
        "by ONNX's function body": expanded,
        f"`{MICROSOFT}`": {op for domain, op in all_rules() if domain == MICROSOFT},
        "refused": others - expanded,
    }
    lines = (f"| {how} | {len(ops)} | {', '.join(sorted(ops))} |\n" for how, ops in rows.items())
    return "| read | count | ops |\n|---|---|---|\n" + "".join(lines)


def current_page():
    before, _, rest = PAGE.read_text().partition(START)
    return before + START + table() + END + rest.partition(END)[2]


def test_the_table_matches_the_registry():
    assert PAGE.read_text() == current_page(), f"run `python {__file__}`"


if __name__ == "__main__":
    PAGE.write_text(current_page())
