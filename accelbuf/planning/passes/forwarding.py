"""Replaces a result that passes unchanged through a loop, a branch or a call with its operand.

`nnx.scan` returns every layer's variables in that way, the frozen ones too.
"""

from accelbuf.planning.ir.control import Scan, While, graphs_in, inner
from accelbuf.planning.ir.graph import Graph, Op, Value
from accelbuf.planning.ir.primitives import CALLS, CONTROL

_HOLDERS = CONTROL | CALLS - {"jit"}  # a `jit` left uninlined sets its results' shardings


def with_operands_forwarded(graph: Graph) -> Graph:
    names, ops = dict[Value, Value](), list[Op]()
    for op in graph.ops:
        ops.append(op := op.reading(names))
        for result, operand in _unchanged(op) if op.name in _HOLDERS else ():
            if operand.literal is None and operand.type.element == result.type.element:
                names[result] = operand
    if not names:
        return graph
    return Graph(graph.inputs, ops, [names.get(value, value) for value in graph.outputs])


def _unchanged(op: Op) -> list[tuple[Value, Value]]:
    """Pairs each result that `op` passes through unchanged with the operand that it equals."""
    if op.has_opaque:
        return []
    held = [inner(op, op.params["jaxpr"])] if op.name in CALLS else graphs_in(op)
    sources = [_sources(graph) for graph in held[op.name == "while" :]]
    operands = op.inputs[len(op.inputs) - len(held[-1].inputs) :]
    same = [each[0] if len(set(each)) == 1 else None for each in zip(*sources, strict=True)]
    if op.name == "while":
        shared = While.of(op).shared
        same = [at if at == shared + own else None for own, at in enumerate(same)]
    elif op.name == "scan":
        scan = Scan.of(op)
        stacked = range(scan.shared + scan.carried, len(operands))
        carries = [at if at == scan.shared + own else None for own, at in enumerate(same)]
        same = carries[: scan.carried] + [x if x in stacked else None for x in same[scan.carried :]]
    pairs = zip(op.outputs, same, strict=True)
    return [(result, operands[at]) for result, at in pairs if at is not None]


def _sources(graph: Graph) -> list[int | None]:
    """For each output, the position of the input that it passes through unchanged, or None."""
    positions = {value: at for at, value in enumerate(graph.inputs)}
    return list(map(positions.get, with_operands_forwarded(graph).outputs))
