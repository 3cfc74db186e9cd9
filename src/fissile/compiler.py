"""The whole pipeline in order: from a traced graph to a program."""

from __future__ import annotations

from collections.abc import Container
from functools import partial

from fissile import placing
from fissile.errors import BudgetError, UnsupportedError
from fissile.ir.graph import Graph
from fissile.ir.size import assume, example, is_symbolic
from fissile.ops.elementwise import Fused
from fissile.options import Options, blaming_splits
from fissile.passes.attention import recognize_attention
from fissile.passes.bodies import map_bodies
from fissile.passes.columns import flatten_columns
from fissile.passes.decompose import decompose
from fissile.passes.fuse import fuse
from fissile.passes.gates import gate_weights
from fissile.passes.group_norms import unflatten_group_norms
from fissile.passes.hints import apply_hints, resolve_hints
from fissile.passes.integer.fold import fold_quantization
from fissile.passes.integer.narrow_sums import sum_narrow_integers
from fissile.passes.integer.signedness import prefer_signedness
from fissile.passes.layout.assign import assign_layouts
from fissile.passes.narrow import keep_narrow
from fissile.passes.phases import filters_from_phases
from fissile.passes.pools import separate_pools
from fissile.passes.resizes import separate_resizes
from fissile.passes.rotary import recognize_rotary
from fissile.passes.simplify import simplify
from fissile.passes.split import Expressible, split
from fissile.passes.statistics import stream_statistics, use_running_sums
from fissile.passes.tied import tie_weights
from fissile.plan.device_memory import may_outgrow, plan_on_devices
from fissile.plan.planner import Planner
from fissile.plan.program import Program
from fissile.sizes import Budget, format_size
from fissile.targets.cpu.integer.dot import preferred_bytes
from fissile.targets.cpu.layouts import demands
from fissile.targets.cpu.machine import Machine
from fissile.targets.cpu.target import CPU


def transform(
    graph: Graph, options: Options, lanes: int, expressible: Expressible | None = None
) -> Graph:
    """The passes that do not depend on the target. Their result can still be written to a file."""
    if options.sharing:
        raise UnsupportedError('split="auto" times a model on this machine; name the cuts instead')
    graph = fold_quantization(graph)
    hinted = resolve_hints(graph, options.hints)
    graph = simplify(apply_hints(graph, hinted))
    if not options.splits:
        return graph
    # A hint is more particular than the devices that a split gives its pieces.
    return apply_hints(split(graph, options.splits, lanes, expressible), hinted)


def optimise(graph: Graph, options: Options, machine: Machine) -> Graph:
    """All the passes, in order. Their result is the graph that this machine's kernels will run."""
    support = placing.KernelSupport(graph, options, machine)
    runs_whole = support.runs_whole
    graph = map_bodies(graph, lambda body: optimise(body, placing.for_bodies(options), machine))
    graph = transform(graph, options, machine.lanes)
    is_cpu = set(options.named_devices) <= {CPU}
    is_large_cpu = is_cpu and not machine.is_microcontroller
    memories = placing.device_memories(options, machine)
    if options.memory is not None or may_outgrow(graph, memories):
        graph = use_running_sums(graph, options.threads) if is_cpu else graph
        graph = simplify(
            stream_statistics(graph, by_blocks=is_large_cpu, norms_by_rows=bool(memories))
        )
    graph = unflatten_group_norms(graph)
    graph = keep_narrow(recognize_attention(recognize_rotary(graph)))
    if options.precision == "f32":  # otherwise the product's copy is rounded, and the table is not
        graph = tie_weights(graph)
    graph = decompose(graph, runs_whole)
    if options.memory is None and is_large_cpu:
        graph = separate_resizes(graph)
        graph = gate_weights(flatten_columns(separate_pools(filters_from_phases(graph))))
    graph = decompose(sum_narrow_integers(graph), runs_whole)
    graph = fuse(graph, support.takes_epilogue)
    # An epilogue that has no kernel must not take its convolution along to the reference target.
    graph = decompose(graph, lambda node: not isinstance(node.op, Fused) or runs_whole(node))
    graph = prefer_signedness(graph, preferred_bytes(machine))
    return assign_layouts(graph, demands)


def plan(graph: Graph, options: Options, machine: Machine) -> Program:
    """Plans an optimised graph. With symbolic sizes, a guard keeps the arena within the budget."""
    with blaming_splits(options):
        program = _plan(graph, options, machine)
    if isinstance(options.memory, int) and is_symbolic(program.arena_bytes):
        if (needed := example(program.arena_bytes)) > options.memory:
            raise BudgetError(f"the model needs {format_size(needed)} at these sizes", needed)
        assume(options.memory - program.arena_bytes)
    return program


def _plan(graph: Graph, options: Options, machine: Machine) -> Program:
    def planned(cut: Graph, budget: Budget, spilled: Container[str] = ()) -> Program:
        return planner(cut, options, machine, spilled, keeps_order=cut is not graph).plan(budget)

    if graph.scope is None and (memories := placing.device_memories(options, machine)):
        return plan_on_devices(graph, options.memory, memories, planned, options.spill is not None)
    return planned(graph, options.memory)


def planner(
    graph: Graph,
    options: Options,
    machine: Machine,
    spilled: Container[str] = (),
    keeps_order: bool = False,
) -> Planner:
    """For an optimised graph. It can tell what any budget would choose."""
    place = placing.placement_rule(graph, options, machine, partial(_plan, machine=machine))
    return Planner(graph, place, placing.resources(options, machine), spilled, keeps_order)
