"""Finds the Dask arrays of which a tile can read any region by itself."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

_MOVES = ("getitem-", "stack-", "concatenate-")
"""How Dask names the layers that only move elements."""


def is_zarr(array: object) -> bool:
    return "zarr" in sys.modules and isinstance(array, sys.modules["zarr"].Array)


def store_behind(array: Any) -> Any:
    """What a tile can slice in the place of a Dask array, or None.

    The array must read from stores, and do no more than move elements and arithmetic. Neighbouring
    tiles repeat that, and any other function may be slow.
    """
    from dask.array.chunk import astype
    from dask.array.core import getter, getter_nofancy
    from dask.blockwise import Blockwise

    layers, readers = array.dask.layers, (getter, getter_nofancy)
    cheap = (*readers, astype, np.clip, np.transpose, np.expand_dims)
    steps = [layer.task for layer in layers.values() if isinstance(layer, Blockwise)]
    # A persisted array keeps the name of its last step, but has no layer below it.
    moves = {x for x in layers if x.startswith(_MOVES) and array.dask.dependencies[x]}
    data = (x for x in layers if x not in moves and not isinstance(layers[x], Blockwise))
    if not (
        any(step.func in readers for step in steps)
        and all(step.func in cheap or _is_arithmetic(step.func) for step in steps)
        and all(x.startswith(("original-", "array-")) and len(layers[x]) == 1 for x in data)
    ):
        return None
    original = f"original-{array.name}"
    if layers.keys() == {original, array.name} and not steps[0].kwargs:
        store = layers[original].get(original)
        if is_zarr(store) and (store.shape, store.dtype) == (array.shape, array.dtype):
            return store
    return _Computed(array)


def _is_arithmetic(function: object) -> bool:
    is_own_ufunc = isinstance(function, np.ufunc) and function is getattr(np, function.__name__, 0)
    return is_own_ufunc or getattr(function, "__module__", None) == "_operator"


@dataclass(frozen=True, eq=False)
class _Computed:
    """Computes regions of a Dask array in the thread that asks for them."""

    array: Any

    def __getitem__(self, region: tuple[slice, ...]) -> Any:
        from dask.local import get_sync

        return self.array[region].compute(scheduler=get_sync)
