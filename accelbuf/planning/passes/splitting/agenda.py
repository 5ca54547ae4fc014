"""The operations that the splitting pass has yet to place, and how they are connected."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from accelbuf.planning.ir.graph import Graph, Op, Value, sources
from accelbuf.planning.passes.masks.gates import gates_in
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.splits import tilings_of
from accelbuf.planning.rules.tilings import Tiling


class Agenda:
    """The operations that the splitter has yet to emit, with their producers and readers.

    A *deferred* operation is rematerialised by each loop that reads its result. If something turns
    out to need that result stored, the operation is *forced*: it is emitted after all.
    """

    def __init__(self, graph: Graph, crowded: set[Value], *, skips: bool = False) -> None:
        """`crowded` holds the values that are live while the live bytes exceed their room."""
        self.keep, self.crowded = set(graph.outputs), crowded
        self.producer: dict[Value, Op] = {}
        self.pending: dict[Op, tuple[int, int]] = {}  # each operation's sort key in program order
        self.deferred: set[Op] = set()
        self.forced: set[Op] = set()
        self.users: defaultdict[Value, dict[Op, None]] = defaultdict(dict)
        # Caches the `Totals` that a tiling adds to a fusion group, at each scale.
        self.totals: dict[tuple[Tiling, Any], Any] = {}
        self.work: dict[Op, float] = {}  # caches `choices.work_of`
        self.attempts = 0  # how often adding an operation to a fusion group has been tried
        self._tilings: dict[Op, list[Tiling]] = {}
        self._count = itertools.count()
        for position, op in enumerate(graph.ops):
            self.add([op], position)
        self.masked: dict[Op, set[int]] = {}  # the long axes along which each mask varies
        for gate in gates_in(graph, self.producer) if skips else ():
            self.masked.setdefault(gate.op, set()).add(gate.axis)
        self._sizes = {op.outputs[0].type.size for op, axes in self.masked.items() if len(axes) > 1}

    def add(self, ops: Iterable[Op], position: int) -> None:
        for op in ops:
            self.pending[op] = position, next(self._count)
            self.producer.update(dict.fromkeys(op.outputs, op))
            for value in op.inputs:
                self.users[value][op] = None

    def remove(self, op: Op) -> None:
        del self.pending[op]
        self._tilings.pop(op, None)
        for value in op.inputs:
            self.users[value].pop(op, None)

    def force(self, op: Op) -> None:
        self.deferred.discard(op)
        self.forced.add(op)

    def has_scores(self, op: Op, costs: Costs) -> bool:
        """Whether `op` reads or makes attention scores: over budget, and masked on two axes."""
        values = op.inputs + op.outputs if self._sizes else ()
        return any(v.type.size in self._sizes and v.nbytes > costs.budget for v in values)

    def tilings(self, op: Op) -> list[Tiling]:
        if op not in self._tilings:
            self._tilings[op] = tilings_of(op)
        return self._tilings[op]

    def maker(self, value: Value) -> Op | None:
        """The operation that produces `value`, or None if there is none still to emit."""
        op = self.producer.get(value)
        return op if op in self.pending else None

    def makers(self, op: Op) -> list[Op]:
        """The producers that still have to be emitted before `op`."""
        return list(dict.fromkeys(filter(None, map(self.maker, sources(op, self.producer)))))

    def is_remade(self, op: Op | None) -> bool:
        return op is not None and (op.remat or op in self.deferred)

    def readers(self, value: Value) -> Iterator[Op]:
        """The pending operations that read `value`, directly or through rematerialised ones."""
        stack, seen = [value], set()
        while stack:
            for op in self.users[stack.pop()]:
                if op not in seen:
                    seen.add(op)
                    if self.is_remade(op):
                        stack += op.outputs
                    else:
                        yield op
