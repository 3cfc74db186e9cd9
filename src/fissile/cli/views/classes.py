"""A classifier's best guesses, by name where there are labels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fissile.cli.files.quantized import real_values
from fissile.cli.terminal import say, say_table
from fissile.formats.source import TensorInfo
from fissile.ir.types import Array


def say_top(array: Array, info: TensorInfo, count: int, labels: Sequence[str] | None) -> None:
    rows = real_values(array, info).astype(float).reshape(len(array) if array.ndim > 1 else 1, -1)
    # Each quantised probability can be half a step off.
    slack = info.quantization.scale[0] * rows.shape[1] / 2 if info.quantization else 0
    for item, scores in enumerate(rows):
        if len(rows) > 1:
            say(f"item {item}")
        shares = scores
        if not (0 <= scores.min() <= scores.max() <= 1 and abs(scores.sum() - 1) <= 0.01 + slack):
            with np.errstate(all="ignore"):
                shares = np.exp(scores - scores.max())
                shares /= shares.sum()
        header = ("class", "score", "probability", "label")
        best = np.argsort(-scores, kind="stable")[:count]
        table = [
            (i, f"{scores[i]:.4g}", f"{shares[i]:.1%}", labels[i] if labels else "") for i in best
        ]
        say_table(header, table, header[:3])
