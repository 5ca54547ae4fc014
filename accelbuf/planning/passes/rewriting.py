"""Tables of rewrites. A rewrite is a pattern, and a function that gives its replacement."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from accelbuf.planning.ir.folding import Constants
from accelbuf.planning.ir.graph import Graph, Op, Value
from accelbuf.planning.ir.patterns import Labels, Pattern, matches
from accelbuf.planning.rules.costs import Costs


class Surroundings:
    """What a rewrite may ask of the graph around its match."""

    def __init__(self, graph: Graph, costs: Costs) -> None:
        self.graph, self.costs, self.producer = graph, costs, graph.producers()
        self.outputs, self.constants = set(graph.outputs), Constants(self.producer)
        self.notes: dict[Any, Any] = {}  # a cache that the matches in one pass share

    @functools.cached_property
    def readers(self) -> Mapping[Value, list[Op]]:
        found = defaultdict[Value, list[Op]](list)
        for op in self.graph.ops:
            for value in dict.fromkeys(op.inputs):
                found[value].append(op)
        return found

    @functools.cached_property
    def positions(self) -> Mapping[Op, int]:
        return {op: at for at, op in enumerate(self.graph.ops)}

    def in_order(self, ops: Iterable[Op]) -> list[Op]:
        return sorted(ops, key=self.positions.__getitem__)


class Match(NamedTuple):
    op: Op
    values: Labels
    around: Surroundings

    def maker(self, label: str) -> Op:
        return self.around.producer[self.values[label]]


Replacements = dict[Op, list[Op]]
Rewrite = Callable[[Match], list[Op] | Replacements | None]
"""Gives new operations for the matched one, or a dict of them for several; None to decline."""


class Rewrites:
    """A table of rewrites. Calling it applies the first that matches each operation, once."""

    def __init__(self) -> None:
        self._by_name = defaultdict[str, list[tuple[Pattern, Rewrite]]](list)

    def of(self, pattern: Pattern) -> Callable[[Rewrite], Rewrite]:
        def enter(rewrite: Rewrite) -> Rewrite:
            for name in pattern.names:
                self._by_name[name].append((pattern, rewrite))
            return rewrite

        return enter

    def __call__(self, graph: Graph, costs: Costs) -> Graph:
        """The rewritten graph, or the same object if nothing matched."""
        found = self.found(graph, costs)
        return graph.rewritten(found.get).pruned() if found else graph

    def found(self, graph: Graph, costs: Costs) -> Replacements:
        around, found = Surroundings(graph, costs), Replacements()
        for op in (op for op in graph.ops if op.name in self._by_name and op not in found):
            tries = (
                rewrite(Match(op, values, around))
                for pattern, rewrite in self._by_name[op.name]
                for values in matches(pattern, op, around.producer)
            )
            if new := next(filter(None, tries), None):
                found.update(new if isinstance(new, dict) else {op: new})
        return found
