"""Finds a budget to suggest when a function does not fit, without compiling the whole plan."""

import math
from collections.abc import Iterator

from accelbuf.hardware import CPU
from accelbuf.planning.ir.control import graphs_in
from accelbuf.planning.ir.graph import Graph, Op, operands
from accelbuf.planning.ir.opening import without_calls
from accelbuf.planning.ir.primitives import LIMITS
from accelbuf.planning.planner import Measure
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.decompositions import DECOMPOSITIONS
from accelbuf.planning.rules.estimate import footprint
from accelbuf.planning.rules.splits import RULES, tilings_of
from accelbuf.planning.rules.wrappers import unwrapped

_MOST_SCRATCH = 16  # the most scratch expected of an operation, in multiples of its arrays' bytes


def alone(op: Op, measure: Measure) -> int:
    """The bytes that an operation needs when it is compiled as a step by itself."""
    if op.has_opaque:
        return footprint(op, {})
    graph = Graph(operands([op]), [op], op.outputs)
    return sum(value.nbytes for value in graph.inputs) + measure(graph, ()).growth


def enough_for(graph: Graph, budget: int, measure: Measure) -> int:
    """Raises `budget` to cover the scratch memory of every operation that may not be splittable."""
    for op in sorted(_stubborn(graph), key=lambda op: -footprint(op, {})):
        if footprint(op, {}) * _MOST_SCRATCH > budget:
            batch = math.prod(tiling.length for tiling in tilings_of(op))
            budget = max(budget, min(need := alone(op, measure), 2 * need // batch))
    return budget


def _stubborn(graph: Graph) -> Iterator[Op]:
    for op in without_calls(graph).rewritten(unwrapped).ops:
        for inner in graphs_in(op):
            yield from _stubborn(inner)
        has_rule = op.name in RULES and op.name not in LIMITS
        if not has_rule and not (op.name in DECOMPOSITIONS and _can_shrink(op)):
            yield op


def _can_shrink(op: Op) -> bool:
    """Whether the operation would be decomposed in a budget that is just too small for it."""
    return DECOMPOSITIONS[op.name].choose(op, Costs(CPU, footprint(op, {}))) is not None
