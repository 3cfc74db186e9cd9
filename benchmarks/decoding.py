"""Times SmolLM2-135M as it decodes, beside ONNX Runtime, llama.cpp and the bandwidth of memory.

    python benchmarks/decoding.py [--threads 1,2] [--against onnxruntime,llama.cpp]

Each engine runs in a process of its own. It takes a prompt and then gives 32 tokens: once at 2,000
tokens of context, and five times at 100, of which the best counts. fissile's cache is filled
beforehand. The first run builds llama.cpp for this processor, and fetches the model for it.
"""

from __future__ import annotations

import argparse
import ctypes
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jobs
import llama_peer
import numpy as np

from fissile.errors import Error
from fissile.ir.types import INT32
from fissile.runtime.cache import Cache
from fissile.runtime.loader import Loader
from fissile.system import address
from fissile.targets.cpu.dsl import Code, Variable
from fissile.targets.cpu.machine import host

PEERS = ("onnxruntime", "llama.cpp")
CONTEXTS = (100, 2000)
PROMPTS = (*[100] * 5, 2000)
"""The length of each round's prompt."""
TOKENS = 32
WEIGHT_BYTES = {"smollm2": 134.5e6 * 4, "smollm2_int4": 134.5e6 * 4.5 / 8}
"""The least that a step reads. A block of 32 four-bit weights has a scale of 16 bits."""
CACHE_BYTES = 30 * 2 * 3 * 64 * 4
"""The keys and values of one token, in float32."""
_READ_BYTES, _LINE = 2**29, 64


def rounds(random: np.random.Generator, inputs: Sequence[str]) -> jobs.Calls:
    for prompt in PROMPTS:
        yield from jobs.decoding(random, inputs, prompt, 1 + TOKENS)


def reading(words: int, streams: int) -> Code:
    """A function that reads a vector from each cache line, in several sequences side by side."""
    code = Code(host())
    start, lanes = code.pointer_parameter(INT32), code.machine.lanes
    total = Variable(start.load(lanes))
    for at in code.loop(0, words // streams, _LINE // INT32.itemsize):
        for stream in range(streams):
            total.value += (start + (at + stream * (words // streams))).load(lanes)
    start.store(total.value)
    return code


def bandwidth(threads: int) -> float:
    """The most bytes that so many threads read from memory in a second."""
    # The odd length keeps the sequences in different sets of the caches.
    parts = np.ones((threads, _READ_BYTES // INT32.itemsize // threads + 8 * 336), INT32)
    loader, times = Loader(host(), Cache(None)), []
    with ThreadPoolExecutor(threads) as pool:
        for streams in (1, 2, 4, 8):
            loaded = loader.load(f"read{streams}", lambda n=streams: reading(parts.shape[1], n))
            read = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(loaded)
            for _ in range(10):
                began = time.perf_counter()
                list(pool.map(read, map(address, parts)))
                times.append(time.perf_counter() - began)
    return parts.nbytes / min(times)


def cells(seconds: Sequence[float]) -> Iterator[str]:
    """From the time of each call: the first token's, and tokens a second, at each context."""
    by_round = np.reshape(seconds, (len(PROMPTS), 1 + TOKENS))
    for context in CONTEXTS:
        found = by_round[np.equal(PROMPTS, context)]
        yield f"{found[:, 0].min():.2f} s"
        yield f"{1 / found[:, 1:].mean(axis=1).min():.0f}"


def table(paths: dict[str, Path], peers: Sequence[str], threads: int) -> Iterator[list[str]]:
    titles = (f"{what} at {n:,}" for n in CONTEXTS for what in ("first token", "tokens/s"))
    yield ["model", "engine", *titles]
    rate = bandwidth(threads)
    for model, path in paths.items():
        job = jobs.Job(model, rounds, "")
        jobs.in_new_process("fissile", path, job, threads, seed=1)
        for engine in (x for x in jobs.ENGINES if x == "fissile" or x in peers):
            yield [model, engine, *cells(jobs.in_new_process(engine, path, job, threads).seconds)]
        if model.endswith("int4") and "llama.cpp" in peers:
            yield ["Q4_0", "llama.cpp", *cells(llama_peer.timed(threads, TOKENS, PROMPTS))]
        allowed = (rate / (WEIGHT_BYTES[model] + n * CACHE_BYTES) for n in CONTEXTS)
        limits = (cell for tokens in allowed for cell in ("", f"{tokens:.0f}"))
        yield [model, f"memory, at {rate / 1e9:.1f} GB/s", *limits]


def main() -> None:
    from run import find_file, print_markdown  # here, so that no timed process imports them

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--threads", default="1,2", help="by default 1,2")
    parser.add_argument("--against", default=",".join(PEERS), help="by default both")
    given = parser.parse_args()
    peers = list(filter(None, given.against.split(",")))
    if unknown := set(peers) - set(PEERS):
        parser.error(f"there is no peer {', '.join(sorted(unknown))}")
    paths = {model: find_file(model) for model in WEIGHT_BYTES}
    if "llama.cpp" in peers:
        llama_peer.install()
    for threads in map(int, given.threads.split(",")):
        print(f"threads={threads}\n")
        print_markdown(table(paths, peers, threads))


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(f"error: {error}")
