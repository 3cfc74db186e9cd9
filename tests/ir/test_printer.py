import numpy as np

from fissile.ops.builder import Builder


def small_graph(name):
    b = Builder()
    x = b.input("x", (1, 2, 4, 4))
    with b.named(name):
        return b.build({"y": b.conv(x, np.ones((3, 2, 1, 1)), stride=2)})


def test_text_shows_types_and_the_fields_that_are_set():
    assert str(small_graph("stem")).splitlines() == [
        "input %x: float32[1x2x4x4]",
        "%stem: float32[1x3x2x2] = Conv<strides=(2, 2), dilations=(1, 1), pads=((0, 0), (0, 0))>"
        "(%x, const float32[3x2x1x1])",
        "output y = %stem",
    ]


def test_dot_has_an_edge_for_each_tensor_that_is_no_constant():
    lines = [line.strip() for line in small_graph("stem").to_dot().splitlines()]
    assert [line for line in lines if "->" in line] == [
        'v0 -> v1 [label="float32[1x2x4x4]"]',
        'v1 -> out0 [label="float32[1x3x2x2]"]',
    ]


def test_odd_names_stay_text():
    graph = small_graph('a"b\n\x1b[2J')
    assert len(str(graph).splitlines()) == 3
    assert "\x1b" not in str(graph) + graph.to_dot()
    assert r"a\"b\\n" in graph.to_dot()
