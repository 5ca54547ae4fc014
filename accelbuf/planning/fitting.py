"""Fits a graph's temporaries into a budget, with nothing leaving the device.

The graph's inputs and outputs do not count against the budget. The body of each block, loop or
branch is fitted in turn, into what is left beside the values that are live while it runs.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from accelbuf.planning.ir import nodes
from accelbuf.planning.ir.graph import Graph, Op, Value, with_remat
from accelbuf.planning.ir.importing import trace
from accelbuf.planning.ir.nodes import BlockNode, LoopNode, Node, Unfit
from accelbuf.planning.ir.primitives import CONTROL, ELEMENTWISE, LIGHT, REDUCTIONS
from accelbuf.planning.passes.driver import Passes
from accelbuf.planning.passes.emitting import emitted
from accelbuf.planning.passes.simplifying import simplified
from accelbuf.planning.rules.costs import Costs, OnDevice, expected
from accelbuf.planning.rules.estimate import Lifetimes, Tally, footprint, held_inside

_SAME_MEMORY = frozenset({"reshape", "squeeze"})


class Fitted(NamedTuple):
    graph: Graph
    need: int  # estimated peak bytes of the graph's temporaries
    culprit: Op | None  # the operation at which temporaries peak
    blocks: Graph | None = None  # the graph of blocks before fitting, if it was planned by blocks


def fitted(graph: Graph, passes: Passes) -> Fitted:
    """Shrinks an inlined graph's temporaries towards the budget. They may still exceed it."""
    costs, whole = passes.costs, as_it_is(graph)
    # The estimate assumes that each `jax.checkpoint` holds. XLA keeps to that only between blocks.
    has_checkpoints = passes.seeks_blocks(graph) and any(op.recomputed for op in graph.ops)
    is_doubted = has_checkpoints or (costs.wary and not passes.is_inner)
    if whole.need <= costs.budget and not is_doubted:
        skipping = passes.skipping(plain := simplified(graph)) if passes.depth else None
        return whole._replace(graph=skipping) if skipping and skipping is not plain else whole
    graph = _outside(passes.prepared(_outside(graph)))
    if blocks := passes.blocks(graph):
        return _fitted_blocks(blocks, passes.in_block())
    measured = {op: need for op, need in _copying(graph, costs) if need > costs.budget}
    graph = passes.split(graph, measured)
    waiting, changed = _waiting(graph), dict[Op, Op]()
    for node in (op for op in graph.ops if isinstance(op, Node)):
        changed[node], inside = _fitted_node(node, _less(passes, waiting[node]))
        waiting[node] += inside
    ops = [changed.get(op, op) for op in graph.ops]
    return _with_need(Graph(graph.inputs, ops, graph.outputs), waiting)


def _fitted_blocks(graph: Graph, passes: Passes) -> Fitted:
    """Fits each distinct block once, for the occurrence that has the least free memory."""
    waiting, blocks = _waiting(graph), [op for op in graph.ops if isinstance(op, BlockNode)]
    if (between := _with_need(graph, waiting)).need > 2 * passes.costs.budget and between.culprit:
        raise Unfit(between.culprit, between.need, "that is kept from block to block")
    most = {block.body: waiting[block] for block in sorted(blocks, key=waiting.__getitem__)}
    inside = {body: _within(body, _less(passes, nbytes)) for body, nbytes in most.items()}
    worst = max(inside, key=lambda body: most[body] + inside[body].need)
    ops = [replace(block, body=inside[block.body].graph) for block in blocks]
    need = most[worst] + inside[worst].need
    return Fitted(Graph(graph.inputs, ops, graph.outputs), need, inside[worst].culprit, graph)


def _within(body: Graph, passes: Passes) -> Fitted:
    """Fits a block's body, retrying with lower targets (cheap for one block) if it overshoots."""
    best, budget = fitted(body, passes), passes.costs.budget
    for quarters in (3, 2, 1):
        if best.need <= budget:
            break
        found = fitted(body, passes.within(budget * quarters // 4))
        if found.need >= best.need:
            break
        best = found
    return best


def device_seconds(graph: Graph, costs: Costs) -> float:
    """The estimated seconds that a fitted graph takes to run on the device."""

    @functools.cache
    def total(graph: Graph | None) -> float:
        return sum(map(each, graph.ops)) if graph else 0.0

    def each(op: Op) -> float:
        if isinstance(op, LoopNode):
            copying = 2 * _tiles(op) / costs.hardware.memory_bandwidth
            iteration = total(op.body) + copying + costs.hardware.call_seconds
            return op.count * iteration + total(op.last)
        if isinstance(op, nodes.WhileNode):
            return (total(op.test) + total(op.body)) * (op.origin.iterations or 1)
        if isinstance(op, nodes.BranchNode):
            return expected(list(map(total, op.branches)), op.origin.odds)
        if isinstance(op, BlockNode):
            return total(op.body)
        return costs.running(op.origin if isinstance(op, Node) else op)

    return total(graph)


def as_one_step(part: Graph, costs: Costs) -> Graph | None:
    """A loop node as a loop for XLA to run. None if it does not fit with its whole arrays."""
    (node,), values = part.ops, (*part.inputs, *part.outputs)
    if not isinstance(node, LoopNode) or any(value.type.is_sharded for value in values):
        return None
    room = OnDevice(costs.hardware, costs.budget - sum(value.nbytes for value in values))
    try:
        inside, need = _fitted_node(node, Passes(room))
    except Unfit:
        return None
    if need > room.budget:
        return None
    function = emitted(Graph(part.inputs, [inside], part.outputs))
    graph = trace(function, [value.type for value in part.inputs], node.origin)
    return Graph(part.inputs, graph.inlined(part.inputs, part.outputs), part.outputs)


def as_it_is(graph: Graph) -> Fitted:
    marked = _outside(graph)
    return _with_need(graph, _waiting(marked))


def _with_need(graph: Graph, waiting: dict[Op, int]) -> Fitted:
    culprit = max(waiting, key=waiting.__getitem__, default=None)
    origin = culprit.origin if isinstance(culprit, Node) else culprit
    return Fitted(graph, waiting[culprit] if culprit else 0, origin)


def _less(passes: Passes, nbytes: int) -> Passes:
    """The passes, with `nbytes` taken off their budget.

    If very little is left, they plan for half the budget instead: the estimate may be too high, and
    the compiler has the last word.
    """
    left = passes.costs.budget - nbytes
    return passes.within(left if left > passes.costs.large else passes.costs.dominant)


def _fitted_node(node: Node, passes: Passes) -> tuple[Node, int]:
    """Fits the graphs inside a loop or a branch. Returns the new node and its peak bytes."""
    if isinstance(node, nodes.WhileNode):
        test, body = fitted(node.test, passes), fitted(node.body, passes)
        return replace(node, test=test.graph, body=body.graph), max(test.need, body.need)
    if isinstance(node, nodes.BranchNode):
        branches = [fitted(graph, passes.in_branch(node)) for graph in node.branches]
        need = max(branch.need for branch in branches)
        return replace(node, branches=tuple(branch.graph for branch in branches)), need
    if not isinstance(node, LoopNode):
        return node, 0
    passes = passes.in_loop(node)
    node = _shrunk(node, passes.costs.budget)
    inside = _less(passes, tiles := _tiles(node))
    body, last = fitted(node.body, inside), node.last and fitted(node.last, inside)
    return replace(node, body=body.graph, last=last and last.graph), tiles + body.need


def _shrunk(node: LoopNode, room: int) -> LoopNode:
    """Shrinks a loop's tiles until an iteration fits in `room` bytes, as long as that helps."""
    need = _tiles(node) + as_it_is(node.body).need
    while need > room and (smaller := node.scaled(max(room / need, 1 / 8))) is not None:
        before, need = need, _tiles(smaller) + as_it_is(smaller.body).need
        if need > max(room, before * 0.9):
            break
        node = smaller
    return node


def _tiles(node: LoopNode) -> int:
    """The bytes of the operand tiles and result tiles of one iteration."""
    inputs = zip(node.body.inputs[node.carried :], node.reads, strict=True)
    values = [*(value for value, tiles in inputs if tiles), *node.body.outputs[node.carried :]]
    return sum(value.type.device_bytes for value in values)


def _outside(graph: Graph) -> Graph:
    """Exempts from the budget the inputs, the outputs, and values built in an output's memory."""
    producer, found = graph.producers(), dict.fromkeys([*graph.inputs, *graph.outputs])
    uses = Lifetimes([replace(op, remat=False) for op in graph.ops], graph.outputs).uses
    for value in graph.outputs:
        while (op := producer.get(value)) and (op.name in ELEMENTWISE or op.name in _SAME_MEMORY):
            alike = (v for v in op.inputs if v.type.nbytes == value.type.nbytes and uses[v] == 1)
            if (source := next(alike, None)) is None:
                break
            found[value := source] = None
    plain = (value for value in found if value.literal is None and not value.outside)
    return graph.renamed({value: replace(value, outside=True) for value in plain})


def _waiting(graph: Graph) -> dict[Op, int]:
    """The bytes of temporaries alive while each operation runs, not counting a node's body."""
    lifetimes = Lifetimes(graph.ops, graph.outputs)
    firsts = {  # initial carries count as free, since a loop overwrites them with its results
        start
        for op in graph.ops
        if isinstance(op, LoopNode)
        for start in op.inputs[: op.carried]
        if lifetimes.uses[start] == 1
    }
    tally, found = Tally(lifetimes, lambda value: value.nbytes * (value not in firsts)), {}
    for op in lifetimes.ops:
        found[op] = tally.add(op) + held_inside(op) + _copied(op, lifetimes.producer)
    return found


def _copied(op: Op, producer: dict[Value, Op]) -> int:
    """The bytes of rematerialised operands that XLA must store, unable to fuse them into `op`."""
    if op.name in LIGHT or op.name in REDUCTIONS or op.name in ("gather", "dynamic_slice"):
        return 0
    folded = _SAME_MEMORY if op.name != "dot_general" else _SAME_MEMORY | {"transpose"}
    remat = (value for value in op.inputs if value in producer and producer[value].remat)
    behind = {value: with_remat([producer[value]], producer) for value in remat}
    return sum(v.nbytes for v, ops in behind.items() if any(x.name not in folded for x in ops))


def _copying(graph: Graph, costs: Costs) -> Iterator[tuple[Op, int]]:
    """Each operation's bytes with XLA's operand copies. A wary plan expects all to be copied."""
    producer = graph.producers()
    for op in (op for op in graph.ops if not op.remat):
        need = footprint(op, producer) + _copied(op, producer)
        if costs.wary and op.name not in ELEMENTWISE and op.name not in CONTROL:
            sizes = [value.type.device_bytes for value in op.inputs + op.outputs]
            need = max(need, min(sum(sizes), 2 * max(sizes[len(op.inputs) :], default=0) + need))
        yield op, need
