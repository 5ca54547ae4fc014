"""Groups a graph's operations, each of which fits the budget, into separately compiled steps."""

from collections.abc import Collection, Iterator
from operator import attrgetter
from typing import NamedTuple

from accelbuf.planning.ir.graph import Graph, Op, Value, operands, with_remat
from accelbuf.planning.ir.nodes import Node
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.estimate import Lifetimes, Tally, footprint

_ARITHMETIC = ("add", "sub", "mul", "div")


class StepSize(NamedTuple):
    """A step's limits, in bytes needed and bytes uploaded. A single operation may exceed them."""

    need: int
    streamed: int


def cut(graph: Graph, costs: Costs, kept: Collection[Value]) -> list[Graph]:
    """Cuts the graph into steps, giving each node its own. The inputs in `kept` outlive it."""
    lifetimes = Lifetimes(graph.ops, graph.outputs)
    size = _step_size(lifetimes, kept, costs)
    return as_graphs(graph, list(_groups(lifetimes, size, costs.budget)))


def halves(step: Graph) -> list[Graph]:
    """Cuts in two a step that needs more than was estimated. Empty if it is one operation."""
    ops = [op for op in step.ops if not op.remat]
    if len(ops) < 2:
        return []
    seams = [at for at in range(1, len(ops)) if not _round_together(ops[at - 1], ops[at])]
    middle = min(seams or [len(ops) // 2], key=lambda at: abs(at - len(ops) // 2))
    return as_graphs(step, [ops[:middle], ops[middle:]])


def _round_together(first: Op, second: Op) -> bool:
    """Whether XLA may round two operations as one, so that a cut between would change the bits.

    XLA fuses a multiply with an add, and merges constant factors. Only a scaling or shift by a
    scalar counts, as in a random draw, because keeping that in the step takes no more memory.
    """
    if first.name not in _ARITHMETIC or second.name not in _ARITHMETIC:
        return False
    others = [value for value in second.inputs if value is not first.outputs[0]]
    return len(others) == 1 and others[0].type.size == 1 and first.outputs[0].type.size > 1


def as_graphs(graph: Graph, groups: list[list[Op]]) -> list[Graph]:
    """Makes a graph of each group of operations, with the rematerialised ones that it needs."""
    producer, needed, steps = graph.producers(), set(graph.outputs), []
    for group in reversed(groups):
        ops = with_remat(group, producer)
        outputs = [value for op in group for value in op.outputs if value in needed]
        steps.append(Graph(operands(ops), ops, outputs))
        needed.update(steps[-1].inputs)
    return steps[::-1]


def _step_size(lifetimes: Lifetimes, kept: Collection[Value], costs: Costs) -> StepSize:
    """The limits for each step, lowered if that lets a very large `kept` input stay resident.

    Otherwise a table that fills most of the budget would be evicted by the steps that do not read
    it, and uploaded again on every call.
    """
    usual = StepSize(costs.dominant, costs.streamed)
    reads = {op: values for op, values in lifetimes.reads.items() if not isinstance(op, Node)}
    inputs = (value for values in reads.values() for value in values if value in kept)
    largest = max(inputs, key=attrgetter("nbytes"), default=None)
    if largest is None or not costs.dominant < largest.nbytes <= costs.usable:
        return usual
    beside = Costs(costs.hardware, costs.budget - largest.nbytes)
    others = (footprint(op, lifetimes.producer) for op in reads if largest not in reads[op])
    spare = beside.budget - max(others, default=0)  # for the uploads of this step and the next
    if spare < 0:
        return usual
    return StepSize(beside.usable, min(usual.streamed, max(spare // 2, beside.tile_room(0))))


def _groups(lifetimes: Lifetimes, size: StepSize, budget: int) -> Iterator[list[Op]]:
    ops, crossing, start = lifetimes.ops, lifetimes.alive(), 0
    while start < len(ops):
        fullness = _fill(lifetimes, start, size, budget)
        end = start + len(fullness)
        if fullness[-1] > 1:
            # Cut where the fewest bytes are live. That depends on structure and not on position, so
            # the steps of a repeated layer soon repeat too.
            late = range((start + end) // 2, end - 1)
            full = [at for at in late if fullness[at - start] * 2 >= fullness[-2]] or [end - 2]
            end = 1 + min(reversed(full), key=crossing.__getitem__)
        while end < len(ops) and _round_together(ops[end - 1], ops[end]):
            end += 1
        yield ops[start:end]
        start = end


def _fill(lifetimes: Lifetimes, start: int, size: StepSize, budget: int) -> list[float]:
    """The fraction of its limits that a step uses as each operation joins, until one exceeds 1."""
    ops, tally = lifetimes.ops, Tally(lifetimes)
    tally.add(ops[start])
    # A step that starts with an oversized operation may still take a few small ones.
    need = max(size.need, min(budget, tally.need + size.need // 4), 1)
    streamed = max(size.streamed, tally.brought + size.streamed // 16, 1)
    fullness = [min(1, max(tally.need / need, tally.brought / streamed))]
    for at in range(start + 1, len(ops)):
        if isinstance(ops[start], Node) or isinstance(ops[at], Node) or fullness[-1] > 1:
            break
        tally.add(ops[at])
        fullness.append(max(tally.need / need, tally.brought / streamed))
    return fullness
