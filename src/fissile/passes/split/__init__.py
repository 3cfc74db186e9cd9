"""Cutting in space: a graph becomes pieces that can go to different devices, or to a file.

Everything follows from the ops' access maps. `axes` finds the cut axis in each tensor, `plan` and
`runs` decide what each piece computes, `pieces` builds the new graph and `record` describes it.
"""

from fissile.passes.split.apply import split
from fissile.passes.split.plan import Expressible
from fissile.passes.split.request import Split, parse_splits

__all__ = ["Expressible", "Split", "parse_splits", "split"]
