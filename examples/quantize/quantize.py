"""From a float ONNX model, through ONNX Runtime's quantiser, to an int8 object.

python quantize.py model.onnx samples.npy --target cortex-m55 -o build

`samples.npy` stacks dozens of real inputs, prepared as the model takes them, on its first axis.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from onnxruntime import quantization

import fissile


class Samples(quantization.CalibrationDataReader):
    def __init__(self, name: str, samples: np.ndarray) -> None:
        self._feeds = ({name: sample[None]} for sample in samples)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def quantize(model: Path, samples: Samples, result: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        # This folds batch norms, which could not be folded into weights that are already integers.
        prepared = Path(folder, "prepared.onnx")
        quantization.quant_pre_process(model, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            result,
            samples,
            quant_format=quantization.QuantFormat.QDQ,
            per_channel=True,
            activation_type=quantization.QuantType.QInt8,
            weight_type=quantization.QuantType.QInt8,
        )


def largest_change(before: Path, after: Path, samples: np.ndarray) -> float:
    """As a share of the first output's largest magnitude."""
    old, new = (
        np.stack([next(iter(model.run(sample[None]).values())) for sample in samples])
        for model in map(fissile.compile, (before, after))
    )
    return float(np.abs(new - old).max() / np.abs(old).max())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="The rest goes to fissile build.")
    parser.add_argument("model", type=Path)
    parser.add_argument("samples", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    arguments, rest = parser.parse_known_args()

    samples = np.load(arguments.samples).astype(np.float32)
    (image,) = fissile.read(arguments.model).inputs
    quantized = arguments.output / "int8.onnx"
    arguments.output.mkdir(parents=True, exist_ok=True)
    quantize(arguments.model, Samples(image.name, samples), quantized)
    change = largest_change(arguments.model, quantized, samples)
    print(f"quantising moved the output by up to {change:.1%} of its largest value", flush=True)
    build = [sys.executable, "-m", "fissile", "build", quantized, "-o", arguments.output, *rest]
    return subprocess.run(build, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
