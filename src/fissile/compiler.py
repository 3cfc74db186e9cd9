"""The whole pipeline in order: from a traced graph to a program."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

from fissile.errors import BudgetError, UnsupportedError
from fissile.ir.graph import Graph, Node
from fissile.ops.elementwise import Fused, Map
from fissile.options import Options
from fissile.passes.attention import recognize_attention
from fissile.passes.decompose import decompose
from fissile.passes.fuse import fuse
from fissile.passes.gates import gate_weights
from fissile.passes.group_norms import unflatten_group_norms
from fissile.passes.hints import apply_hints, resolve_hints
from fissile.passes.integer.fold import fold_quantization
from fissile.passes.integer.narrow_sums import sum_narrow_integers
from fissile.passes.integer.signedness import prefer_signedness
from fissile.passes.layout.assign import assign_layouts
from fissile.passes.planes import by_planes
from fissile.passes.row_partials import fold_rows_first
from fissile.passes.simplify import simplify
from fissile.passes.split import Expressible, split
from fissile.plan.groups.cost import Resources
from fissile.plan.groups.precedents import Precedents
from fissile.plan.groups.search import Survey
from fissile.plan.planner import make_program
from fissile.plan.program import Program
from fissile.plan.timeline.flow import Flow
from fissile.plan.timeline.placement import Placement, Placer
from fissile.plan.timeline.storage import assign_storage, is_alias
from fissile.targets.cpu.integer.dot import preferred_bytes
from fissile.targets.cpu.layouts import demands
from fissile.targets.cpu.machine import Machine
from fissile.targets.cpu.target import CPU
from fissile.targets.reference import Reference
from fissile.targets.registry import Setting, open_target


def transform(
    graph: Graph, options: Options, lanes: int, expressible: Expressible | None = None
) -> Graph:
    """What does not depend on who will run the graph: it could still be written to a file."""
    if options.sharing:
        raise UnsupportedError('split="auto" times a model on this machine; name the cuts instead')
    graph = fold_quantization(graph)
    hinted = resolve_hints(graph, options.hints)
    graph = simplify(apply_hints(graph, hinted))
    if not options.splits:
        return graph
    # A hint is more particular than the devices that a split gives its pieces.
    return apply_hints(split(graph, options.splits, lanes, expressible), hinted)


def _placer(graph: Graph, options: Options, setting: Setting) -> Placer:
    own = (node.device for node in graph.nodes if node.device)
    names = dict.fromkeys([CPU, Reference.name, *options.named_devices, *own])
    return Placer({name: open_target(name, setting) for name in names}, options.devices)


def _once_for_each_kind(question: Callable[[Node], bool]) -> Callable[[Node], bool]:
    """Layers repeat. An answer that other weights would change costs speed, and no result."""
    answers: dict[object, bool] = {}

    def ask(node: Node) -> bool:
        kind = (node.op, node.types, node.device, *[x.constant is None for x in node.inputs])
        answer = answers.get(kind)
        return answers.setdefault(kind, question(node)) if answer is None else answer

    return ask


def optimise(graph: Graph, options: Options, machine: Machine) -> Graph:
    """The graph as this machine's kernels will run it."""
    placer = _placer(graph, options, Setting(machine, options.threads))

    runs_whole = _once_for_each_kind(placer.runs_whole)

    @_once_for_each_kind
    def takes_epilogue(node: Node) -> bool:
        return not is_alias(node) and not isinstance(node.op, Map) and placer.takes_epilogue(node)

    graph = transform(graph, options, machine.lanes)
    graph = by_planes(unflatten_group_norms(graph), runs_whole)
    graph = decompose(recognize_attention(graph), runs_whole)
    if options.memory is not None:
        graph = fold_rows_first(graph)
    elif machine.l2 and set(options.named_devices) <= {CPU}:
        graph = gate_weights(graph)
    graph = decompose(sum_narrow_integers(graph), runs_whole)
    graph = fuse(graph, takes_epilogue)
    # An epilogue that has no kernel must not take its convolution along to the reference target.
    graph = decompose(graph, lambda node: not isinstance(node.op, Fused) or runs_whole(node))
    graph = prefer_signedness(graph, preferred_bytes(machine))
    return assign_layouts(graph, demands)


def _as_tuned(node: Node, placement: Placement, options: Options, machine: Machine) -> Placement:
    if node.output.name not in options.tuned.kernels or placement.target != CPU:
        return placement
    variant, name = options.tuned.kernels[node.output.name]
    setting = Setting(machine.variants()[variant], options.threads, True, options.precision)
    chosen = tuple(offer for offer in open_target(CPU, setting).offers(node) if offer.name == name)
    return replace(placement, offers=chosen[:1] or placement.offers)


def plan(
    graph: Graph,
    options: Options,
    machine: Machine,
    symbolic: Mapping[str, frozenset[int]] | None = None,
    precedents: Precedents | None = None,
) -> Program:
    """`graph` is optimised. The code will not depend on the sizes of the `symbolic` input axes."""
    place, resources = _placing(graph, options, machine), _resources(options, machine)
    if symbolic:
        # Code for any size has other tiles, and so another least arena. If it does not fit, this
        # size is compiled in. A refusal's minimum then holds whichever size a model meets first.
        with suppress(BudgetError):
            return make_program(graph, place, resources, options.memory, symbolic, precedents)
    with blaming_splits(options):
        return make_program(graph, place, resources, options.memory)


@contextmanager
def blaming_splits(options: Options) -> Iterator[None]:
    """Adds to a refused budget that the minimum is that of the graph as the user cut it."""
    try:
        yield
    except BudgetError as error:
        if not options.splits:
            raise
        advice = "a split can raise the minimum, so also try without --split"
        raise BudgetError(f"{error}\n  {advice}", error.minimum) from None


def survey(graph: Graph, options: Options, machine: Machine) -> Survey:
    """For asking what `plan` would choose under each of several budgets."""
    place = _placing(graph, options, machine)
    flow = Flow(graph, assign_storage(graph), lambda node: place(node, frozenset()))
    return Survey(flow, _resources(options, machine))


def _resources(options: Options, machine: Machine) -> Resources:
    cache = int(machine.l2 * options.tuned.cache_scale)
    return Resources(options.threads, cache, options.recompute)


def _placing(
    graph: Graph, options: Options, machine: Machine
) -> Callable[[Node, frozenset[int]], Placement]:
    placers = {
        fixed: _placer(graph, options, Setting(machine, options.threads, fixed, options.precision))
        for fixed in (False, True)
    }
    choices = placers[True].choose(graph)

    def placed(node: Node, variable: frozenset[int]) -> Placement:
        # An image's tiles do not depend on its batch.
        fixed = not variable or (variable == {0} and node.output.rank > 3)
        placement = placers[fixed].place(node, choices)
        if options.remarks:
            reasons = filter(None, (placement.reason, *options.remarks))
            placement = replace(placement, reason="; ".join(reasons))
        return _as_tuned(node, placement, options, machine) if fixed else placement

    return placed
