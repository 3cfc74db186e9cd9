"""With `precision="bf16"`: layers on `vdpbf16ps`, which multiplies two pairs for each lane.

It rounds the input to bfloat16 too. Sums stay float32.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf, prod

from fissile.arithmetic import ceil_div
from fissile.ir.types import FLOAT32, INT16, Array
from fissile.ops.conv import Convolution
from fissile.ops.matmul import MatMul
from fissile.targets.cpu.dsl import Int, Val, maximum, minimum, select
from fissile.targets.cpu.epilogue import Epilogue
from fissile.targets.cpu.frame import Frame
from fissile.targets.cpu.functions.maths import absolute
from fissile.targets.cpu.nests.shuffles import part_of
from fissile.targets.cpu.target import CPU, Context
from fissile.targets.cpu.tiling.conv_nest import FilterBlock
from fissile.targets.cpu.tiling.layer import ConvLayer
from fissile.targets.cpu.tiling.loops import vectors_of
from fissile.targets.cpu.tiling.packed_input import InputPacking, PackedInputConv
from fissile.targets.cpu.tiling.tile import choose_tile
from fissile.targets.cpu.tiling.weight_formats import BF16, LARGEST, rounded
from fissile.targets.offer import Offer
from fissile.targets.registry import kernel

_BFLOATS = "<32 x bfloat>"
_FEW_PIXELS = 4
"""A shorter row waits for its weights, so rounding it would gain nothing."""


@kernel(CPU, Convolution, priority=1)
def bf16_convolution(context: Context[Convolution]) -> Iterator[Offer]:
    if _applies(context):
        yield from _offers(ConvLayer.of_convolution(context))


@kernel(CPU, MatMul, priority=1)
def bf16_matmul(context: Context[MatMul]) -> Iterator[Offer]:
    if _applies(context) and prod(context.types[1].shape[:-2]) == 1:
        yield from _offers(ConvLayer.of_matmul(context))


def _applies(context: Context[Convolution | MatMul]) -> bool:
    is_narrow = context.weight_type == BF16 and context.is_constant(1)
    return is_narrow and context.types[0].dtype == FLOAT32 and context.machine.has_quick_bf16


def _offers(layer: ConvLayer) -> Iterator[Offer]:
    context, machine = layer.context, layer.context.machine
    # What an odd line ends with may be NaN, which a weight of 0 would not hide.
    if layer.depth % 2 or (context.fixed and layer.width < _FEW_PIXELS):
        return
    tile = choose_tile(machine, layer.filters, layer.width if context.fixed else None)
    tile = tile.summing(prod(layer.shape[2:]))
    if (packing := InputPacking.of(layer, replace(tile, stored=BF16))) is None:
        return

    def pack(weights: Array) -> Array:
        return packing.packed(rounded(layer.arranged(weights)))

    stores = layer.width * ceil_div(layer.filters, tile.lanes) * context.store_cycles
    offer = Offer(
        f"{layer.kind} {packing.nest.tile} pairs",
        Bf16Conv(packing, context.epilogue),
        cycles=packing.nest.steps * tile.step_cycles(layer.width, layer.filters) + stores,
        granule=(),
        weights=(context.pack(1, (packing.form, layer.kind), packing.panel_bytes, pack),),
        packed=frozenset({1}),
        in_place=context.epilogue_operands,
    )
    yield packing.offer_for(layer, offer)


@dataclass(frozen=True)
class Bf16Conv(PackedInputConv):
    """A convolution on pairs of bfloat16, with float32 accumulators."""

    epilogue: Epilogue

    def converted(self, elements: Val) -> Val:
        """As `rounded`. LLVM 22 aborts on a plain `fptrunc` of some partly filled vectors."""
        code, name = elements.code, "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
        inside = minimum(maximum(elements, -LARGEST), LARGEST)
        kept = select(absolute(elements) < inf, inside, elements)
        high, low = part_of(kept, 16, 16), part_of(kept, 0, 16)
        code.declarations[name] = f"declare {_BFLOATS} @{name}({high.type}, {low.type})"
        narrow = code.instruction(f"call {_BFLOATS} @{name}({high}, {low})")
        return code.value(INT16, 32, f"bitcast {_BFLOATS} {narrow} to <32 x i16>")

    def begin(self, frame: Frame, block: FilterBlock) -> Sequence[Val]:
        lanes = self.packing.nest.tile.lanes
        return [frame.code.constant(0, FLOAT32, lanes)] * ceil_div(block.channels, lanes)

    def add(self, total: Val, x: Val, w: Val) -> Val:
        casts = (total.code.instruction(f"bitcast {v} to {_BFLOATS}") for v in (w, x))
        operands = (f"{_BFLOATS} {cast}" for cast in casts)
        return total.code.call("llvm.x86.avx512bf16.dpbf16ps.512", FLOAT32, 16, total, *operands)

    def store(
        self, frame: Frame, block: FilterBlock, at: Sequence[Int], sums: list[list[Val]]
    ) -> None:
        cursor, parts = self.epilogue.at(frame, *at), vectors_of(block.channels, sums[0][0].lanes)
        for i, pixel in enumerate(sums):
            for total, (c, count) in zip(pixel, parts, strict=True):
                cursor.store(total, 1, count, {1: c, 3: i})
