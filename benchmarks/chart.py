"""Speed-ups as a bar chart in SVG."""

from __future__ import annotations

from collections.abc import Mapping
from html import escape
from math import ceil

LABELS, BARS, ROW, TOP = 190, 520, 24, 52
COLOURS = ("#2f6fb0", "#e08a2b", "#4a9a5b", "#9560b0")


def chart(speed_ups: Mapping[int, Mapping[str, float]], title: str) -> str:
    """`speed_ups` are by thread count, then by model."""
    models = list(dict.fromkeys(name for found in speed_ups.values() for name in found))
    most = ceil(max((x for found in speed_ups.values() for x in found.values()), default=1))
    unit, bottom, thickness = BARS / most, TOP + ROW * len(models), (ROW - 6) / len(speed_ups)
    parts = [_text(8, 18, title)]
    for tick in range(most + 1):
        x, shade = LABELS + tick * unit, "#222" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{x:.0f} {TOP - 4}V{bottom}" stroke="{shade}"/>')
        parts.append(_text(x, bottom + 16, f"{tick}x", 'text-anchor="middle"'))
    for row, model in enumerate(models):
        parts.append(_text(LABELS - 8, TOP + row * ROW + 14, model, 'text-anchor="end"'))
    for series, (threads, found) in enumerate(speed_ups.items()):
        fill = f'fill="{COLOURS[series % len(COLOURS)]}"'
        parts.append(_text(LABELS + 110 * series, 40, f"threads: {threads}", fill))
        for model, speed_up in found.items():
            y, length = TOP + models.index(model) * ROW + series * thickness, speed_up * unit
            size = f'width="{length:.0f}" height="{thickness:.1f}"'
            parts.append(f'<rect x="{LABELS}" y="{y:.1f}" {size} {fill}/>')
            label = f"{speed_up:.2f}"
            parts.append(_text(LABELS + length + 4, y + thickness - 1, label, 'font-size="9"'))
    box = f"0 0 {LABELS + BARS + 50} {bottom + 28}"
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{box}" font-family="sans-serif" '
    head += 'font-size="13" fill="#222">\n<rect width="100%" height="100%" fill="#fff"/>'
    return "\n".join([head, *parts, "</svg>\n"])


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'
