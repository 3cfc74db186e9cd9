"""Cuts a graph so that a runtime that runs it node by node holds fewer bytes at once.

A *tiled span* is some consecutive nodes that run one tile after the other, recomputing halos.
`spans` traces and builds one, `estimates` rates all that are worth trying, and `search` chooses.
"""

from fissile.passes.budget.search import SpanSearch, fit_budget
from fissile.passes.budget.spans import SpanTiler, staged_tensors

__all__ = ["SpanSearch", "SpanTiler", "fit_budget", "staged_tensors"]
