"""Turns a `while` or `cond` into a node that Python runs, so its body can take several steps."""

from collections.abc import Mapping

from accelbuf.planning.ir.control import While, graphs_in
from accelbuf.planning.ir.graph import Op, Value
from accelbuf.planning.ir.nodes import BranchNode, WhileNode
from accelbuf.planning.passes.splicing import stored, subgraph


def followed(op: Op, producer: Mapping[Value, Op]) -> list[Op]:
    """Replaces a `cond` or `while` with a node. A `while`'s predicate must be a scalar."""
    ops: list[Op] = []
    results = [value.type for value in op.outputs]
    types = [value.type for value in op.inputs]
    if op.name == "while":
        types[len(types) - len(results) :] = results
    inputs = tuple(stored(v, producer, ops, t) for v, t in zip(op.inputs, types, strict=True))
    shared = {"source": op.source, "effectful": op.effectful, "origin": op}
    if op.name == "cond":
        branches = tuple(subgraph(graph, types[1:], results) for graph in graphs_in(op))
        return [*ops, BranchNode("branch", inputs, op.outputs, branches=branches, **shared)]
    loop = While.of(op)
    tested, constants, _ = loop.parts(types)
    test = subgraph(loop.test, tested + results, [loop.test.outputs[0].type])
    body = subgraph(loop.body, constants + results, results)
    return [*ops, WhileNode("iterations", inputs, op.outputs, test=test, body=body, **shared)]
