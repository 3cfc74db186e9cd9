"""Times a set of models in fissile and its peers, and prints a Markdown table.

    python benchmarks/run.py built
    python benchmarks/run.py vision large int8 transformer --chart docs/speed.svg
    python benchmarks/run.py large --memory 16MiB

The set `built` needs no files. For the others, the small models are in ../shared/models, and
../shared/tools/large-models and workload-models make the rest.
"""

from __future__ import annotations

import argparse
import os
import platform
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from itertools import product
from pathlib import Path
from statistics import geometric_mean

from chart import chart
from networks import NETWORKS

import fissile
from fissile.cli.files.samples import random_feeds
from fissile.cli.measure.benchmark import Benchmark, parse_peers, run_benchmark
from fissile.cli.measure.conversion import model_format
from fissile.cli.measure.engines import ENGINES, OWN, PEERS, Arrays
from fissile.cli.terminal import format_time, note
from fissile.errors import Error, InputError
from fissile.formats.load import load
from fissile.system import processor_name

SETS = {
    "built": " ".join(NETWORKS),
    "vision": "resnet18 resnet50 mobilenetv2 mobilenetv3 efficientnet_b0 fastestdet "
    "ultraface_rfb_320 yunet_n_320 espcn detector",
    "large": "denoiser unet",
    "restoration": "compact_upscaler restorer style_transfer volume_unet_norm",
    "int8": "mobilenet_v2_224_int8 movenet_lightning_int8 deeplabv3_int8 mcunet_vww_int8 "
    "mlperf_vww_int8 mlperf_resnet8_int8 mlperf_kws_int8 mlperf_ad_int8",
    "quantised": "resnet18_qdq mobilenetv2_qdq minilm_int8 minilm_int4",
    "transformer": "minilm vit_base convnext_tiny whisper_encoder wav2vec2",
}
SYMBOLIC_SIZES = {
    "denoiser": (1, 3, 1080, 1920),
    "unet": (1, 3, 1080, 1920),
    "minilm": (1, 128),
    "minilm_int8": (1, 128),
    "minilm_int4": (1, 128),
    "compact_upscaler": (1, 3, 512, 512),
    "restorer": (1, 3, 512, 512),
    "style_transfer": (1, 3, 512, 512),
    "volume_unet_norm": (1, 1, 96, 96, 96),
    "wav2vec2": (1, 48000),
}
FOLDERS = (
    Path(__file__).resolve().parents[2] / "shared" / "models",
    Path(os.environ.get("FISSILE_MODELS", Path.home() / ".cache" / "fissile-models")),
)


def find(name: str, scratch: Path) -> Path:
    """A network that is built here is written into `scratch`."""
    if name in NETWORKS:
        fissile.write(NETWORKS[name](), path := scratch / f"{name}.onnx")
        return path
    return find_file(name)


def find_file(name: str) -> Path:
    named = (folder / f"{name}{suffix}" for folder in FOLDERS for suffix in (".onnx", ".tflite"))
    for path in (*named, Path(name)):
        if path.is_file():
            return path
    raise InputError(f"{name!r} is no set, no file, and not in {' or '.join(map(str, FOLDERS))}")


def feeds_for(model: Path, size: Sequence[int] | None = None) -> Arrays:
    """`size` is the height and width of an image whose model leaves them open."""
    source, shape = load(model), SYMBOLIC_SIZES.get(model.stem)
    first = next(iter(source.inputs.values())).shape
    if size and len(first) == 4 and isinstance(first[1], int) and isinstance(first[2], str):
        shape = (1, first[1], *size)
    return random_feeds(source, dict.fromkeys(source.inputs, shape) if shape else {})


def speed_table(
    models: Sequence[Path],
    peers: Sequence[str],
    keywords: dict[str, object],
    seconds: float,
    charted: dict[str, float],
) -> Iterator[list[str]]:
    engines = [OWN, *peers]
    yield ["model", *engines, "speed-up", "difference", "arena", "peak MiB"]
    speed_ups = []
    for model in models:
        benchmark = run_benchmark(
            model, feeds_for(model), keywords, peers, seconds, loads_in_turn=False
        )
        _note_failures(model, benchmark)
        results = [benchmark.results.get(name) for name in engines]
        times = [format_time(found.median_seconds) if found else "-" for found in results]
        peaks = [f"{(r.peak_resident_bytes or 0) / 2**20:.0f}" if r else "-" for r in results]
        gaps = [f"{found.difference:.1g}" if found else "-" for found in results[1:]]
        arena = f"{(benchmark.results[OWN].arena_bytes or 0) / 2**20:.2f} MiB"
        speed_ups += [benchmark.speed_up] if benchmark.speed_up else []
        charted |= {model.stem: benchmark.speed_up} if benchmark.speed_up else {}
        speed_up = f"{benchmark.speed_up:.2f}" if benchmark.speed_up else "-"
        yield [model.stem, *times, speed_up, " / ".join(gaps), arena, " / ".join(peaks)]
    if speed_ups:
        mean = f"**{geometric_mean(speed_ups):.2f}**"
        yield [f"geometric mean of {len(speed_ups)}", *[""] * len(engines), mean, "", "", ""]


def _note_failures(model: Path, benchmark: Benchmark) -> None:
    for name, reason in benchmark.failures.items():
        note(f"{name} is left out of {model.stem}: {reason}")


def print_markdown(rows: Iterable[Sequence[str]]) -> None:
    for number, row in enumerate(rows):
        print(f"| {' | '.join(row)} |", flush=True)
        if not number:
            print("|---|" + "--:|" * (len(row) - 1))
    print()


def _counts(text: str) -> list[int]:
    return [int(count) for count in text.split(",")]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sets", nargs="+", metavar="SET", help=f"{', '.join(SETS)}, or a model")
    parser.add_argument("--threads", type=_counts, default=[1, 2], help="by default 1,2")
    parser.add_argument("--against", help="by default, every peer that reads the models")
    parser.add_argument("--seconds", type=float, default=1, help="for each engine and model")
    parser.add_argument("--memory", help="fissile's budget")
    parser.add_argument("--precision", default="f32", help="fissile's; the peers stay at f32")
    parser.add_argument("--tune", action="store_true", help="let fissile measure its kernels")
    parser.add_argument("--chart", type=Path, help="also draw the speed-ups in this SVG file")
    given = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory(prefix="fissile-") as scratch:
        names = {one: SETS.get(one, "").split() or [one] for one in given.sets}
        report({one: [find(name, Path(scratch)) for name in names[one]] for one in names}, given)


def report(sets: Mapping[str, Sequence[Path]], given: argparse.Namespace) -> None:
    peers = {one: _peers(models, given.against) for one, models in sets.items()}
    engines = dict.fromkeys([OWN, *(name for found in peers.values() for name in found)])
    versions = ", ".join(f"{name} {version(ENGINES[name].package)}" for name in engines)
    print(f"{processor_name()}; Python {platform.python_version()}, {versions}\n")
    chosen = {"memory": given.memory, "precision": given.precision, "tune": given.tune}
    charted: dict[int, dict[str, float]] = {threads: {} for threads in given.threads}
    for (one, models), threads in product(sets.items(), given.threads):
        keywords = {"threads": threads, **chosen}
        options = ", ".join(f"{key}={value}" for key, value in keywords.items() if value)
        print(f"{one}: {options}\n")
        print_markdown(speed_table(models, peers[one], keywords, given.seconds, charted[threads]))
    if given.chart:
        title = f"The fastest peer's time over fissile's, on {processor_name()}"
        given.chart.write_text(chart(charted, title))


def _peers(models: Sequence[Path], against: str | None) -> list[str]:
    formats = set(map(model_format, models))
    readers = [name for name in PEERS if formats & set(ENGINES[name].formats)]
    return parse_peers(",".join(readers) if against is None else against)


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(f"error: {error}")
