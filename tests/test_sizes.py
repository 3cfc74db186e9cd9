import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fissile
from fissile.sizes import format_size, parse_budget


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        (4096, 4096),
        (1e6, 10**6),
        ("96KiB", 96 * 1024),
        ("96 KB", 96000),
        ("96k", 96000),
        ("1.5MiB", 3 * 2**19),
        ("2 GB", 2 * 10**9),
        (" MIN ", "min"),
    ],
)
def test_sizes(text, nbytes):
    assert parse_budget(text) == nbytes


@pytest.mark.parametrize("text", ["", "lots", "-5", -5, "1,5MB", "3 iB", True, float("nan"), [1]])
def test_what_is_no_size(text):
    with pytest.raises(fissile.InputError, match="memory is"):
        parse_budget(text)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 2**42))
def test_a_printed_size_is_enough(nbytes):
    assert nbytes <= parse_budget(format_size(nbytes)) <= nbytes * 1.011
