"""How far two answers are apart, and whether they count as the same."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fissile.cli.terminal import say_table
from fissile.ir.types import Array, TensorType

TOLERANCES = {"f32": 1e-4, "bf16": 2e-2}
"""By precision, as a share of the output's largest magnitude."""
FLOOR = 1e-6


@dataclass(frozen=True)
class Difference:
    error: float
    """The largest. Infinite if the types differ, or a NaN or an infinity has no twin."""
    largest: float
    """The largest finite magnitude that was expected."""
    allowed: float
    mismatch: str = ""

    @property
    def is_same(self) -> bool:
        return self.error <= self.allowed

    @property
    def relative(self) -> float:
        """As a share of the largest magnitude, raised so that the floor alone is the tolerance."""
        return self.error / (self.largest + FLOOR / TOLERANCES["f32"])

    def __str__(self) -> str:
        return self.mismatch or f"{self.error:.3g}, where {self.allowed:.3g} is allowed"


def difference(found: Array, expected: Array, precision: str = "f32") -> Difference:
    """Integers must be equal."""
    types = [TensorType(x.shape, x.dtype) for x in (found, expected)]
    if types[0] != types[1]:
        return Difference(np.inf, 0, 0, f"{types[0]} in the place of {types[1]}")
    unequal = (found != expected) & ((found == found) | (expected == expected))
    with np.errstate(all="ignore"):
        gaps = np.abs(found[unequal].astype(float) - expected[unequal].astype(float))
        finite = expected[np.isfinite(expected)]
        ends = [abs(float(finite.max())), abs(float(finite.min()))] if finite.size else [0.0]
    error, largest = float(np.where(np.isnan(gaps), np.inf, gaps).max(initial=0)), max(ends)
    if expected.dtype.kind in "iub":
        # Large integers that differ can round to one float.
        return Difference(max(error, float(gaps.size > 0)), largest, 0)
    # A narrow float is computed in float32, and may then round either way.
    step = float(np.finfo(np.float16).eps) if expected.dtype == np.float16 else 0
    return Difference(error, largest, max(TOLERANCES[precision], step) * largest + FLOOR)


def differences(
    found: Mapping[str, Array], expected: Mapping[str, Array], precision: str = "f32"
) -> dict[str, Difference]:
    return {
        name: difference(found[name], wanted, precision)
        if name in found
        else Difference(np.inf, 0, 0, "missing")
        for name, wanted in expected.items()
    }


def say_differences(found: Mapping[str, Difference]) -> None:
    rows = [
        (name, d.mismatch or f"{d.error:.3g}", f"{d.allowed:.3g}", "yes" if d.is_same else "NO")
        for name, d in found.items()
    ]
    say_table(("output", "difference", "allowed", "same"), rows, ("difference", "allowed"))
