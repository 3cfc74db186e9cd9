"""The project's one meaning of "same answers"."""

import numpy as np


def assert_same(found, expected, what="result"):
    """Integers exactly. Floats within 1e-4 of the largest magnitude, plus 1e-6."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), what
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(found, expected, err_msg=what)
        return
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * largest + 1e-6, err_msg=what)


def assert_same_outputs(found, expected):
    assert set(found) == set(expected)
    for name in expected:
        assert_same(found[name], expected[name], name)
