"""The two native functions that interpret a table: one walks its groups, the other runs one task.

They are the same for every model and size. `run(call)` hands each group's tasks to
`task(call, number, worker)`, through the caller's parallel-for if it has one.
"""

from __future__ import annotations

from enum import IntEnum

from fissile.ir.access import Bounds
from fissile.ir.limits import LONGEST_AXIS
from fissile.ir.types import INT32, INT64, UINT8
from fissile.plan.emit.table import EdgeField, GroupField, OperandField, RollingField, StageField
from fissile.plan.groups.fusion import MOST_UNITS
from fissile.plan.program import Space
from fissile.plan.timeline.flow import STREAMED
from fissile.targets.cpu.dsl import Code, Int, Pointer, Val, ceil_div, maximum, minimum, select
from fissile.targets.cpu.dsl.control import atomic, flushing_subnormals, shared_load, shared_store
from fissile.targets.cpu.machine import Machine
from fissile.targets.cpu.signature import MOST_OPERANDS
from fissile.targets.offer import BATCH, CHANNELS, COLUMNS, ROWS

CANCELLED = -1


class CallField(IntEnum):
    """The words that describe one run."""

    TABLE = 0
    KERNELS = 1
    WEIGHTS = 2
    CALLER = 3
    """KERNELS, WEIGHTS and CALLER each point to a list of addresses."""
    ARENA = 4
    TASK = 5
    PARALLEL_FOR = 6
    """0, or `(pool, task, call, tasks, workers)`, which returns once all tasks have run."""
    POOL = 7
    GROUP = 8
    """The position of the group that is running."""
    STATUS = 9
    """Anything but 0 ends the run: CANCELLED, or the position of a stage that faulted."""
    WATCH = 10
    """For a watched task: a word for each of the table's, where it adds up progress and time."""
    SIZE = 11


class _State(IntEnum):
    """What a task keeps for each stage."""

    STARTS = 0
    STOPS = 3
    DONE = 6
    WANTED = 7
    PULLER = 8
    ORIGINS = 9
    """For the owner of a rolling buffer: its first batch, the end of its rows, its first column."""
    SIZE = 12


def run_function(machine: Machine) -> Code:
    code = Code(machine)
    call = code.pointer_parameter(code.word)
    table = code.pointer(call[CallField.TABLE], code.word)
    task = code.pointer(call[CallField.TASK], UINT8)
    with flushing_subnormals(code):
        for position in code.loop(1, 1 + table[0] * int(GroupField.SIZE), int(GroupField.SIZE)):
            group = table + position
            tasks, workers = group[GroupField.TASKS], group[GroupField.WORKERS]
            call[CallField.GROUP] = code.index(position)
            for shared in code.either((workers > 1) & call[CallField.PARALLEL_FOR].differs(0)):
                if shared:
                    parallel_for = code.pointer(call[CallField.PARALLEL_FOR], UINT8)
                    pool = code.pointer(call[CallField.POOL], UINT8)
                    code.call(parallel_for, INT32, 1, pool, task, call, tasks, workers)
                else:
                    for number in code.loop(tasks):
                        code.call(task, INT32, 1, call, code.index(number), code.index(0))
    code.leave(call[CallField.STATUS])
    return code


def task_function(
    machine: Machine, watched: bool = False, stages: int = MOST_UNITS, operands: int = MOST_OPERANDS
) -> Code:
    """A watched task adds up each stage's clock ticks, and in the next word its elements done.

    Its stack has room for this many `stages` in a group, and `operands` of a kernel.
    """
    code = Code(machine)
    _Task(code, watched, stages, operands).emit()
    return code


class _Task:
    def __init__(self, code: Code, watched: bool, stages: int, operands: int) -> None:
        self._code, self._watched = code, watched
        self._call = call = code.pointer_parameter(code.word)
        self._number, worker = code.word_parameter(), code.word_parameter()
        self._table = code.pointer(call[CallField.TABLE], code.word)
        self._group = group = self._table + call[CallField.GROUP]
        self._last = group[GroupField.STAGE_COUNT] - 1
        own = group[GroupField.WORKER_OFFSET] + worker * group[GroupField.WORKER_BYTES]
        self._worker_area = call[CallField.ARENA] + own
        self._states = code.stack(INT32, stages * _State.SIZE)
        self._region = code.stack(code.word, 8)
        self._operands = code.stack(code.word, 2 * operands)

    def _stage(self, i: Int) -> Pointer:
        return self._table + self._group[GroupField.STAGES] + i * int(StageField.SIZE)

    def _get(self, i: Int, field: int) -> Val:
        return self._code.index(self._states[i * int(_State.SIZE) + int(field)])

    def _set(self, i: Int, field: int, value: Int) -> None:
        self._states[i * int(_State.SIZE) + int(field)] = self._code.index(value).to(INT32)

    def _edge(self, stage: Pointer, number: Int) -> Pointer:
        return self._table + stage[StageField.EDGES] + number * int(EdgeField.SIZE)

    def emit(self) -> None:
        channels = self._start_ranges()
        self._spread_ranges()
        self._pull(channels)

    def _start_ranges(self) -> tuple[Val, Val]:
        """Sets the last stage's part from the task's number, and returns its channels."""
        code, sink, rest = self._code, self._stage(self._last), self._number
        for i in code.loop(self._last + 1):
            for role in STREAMED:
                self._set(i, _State.STARTS + role, LONGEST_AXIS)
                self._set(i, _State.STOPS + role, 0)
                self._set(i, _State.ORIGINS + role, 0 if role == ROWS else LONGEST_AXIS)
        parts = {}
        for role in (CHANNELS, COLUMNS, ROWS, BATCH):
            count, step = (
                self._group[GroupField.COUNTS + role],
                self._group[GroupField.STEPS + role],
            )
            start, rest = rest % count * step, rest // count
            parts[role] = start, minimum(start + step, sink[StageField.EXTENTS + role])
        for role in STREAMED:
            self._set(self._last, _State.STARTS + role, parts[role][0])
            self._set(self._last, _State.STOPS + role, parts[role][1])
        return parts[CHANNELS]

    def _spread_ranges(self) -> None:
        """From the last stage backward: each computes the hull of what its readers need."""
        code = self._code
        for back in code.loop(self._last + 1):
            i = self._last - back
            stage = self._stage(i)
            self._set(i, _State.DONE, self._get(i, _State.STARTS + ROWS))
            owner = stage[StageField.OWNER]
            with code.when(owner >= 0):
                for role in (BATCH, COLUMNS):
                    known = self._get(owner, _State.ORIGINS + role)
                    self._set(
                        owner,
                        _State.ORIGINS + role,
                        minimum(known, self._get(i, _State.STARTS + role)),
                    )
            for number in code.loop(stage[StageField.EDGE_COUNT]):
                edge = self._edge(stage, number)
                source = edge[EdgeField.SOURCE]
                for role in STREAMED:
                    start, stop = _State.STARTS + role, _State.STOPS + role
                    extent = self._stage(source)[StageField.EXTENTS + role]
                    low = _start(edge, role, self._get(i, start))
                    high = maximum(_stop(edge, role, self._get(i, stop), extent), low + 1)
                    self._set(source, start, minimum(self._get(source, start), low))
                    self._set(source, stop, maximum(self._get(source, stop), high))

    def _pull(self, channels: tuple[Val, Val]) -> None:
        """`stream._ring_rows`, with the recursion kept in the states."""
        code, status = self._code, self._call + CallField.STATUS
        current = code.counter(self._last)
        self._set(self._last, _State.WANTED, self._get(self._last, _State.STOPS + ROWS))
        self._set(self._last, _State.PULLER, -1)
        with code.repeat_while(lambda: (current.value >= 0) & shared_load(status).equals(0)):
            i = current.value
            stage, done = self._stage(i), self._get(i, _State.DONE)
            for satisfied in code.either(done >= self._get(i, _State.WANTED)):
                if satisfied:
                    current.value = self._get(i, _State.PULLER)
                    continue
                stop = self._advance(i, stage, done)
                for number in code.loop(stage[StageField.EDGE_COUNT]):
                    edge = self._edge(stage, number)
                    source = edge[EdgeField.SOURCE]
                    needed = _stop(edge, ROWS, stop, self._get(source, _State.STOPS + ROWS))
                    with code.when(
                        current.value.equals(i) & (self._get(source, _State.DONE) < needed)
                    ):
                        self._set(source, _State.WANTED, needed)
                        self._set(source, _State.PULLER, i)
                        current.value = source
                with code.when(current.value.equals(i)):
                    with code.when(stage[StageField.KERNEL] >= 0):
                        self._call_kernel(i, stage, (done, stop), channels)
                    self._set(i, _State.DONE, stop)

    def _advance(self, i: Val, stage: Pointer, done: Val) -> Val:
        """`Pace.advance`."""
        missing, granule = self._get(i, _State.WANTED) - done, stage[StageField.GRANULE]
        rows = minimum(ceil_div(missing, granule) * granule, stage[StageField.BAND])
        is_first = stage[StageField.IN_STEP].differs(0) & done.equals(
            self._get(i, _State.STARTS + ROWS)
        )
        odd = missing % granule
        return minimum(
            done + select(is_first & odd.differs(0), odd, rows), self._get(i, _State.STOPS + ROWS)
        )

    def _call_kernel(
        self, i: Val, stage: Pointer, rows: tuple[Val, Val], channels: tuple[Val, Val]
    ) -> None:
        code, is_sink = self._code, i.equals(self._last)
        parts = [
            (self._get(i, _State.STARTS + r), self._get(i, _State.STOPS + r)) for r in STREAMED
        ]
        parts[ROWS] = rows
        everything = stage[StageField.EXTENTS + CHANNELS]
        parts.append((select(is_sink, channels[0], 0), select(is_sink, channels[1], everything)))
        for role, (start, stop) in enumerate(parts):
            self._region[2 * role], self._region[2 * role + 1] = start, stop
        owner, top = stage[StageField.OWNER], _State.ORIGINS + ROWS
        with code.when(owner >= 0):
            self._set(owner, top, maximum(self._get(owner, top), rows[1]))
        for number in code.loop(stage[StageField.OPERAND_COUNT]):
            record = self._table + stage[StageField.OPERANDS] + number * int(OperandField.SIZE)
            self._resolve(record, self._operands + 2 * number)
        kernel = code.pointer(self._list(CallField.KERNELS)[stage[StageField.KERNEL]], UINT8)
        position = self._group[GroupField.STAGES] + i * int(StageField.SIZE)
        began = self._clock()
        fault = code.call(
            kernel, INT32, 1, self._region, self._operands, self._table + stage[StageField.SIZES]
        )
        with code.when(fault.differs(0)):
            shared_store(self._call + CallField.STATUS, position)
        if self._watched:
            watch = self._list(CallField.WATCH)
            atomic("add", watch + position, self._clock() - began)
            elements = code.index(1)
            for start, stop in parts:
                elements *= stop - start
            atomic("add", watch + position + 1, elements)

    def _clock(self) -> Val:
        code = self._code
        return code.index(code.call("llvm.readcyclecounter", INT64, 1) if self._watched else 0)

    def _list(self, field: CallField) -> Pointer:
        return self._code.pointer(self._call[field], self._code.word)

    def _resolve(self, record: Pointer, to: Pointer) -> None:
        """An operand's address and wrapping row, as `cpu/signature.py` describes them."""
        code, space = self._code, record[OperandField.SPACE]
        to[0] = select(
            space.equals(Space.ARENA.value), self._call[CallField.ARENA], self._worker_area
        )
        to[1] = LONGEST_AXIS
        for listed, field in ((Space.CALLER, CallField.CALLER), (Space.WEIGHTS, CallField.WEIGHTS)):
            with code.when(space.equals(listed.value)):
                to[0] = self._list(field)[record[OperandField.INDEX]]
        to[0] += record[OperandField.OFFSET]
        with code.when(record[OperandField.ROLLING].differs(0)):
            ring = self._table + record[OperandField.ROLLING]
            origins = [self._get(ring[RollingField.OWNER], _State.ORIGINS + r) for r in STREAMED]
            # Every row in use is among the newest, so it lies in this turn of the ring or the next.
            rows = ring[RollingField.ROWS]
            origins[ROWS] = maximum(origins[ROWS] - rows, 0) // rows * rows
            for role, origin in enumerate(origins):
                to[0] -= origin * ring[RollingField.STRIDES + role]
            to[1] = origins[ROWS] + rows - ring[RollingField.SHIFT]


def _bounds(edge: Pointer, role: int) -> dict[str, Val]:
    first = EdgeField.BOUNDS + role * len(Bounds._fields)
    return {name: edge[first + i] for i, name in enumerate(Bounds._fields)}


def _start(edge: Pointer, role: int, first: Val) -> Val:
    """`Bounds.start`."""
    b = _bounds(edge, role)
    return minimum(maximum(b["scale"] * first + b["low"], 0) // b["divisor"], b["cap"])


def _stop(edge: Pointer, role: int, stop: Val, extent: Val) -> Val:
    """`Bounds.stop`."""
    b = _bounds(edge, role)
    last = maximum(b["scale"] * (stop - 1) + b["high"], 0) // b["divisor"]
    return minimum(maximum(last + 1, b["floor"]), extent)
