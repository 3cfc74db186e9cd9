"""A graph under construction. Types propagate, constants fold and duplicates merge as it grows."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from fissile.errors import ModelError
from fissile.ir.constant import Constant
from fissile.ir.graph import Cut, Graph, Node, Value
from fissile.ir.limits import check_constant, check_folded, check_ops, check_tensor
from fissile.ir.op import Op
from fissile.ir.types import Order, TensorType


class Draft:
    """Collects nodes. Those that no output needs are dropped by `finish`."""

    def __init__(self) -> None:
        self._inputs: list[Value] = []
        self._nodes: list[Node] = []
        self._known: dict[Hashable, Value] = {}
        self._taken: dict[str, int] = {}
        self._names: tuple[str, ...] = ()
        self._device: str | None = None
        self._folded_bytes = 0

    @contextmanager
    def named(self, *names: str, device: str | None = None) -> Iterator[None]:
        """Nodes added inside do the work of the model's nodes `names`, on `device`."""
        outer = self._names, self._device
        self._names, self._device = tuple(dict.fromkeys(names)), device
        try:
            yield
        finally:
            self._names, self._device = outer

    def add_input(self, name: str, type: TensorType) -> Value:
        if name in self._taken:
            raise ModelError(f"the name {name!r} is used twice")
        check_tensor(type, f"input {name!r}")
        self._inputs.append(Value(self._unique(name), type))
        return self._inputs[-1]

    def add_constant(self, constant: Constant, type: TensorType, name: str = "constant") -> Value:
        key = (constant.key, type)
        if key not in self._known:
            self._known[key] = Value(self._unique(name), type, constant=constant)
        return self._known[key]

    def apply(
        self,
        op: Op,
        *inputs: Value,
        name: str | None = None,
        order: Order | None = None,
        reason: str = "",
    ) -> Value:
        """The result of `op`, called `name` and laid out in `order` if it needs a new node."""
        key = (op, inputs, order, self._device)
        if key in self._known:
            return self._known[key]
        try:
            result = op.infer(*(x.type for x in inputs))
        except ModelError as error:
            where = f"node {self._names[0]!r}" if self._names else op.name
            given = ", ".join(str(x.type) for x in inputs)
            raise ModelError(f"{where}: {error} (its inputs are {given})") from None
        if order is not None:
            result = result.with_order(order)
        name = name or (self._names[0] if self._names else op.name.lower())
        constants = [x.constant for x in inputs if x.constant is not None]
        check_ops(len(self._known))
        if len(constants) == len(inputs):
            check_constant(result, repr(name))
            self._folded_bytes += result.nbytes
            check_folded(self._folded_bytes)
            value = self.add_constant(Constant.derive(op, constants, result), result, name)
        else:
            check_tensor(result, repr(name))
            value = Value(self._unique(name), result)
            names = self._names or (value.name,)
            value.producer = Node(op, inputs, value, names, self._device, reason)
            self._nodes.append(value.producer)
        self._known[key] = value
        return value

    def unfolded(self, op: Op, *inputs: Value) -> Value:
        """A node even if all its inputs are constants, so that the first pass can see them."""
        value = Value(self._unique(op.name.lower()), op.infer(*(x.type for x in inputs)))
        value.producer = Node(op, inputs, value, self._names or (value.name,), self._device)
        self._nodes.append(value.producer)
        return value

    def rename(self, value: Value, name: str) -> None:
        """Gives a computed tensor the name that the model's file has for it."""
        if value.producer is not None and value.name != name:
            value.name = self._unique(name)

    def finish(
        self,
        outputs: Mapping[str, Value],
        states: Mapping[str, str] | None = None,
        cuts: Sequence[Cut] = (),
    ) -> Graph:
        live = set(outputs.values())
        kept = []
        for node in reversed(self._nodes):
            if node.output in live:
                live.update(node.inputs)
                kept.append(node)
        graph = Graph(tuple(self._inputs), tuple(reversed(kept)), dict(outputs), cuts=tuple(cuts))
        return replace(graph, states=dict(states)) if states else graph

    def _unique(self, name: str) -> str:
        candidate = name
        while candidate in self._taken:
            self._taken[name] += 1
            candidate = f"{name}~{self._taken[name]}"
        self._taken[candidate] = 0
        return candidate
