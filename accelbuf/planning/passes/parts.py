"""Makes small reads and updates of a large array happen in whichever tier holds the array.

They become nodes that move only that part. Python runs a loop that has one, iteration by iteration.
"""

from collections.abc import Collection, Sequence

from accelbuf.planning.ir.control import Scan, While, graphs_in
from accelbuf.planning.ir.graph import Graph, Op, Value
from accelbuf.planning.ir.importing import trace
from accelbuf.planning.ir.nodes import LoopNode, Node, PutNode, TakeNode
from accelbuf.planning.ir.opening import without_calls
from accelbuf.planning.ir.primitives import CONTROL, LIGHT
from accelbuf.planning.ir.program import Tiles
from accelbuf.planning.passes.branches import followed
from accelbuf.planning.passes.carrying import with_stacks_carried
from accelbuf.planning.passes.sparsity import with_sparse_sums
from accelbuf.planning.passes.splicing import decomposed, stored, subgraph
from accelbuf.planning.passes.splitting import lookups
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.updates import update_of

_RAGGED = "ragged_dot_general"
_SAME_ARRAY = ("squeeze", "reshape")


def rewritten_for_parts(graph: Graph, costs: Costs) -> Graph:
    """Rewrites scanned caches, sparse gradients and ragged products to expose small accesses."""
    graph = with_sparse_sums(with_stacks_carried(graph, costs), costs)
    return graph.rewritten(lambda op: decomposed(op, costs) if _is_ragged(op, costs) else None)


def has_parts(graph: Graph, costs: Costs) -> bool:
    return _touches(graph, graph.inputs, costs)


def in_parts(graph: Graph, costs: Costs) -> Graph:
    """Turns small accesses into nodes, after `rewritten_for_parts`, simplifying and ordering."""
    producer, at_hand, ops = graph.producers(), set(graph.inputs), dict[Op, list[Op]]()
    for op in graph.ops:
        if op in ops:
            continue
        new = _replacement(op, at_hand, producer, costs)
        if new is not None and isinstance(new[-1], PutNode):
            # Slices of the array run before its update, or it would have to be copied for them.
            for early in (x for x in graph.ops if x.name == "slice" and x.inputs == op.inputs[:1]):
                ops.setdefault(early, _replacement(early, at_hand, producer, costs) or [early])
        ops[op] = new or [op]
        producer.update((value, each) for each in new or () for value in each.outputs)
        at_hand.update(op.outputs if _stays_at_hand(op, at_hand) or new else ())
    found = Graph(graph.inputs, [x for each in ops.values() for x in each], graph.outputs).pruned()
    return Graph(graph.inputs, _with_takes_early(found.ops), graph.outputs)


def _with_takes_early(ops: Sequence[Op]) -> list[Op]:
    """Moves each look-up ahead of the arithmetic on its indices, which then needs no own step."""
    done: list[Op] = []
    for op in ops:
        at = len(done)
        while isinstance(op, TakeNode) and at and _can_follow(done[at - 1], op):
            at -= 1
        done.insert(at, op)
    return done


def _can_follow(op: Op, take: TakeNode) -> bool:
    is_small = all(value.nbytes <= take.inputs[1].nbytes for value in op.inputs + op.outputs)
    return op.name in LIGHT and is_small and set(op.outputs).isdisjoint(take.inputs)


def _replacement(
    op: Op, at_hand: set[Value], producer: dict[Value, Op], costs: Costs
) -> list[Op] | None:
    if op.name in CONTROL:
        return _followed(op, producer) if _holds_parts(op, at_hand, costs) else None
    if not (op.inputs and op.inputs[0] in at_hand):
        return None
    if op.name in _SAME_ARRAY and op.inputs[0].nbytes > costs.table:
        is_looked_into = any(
            x.inputs[:1] == op.outputs and _is_lookup(x, costs) for x in producer.values()
        )
        return lookups.view(op, producer) if is_looked_into else None
    if _is_lookup(op, costs):
        return (
            lookups.row_lookup(op, producer) if op.name == "gather" else lookups.view(op, producer)
        )
    return lookups.put(op, producer) if _is_small_update(op, costs) else None


def _stays_at_hand(op: Op, at_hand: Collection[Value]) -> bool:
    """Whether part of `op`'s result can be read from a stored array without computing it all."""
    is_same = op.name in _SAME_ARRAY or op.name in lookups.CASTS or op.name == "slice"
    return op.name in CONTROL or isinstance(op, Node) or (is_same and op.inputs[0] in at_hand)


def _is_lookup(op: Op, costs: Costs) -> bool:
    if op.name not in lookups.SELECTIONS or (op.name == "gather" and not lookups.takes_rows(op)):
        return False
    return lookups.can_look_up(op) and costs.is_part(op.outputs[0].nbytes, op.inputs[0].nbytes)


def _is_small_update(op: Op, costs: Costs) -> bool:
    if update_of(op) is None:
        return False
    nbytes = op.inputs[2 if op.name.startswith("scatter") else 1].type.nbytes
    return nbytes <= costs.segment and costs.is_part(nbytes, op.inputs[0].nbytes)


def _is_ragged(op: Op, costs: Costs) -> bool:
    return op.name == _RAGGED and len(op.inputs[1].shape) == 3 and op.inputs[1].nbytes > costs.table


def _touches(graph: Graph, tables: Collection[Value], costs: Costs) -> bool:
    """Whether the graph updates a small part of one of `tables`, or indexes one dynamically."""
    at_hand = {value for value in tables if value.nbytes > costs.table}
    # An optimiser that adds to every row has to upload the whole table anyway.
    dense = {value for op in graph.ops if op.name in ("add", "sub") for value in op.inputs}
    for op in graph.ops:
        if op.name in CONTROL and _holds_parts(op, at_hand, costs):
            return True
        if op.inputs and op.inputs[0] in at_hand:
            is_lookup = op.name != "slice" and _is_lookup(op, costs) and op.inputs[0] not in dense
            if is_lookup or _is_small_update(op, costs):
                return True
            at_hand.update(op.outputs if _stays_at_hand(op, at_hand) else ())
    return False


def _holds_parts(op: Op, at_hand: Collection[Value], costs: Costs) -> bool:
    if op.odds:  # `masks/skipping.py` chose to keep this `cond` inside one step
        return False
    if op.effectful or any(value.opaque or value.type.is_sharded for value in op.inputs):
        return False
    if op.name == "while" and While.of(op).test.outputs[0].shape:
        return False
    graphs = graphs_in(op)[op.name == "while" :]
    for graph in graphs if any(value in at_hand for value in op.inputs) else ():
        outer = op.inputs[len(op.inputs) - len(graph.inputs) :]
        tables = [own for own, value in zip(graph.inputs, outer, strict=True) if value in at_hand]
        if _touches(rewritten_for_parts(without_calls(graph), costs), tables, costs):
            return True
    return False


def _followed(op: Op, producer: dict[Value, Op]) -> list[Op]:
    if op.name != "scan":
        return followed(op, producer)
    scan, ops = Scan.of(op), list[Op]()
    constants, starts, stacked = scan.parts(op.inputs)
    finals, results = op.outputs[: scan.carried], op.outputs[scan.carried :]
    inputs = [stored(v, producer, ops, end.type) for v, end in zip(starts, finals, strict=True)]
    inputs += [stored(value, producer, ops) for value in (*constants, *stacked)]
    whole = len(inputs) - len(stacked)

    def iteration(*arrays: object) -> list[object]:
        carry, made = scan.run(
            arrays[scan.carried : whole], arrays[: scan.carried], arrays[whole:], 1
        )
        return carry + made

    types = [v.type for v in inputs[:whole]] + [v.type.resized(0, 1) for v in stacked]
    made = [v.type for v in finals] + [v.type.resized(0, 1) for v in results]
    each = Tiles(0, range(scan.length))
    loop = LoopNode(
        "loop", tuple(inputs), op.outputs, source=op.source, origin=op,
        body=subgraph(trace(iteration, types, op), types, made), last=None, count=scan.length,
        carried=scan.carried, reads=(None,) * len(constants) + (each,) * len(stacked),
        writes=(each,) * len(results), reverse=scan.reverse, stretches=1,
        fixed_bytes=sum(v.nbytes for v in inputs[:whole]), rebuild=lambda share: None,
        made_for=tuple(inputs),
    )  # fmt: skip
    return [*ops, loop]
