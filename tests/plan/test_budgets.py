"""The arenas that the docs promise. Planning alone shows them."""

from dataclasses import replace

import numpy as np
import pytest

import fissile
from fissile import compiler
from fissile.options import Options
from fissile.sizes import parse_budget
from fissile.targets.cpu.machine import KIB, MACHINES, host
from tests.support.files import model_path
from tests.support.onnx_files import parsed

FULL_HD = {"input": (1, 3, 1080, 1920)}
PROCESSORS = {
    "host": host(),
    "avx2": MACHINES["x86-64-v3"],
    "avx512": MACHINES["x86-64-v4"],
    "large l2": replace(MACHINES["x86-64-v4"], l2=2048 * KIB),
}


def planned(file_name, memory, threads=1, shapes=None, machine=None):
    """The arena's bytes, and the MACs over those of the uncut model."""
    options, machine = Options.checked(threads, memory), machine or host()
    graph = compiler.optimise(fissile.read(model_path(file_name), shapes), options, machine)
    program = compiler.plan(graph, options, machine)
    return program.arena_bytes, sum(stage.macs for stage in program.stages) / graph.macs


@pytest.mark.parametrize("machine", PROCESSORS.values(), ids=PROCESSORS)
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("name", "memory"), [("denoiser", "4MiB"), ("unet", "16MiB")])
def test_large_images(name, memory, threads, machine):
    arena, work = planned(f"{name}.onnx", memory, threads, FULL_HD, machine)
    assert arena <= parse_budget(memory)
    assert work <= 1.05


@pytest.mark.parametrize("machine", PROCESSORS.values(), ids=PROCESSORS)
def test_a_large_image_streams_with_no_budget(machine):
    assert planned("unet.onnx", None, 1, FULL_HD, machine)[0] < parse_budget("32MiB")


def test_a_budget_gives_up_no_thread_to_save_a_few_halos():
    options, machine = Options.checked(2, "2MiB"), PROCESSORS["avx512"]
    graph = compiler.optimise(fissile.read(model_path("espcn.onnx")), options, machine)
    assert compiler.plan(graph, options, machine).groups[0].workers == 2


def test_float_mobilenet():
    assert planned("mobilenetv2.onnx", "min")[0] <= 640 * 1024


@pytest.mark.parametrize(
    ("name", "kib", "most_work"),
    [
        ("mobilenet_v2_224_int8", 160, 1.02),
        ("mobilenet_v2_224_int8", 96, 1.15),
        ("mcunet_detection_int8", 42, 1.02),
        ("mcunet_vww_int8", 24, 1.02),
        ("mlperf_vww_int8", 16, 1.02),
        ("person_detect_int8", 16, 1.02),
        ("mlperf_resnet8_int8", 14, 1.02),
        ("mlperf_resnet8_int8", 8, 2),
        ("mlperf_kws_int8", 6, 2.2),
    ],
)
def test_integer_models(name, kib, most_work):
    arena, work = planned(f"{name}.tflite", kib * 1024)
    assert arena <= kib * 1024
    assert work <= most_work


def test_a_minimum_holds_whichever_size_comes_first():
    """Code for any size has other tiles, with which the search may find more, or less."""
    file = parsed(
        """(float[1,8,h,w] x) => (float[] y) {
            a = Conv <pads = [1, 1, 1, 1]> (x, k) b = Relu(a) y = Conv(b, k)}""",
        k=np.ones((8, 8, 3, 3), "f"),
    )
    small, large = (np.ones((1, 8, n, n), "f") for n in (9, 70))
    with pytest.raises(fissile.BudgetError) as refusal:
        fissile.compile(file, threads=2, memory=64).run(large)
    model = fissile.compile(file, threads=2, memory=refusal.value.minimum)
    for x in (small, large):
        model.run(x)
        assert model.report.arena_bytes <= refusal.value.minimum
