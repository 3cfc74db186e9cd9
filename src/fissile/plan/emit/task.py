"""The native function that runs one task of a group: `task(call, number, worker)`.

The function is the same for every model and size, and reads what to do from the table. It finds the
part of each stage that the task needs, and then pulls rows through the stages as `groups/config.py`
describes. The methods here run once, to write that code: each `Val` is known only at run time.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from fissile.arithmetic import ceil_div
from fissile.image import CallField
from fissile.ir.access import Bounds
from fissile.ir.limits import LONGEST_AXIS
from fissile.ir.types import INT32, INT64, UINT8
from fissile.plan.emit.driver import operand_address
from fissile.plan.emit.records import (
    EdgeField,
    GroupField,
    OperandField,
    RingField,
    StageField,
    WindowField,
)
from fissile.plan.groups.config import STATE_BYTES, USUAL_STAGES
from fissile.plan.groups.spilling import BLOCK_BYTES
from fissile.plan.timeline.schedule import ROLES, STREAMED
from fissile.targets.cpu.dsl import (
    Code,
    Int,
    Pointer,
    Val,
    Variable,
    maximum,
    minimum,
    select,
)
from fissile.targets.cpu.dsl.control import atomic, shared_load, shared_store
from fissile.targets.cpu.machine import Machine
from fissile.targets.cpu.signature import MOST_OPERANDS
from fissile.targets.offer import BATCH, CHANNELS, COLUMNS, ROWS


def task_function(
    machine: Machine,
    profiled: bool = False,
    spills: bool = False,
    stages: int = USUAL_STAGES + 1,
    operands: int = MOST_OPERANDS,
) -> Code:
    """The task function, for groups of up to `stages` and kernels of up to `operands`.

    One that takes more stages than usual takes any number.

    If `profiled`, it adds up each stage's clock ticks, and in the next word the elements done.
    If it `spills`, it releases the scratch file's pages behind each band.
    """
    code = Code(machine)
    task = _Task(code, profiled, spills, stages, operands)
    channels = task.find_own_part()
    task.spread_parts()
    task.pull_rows(channels)
    if spills:
        task.release_rest()
    return code


class _State(IntEnum):
    """What a task keeps for each stage."""

    STARTS = 0
    STOPS = 3
    """The ends of the part that the task computes, for each streamed role."""
    DONE = 6
    """The end of the rows computed so far."""
    WANTED = 7
    PULLER = 8
    """The row up to which the stage must run, and the stage that waits for that, or -1."""
    FIRST_BATCH = 9
    NEWEST = 10
    FIRST_COLUMN = 11
    """For a ring's owner: the batch item and column where the ring starts, and its rows' end."""
    SIZE = STATE_BYTES // 4


class _States:
    """`states[stage, field]`, kept in 32 bits: on the stack or, for a long group, in the arena."""

    def __init__(self, code: Code, stages: int, count: Val, area_end: Val) -> None:
        self._code, self._slots = code, code.stack(INT32, min(stages, USUAL_STAGES) * _State.SIZE)
        if stages > USUAL_STAGES:
            slots = Variable(self._slots)
            with code.when(count > USUAL_STAGES):
                slots.value = code.pointer(area_end - count * STATE_BYTES, INT32)
            self._slots = slots.value

    def __getitem__(self, key: tuple[Int, int]) -> Val:
        stage, field = key
        return self._code.index(self._slots[stage * int(_State.SIZE) + int(field)])

    def __setitem__(self, key: tuple[Int, int], value: Int) -> None:
        stage, field = key
        self._slots[stage * int(_State.SIZE) + int(field)] = self._code.index(value).to(INT32)


class _Part(NamedTuple):
    start: Val
    stop: Val


_RING_FIELDS = {BATCH: _State.FIRST_BATCH, ROWS: _State.NEWEST, COLUMNS: _State.FIRST_COLUMN}


class _Task:
    """Writes the task function. A stage is known by its index `i`, and the last is the sink."""

    def __init__(
        self, code: Code, profiled: bool, spills: bool, stages: int, operands: int
    ) -> None:
        self._code, self._profiled, self._spills = code, profiled, spills
        self._call = call = code.pointer_parameter(code.word)
        self._number, worker = code.word_parameter(), code.word_parameter()
        self._table = code.pointer(call[CallField.TABLE], code.word)
        self._group = group = self._table + call[CallField.GROUP]
        self._sink = group[GroupField.STAGE_COUNT] - 1
        own = group[GroupField.WORKER_OFFSET] + worker * group[GroupField.WORKER_BYTES]
        self._worker_area = call[CallField.ARENA] + own
        self._states = _States(
            code, stages, self._sink + 1, self._worker_area + group[GroupField.WORKER_BYTES]
        )
        # A kernel's arguments, as `cpu/signature.py` describes them.
        self._region = code.stack(code.word, 2 * len(ROLES))
        self._operands = code.stack(code.word, 2 * operands)

    def _reset_states(self) -> None:
        """Makes every part empty, so that its hull with any interval is that interval."""
        states = self._states
        for i in self._code.loop(self._sink + 1):
            for role in STREAMED:
                states[i, _State.STARTS + role] = LONGEST_AXIS
                states[i, _State.STOPS + role] = 0
                states[i, _RING_FIELDS[role]] = 0 if role == ROWS else LONGEST_AXIS

    def find_own_part(self) -> _Part:
        """Sets the sink's part from the digits of the task's number, and returns its channels."""
        sink, rest, parts = self._stage(self._sink), self._number, {}
        self._reset_states()
        for role in reversed(ROLES):
            count = self._group[GroupField.COUNTS + role]
            step = self._group[GroupField.STEPS + role]
            start, rest = rest % count * step, rest // count
            parts[role] = _Part(start, minimum(start + step, sink[StageField.EXTENTS + role]))
        for role in STREAMED:
            self._states[self._sink, _State.STARTS + role] = parts[role].start
            self._states[self._sink, _State.STOPS + role] = parts[role].stop
        return parts[CHANNELS]

    def spread_parts(self) -> None:
        """Sets each stage's part to the hull of what its readers need, from the sink backward."""
        code, states = self._code, self._states
        for back in code.loop(self._sink + 1):
            i = self._sink - back
            stage = self._stage(i)
            states[i, _State.DONE] = states[i, _State.STARTS + ROWS]
            owner = stage[StageField.OWNER]
            with code.when(owner >= 0):
                for role in (BATCH, COLUMNS):
                    first = (owner, _RING_FIELDS[role])
                    states[first] = minimum(states[first], states[i, _State.STARTS + role])
            for number in code.loop(stage[StageField.EDGE_COUNT]):
                self._widen_source(i, self._edge(stage, number))

    def _widen_source(self, reader: Val, edge: Pointer) -> None:
        states, source = self._states, edge[EdgeField.SOURCE]
        for role in STREAMED:
            start, stop = _State.STARTS + role, _State.STOPS + role
            extent = self._stage(source)[StageField.EXTENTS + role]
            low = _start(_along(edge, role), states[reader, start])
            high = maximum(_stop(_along(edge, role), states[reader, stop], extent), low + 1)
            states[source, start] = minimum(states[source, start], low)
            states[source, stop] = maximum(states[source, stop], high)

    def pull_rows(self, channels: _Part) -> None:
        """Pulls rows through the stages. Each records its puller, so no recursion is needed."""
        code, states, status = self._code, self._states, self._call + CallField.STATUS
        current = code.counter(self._sink)
        states[self._sink, _State.WANTED] = states[self._sink, _State.STOPS + ROWS]
        states[self._sink, _State.PULLER] = -1
        with code.repeat_while(lambda: (current.value >= 0) & shared_load(status).equals(0)):
            i = current.value
            stage, done = self._stage(i), states[i, _State.DONE]
            for satisfied in code.either(done >= states[i, _State.WANTED]):
                if satisfied:
                    current.value = states[i, _State.PULLER]
                else:
                    band = _Part(done, self._advance(i, stage, done))
                    self._turn_to_late_source(i, stage, band, current)
                    with code.when(current.value.equals(i)):
                        self._compute(i, stage, band, channels)

    def _advance(self, i: Val, stage: Pointer, done: Val) -> Val:
        """Where the next call stops, by the rule that `RowSchedule` states."""
        states = self._states
        missing, granule = states[i, _State.WANTED] - done, stage[StageField.GRANULE]
        rows = minimum(ceil_div(missing, granule) * granule, stage[StageField.BAND])
        in_step = stage[StageField.IN_STEP].differs(0)
        may_be_short = in_step & done.equals(states[i, _State.STARTS + ROWS])
        odd = missing % granule
        stop = done + select(may_be_short & odd.differs(0), odd, rows)
        return minimum(stop, states[i, _State.STOPS + ROWS])

    def _turn_to_late_source(
        self, i: Val, stage: Pointer, band: _Part, current: Variable[Val]
    ) -> None:
        """Makes `current` the first source that lacks rows for this band, if there is one."""
        code, states = self._code, self._states
        for number in code.loop(stage[StageField.EDGE_COUNT]):
            edge = self._edge(stage, number)
            source = edge[EdgeField.SOURCE]
            needed = _stop(_along(edge, ROWS), band.stop, states[source, _State.STOPS + ROWS])
            with code.when(current.value.equals(i) & (states[source, _State.DONE] < needed)):
                states[source, _State.WANTED] = needed
                states[source, _State.PULLER] = i
                current.value = source

    def _compute(self, i: Val, stage: Pointer, band: _Part, channels: _Part) -> None:
        code, states = self._code, self._states
        with code.when(stage[StageField.KERNEL] >= 0):
            region = self._write_region(i, stage, band, channels)
            owner = stage[StageField.OWNER]
            with code.when(owner >= 0):
                states[owner, _State.NEWEST] = maximum(states[owner, _State.NEWEST], band.stop)
            for number in code.loop(stage[StageField.OPERAND_COUNT]):
                record = self._table + stage[StageField.OPERANDS] + number * int(OperandField.SIZE)
                self._write_operand(record, self._operands + 2 * number)
            self._call_kernel(i, stage, region)
            if self._spills:
                self._release_behind(i, band)
        states[i, _State.DONE] = band.stop

    def _write_region(self, i: Val, stage: Pointer, band: _Part, channels: _Part) -> list[_Part]:
        """Writes the kernel's region argument. Only the sink can be cut along its channels."""
        states, is_sink = self._states, i.equals(self._sink)
        region = [
            _Part(states[i, _State.STARTS + role], states[i, _State.STOPS + role])
            for role in STREAMED
        ]
        region[ROWS] = band
        extent = stage[StageField.EXTENTS + CHANNELS]
        region.append(
            _Part(select(is_sink, channels.start, 0), select(is_sink, channels.stop, extent))
        )
        for role, part in enumerate(region):
            self._region[2 * role], self._region[2 * role + 1] = part
        return region

    def _write_operand(self, record: Pointer, to: Pointer) -> None:
        """Writes an operand's address, and the first of its rows that has wrapped round a ring."""
        code = self._code
        to[0], to[1] = operand_address(self._call, record, self._worker_area), LONGEST_AXIS
        with code.when(record[OperandField.RING].differs(0)):
            ring = self._table + record[OperandField.RING]
            origins = [self._states[ring[RingField.OWNER], f] for f in _RING_FIELDS.values()]
            # Every row in use is among the newest, so it lies in this turn of the ring or the next.
            rows = ring[RingField.ROWS]
            origins[ROWS] = maximum(origins[ROWS] - rows, 0) // rows * rows
            for role, origin in enumerate(origins):
                to[0] -= origin * ring[RingField.STRIDES + role]
            to[1] = origins[ROWS] + rows - ring[RingField.SHIFT]

    def _call_kernel(self, i: Val, stage: Pointer, region: Sequence[_Part]) -> None:
        code = self._code
        kernel = code.pointer(self._list(CallField.KERNELS)[stage[StageField.KERNEL]], UINT8)
        position = self._group[GroupField.STAGES] + i * int(StageField.SIZE)
        began = self._clock()
        sizes = self._table + stage[StageField.SIZES]
        fault = code.call(kernel, INT32, 1, self._region, self._operands, sizes)
        with code.when(fault.differs(0)):
            shared_store(self._call + CallField.STATUS, position)
        if self._profiled:
            counters = self._list(CallField.PROFILE)
            atomic("add", counters + position, self._clock() - began)
            elements = code.index(1)
            for part in region:
                elements *= part.stop - part.start
            atomic("add", counters + position + 1, elements)

    def _release_behind(self, i: Val, band: _Part) -> None:
        """Releases the blocks that a stage's windows have left with this band."""
        code = self._code
        for window in self._windows():
            with code.when(window[WindowField.STAGE].equals(i)):
                old, new = (_front(window, row) // BLOCK_BYTES * BLOCK_BYTES for row in band)
                span = window[WindowField.SPAN]
                # Rows that interleave or run backward leave blocks on both sides of the next one.
                is_ordered = span <= window[WindowField.STRIDE]
                end = select(is_ordered, new, maximum(old, new) + span + 2 * BLOCK_BYTES)
                with code.when(old.differs(new)):
                    self._release(window, minimum(old, new), end)

    def release_rest(self) -> None:
        """Releases all that the task has touched, including what faults have mapped around it."""
        for window in self._windows():
            i, bounds = window[WindowField.STAGE], window + WindowField.BOUNDS
            stop = _stop(bounds, self._states[i, _State.STOPS + ROWS], window[WindowField.ROWS])
            first = _front(window, self._states[i, _State.STARTS + ROWS])
            last = window[WindowField.OFFSET] + (stop - 1) * window[WindowField.STRIDE]
            end = maximum(first, last) + window[WindowField.SPAN] + BLOCK_BYTES
            self._release(window, minimum(first, last), end)

    def _release(self, window: Pointer, start: Val, end: Val) -> None:
        """The range never leaves the file, since other memory would lose its contents.

        It starts a block early, because a fault also maps the pages before its own.
        """
        code, file = self._code, self._list(CallField.CALLER)[window[WindowField.FILE]]
        start = maximum(start - BLOCK_BYTES, 0) // BLOCK_BYTES * BLOCK_BYTES
        length = minimum(end, window[WindowField.FILE_BYTES]) - start
        with code.when(length > 0):
            madvise = code.pointer(self._call[CallField.MADVISE], UINT8)
            code.call(madvise, INT32, 1, file + start, length, f"i32 {mmap.MADV_DONTNEED}")

    def _windows(self) -> Iterator[Pointer]:
        first = self._table + self._group[GroupField.WINDOWS]
        for number in self._code.loop(self._group[GroupField.WINDOW_COUNT]):
            yield first + number * int(WindowField.SIZE)

    def _clock(self) -> Val:
        code = self._code
        return code.index(code.call("llvm.readcyclecounter", INT64, 1) if self._profiled else 0)

    def _stage(self, i: Int) -> Pointer:
        return self._table + self._group[GroupField.STAGES] + i * int(StageField.SIZE)

    def _edge(self, stage: Pointer, number: Int) -> Pointer:
        return self._table + stage[StageField.EDGES] + number * int(EdgeField.SIZE)

    def _list(self, field: CallField) -> Pointer:
        return self._code.pointer(self._call[field], self._code.word)


def _along(edge: Pointer, role: int) -> Pointer:
    return edge + EdgeField.BOUNDS + role * len(Bounds._fields)


def _bounds(record: Pointer) -> dict[str, Val]:
    return {name: record[i] for i, name in enumerate(Bounds._fields)}


def _front(window: Pointer, row: Val) -> Val:
    """The offset in the scratch file of the first row that the stage's `row` touches."""
    first = _start(window + WindowField.BOUNDS, row)
    return window[WindowField.OFFSET] + first * window[WindowField.STRIDE]


def _start(record: Pointer, first: Val) -> Val:
    """`Bounds.start`."""
    bounds = _bounds(record)
    start = maximum(bounds["scale"] * first + bounds["low"], 0) // bounds["divisor"]
    return minimum(start, bounds["cap"])


def _stop(record: Pointer, stop: Val, extent: Val) -> Val:
    """`Bounds.stop`."""
    bounds = _bounds(record)
    last = maximum(bounds["scale"] * (stop - 1) + bounds["high"], 0) // bounds["divisor"]
    return minimum(maximum(last + 1, bounds["floor"]), extent)
