"""The settings that the plan search chooses among, since no single pass can price them."""

import functools
from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

from accelbuf.planning.ir.control import graphs_in
from accelbuf.planning.ir.graph import Graph
from accelbuf.planning.ir.keys import graph_key
from accelbuf.planning.ir.opening import without_calls
from accelbuf.planning.passes import parts, stacks
from accelbuf.planning.passes.canonical import canonical
from accelbuf.planning.passes.masks.gates import gates_in
from accelbuf.planning.passes.seams import seams
from accelbuf.planning.passes.simplifying import simplified
from accelbuf.planning.passes.stacks import Unrolled
from accelbuf.planning.rules.costs import DEEP, Costs, Microbatches, OnDevice
from accelbuf.planning.rules.estimate import Lifetimes

_HALVINGS = 5  # how many smaller budgets, each half the last, the search may plan for


class Candidate(NamedTuple):
    """The settings that one plan is made from. Plain data, to be printed, compared and cached."""

    budget: int  # bytes to plan for; sets the size of steps and tiles, and what is recomputed
    microbatches: Microbatches
    in_parts: bool = False  # whether to transfer only the part of a large array that is used
    wary: bool = False  # whether to expect XLA to copy operands that it could use in place
    unrolled: bool = False  # whether stacked layers are unrolled, each into a separate value
    assembles: bool = False  # whether a loop's large results are assembled on the device
    skips: bool = True  # whether to skip the work that a mask hides
    checkpoints: bool = True  # whether to follow the function's own `jax.checkpoint`s

    def lies_between(self, smaller: "Candidate", larger: "Candidate") -> bool:
        """Whether three candidates differ only in budget, and this one's is in the middle."""
        return self[1:] == smaller[1:] == larger[1:] and smaller < self < larger


class Candidates:
    """Proposes candidates for one graph, in which calls must already have been inlined."""

    def __init__(self, graph: Graph, costs: Costs) -> None:
        self._graph, self._costs = graph, costs
        self._form = functools.cache(self._made)

    @functools.cached_property
    def is_deep(self) -> bool:
        if len(self._graph.ops) <= DEEP:
            return False
        return bool(seams(Lifetimes((graph := simplified(self._graph)).ops, graph.outputs)))

    @functools.cached_property
    def plain(self) -> Candidate:
        """The default candidate, which is the quickest to plan."""
        usual = Microbatches.NEVER if self.is_deep else Microbatches.WHERE_CHEAP
        return Candidate(self._costs.budget, usual)

    @functools.cached_property
    def has_parts(self) -> bool:
        """Whether the graph uses a small part of a large array, which could be moved alone."""
        return parts.has_parts(self.form(self.plain._replace(in_parts=True)).graph, self._costs)

    @functools.cached_property
    def has_masks(self) -> bool:
        return _has_masks(self._graph)

    def key(self, settings: Hashable) -> Hashable:
        """A cache key for the search's result: the graph, the costs and a judge's `settings`."""
        marks = tuple((op.recomputed, op.iterations) for op in self._graph.ops)
        return graph_key(self._graph), marks, self._costs, settings

    def costs(self, candidate: Candidate) -> Costs:
        names = "budget", "microbatches", "in_parts", "wary", "assembles", "skips"
        return replace(self._costs, **{name: getattr(candidate, name) for name in names})

    def form(self, candidate: Candidate) -> Unrolled:
        """The graph as the candidate has it rewritten, ready for the passes."""
        return self._form(candidate.in_parts, candidate.unrolled, candidate.checkpoints)

    def near(self, candidate: Candidate, others: Collection[Microbatches]) -> Iterator[Candidate]:
        """Candidates one setting away from `candidate`. `others` are microbatch modes to try."""
        unrolled = candidate._replace(unrolled=True)
        if not isinstance(self._costs, OnDevice) and self.form(unrolled).rows:
            yield unrolled
        if any(op.recomputed for op in self._graph.ops):
            yield candidate._replace(checkpoints=False)
        yield from (candidate._replace(microbatches=x) for x in Microbatches if x in others)
        # Powers of two, so that what suits one budget is a candidate for the larger ones too.
        top = (self._costs.budget * 10 // 11).bit_length() - 1
        budgets = [1 << top - at for at in range(min(_HALVINGS, top))]
        smaller = [budget for budget in budgets if budget < candidate.budget]
        yield from (candidate._replace(budget=budget) for budget in smaller[:2])

    def _made(self, in_parts: bool, is_unrolled: bool, checkpoints: bool) -> Unrolled:
        if is_unrolled:
            rolled = self._form(in_parts, False, checkpoints)
            return stacks.unrolled(rolled.graph, self._costs) or rolled
        graph = self._graph
        if not checkpoints:  # unmarked, a recomputation is merged with the original computation
            graph = replace(graph, ops=[replace(op, recomputed=False) for op in graph.ops])
        if not isinstance(self._costs, OnDevice):  # on the device, arguments are indexed in place
            graph = canonical(graph, self._costs)
        return Unrolled(parts.rewritten_for_parts(graph, self._costs) if in_parts else graph, ())


def _has_masks(graph: Graph) -> bool:
    inside = (without_calls(each) for op in graph.ops for each in graphs_in(op))
    return any(gates_in(graph, graph.producers())) or any(map(_has_masks, inside))
