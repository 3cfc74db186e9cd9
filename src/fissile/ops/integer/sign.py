"""Turns int8 into uint8 and back, by flipping the top bit."""

from __future__ import annotations

import numpy as np

from fissile.ops.expression import Expr, Fn, call, literal


def flipped(x: Expr) -> Expr:
    """A byte of the other signedness: an int8 plus 128, or a uint8 less 128."""
    if (original := unflipped(x)) is not None:
        return original
    return call(Fn.XOR, x.cast(np.uint8), 128).cast(np.int8 if x.dtype.kind == "u" else np.uint8)


def unflipped(x: Expr) -> Expr | None:
    """What `flipped` was given."""
    toggled = x.operands[0] if x.fn is Fn.CAST and x.dtype == np.int8 else x
    if toggled.fn is not Fn.XOR or toggled.operands[1] != literal(128, np.uint8):
        return None
    inner = toggled.operands[0]
    if toggled is not x:
        return inner
    return inner.operands[0] if inner.fn is Fn.CAST and inner.operands[0].dtype == np.int8 else None
