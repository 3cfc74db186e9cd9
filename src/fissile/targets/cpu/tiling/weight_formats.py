"""The formats in which packed weights are stored: how each is packed, and widened in registers.

Packed weights are vectors with a lane for each output channel. A lane holds one *word*: a float,
or a few integers that are neighbours along the inner axis.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np

from fissile.arithmetic import ceil_div
from fissile.ir.types import FLOAT32, INT8, INT16, INT32, UINT8, Array, DType
from fissile.targets.cpu.dsl import Pointer, Val, select
from fissile.targets.cpu.dsl.control import opaque
from fissile.targets.cpu.machine import Machine

BF16 = np.dtype(np.uint16)
"""The NumPy type that holds the bits of a bfloat16."""
LARGEST = 255 * 2.0**120
"""The largest finite bfloat16."""
FEW_WEIGHTS = 2**14
"""Layers up to this size stay float32: they lose the most accuracy, and save the least memory."""
_GROUP = 4
"""Floats in 128 bits, within which a byte shuffle is one quick instruction."""


def _places(lanes: int) -> list[int]:
    """Where each lane's weight is stored. Groups take turns between the two halves of 16 lanes."""
    order = [0, 2, 1, 3] if lanes == 16 else range(ceil_div(lanes, _GROUP))
    return [group * _GROUP + i for group in order for i in range(min(lanes, _GROUP))]


def rounded(weights: Array) -> Array:
    """Float32 as `BF16`, rounded to nearest. A finite weight stays finite."""
    import ml_dtypes

    inside = np.where(np.isinf(weights), weights, weights.clip(-LARGEST, LARGEST))
    return inside.astype(ml_dtypes.bfloat16).view(BF16)


@dataclass(frozen=True)
class WeightFormat:
    """Float32, as it is. The other formats override what differs."""

    name: str = "float32"
    word: DType = FLOAT32
    bits: int = 32

    @property
    def per_word(self) -> int:
        return 8 * self.word.itemsize // self.bits

    def words(self, rows: Array) -> Array:
        """The words of stored weights, whose rows fill whole words."""
        return rows.view(self.word)

    def narrowed(self, floats: Array) -> Array:
        """The words of float32 numbers, for a format of floats."""
        return floats.astype(self.word, copy=False)

    def arranged(self, words: Array, lanes: int) -> Array:
        """Whole vectors of words, with their lanes in the order that `load` expects."""
        return words

    def load(self, at: Pointer, lanes: int) -> Iterator[Val]:
        """One vector of words, as `per_word` vectors of float32."""
        yield at.load(lanes)


class _Float16(WeightFormat):
    def load(self, at: Pointer, lanes: int) -> Iterator[Val]:
        stored = at.load(lanes)
        if at.code.machine.converts_float16:
            yield stored.to(FLOAT32)
            return
        bits = stored.bits_as(INT16).to(INT32)
        size = bits & 0x7FFF
        exponent = select(size >= 0x7C00, size.like((255 - 31) << 23), (127 - 15) << 23)
        subnormal = (size.to(FLOAT32) * 2.0**-24).bits_as(INT32)
        wide = select(size < 0x400, subnormal, (size << 13) + exponent)
        yield (wide | bits & -(2**31)).bits_as(FLOAT32)


class _Bfloat16(WeightFormat):
    """The upper half of a float32."""

    def narrowed(self, floats: Array) -> Array:
        return rounded(floats)

    def arranged(self, words: Array, lanes: int) -> Array:
        vectors = words.reshape(-1, lanes)
        return vectors.take(np.argsort(_places(lanes)), axis=1).reshape(words.shape)

    def load(self, at: Pointer, lanes: int) -> Iterator[Val]:
        stored = at.load(lanes)
        if lanes == 1:
            yield (stored.to(INT32) << 16).bits_as(FLOAT32)
            return
        # Loaded into both halves of a register, every weight is within its group's 128 bits.
        twice = stored.bits_as(INT32).shuffle([*range(lanes // 2)] * 2).bits_as(BF16)
        picks = [place + lanes * (lane >= lanes // 2) for lane, place in enumerate(_places(lanes))]
        yield twice.shuffle([i for pick in picks for i in (2 * lanes, pick)]).bits_as(FLOAT32)


class IntegerFormat(WeightFormat):
    """Integers that fill a word from its lowest bits up. Signed ones are stored with an offset."""

    def words(self, rows: Array) -> Array:
        if rows.dtype != UINT8:
            fields = rows.astype(INT8).view(UINT8) + UINT8.type(self.offset(rows.dtype))
            step = 8 // self.bits
            rows = reduce(or_, (fields[:, i::step] << i * self.bits for i in range(step)))
        return rows.view(self.word)

    def offset(self, dtype: DType) -> int:
        return 0 if dtype.name.startswith("u") else 1 << self.bits - 1

    def load_centred(self, at: Pointer, zeros: Val) -> Iterator[Val]:
        """One vector of words as float32, less `zeros`, which must be whole numbers.

        A field stays where it lies, under the exponent that makes its lowest bit worth 1. So one
        mask and one subtraction take the place of a shift and a conversion, and are exact.
        """
        words = at.load(zeros.lanes)
        for half in (words, words >> 16):
            filled = opaque(half | 0xFF << 23)
            for shift in range(0, 16, self.bits):
                mask = (127 + 23 - shift) << 23 | (2**self.bits - 1) << shift
                yield (filled & mask).bits_as(FLOAT32) - (zeros + 2.0 ** (23 - shift))

    def load_bytes(self, at: Pointer, lanes: int) -> Iterator[Val]:
        """One vector of words, as vectors of uint8: first the lowest field of every byte."""
        mask = (2**self.bits - 1) * 0x01010101
        for shift in range(0, 8, self.bits):
            # On x86, a load that only a mask reads is part of that one instruction.
            yield (opaque(at.reload(lanes) & mask << shift) >> shift).bits_as(UINT8)


FORMATS = {
    form.name: form
    for form in (
        WeightFormat(),
        _Float16("float16", np.dtype(np.float16), 16),
        _Bfloat16("bfloat16", BF16, 16),
        *(IntegerFormat(f"int{bits}", np.dtype(np.uint32), bits) for bits in (2, 4, 8)),
    )
}
BFLOAT16 = FORMATS["bfloat16"]


def exact_format(floats: Array, machine: Machine) -> WeightFormat:
    """The narrowest format that holds this float32 matrix exactly, and is quick to widen.

    The scales of a model that was trained or stored in 16 bits mostly need no more.
    """

    def fits(form: WeightFormat, part: Array) -> bool:
        if form is BFLOAT16:
            return not np.bitwise_or.reduce(part.view(np.uint32), None) & 0xFFFF
        with np.errstate(all="ignore"):
            return np.array_equal(part.astype(form.word), part)

    tried = [BFLOAT16, *[FORMATS["float16"]] * machine.converts_float16]
    exact = (form for form in tried if fits(form, floats[:1]) and fits(form, floats))
    return next(exact, FORMATS["float32"])


def packed_bf16(weights: Array, lanes: int) -> Array:
    """Rounds whole vectors of float32, and orders their lanes as `load_weights` expects."""
    return BFLOAT16.arranged(rounded(weights), lanes)


def load_weights(at: Pointer, lanes: int) -> Val:
    """Loads one vector of weights as float32, from a panel of float32 or of bfloat16."""
    return next(BFLOAT16.load(at, lanes)) if at.dtype == BF16 else at.load(lanes)
