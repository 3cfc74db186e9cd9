import numpy as np
import pytest

from fissile.errors import InputError
from fissile.passes.split import Split, parse_splits


def test_every_spelling_gives_splits():
    assert parse_splits(None) == ()
    assert parse_splits("cout:2,1,1") == (Split("cout", [2, 1, 1]),)
    assert parse_splits(" C_IN: 0.75, 0.25") == (Split("cin", np.array([0.75, 0.25])),)
    both = Split("h", (3, 1), devices=["cpu", "provider:CPU"])
    assert parse_splits(both) == parse_splits("h:3@cpu,1@provider:CPU") == (both,)
    assert parse_splits([both, "w:1,1"]) == (both, Split("w", (1, 1)))
    assert parse_splits(str(both)) == (both,)
    assert Split("h", (1, 1), nodes="conv*").nodes == ("conv*",)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("h", "AXIS:SHARES"),
        ("h:", "AXIS:SHARES"),
        ("h:1,x", "AXIS:SHARES"),
        (3, "AXIS:SHARES"),
        ("depth:1,1", "choose from n, h, w, cin, cout"),
        ("h:1", "two or more"),
        ("h:1,0", "positive"),
        ("h:1,-1", "positive"),
        ("h:1,nan", "positive"),
        ("h:1,inf", "positive"),
        ("h:1@cpu,1", "every piece"),
    ],
)
def test_a_bad_split_says_what_is_wrong(given, cause):
    with pytest.raises(InputError, match=cause):
        parse_splits(given)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("h", 2), "two or more"),
        (("h", "11"), "positive"),
        (("h", (1, 1), ["cpu"]), "needs 2 devices"),
        (("h", (1, 1), None, []), "list of names"),
        (("h", (1, 1), None, [4]), "list of names"),
    ],
)
def test_bad_arguments_say_what_is_wrong(arguments, cause):
    with pytest.raises(InputError, match=cause):
        Split(*arguments)
