"""With `--stream-input`. The harness checks that rows are asked for in order, and once each."""

import numpy as np
import pytest

import fissile
from fissile.ir.interpret import interpret
from tests.support.answers import assert_same_outputs
from tests.support.built import STRICT, build, output_of, run_built
from tests.support.files import model_path
from tests.support.graphs import feeds_for, random_graph

KIB = 1024


def check(built, graph, folder):
    feeds = feeds_for(graph)
    expected = interpret(graph, feeds)
    for found in run_built(built, feeds, folder):
        assert_same_outputs(found, expected)


@pytest.mark.parametrize("seed", range(4))
def test_any_plan_gives_the_same_answers(seed, tmp_path):
    graph, _ = random_graph(seed, batch=1, blocks=2, size=(33, 70))
    options = ({}, {"memory": "min"}, {"threads": 2}, {"memory": "1GB", "threads": 4})[seed]
    check(build(graph, "host", stream_input=True, **options), graph, tmp_path)


def cropped():
    b = fissile.Builder()
    gain, x = b.input("gain", (1,)), b.input("image", (1, 3, 40, 9))
    y = b.conv(b.slice(x, 2, 5, 30), np.ones((4, 3, 1, 1), "f"), stride=3)
    return b.build(b.mul(y, gain))


def test_rows_that_no_node_reads_are_still_taken(tmp_path):
    check(build(cropped(), "host", stream_input=True), cropped(), tmp_path)


def test_the_image_may_be_joined_to_its_features_or_given_back(tmp_path):
    b = fissile.Builder()
    x = b.input("image", (1, 3, 20, 9))
    joined = b.conv(b.concat([x, b.relu(x)], 1), np.ones((4, 6, 3, 3), "f"))
    for graph in (b.build(joined), b.build(b.transpose(x, (0, 3, 2, 1)))):
        check(build(graph, "host", stream_input=True), graph, tmp_path)


GIVING_UP = """
#include "model.h"
static _Alignas(64) char arena[MODEL_ARENA_BYTES];
static int calls_after, last_row;
static int read_rows(void *context, int first, int count, void *rows) {
    (void)context, (void)rows;
    calls_after += first > last_row;
    return first + count > last_row;
}
int main(void) {
    float gain = 1, result[MODEL_OUTPUT_0_ELEMENTS];
    const void *inputs[] = {&gain, 0};
    void *outputs[] = {result};
    for (; last_row < MODEL_STREAM_ROWS; last_row++)
        if (model_run_streamed(arena, inputs, outputs, read_rows, 0) != MODEL_STOPPED) return 1;
    return calls_after || model_run_streamed(arena, inputs, outputs, read_rows, 0);
}
"""


def test_the_callback_may_give_up_at_any_row(tmp_path):
    build(cropped(), "host", stream_input=True).write(tmp_path)
    (tmp_path / "main.c").write_text(GIVING_UP)
    output_of("gcc", *STRICT, "main.c", "model.o", cwd=tmp_path)
    assert output_of(tmp_path / "a.out") == ""


@pytest.mark.parametrize(
    ("name", "ram", "code"),
    [("mlperf_vww_int8", 20 * KIB, 64 * KIB), ("mobilenet_v2_224_int8", 176 * KIB, 128 * KIB)],
)
def test_a_cortex_m4_needs_little_memory(name, ram, code, tmp_path):
    path = model_path(f"{name}.tflite")
    graph = fissile.read(path)
    built = build(graph, "cortex-m4", stream_input=True)
    outputs = sum(x.nbytes for x in built.interface.outputs.values())
    assert built.interface.arena_bytes + built.object.stack_bytes + outputs <= ram
    assert built.object.code_bytes < code
    assert built.object.weight_bytes < path.stat().st_size
    feeds = feeds_for(graph)
    expected = fissile.compile(path, threads=1).run(feeds)
    for found in run_built(built, feeds, tmp_path):
        assert_same_outputs(found, expected)


def test_a_model_with_no_image_is_refused():
    b = fissile.Builder()
    with pytest.raises(fissile.InputError, match="'sound' is float32"):
        build(b.build(b.relu(b.input("sound", (1, 16)))), "host", stream_input=True)
