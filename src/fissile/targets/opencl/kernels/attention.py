"""Attention with an online softmax, so that no score is ever stored.

A work item keeps its queries and their results, and takes a few keys at a time. On a processor its
vectors run across queries. A work-group may share tiles of keys and values in local memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from fissile.arithmetic import ceil_div
from fissile.ops.attention import Attention
from fissile.ops.elementwise import Map
from fissile.ops.expression import Fn
from fissile.targets.offer import Offer
from fissile.targets.opencl.context import OPENCL, NodeContext
from fissile.targets.opencl.lowering import c_type, can_lower
from fissile.targets.opencl.sums import add_product
from fissile.targets.opencl.writer import DeviceTensor, Family, Index, KernelWriter, Vector
from fissile.targets.registry import kernel
from fissile.targets.summation import is_long_sum

BLOCK = 8
"""The keys whose scores are in registers at once. Their terms are summed among themselves first."""
LEAST_QUERIES = 16
"""Fewer queries would leave a device idle, and their scores take little memory."""
MOST_FEATURES = 128
"""The size of the largest head that a work item holds."""


@kernel(OPENCL, Attention)
def attention(context: NodeContext[Attention]) -> Iterator[Offer]:
    op, (q, _, v, *_) = context.op, context.types
    if (
        context.result.shape[-2] >= LEAST_QUERIES
        and max(q.shape[-1], v.shape[-1]) <= MOST_FEATURES
        and not is_long_sum(v.shape[-2] // BLOCK, q.dtype)
        and all(can_lower(step.body, context.profile) for step in (op.before, op.after))
    ):
        write = partial(_attend, context)
        yield context.offer("attention", write, Family.ATTENTION, cooperate=write)


def _attend(context: NodeContext[Attention], code: KernelWriter) -> None:
    queries = _Queries(context, code)
    if context.op.after.body.fn is Fn.ARGUMENT and context.op.after.body.value == 0:
        queries.each_block(queries.add_unscaled)
        queries.store(queries.total)
    else:  # a map of the probabilities needs their final values, so the keys are visited twice
        queries.each_block(queries.add_to_total)
        queries.each_block(queries.add_mapped)
        queries.store(1)


class _Block(NamedTuple):
    """Some consecutive keys, and the functions that load one feature of a key or of its value."""

    keys: Sequence[str]
    key: Callable[[str, str], str]
    value: Callable[[str, str], str]


class _Queries:
    """One work item's queries, with the state of their softmax and the sums of their results."""

    def __init__(self, context: NodeContext[Attention], code: KernelWriter) -> None:
        *leading, rows, self._width = context.result.shape
        self._op, self._code, self._axis = context.op, code, len(leading)
        self._dtype, self._depth = context.result.dtype, context.types[0].shape[-1]
        self._lanes = context.profile.lanes_for(rows) if context.profile.is_processor else 1
        self._kind = kind = c_type(self._dtype, self._lanes)
        # A GPU keeps an array in registers only if every index is a literal.
        self._features = partial(code.loop, unrolled=not context.profile.is_processor)
        items, vectors = code.group or 1, ceil_div(rows, self._lanes)
        counts = (*leading, ceil_div(vectors, items))
        *self._batch, band = code.grid([(n, axis) for axis, n in enumerate(counts)])
        self._item = code.index("get_local_id(0)" if code.group else 0)
        first = code.index(f"({band} * {items} + {self._item}) * {self._lanes}")
        # The last vector moves back to fit. Work items beyond it repeat it, and store nothing.
        self._is_inside = code.let("int", f"{first} < {code.given(rows)}")
        self._first = code.index(f"min({first}, {code.given(rows - self._lanes)})")
        self._own, self._sums = code.private(kind, self._depth), code.private(kind, self._width)
        with self._features(self._depth) as d:
            code.line(f"{self._own}[{d}] = {code.load(code.input(0), self._at(d))};")
        with self._features(self._width) as e:
            code.line(f"{self._sums}[{e}] = 0;")
        self._highest, self.total = code.let(kind, "-INFINITY"), code.let(kind, 0)
        self._shift = code.let(kind, 0)
        """The highest score so far, or 0 while every score is minus infinity."""
        self._keys = code.input(2).shape[-2]
        self._tile = 4 * BLOCK if self._depth + self._width <= MOST_FEATURES else 2 * BLOCK
        sizes = (self._depth, self._width) if code.group else ()
        self._tiles = [code.shared(self._dtype, 1, self._tile * (n + 1)) for n in sizes]

    def _at(self, column: str) -> Vector:
        return Vector((*self._batch, self._first, column), self._axis, self._lanes)

    def _element(self, x: DeviceTensor, *at: str) -> str:
        return self._code.load(x, Vector((*self._batch, *at), None, 1))

    def each_block(self, add: Callable[[_Block], None]) -> None:
        code, k, v = self._code, self._code.input(1), self._code.input(2)
        keys = code.index(code.size(self._keys))
        whole = _Block((), lambda j, d: self._element(k, d, j), partial(self._element, v))
        if not code.group:
            self._blocks(0, keys, whole, add)
            return
        with code.loop(code.size(ceil_div(self._keys, self._tile)), unrolled=False) as number:
            start = code.index(f"{number} * {self._tile}")
            stop = code.index(f"min({start} + {self._tile}, {keys})")
            share = partial(self._share, start, stop)
            key = share(self._tiles[0], self._depth, whole.key, k.strides[-1] == 1)
            value = share(self._tiles[1], self._width, whole.value, v.strides[-2] == 1)
            code.barrier()
            self._blocks(start, stop, _Block((), key, value), add)
            code.barrier()

    def _share(
        self,
        start: str,
        stop: str,
        array: str,
        features: int,
        load: Callable[[str, str], str],
        has_adjacent_keys: bool,
    ) -> Callable[[str, str], str]:
        """Loads a tile into local memory, neighbours together, and gives the way to read it."""
        code, inner = self._code, self._tile if has_adjacent_keys else features

        def element(key: str, feature: str) -> str:
            return f"{array}[({key} - {start}) * {features + 1} + {feature}]"

        with code.loop(ceil_div(self._tile * features, code.group)) as turn:
            number = f"({turn} * {code.group} + {self._item})"
            fast, slow = (code.index(f"{number} {by} {inner}") for by in "%/")
            offset, feature = (fast, slow) if has_adjacent_keys else (slow, fast)
            key = code.index(f"{start} + {offset}")
            with code.block(f"if ({key} < {stop} && {feature} < {features})"):
                code.line(f"{element(key, feature)} = {load(key, feature)};")
        return element

    def _blocks(
        self, start: Index, stop: str, loads: _Block, add: Callable[[_Block], None]
    ) -> None:
        """Takes whole blocks, and then single keys."""
        code, first = self._code, self._code.index(start)
        for size in (BLOCK, 1):
            with code.block(f"for (; {first} + {size} <= {stop}; {first} += {size})"):
                add(loads._replace(keys=[code.index(f"{first} + {j}") for j in range(size)]))

    def _mapped(self, step: Map, x: str, key: str) -> str:
        code, where = self._code, self._at(key)
        return code.compute(
            step.body, self._lanes, lambda i: code.load(code.input(2 + i), where) if i else x
        )

    def _scores(self, block: _Block) -> list[str]:
        code = self._code
        products = {key: code.let(self._kind, 0) for key in block.keys}
        with self._features(self._depth) as d:
            query = code.let(self._kind, f"{self._own}[{d}]")
            for key, total in products.items():
                add_product(code, total, query, code.let(self._kind, block.key(key, d)))
        return [self._mapped(self._op.before, total, key) for key, total in products.items()]

    def _powers(self, scores: Sequence[str]) -> list[str]:
        return [self._code.let(self._kind, f"exp({score} - {self._shift})") for score in scores]

    def _advance(self, block: _Block) -> tuple[str, list[str]]:
        """Adds a block to the softmax. Gives the factor for earlier terms, and its own terms."""
        code, kind, scores = self._code, self._kind, self._scores(block)
        earlier = code.let(kind, self._highest)
        for score in scores:
            code.line(f"{self._highest} = {score} > {self._highest} ? {score} : {self._highest};")
        code.line(f"{self._shift} = {self._highest} == -INFINITY ? ({kind})0 : {self._highest};")
        decay, *powers = self._powers([earlier, *scores])
        code.line(f"{self.total} = {self.total} * {decay} + ({' + '.join(powers)});")
        return decay, powers

    def _add_values(self, block: _Block, decay: Index, weights: Sequence[str]) -> None:
        code = self._code
        with self._features(self._width) as e:
            part = code.let(self._kind, 0)
            for key, weight in zip(block.keys, weights, strict=True):
                add_product(code, part, weight, code.let(self._kind, block.value(key, e)))
            add_product(code, part, f"{self._sums}[{e}]", code.let(self._kind, decay))
            code.line(f"{self._sums}[{e}] = {part};")

    def add_to_total(self, block: _Block) -> None:
        self._advance(block)

    def add_unscaled(self, block: _Block) -> None:
        """Adds values to the sums, which have yet to be divided by the total."""
        self._add_values(block, *self._advance(block))

    def add_mapped(self, block: _Block) -> None:
        """Adds values to the sums, once the total is complete."""
        powers = zip(self._powers(self._scores(block)), block.keys, strict=True)
        shares = [self._mapped(self._op.after, f"{x} / {self.total}", key) for x, key in powers]
        self._add_values(block, 1, shares)

    def store(self, divisor: Index) -> None:
        code = self._code
        with code.block(f"if ({self._is_inside})"), self._features(self._width) as e:
            code.finish(code.let(self._kind, f"{self._sums}[{e}] / {divisor}"), self._at(e))
