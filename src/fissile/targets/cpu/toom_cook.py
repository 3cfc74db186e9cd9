"""Winograd's F(m, 3) along one axis: m outputs of a 3-tap filter from m + 2 multiplies.

The points are 0, 1, -1, then 2 and -2 as m needs them, and infinity.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fissile.targets.cpu.dsl import Val, multiply_add

WEIGHTS = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    3: np.array([[3, 0, 0], [-3, -3, -3], [-1, 1, -1], [1, 2, 4], [0, 0, 6]]) / 6,
    4: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
}
"""For each m, what the three taps are multiplied by to give the weight at each position."""


def spread(d: Sequence[Val]) -> list[Val]:
    """The input transform along one axis."""
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]
    if len(d) == 5:
        odd, slope = d[3] - d[1], d[3] - d[2]
        return [
            multiply_add(d[0] - d[2], 2.0, odd),
            multiply_add(d[1], -2.0, slope),
            multiply_add(d[1] - d[2], 2.0, slope),
            odd,
            multiply_add(odd, -2.0, d[4] - d[2]),
        ]
    even, odd = multiply_add(d[2], -4.0, d[4]), multiply_add(d[1], -4.0, d[3])
    upper, lower = d[4] - d[2], d[3] - d[1]
    return [
        multiply_add(d[0] - d[2], 4.0, upper),
        even + odd,
        even - odd,
        multiply_add(lower, 2.0, upper),
        multiply_add(lower, -2.0, upper),
        multiply_add(lower, -4.0, d[5] - d[3]),
    ]


def collect(p: Sequence[Val]) -> list[Val]:
    """The output transform along one axis."""
    even, odd = p[1] + p[2], p[1] - p[2]
    if len(p) == 4:
        return [p[0] + even, odd - p[3]]
    if len(p) == 5:
        last = multiply_add(p[3], 4.0, even) + p[4]
        return [p[0] + even + p[3], multiply_add(p[3], 2.0, odd), last]
    far_even, far_odd = p[3] + p[4], p[3] - p[4]
    return [
        p[0] + even + far_even,
        multiply_add(far_odd, 2.0, odd),
        multiply_add(far_even, 4.0, even),
        multiply_add(far_odd, 8.0, odd) + p[5],
    ]
