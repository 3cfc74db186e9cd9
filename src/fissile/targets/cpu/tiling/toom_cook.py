"""Winograd's F(m, 3) along one axis: m outputs of a 3-tap filter from m + 2 multiplies.

`transform_input` takes m + 2 inputs to as many positions, each is multiplied by a mix of the taps
(`WEIGHTS`), and `transform_output` takes the products to the m outputs. A position stands for a
point at which polynomials are evaluated:

    F(2, 3)   0, 1, -1, infinity
    F(3, 3)   0, 1, -1, 2, infinity
    F(4, 3)   0, 3/2, -3/2, 2/3, -2/3, infinity

The last have half the rounding error of the usual 1, -1, 2 and -2, for about the same work.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from fissile.ir.types import Array
from fissile.targets.cpu.dsl import Int, Val, multiply_add, select

_A, _B = 3 / 2, 2 / 3


def _weights(*points: float) -> Array:
    """The filter's value at each point, over the product of its distances from the others."""
    rows = [np.array([1, p, p * p]) / np.prod([p - q for q in points if q != p]) for p in points]
    return np.array([*rows, [0, 0, 1]])


WEIGHTS = {
    1: np.ones((1, 1)),
    2: _weights(0, 1, -1),
    3: _weights(0, 1, -1, 2),
    4: _weights(0, _A, -_A, _B, -_B),
}
"""For each m, what the three taps are multiplied by to give the weight at each position.

An m of 1 stands for no transform, of a filter with one tap."""
PROBES = {1: (0,), 2: (1,), 3: (0, 1), 4: (1,)}
"""For each m, positions that show any outlier among the inner inputs: equal ones never cancel."""
SAMPLES = {1: (0,), 2: (), 3: (2,), 4: (2, 3)}
"""For each m, inputs of which every window holds one. F(2, 3) needs none, since each of its outputs
is made only of the inputs in its window."""


def original_tap(m: int, tap: Int, weight: Callable[[Int], Val]) -> Val:
    """One tap of the filter, recovered from the `weight` at two positions."""
    if m == 1:
        return weight(0)
    mix, own = WEIGHTS[m], weight(select(tap > 1, m + 1, tap))
    middle = own * float(0.5 / mix[1, 1]) + weight(2) * float(0.5 / mix[2, 1])
    return select(tap > 1, own, select(tap > 0, middle, own * float(1 / mix[0, 0])))


def both_axes(
    transform: Callable[[Sequence[Val]], list[Val]], columns: Iterable[Sequence[Val]]
) -> Iterator[list[Val]]:
    """Yields the rows of a transformed tile. Both ends are lazy, to keep few values live."""
    columns = [transform(column) for column in columns]
    for row in zip(*columns, strict=True):
        yield transform(row)


def transform_input(d: Sequence[Val]) -> list[Val]:
    """The input transform."""
    if len(d) == 1:
        return list(d)
    if len(d) == 4:
        return [d[2] - d[0], d[1] + d[2], d[2] - d[1], d[3] - d[1]]
    if len(d) == 5:
        odd, slope = d[3] - d[1], d[3] - d[2]
        return [
            multiply_add(d[0] - d[2], 2.0, odd),
            multiply_add(d[1], -2.0, slope),
            multiply_add(d[1] - d[2], 2.0, slope),
            odd,
            multiply_add(odd, -2.0, d[4] - d[2]),
        ]
    first, last = (multiply_add(d[i + 2], -(_A**2 + _B**2), d[i] + d[i + 4]) for i in (0, 1))
    middle = []
    for point, other in ((_A, _B), (_B, _A)):
        odd, even = (multiply_add(d[i], -(other**2), d[i + 2]) for i in (1, 2))
        middle += [multiply_add(odd, point, even), multiply_add(odd, -point, even)]
    return [first, *middle, last]


def transform_output(p: Sequence[Val]) -> list[Val]:
    """The output transform."""
    if len(p) == 1:
        return list(p)
    even, odd = p[1] + p[2], p[1] - p[2]
    if len(p) == 4:
        return [p[0] + even, odd + p[3]]
    if len(p) == 5:
        last = multiply_add(p[3], 4.0, even) + p[4]
        return [p[0] + even + p[3], multiply_add(p[3], 2.0, odd), last]
    near_even, near_odd = p[3] + p[4], p[3] - p[4]
    return [
        p[0] + even + near_even,
        multiply_add(odd, _A, near_odd * _B),
        multiply_add(even, _A**2, near_even * _B**2),
        multiply_add(odd, _A**3, multiply_add(near_odd, _B**3, p[5])),
    ]
