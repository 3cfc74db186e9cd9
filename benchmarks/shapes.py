"""minilm on inputs of random lengths, twice through, beside ONNX Runtime.

    python benchmarks/shapes.py [--threads 1 2] [--model FILE]

Each engine has a process of its own and one warm-up call, and fissile has no cache on disk.
"""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

CALLS, SHORTEST, LONGEST = 200, 8, 128
MODELS = Path(os.environ.get("FISSILE_MODELS", Path.home() / ".cache" / "fissile-models"))


def totals(engine: str, model: Path, threads: int) -> list[float]:
    """Seconds for each time through. Both engines run the same code."""
    runtime, random = importlib.import_module(engine), np.random.default_rng(0)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    session = runtime.InferenceSession(str(model), options)
    warm_up, *calls = (
        {
            "input_ids": random.integers(1000, 9000, (1, length)),
            "attention_mask": np.ones((1, length), np.int64),
            "token_type_ids": np.zeros((1, length), np.int64),
        }
        for length in random.integers(SHORTEST, LONGEST + 1, CALLS + 1)
    )
    session.run(None, warm_up)
    found = []
    for _ in range(2):
        began = time.perf_counter()
        for feeds in calls:
            session.run(None, feeds)
        found.append(time.perf_counter() - began)
    return found


def alone(engine: str, model: Path, threads: int) -> list[float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(totals, engine, model, threads).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--model", type=Path, default=MODELS / "minilm.onnx")
    arguments = parser.parse_args()
    if not arguments.model.is_file():
        parser.error(f"{arguments.model} does not exist")
    os.environ.update(FISSILE_CACHE="off", ORT_DISABLE_TELEMETRY="1", OPENBLAS_NUM_THREADS="1")
    print("| threads | time through | fissile | ONNX Runtime | ratio |\n|---|---|---|---|---|")
    for threads in arguments.threads:
        times = (alone(engine, arguments.model, threads) for engine in ("fissile", "onnxruntime"))
        for turn, ours, theirs in zip(("first", "second"), *times, strict=True):
            print(f"| {threads} | {turn} | {ours:.2f} s | {theirs:.2f} s | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
