"""Variants and work-group sizes: those of each family of kernels, timed once on each device."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from fissile.ir.graph import Node, Value
from fissile.ir.types import FLOAT32, channels_last
from fissile.ops.attention import Attention
from fissile.ops.builder import Builder
from fissile.ops.elementwise import Map
from fissile.ops.expression import argument
from fissile.targets.offer import Offer
from fissile.targets.opencl.context import NodeContext
from fissile.targets.opencl.driver import Device, Resource
from fissile.targets.opencl.kernels import attention, products, reduce, windows
from fissile.targets.opencl.launch import prepare
from fissile.targets.opencl.regions import Rectangle, Transfer
from fissile.targets.opencl.writer import Family, GroupSizes, spec_of
from fissile.targets.work import Call, Place, Store

ON_PROCESSORS, ON_GPUS = (1, 8, 64), (32, 64, 128, 256)
LEAST_COOPERATING = 64
ROUNDS = 7
MARGIN = 0.9
"""Cooperating must take less than this share of the time, or noise could choose it."""
_IMAGE = (1, 64, 56, 56)
_FACTORIES: dict[Family, Callable[[NodeContext[Any]], Iterable[Offer]]] = {
    Family.TILED: products.convolution,
    Family.REDUCTION: reduce.reduce,
    Family.ATTENTION: attention.attention,
    Family.SIMPLE: windows.depthwise,
}


def group_sizes(device: Device, family: Family, store: Store) -> GroupSizes:
    if family not in device.group_sizes:
        key = hashlib.sha256(f"group sizes {device.description} {family}".encode()).hexdigest()
        if (kept := store.get(key)) is None:
            store.put(key, kept := json.dumps(_quickest(device, family)).encode())
        device.group_sizes[family] = GroupSizes(*json.loads(kept))
    return device.group_sizes[family]


def _typical_node(family: Family) -> Node:
    """A 3x3 convolution, dense or depthwise, a global pool or attention."""
    b = Builder()
    if family is Family.ATTENTION:
        shapes = {"q": (1, 12, 192, 64), "k": (1, 12, 64, 192), "v": (1, 12, 192, 64)}
        same = Map(argument(0, FLOAT32))
        y = b.apply(Attention(same, same), *(b.input(*each) for each in shapes.items()))
    elif family is Family.REDUCTION:
        y = b.reduce("mean", b.input("x", _IMAGE), (2, 3))
    else:
        groups = 1 if family is Family.TILED else 64
        w = np.zeros((64, 64 // groups, 3, 3), FLOAT32)
        y = b.conv(b.input("x", _IMAGE), w, padding=1, groups=groups)
    assert y.producer is not None
    return y.producer


def _typical_call(device: Device, family: Family) -> Call:
    """All inputs lie at the start of one buffer, and the result follows them."""
    node = _typical_node(family)
    (offer,) = _FACTORIES[family](NodeContext(node, node.op, device.profile))

    def place(x: Value, offset: int = 0) -> Place:
        order = () if family is Family.ATTENTION else channels_last(4)
        return Place(0, offset, FLOAT32, x.shape, (0, *x.type.with_order(order).strides[1:]))

    inputs = tuple(None if x.constant else place(x) for x in node.inputs)
    return Call(node, offer, inputs, place(node.output, node.inputs[0].type.nbytes), (0,))


def _quickest(device: Device, family: Family) -> GroupSizes:
    call = _typical_call(device, family)
    sizes = ON_PROCESSORS if device.profile.is_processor else ON_GPUS
    candidates = [GroupSizes(size) for size in sizes]
    if spec_of(call).cooperate is not None:
        candidates += [GroupSizes(size, size) for size in sizes if size >= LEAST_COOPERATING]
    times = _times(device, call, candidates)
    alone = min(candidates[: len(sizes)], key=times.__getitem__)
    best = min(candidates, key=lambda x: times[x] / (MARGIN if x.cooperative else 1))
    return GroupSizes(alone.independent, best.cooperative)


def _times(device: Device, call: Call, candidates: Sequence[GroupSizes]) -> dict[GroupSizes, int]:
    """Each candidate's least time, on zeros."""
    zeros = np.zeros(call.output.bounds[1], np.uint8)
    buffer, whole = Resource(device.allocate(len(zeros))), Rectangle(0, len(zeros), 1, len(zeros))
    device.wait([device.move(buffer.handle, zeros, Transfer(whole, whole), upload=True)])
    launches = {x: prepare(device, [call], {spec_of(call).family: x})[0] for x in candidates}
    times: dict[GroupSizes, list[int]] = {x: [] for x in candidates}
    for candidate, launch in [*launches.items()] * ROUNDS:
        for position in range(len(launch.places)):
            launch.bind(position, buffer)
        device.wait([event := launch.enqueue()])
        times[candidate].append(event.profile.end - event.profile.start)
    return {candidate: min(own) for candidate, own in times.items()}
