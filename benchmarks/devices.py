"""Times models on the CPU, on OpenCL, shared between them, and in PyTorch with cuDNN.

    python benchmarks/devices.py
    python benchmarks/devices.py built
    python benchmarks/devices.py resnet18 denoiser --size 540 960

The sets are those of run.py, and `built` needs no files. Beside a GPU, the CPU has every thread.
Where OpenCL runs on the processor, each gets one thread, so two idle cores are needed.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from run import SETS, feeds_for, find, print_markdown

import fissile
from fissile.cli.terminal import format_time, note
from fissile.system import processor_name
from fissile.targets.cpu.machine import host
from fissile.targets.registry import Setting, open_target

WAYS = ("cpu", "opencl", "rows", "auto", "pytorch")


def median_times(models, feeds, seconds):
    """They take turns. The first run of each turn only warms the caches."""
    times, deadline = {way: [] for way in models}, time.perf_counter() + seconds
    while len(times["cpu"]) < 9 or time.perf_counter() < deadline:
        for way, model in models.items():
            model.run(feeds)
            for _ in range(3):
                began = time.perf_counter()
                model.run(feeds)
                times[way].append(time.perf_counter() - began)
    return {way: statistics.median(found) for way, found in times.items()}


def agrees(found, expected):
    return all(
        np.allclose(found[name], x, rtol=0, atol=1e-4 * np.abs(x).max() + 1e-6)
        for name, x in expected.items()
    )


def load_ways(path, feeds, threads, given):
    """The model in each way that can run it. `rows` cuts every layer, by the devices' speeds."""

    def compiled(**options):
        return fissile.compile(path, {x: y.shape for x, y in feeds.items()}, threads, **options)

    models = {"cpu": compiled(), "opencl": compiled(devices=[given.device])}
    alone = median_times(models, feeds, 0)
    share = min(max(round(100 * alone["opencl"] / sum(alone.values())), 1), 99)
    try:
        models["rows"] = compiled(split=f"h:{share}@cpu,{100 - share}@{given.device}")
    except fissile.InputError as error:
        note(f"{path.stem} is not split by rows: {error}")
    models["auto"] = compiled(split="auto", devices=["cpu", given.device])
    expected = models["cpu"].run(feeds)
    for way, model in models.items():
        if not agrees(model.run(feeds), expected):
            sys.exit(f"error: {path.stem} gives other answers as {way!r} than on the CPU")
    if given.pytorch and path.suffix == ".onnx":
        import pytorch

        try:
            peer = pytorch.Model(path, feeds, given.pytorch)
            if not agrees(peer.run(feeds), expected):
                raise NotImplementedError("an attribute, since its answers differ")
            models["pytorch"] = peer
        except (NotImplementedError, TypeError) as error:
            note(f"PyTorch is left out of {path.stem}: no translation for {error}")
    return models


def table(paths, threads, given):
    yield ["model", *WAYS, "opencl / pytorch", "auto / best", "auto of sum", "auto's cuts"]
    for path in paths:
        feeds = feeds_for(path, given.size)
        models = load_ways(path, feeds, threads, given)
        times = median_times(models, feeds, given.seconds)
        cpu, opencl, auto = (times[way] for way in ("cpu", "opencl", "auto"))
        cuts = (f"{cut.axis}:{','.join(map(str, cut.sizes))}" for cut in models["auto"].report.cuts)
        yield [
            path.stem,
            *(format_time(times[way]) if way in times else "-" for way in WAYS),
            f"{opencl / times['pytorch']:.2f}" if "pytorch" in times else "-",
            f"{auto / min(cpu, opencl):.2f}",
            f"{1 / auto / (1 / cpu + 1 / opencl):.0%}",
            " ".join(dict.fromkeys(cuts)) or "none",
        ]


def cuda_if_present():
    if find_spec("torch") is None:
        return None
    import torch

    return "cuda" if torch.cuda.is_available() else None


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "sets", nargs="*", metavar="SET", default=["vision", "large"], help="or a model"
    )
    parser.add_argument("--size", type=int, nargs=2, metavar=("H", "W"), help="of open sizes")
    parser.add_argument("--seconds", type=float, default=4, help="for each model")
    parser.add_argument("--device", default="opencl", help="as `fissile devices` names it")
    parser.add_argument("--pytorch", default=cuda_if_present(), help="its device; cuda if it can")
    given = parser.parse_args()
    for variable in ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT"):  # old and new names
        os.environ.setdefault(variable, "1")
    device = open_target(given.device, Setting(host())).device
    threads = 1 if device.profile.is_processor else None
    print(f"cpu: {processor_name()}, threads: {threads or 'all'}")
    print(f"opencl: {device.description}\npytorch: {given.pytorch or 'left out, with no CUDA'}\n")
    with tempfile.TemporaryDirectory(prefix="fissile-") as scratch:
        names = (name for one in given.sets for name in SETS.get(one, "").split() or [one])
        print_markdown(table([find(name, Path(scratch)) for name in names], threads, given))
    for family, sizes in device.group_sizes.items():
        variant = f"{sizes.cooperative} cooperate" if sizes.cooperative else "none cooperate"
        print(f"{family.value} kernels: work-groups of {sizes.independent}; {variant}")


if __name__ == "__main__":
    try:
        main()
    except fissile.Error as error:
        sys.exit(f"error: {error}")
