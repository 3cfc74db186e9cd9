import numpy as np
import pytest

from fissile.runtime.weights import WeightStore
from fissile.targets.offer import Weights


def test_weights_whose_packing_was_interrupted_are_packed_again():
    def interrupt():
        raise KeyboardInterrupt

    store = WeightStore()
    # A prompt or a notebook keeps the last traceback, and all that its frames hold.
    with pytest.raises(KeyboardInterrupt) as kept:
        store.fetch([Weights("key", 4, interrupt)])
    (packed,) = store.fetch([Weights("key", 4, lambda: np.array([1, 2, 3, 4], "uint8"))])
    assert packed.tolist() == [1, 2, 3, 4]
    assert kept.traceback
