"""Lists the groups of several nodes that are legal, and worth considering.

Every node of a group but the last, its sink, is read only inside it, apart from the results that a
`Join` pulls. So a group grows backward from its sink, and each length is a candidate.
"""

from __future__ import annotations

from collections.abc import Iterator

from fissile.ir.size import typical
from fissile.ops.move import Concat
from fissile.plan.groups.candidates import Candidates
from fissile.plan.groups.cost import Resources, with_least_scratch
from fissile.plan.groups.estimate import GroupEstimate, KernelChoice
from fissile.plan.groups.search_space import SearchSpace
from fissile.plan.timeline.join import Join
from fissile.plan.timeline.schedule import Schedule, ScheduledNode
from fissile.targets.cpu.target import CPU
from fissile.targets.offer import VOLUME


class Fusion:
    """The groups of one schedule. `budgeted` adds the options that only save memory."""

    def __init__(self, schedule: Schedule, resources: Resources, budgeted: bool) -> None:
        self._schedule, self._resources, self._budgeted = schedule, resources, budgeted
        offers = [resources.quickest(n.offers) if n.offers else None for n in schedule.nodes]
        quickest = least_scratch = KernelChoice(schedule, offers)
        if budgeted:
            offers = [
                with_least_scratch(n.offers, n.axes.rows) if n.offers else None
                for n in schedule.nodes
            ]
            least_scratch = KernelChoice(schedule, offers)
        self._kernels = quickest, least_scratch

    def groups_ending_at(self, last: int, live_bytes: int, longest: int) -> Iterator[Candidates]:
        """Ever longer groups. `live_bytes` are alive while the node at `last` runs alone."""
        nodes, resources, first = self._schedule.nodes, self._resources, last
        while last - first + 1 < longest and first and self._can_join(nodes[first - 1], last):
            first -= 1
        if first == last or not _can_be_sink(nodes[last]):
            return
        is_symbolic = any(scheduled.is_symbolic for scheduled in nodes[first : last + 1])
        is_volume = any(scheduled.axes == VOLUME for scheduled in nodes[first : last + 1])
        space = SearchSpace(nodes[last], resources, self._budgeted, is_symbolic, is_volume)
        if not space:
            return
        group = GroupEstimate(self._schedule, last, live_bytes, space, self._kernels, resources)
        kernel_count = largest_bytes = 0
        for position in reversed(range(first, last + 1)):
            group.prepend(position)
            largest_bytes = max(largest_bytes, typical(nodes[position].node.output.type.nbytes))
            kernel_count += nodes[position].placement is not None
            if nodes[position].placement and kernel_count > 1:
                yield group.candidates(position)
            if self._is_long_enough(kernel_count, largest_bytes, group.weight_bytes.min()):
                return

    def _can_join(self, scheduled: ScheduledNode, last: int) -> bool:
        sink, readers = self._schedule.nodes[last].node, [edge.reader for edge in scheduled.readers]
        is_result = isinstance(sink.op, Join) and readers == [last]
        is_read_outside = not is_result and (scheduled.escapes or max(readers, default=0) > last)
        is_in_wave = scheduled.wave == self._schedule.nodes[last].wave
        return not is_read_outside and is_in_wave and _streams(scheduled)

    def _is_long_enough(self, kernel_count: int, largest_bytes: int, weight_bytes: float) -> bool:
        """Whether a longer group could save little time, and there is no budget to save memory for.

        Small tensors stay in the cache anyway, and heavy weights push the rings out of it.
        """
        cache, enough_kernels = self._resources.cache, 4 if self._resources.threads == 1 else 9
        is_small = largest_bytes < cache // 8 and kernel_count >= enough_kernels
        return not self._budgeted and (is_small or weight_bytes > max(2 * cache, largest_bytes / 4))


def _streams(scheduled: ScheduledNode) -> bool:
    return scheduled.placement is None or scheduled.placement.target == CPU


def pulls_parts(scheduled: ScheduledNode) -> bool:
    """Whether the node runs no kernel, and can still end a group."""
    return isinstance(scheduled.node.op, Concat | Join) and scheduled.node.output.type.size != 0


def _can_be_sink(scheduled: ScheduledNode) -> bool:
    return pulls_parts(scheduled) or (scheduled.placement is not None and _streams(scheduled))
