"""Turns the user's options into what the passes and the planner ask about devices and kernels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fissile.ir.graph import Graph, Node
from fissile.ir.op import Control
from fissile.ir.size import is_symbolic, largest, typical
from fissile.ops.control import Loop, Nested
from fissile.ops.elementwise import Map
from fissile.options import Options, Tuned
from fissile.plan.groups.cost import Resources
from fissile.plan.program import Bodies, Program
from fissile.plan.timeline.placement import DRIVER, Placement, Placer
from fissile.plan.timeline.storage import is_alias
from fissile.sizes import LEAST
from fissile.targets.cpu.machine import Machine
from fissile.targets.cpu.target import CPU, has_fixed_tiles
from fissile.targets.offer import Axes, Offer
from fissile.targets.reference import Reference
from fissile.targets.registry import DeviceMemory, Setting, open_target


class KernelSupport:
    """Tells the passes which nodes the chosen devices have kernels for."""

    def __init__(self, graph: Graph, options: Options, machine: Machine) -> None:
        self._placer = _placer(graph, options, Setting(machine, options.threads))
        self.runs_whole = _cached(self._placer.runs_whole)
        self.takes_epilogue = _cached(self._takes_epilogue)

    def _takes_epilogue(self, node: Node) -> bool:
        if is_alias(node) or isinstance(node.op, Map | Control):
            return False
        return self._placer.takes_epilogue(node)


def placement_rule(
    graph: Graph, options: Options, machine: Machine, plan_body: Callable[[Graph, Options], Program]
) -> Callable[[Node], Placement]:
    """The function that gives a node its device and kernels."""
    setting = Setting(machine, options.threads, options.precision, options.has_open_sizes)
    placer = _placer(graph, options, setting)
    choices, limits = placer.choose(graph), resources(options, machine)

    def place(node: Node) -> Placement:
        if isinstance(node.op, Control):
            return Placement(DRIVER, _driver_offers(node, options, plan_body), node.reason)
        placement = placer.place(node, choices)
        if options.remarks:
            reasons = filter(None, (placement.reason, *options.remarks))
            placement = replace(placement, reason="; ".join(reasons))
        if is_symbolic(*node.output.shape) and options.memory is None:
            # The choice has to stand for larger images too, where only arithmetic counts.
            fewest = min(placement.offers, key=lambda offer: offer.cycles)
            offer = limits.quickest(placement.offers) if has_fixed_tiles(node) else fewest
            return replace(placement, offers=(offer,))
        return _as_tuned(node, placement, options, machine)

    return place


def for_bodies(options: Options) -> Options:
    """The options for the bodies of loops and branches, which run on the caller's thread."""
    devices = tuple(name for name in options.devices if name in (CPU, Reference.name)) or (CPU,)
    return replace(options, splits=(), hints={}, devices=devices, tuned=Tuned(), spill=None)


def _driver_offers(
    node: Node, options: Options, plan_body: Callable[[Graph, Options], Program]
) -> tuple[Offer, ...]:
    """Under a budget, the bodies may have their quickest plans or their smallest."""
    op, uncut = node.op, (0,) * node.output.rank
    if not isinstance(op, Nested):
        return (Offer("bind sizes", op, 10, uncut, Axes()),)
    offers: list[Offer] = []
    for memory in (None,) if options.memory is None else (None, LEAST):
        inner = replace(for_bodies(options), memory=memory)
        programs = tuple(plan_body(body, inner) for body in op.bodies)
        turns = typical(op.count) if isinstance(op, Loop) else 1
        offers.append(
            Offer(
                op.name.lower(),
                Bodies(programs),
                sum(program.cycles for program in programs) * turns + len(offers),
                uncut,
                Axes(),
                weights=tuple(weights for program in programs for weights in program.weights),
                scratch=largest(program.arena_bytes for program in programs),
            )
        )
    return tuple(offers)


def resources(options: Options, machine: Machine) -> Resources:
    cache = int(machine.l2 * options.tuned.cache_scale)
    can_spill = options.has_files and set(options.named_devices) <= {CPU, Reference.name}
    spills = can_spill and options.spill is not None
    return Resources(options.threads, cache, options.recompute, spills, can_spill)


def device_memories(options: Options, machine: Machine) -> dict[str, DeviceMemory]:
    """The limits of each named device that has some."""
    setting = Setting(machine, options.threads)
    found = {name: open_target(name, setting).memory() for name in options.named_devices}
    return {name: memory for name, memory in found.items() if memory is not None}


def _placer(graph: Graph, options: Options, setting: Setting) -> Placer:
    own = (node.device for node in graph.nodes if node.device)
    names = dict.fromkeys([CPU, Reference.name, *options.named_devices, *own])
    return Placer({name: open_target(name, setting) for name in names}, options.devices)


def _as_tuned(node: Node, placement: Placement, options: Options, machine: Machine) -> Placement:
    """Narrows a placement to the kernel that tuning chose for the node, if it chose one."""
    if node.output.name not in options.tuned.kernels or placement.target != CPU:
        return placement
    variant, name = options.tuned.kernels[node.output.name]
    setting = Setting(machine.variants()[variant], options.threads, options.precision)
    chosen = tuple(offer for offer in open_target(CPU, setting).offers(node) if offer.name == name)
    return replace(placement, offers=chosen[:1] or placement.offers)


def _cached(question: Callable[[Node], bool]) -> Callable[[Node], bool]:
    """Caches the answer by op and types.

    Weights are left out of the key: a stale answer can only pick a slower kernel.
    """
    answers: dict[object, bool] = {}

    def ask(node: Node) -> bool:
        key = (node.op, node.types, node.device, *[x.constant is None for x in node.inputs])
        answer = answers.get(key)
        return answers.setdefault(key, question(node)) if answer is None else answer

    return ask
