"""Packed weights, shared by the plans that use them and freed with the last."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from weakref import WeakValueDictionary

import numpy as np

from fissile.ir.types import Array
from fissile.plan.arena import aligned
from fissile.runtime.room import new_weights
from fissile.targets.offer import Weights


class WeightStore:
    def __init__(self) -> None:
        self.packed = 0
        """How many bytes have been packed so far."""
        self._held: WeakValueDictionary[Hashable, Array] = WeakValueDictionary()

    def fetch(self, wanted: Sequence[Weights]) -> list[Array]:
        """The bytes of each. Those that are new lie in order, so that fetching ahead runs on."""
        found = [self._held.get(weights.key) for weights in wanted]
        missing = sum(
            aligned(w.nbytes) for w, held in zip(wanted, found, strict=True) if held is None
        )
        slab, start, result = new_weights(missing), 0, []
        for weights, held in zip(wanted, found, strict=True):
            if held is None:
                held = slab[start : start + weights.nbytes]
                with np.errstate(all="ignore"):
                    packed = weights.pack()
                held.view(packed.dtype).reshape(packed.shape)[...] = packed
                # Only now: the traceback of an interrupt would keep half-packed bytes alive.
                self._held[weights.key] = held
                start += aligned(weights.nbytes)
            result.append(held)
        self.packed += missing
        return result
