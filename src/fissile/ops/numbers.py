"""Turns a caller's numbers into arrays, and refuses those that would change on the way."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from fissile.errors import ModelError
from fissile.ir.types import Array, DType


def as_array(values: ArrayLike) -> Array:
    try:
        array = np.asarray(values)
    except ValueError:
        raise ModelError("the rows of a constant differ in length") from None
    if array.dtype.kind not in "biufV":
        raise ModelError(f"a constant needs real numbers of at most 64 bits, not {values!r:.40}")
    return array


def converted(values: ArrayLike, dtype: DType) -> Array:
    """A copy in `dtype`. Floats may round, but integers neither truncate nor wrap."""
    given = as_array(values)
    with np.errstate(over="ignore", invalid="ignore"):
        result = given.astype(dtype)
    if dtype.kind in "iu" and (changed := result != given).any():
        raise ModelError(f"{dtype} cannot hold {given[changed][0]}; cast the tensor first")
    return result
