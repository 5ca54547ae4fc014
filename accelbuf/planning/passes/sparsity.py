"""Keeps a gradient sparse: `table - rate * zeros.at[ids].add(g)` updates only those rows."""

from collections.abc import Iterator
from dataclasses import replace

from accelbuf.planning.ir.graph import IDENTITY, Graph, Op, Value, identity
from accelbuf.planning.ir.primitives import ELEMENTWISE
from accelbuf.planning.passes.splicing import spliced
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.updates import update_of

Terms = list[Op]
"""A sparse value is the sum of what these add to zeros. Each is a `scatter-add`."""

_SUMS = ("add", "add_any", "sub")


def with_sparse_sums(graph: Graph, costs: Costs) -> Graph:
    if not any(op.name == "scatter-add" for op in graph.ops):
        return graph
    follower = _Follower(costs)
    ops = [new for op in graph.ops for new in follower.follow(op)]
    return Graph(graph.inputs, ops, graph.outputs).pruned() if follower.is_used else graph


def filling(graph: Graph, costs: Costs) -> Iterator[Op]:
    """The operations that turn a large sparse value into one that changes every row."""
    follower, changed = _Follower(costs), set[Value]()
    for op in graph.ops:
        is_added = follower.follow(op)[-1] is not op
        if op.name in ELEMENTWISE and op.outputs[0] not in follower.sparse:
            is_filling = not is_added and any(value in follower.sparse for value in op.inputs)
            # A sparse update saves nothing if every row of its target has just been changed.
            is_filling |= is_added and not changed.isdisjoint(op.inputs)
            changed.update(() if is_added and not is_filling else op.outputs)
            yield from [op] * is_filling


class _Follower:
    def __init__(self, costs: Costs) -> None:
        self._costs, self._zeros = costs, set[Value]()
        self.sparse: dict[Value, Terms] = {}
        self.is_used = False

    def follow(self, op: Op) -> list[Op]:
        """What runs in place of `op`. A sparse value's dense form stays, until it is pruned."""
        sparse, operands = self.sparse, op.inputs
        if op.name in ("broadcast_in_dim", IDENTITY) and self._is_zero(operands[0]):
            self._zeros.update(op.outputs)
        elif op.name == "scatter-add" and update_of(op) is not None:
            is_part = self._costs.is_part(operands[2].nbytes, operands[0].nbytes)
            if is_part and (operands[0] in self._zeros or operands[0] in sparse):
                sparse[op.outputs[0]] = [*sparse.get(operands[0], ()), op]
        elif op.name in _SUMS and all(value in sparse for value in operands) and op.name != "sub":
            sparse[op.outputs[0]] = [term for value in operands for term in sparse[value]]
        elif op.name in _SUMS and (added := self._added(op)) is not None:
            return added
        elif (at := self._scaled(op)) is not None:
            return [*self._each(op, at), op]
        return [op]

    def _is_zero(self, value: Value) -> bool:
        is_number = value.literal is not None and not value.shape and not value.type.element.is_key
        return value in self._zeros or (is_number and not value.opaque and bool(value.literal == 0))

    def _scaled(self, op: Op) -> int | None:
        """The position of the sparse operand, if the operation only scales it."""
        if op.name not in ("convert_element_type", "div", "mul", "neg", IDENTITY):
            return None
        at = next((at for at, value in enumerate(op.inputs) if value in self.sparse), None)
        others = [value for position, value in enumerate(op.inputs) if position != at]
        if at is None or (op.name == "div" and at) or any(value.shape for value in others):
            return None
        is_same_type = op.outputs[0].dtype == op.inputs[at].dtype
        return at if is_same_type and op.outputs[0].type.raw_dtype.kind not in "biu" else None

    def _each(self, op: Op, at: int) -> list[Op]:
        """Does to the updates of each term what `op` does to their sum."""
        ops, terms = [], []
        for term in self.sparse[op.inputs[at]]:
            ops.append(_with(op, at, term.inputs[2], term.inputs[2].fresh()))
            terms.append(_with(term, 2, ops[-1].outputs[0], term.outputs[0]))
        self.sparse[op.outputs[0]] = terms
        return ops

    def _added(self, op: Op) -> list[Op] | None:
        """For a dense array plus or minus a sparse one."""
        dense, other = (
            op.inputs if op.inputs[1] in self.sparse or op.name == "sub" else op.inputs[::-1]
        )
        if other not in self.sparse or dense in self.sparse or dense.type is not op.outputs[0].type:
            return None
        ops: list[Op] = []
        for term in self.sparse[other]:
            updates = term.inputs[2]
            if op.name == "sub":
                ops += spliced(lambda x: [-x], [updates], [updates := updates.fresh()], op)
            ops.append(
                replace(
                    term,
                    inputs=(dense, term.inputs[1], updates),
                    outputs=(dense := dense.fresh(),),
                    source=op.source,
                )
            )
        self.is_used = True
        return [*ops, identity(dense, op.outputs[0])]


def _with(op: Op, at: int, operand: Value, result: Value) -> Op:
    return replace(op, inputs=(*op.inputs[:at], operand, *op.inputs[at + 1 :]), outputs=(result,))
