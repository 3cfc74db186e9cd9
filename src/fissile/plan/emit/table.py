"""Encodes a program as one table of words, which `driver.py` and `task.py` interpret.

The table holds records (`records.py`) and then instructions (`instructions.py`). The bodies of
loops and branches lie in the same table, with their operands moved into their node's memory.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

from fissile.ir.op import Control
from fissile.ir.size import Size, Symbol, depends_on_data, minimum, symbols_of, typical, upper_bound
from fissile.ops.control import BindSymbols, Branch, Loop
from fissile.plan.emit.instructions import Assembler, Block, Opcode
from fissile.plan.emit.paging import file_windows
from fissile.plan.emit.records import StageField
from fissile.plan.program import Bodies, Group, Operand, Program, Space, Stage
from fissile.targets.cpu.frame import Kernel
from fissile.targets.cpu.signature import Signature
from fissile.targets.cpu.target import CPU
from fissile.targets.work import Work

_FUEL = 10**8
"""The cycles after which a loop yields to its caller, who can then take a signal."""


class Memories(NamedTuple):
    """Where a program's arena, inputs, outputs and weights lie in those of the outermost one."""

    arena: int
    callers: Sequence[Operand]
    weights: Sequence[int]

    def moved(self, operand: Operand) -> Operand:
        space, index, offset = operand.space, operand.index, operand.offset
        if space is Space.CALLER:
            outer = self.callers[index]
            space, index, offset = outer.space, outer.index, outer.offset + offset
        elif space is Space.WEIGHTS:
            index = self.weights[index]
        elif space is Space.ARENA:
            offset += self.arena
        return replace(operand, space=space, index=index, offset=offset)


class HostWork(NamedTuple):
    """The meaning of a YIELD in a body: the caller runs a segment that has no CPU kernels."""

    target: str
    groups: Sequence[Group]
    work: Work
    memories: Memories


@dataclass(frozen=True)
class Table:
    """The words of a table, and what its caller needs to know of them."""

    words: Sequence[int]
    kernels: Sequence[tuple[Kernel, Signature]]
    stages: dict[int, Stage]
    """The stages by the position of their records, which is how the driver names a faulted one."""
    starts: Sequence[int]
    """Where the code of each segment starts."""
    opcodes: frozenset[Opcode]
    entry: int
    """Where the code starts that binds the symbols which are known before a run."""
    symbols: dict[Symbol, int]
    """The position of each symbol's value."""
    meanings: dict[int, object]
    """Of the instructions that can end a run, by position. Other guards have none."""
    input_sizes: int
    """Where the caller writes the sizes of all inputs, if the program has symbols."""
    totals: int
    """Where the entry leaves the arena's bytes, an estimate of the cycles, and each output's most
    elements. The sizes of all outputs follow, but one that depends on data is known only later."""


def encode(program: Program, yields: bool = True) -> Table:
    """If it `yields`, a long loop hands control back to the caller now and then."""
    return _Encoder(program, yields).table


class _Encoder:
    def __init__(self, program: Program, yields: bool) -> None:
        self._code = code = Assembler()
        self._kernels: dict[tuple[Kernel, Signature], int] = {}
        self._stages: dict[int, Stage] = {}
        self._fuel = code.add([_FUEL]) if yields else None
        self._spill = len(program.inputs) + len(program.outputs), program.spill_bytes
        """The scratch file's position among the caller's tensors, and its size."""
        code.begin()
        code.emit(Opcode.STOP)
        input_sizes = self._read_inputs(program) if program.scope else 0
        callers = range(len(program.inputs) + len(program.outputs) + bool(program.spill_bytes))
        memories = Memories(
            0, [Operand(Space.CALLER, i, 0) for i in callers], range(len(program.weights))
        )
        starts = []
        for target, groups in program.segments():
            starts.append(code.begin())
            for group in groups if target == CPU else ():
                self._group(group, memories)
            code.emit(Opcode.STOP)
        totals = self._totals(program) if program.scope else 0
        code.finish(program.scope)
        self.table = Table(
            code.words,
            list(self._kernels),
            self._stages,
            [block.position for block in starts],
            frozenset(code.opcodes),
            code.entry.position,
            code.symbols,
            code.meanings,
            input_sizes,
            totals,
        )

    def _read_inputs(self, program: Program) -> int:
        """A symbol lies where the caller writes its first use. All other sizes are checked."""
        code, sizes = self._code, [n for type in program.inputs.values() for n in type.shape]
        start = code.add([0] * len(sizes))
        for at, size in enumerate(sizes, start):
            symbol = next((x for x in symbols_of(size) if x.size is size), None)
            if symbol is not None and symbol not in code.symbols:
                code.symbols[symbol] = at
            else:
                code.check(code.entry, Opcode.CHECK_EQUAL, at, code.place(size))
        return start

    def _totals(self, program: Program) -> int:
        cycles: Counter[int] = Counter()
        for stage in self._stages.values():
            if stage.offer is not None:
                elements = upper_bound(stage.node.output.type.size)
                cycles[elements] += round(stage.offer.cycles / max(typical(elements), 1))
        outputs = program.outputs.values()
        return self._code.add(
            [program.arena_bytes, sum(elements * each for elements, each in cycles.items())],
            (upper_bound(type.size) for type in outputs),
            *(type.shape for type in outputs),
        )

    # Groups of kernels

    def _group(self, group: Group, memories: Memories) -> None:
        code, stage = self._code, group.stages[-1]
        if isinstance(stage.node.op, Control):
            self._control(stage, memories, memories.arena + group.worker_offset)
            return
        start = code.add(*[self._stage(stage, memories) for stage in group.stages])
        self._stages |= {start + i * StageField.SIZE: s for i, s in enumerate(group.stages)}
        head = [start, len(group.stages), group.tasks, group.workers]
        area = [memories.arena + group.worker_offset, group.worker_bytes]
        windows = self._windows(group, memories) if self._spill[1] else []
        code.emit(Opcode.RUN, code.add(head, area, group.steps, group.counts, windows))

    def _windows(self, group: Group, memories: Memories) -> list[int]:
        """Appends the records of a group's windows, and returns their position and count."""
        records = []
        for i, stage in enumerate(group.stages):
            if stage.offer is not None:
                moved = (x and memories.moved(x) for x in (*stage.inputs, stage.output))
                for *place, bounds in file_windows(
                    stage.node, stage.cut.rows, moved, self._spill[0]
                ):
                    records.append([i, *self._spill, *place, *bounds])
        return [self._code.add(*records), len(records)]

    def _stage(self, stage: Stage, memories: Memories) -> list[int]:
        """Appends what a stage's record points to, and returns the record."""
        call = self._call(stage, memories) if stage.offer else [-1, 0, 0, 0]
        edges = [[source, *chain.from_iterable(bounds)] for source, bounds in stage.edges]
        rows, ring = stage.row_schedule, stage.output.ring if stage.output else None
        advance = [rows.band, rows.granule, rows.in_step, ring.owner if ring else -1]
        return [*call, self._code.add(*edges), len(edges), *advance, *stage.extents]

    def _call(self, stage: Stage, memories: Memories) -> list[int]:
        """The fields of a stage from KERNEL to OPERAND_COUNT."""
        offer, output = stage.offer, stage.output
        assert offer is not None
        assert isinstance(offer.code, Kernel)
        assert output is not None
        assert output.compiled is not None
        layouts = tuple(None if x is None else x.compiled for x in stage.inputs)
        parameters = tuple(None if isinstance(n, Size) else n for n in offer.parameters)
        signature = Signature(layouts, output.compiled, stage.cut, len(stage.weights), parameters)
        kernel = self._kernels.setdefault((offer.code, signature), len(self._kernels))
        if depends_on_data(*stage.node.output.shape):  # a kernel's region is never empty
            kernel = (kernel + 1) * minimum(stage.node.output.type.size, 1) - 1
        views = [*(x for x in stage.inputs if x is not None), output]
        operands = (*views, *stage.weights, Operand(Space.WORKER, 0, 0))
        records = [self._operand(memories.moved(x)) for x in operands]
        unknowns = (n for n in offer.parameters if isinstance(n, Size))
        sizes = self._code.add(*map(_unknowns, views), unknowns)
        return [kernel, sizes, self._code.add(*records), len(records)]

    def _operand(self, operand: Operand) -> list[int]:
        ring = operand.ring
        record = self._code.add([ring.owner, ring.rows, ring.shift, *ring.strides]) if ring else 0
        return [operand.space.value, operand.index, operand.offset, record]

    # Sizes that depend on data, loops and branches

    def _control(self, stage: Stage, memories: Memories, scratch: int) -> None:
        code, op = self._code, stage.node.op
        assert isinstance(op, Control)
        inputs = [memories.moved(x) for x in stage.inputs if x is not None]
        if isinstance(op, BindSymbols):
            for i, symbol in enumerate(op.symbols):
                record = code.add(self._operand(_after(inputs[0], 8 * i)))
                code.emit(Opcode.LOAD, code.slot(symbol), record)
        else:
            assert stage.offer is not None
            assert isinstance(stage.offer.code, Bodies)
            assert stage.output is not None
            weights, bodies = iter(memories.moved(x).index for x in stage.weights), []
            for program in stage.offer.code.programs:
                bodies.append(
                    (program, Memories(scratch, (), [next(weights) for _ in program.weights]))
                )
            if isinstance(op, Loop):
                self._loop(op, bodies, inputs, memories.moved(stage.output))
            elif isinstance(op, Branch):
                self._branch(op, bodies, inputs, memories.moved(stage.output))
        code.bind(op.symbols)

    def _body(self, program: Program, memories: Memories, callers: Sequence[Operand]) -> None:
        memories = memories._replace(callers=callers)
        for (target, groups), dependency in zip(
            program.segments(), program.dependencies, strict=True
        ):
            if dependency.work is not None:
                self._code.emit(
                    Opcode.YIELD, meaning=HostWork(target, groups, dependency.work, memories)
                )
                continue
            for group in groups:
                self._group(group, memories)

    def _assign(self, symbols: Sequence[Symbol], sizes: Sequence[int]) -> None:
        """Each size has a word of its own, so no symbol changes before all have been computed."""
        for symbol, size in zip(symbols, sizes, strict=True):
            self._code.copy(self._code.slot(symbol), self._code.place(size))

    def _branch(
        self,
        op: Branch,
        bodies: Sequence[tuple[Program, Memories]],
        inputs: Sequence[Operand],
        bundle: Operand,
    ) -> None:
        code, second, end = self._code, Block(), Block()
        callers = [*inputs, *(_after(bundle, offset) for offset in op.offsets[:-1])]
        code.emit(Opcode.JUMP_UNLESS_LESS, second, 0, code.place(op.condition))
        for way, following in enumerate((second, end)):
            self._body(*bodies[way], callers)
            self._assign(op.symbols, [size.choices[way] for size in op.joined])
            code.jump(end)
            code.begin(following)

    def _loop(
        self,
        op: Loop,
        bodies: Sequence[tuple[Program, Memories]],
        inputs: Sequence[Operand],
        bundle: Operand,
    ) -> None:
        code, (entry, body), head, end = self._code, bodies, Block(), Block()
        turn, carried = op.turn.size, [size.symbol for size in op.carried]
        count, goes, one = code.slot(op.turn), code.add([0]), code.place(1)

        def states(turn: int) -> list[Operand]:
            return [_after(bundle, op.state_offset(i, turn)) for i in range(op.states)]

        self._body(*entry, [*inputs[: op.states], *states(0)])
        self._assign([op.turn, *carried], [0, *(size.first for size in op.carried)])
        code.copy(goes, code.place(op.starts))
        code.begin(head)
        code.emit(Opcode.JUMP_UNLESS_LESS, end, 0, goes)
        if op.trips is not None:
            code.emit(Opcode.JUMP_UNLESS_LESS, end, count, code.place(op.trips))
        code.bind([op.turn, *carried])
        shared = op.states + op.sequences
        taken = list(body[0].inputs.values())[op.states : shared]
        items = [
            _after(x, turn * t.nbytes) for x, t in zip(inputs[op.states :], taken, strict=False)
        ]
        made = zip(
            op.offsets[op.states :], list(body[0].outputs.values())[op.states :], strict=False
        )
        stacked = [_after(bundle, offset + turn * type.nbytes) for offset, type in made]
        self._body(*body, [*states(turn), *items, *inputs[shared:], *states(turn + 1), *stacked])
        code.copy(goes, code.place(op.continues))
        self._assign(carried, [size.following for size in op.carried])
        code.emit(Opcode.MULTIPLY_ADD, count, one, one, count)
        if self._fuel is not None:
            spent = code.place(-round(body[0].cycles) - 200)
            code.emit(Opcode.MULTIPLY_ADD, self._fuel, one, spent, self._fuel)
            code.emit(Opcode.JUMP_UNLESS_LESS, head, self._fuel, 0)
            code.copy(self._fuel, code.place(_FUEL))
            code.emit(Opcode.YIELD, meaning=Opcode.YIELD)
        code.jump(head)
        code.begin(end)
        for symbol, source in zip(op.symbols, (op.turn, *carried), strict=True):
            code.copy(code.slot(symbol), code.slot(source))


def _after(operand: Operand, nbytes: int) -> Operand:
    return Operand(operand.space, operand.index, operand.offset + nbytes)


def _unknowns(operand: Operand) -> list[int]:
    """The numbers of an operand's view that the code takes at run time."""
    assert operand.layout is not None
    assert operand.compiled is not None
    pairs = zip(operand.layout.numbers, operand.compiled.numbers, strict=True)
    return [0 if number is None else number for number, known in pairs if known is None]
