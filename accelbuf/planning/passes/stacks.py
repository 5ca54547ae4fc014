"""Turns layers that are stacked in one array into a list, so that each is a value like any other.

A `scan` over them is unrolled, and each row of an input that is used becomes an input itself. Then
some layers can stay resident, and every later pass sees through the loop.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from accelbuf.planning.ir.control import Scan
from accelbuf.planning.ir.graph import Graph, Op, Value, identity
from accelbuf.planning.ir.patterns import made_by, matches, named
from accelbuf.planning.ir.program import Row
from accelbuf.planning.passes.splicing import spliced, subgraph
from accelbuf.planning.passes.splitting.lookups import CASTS
from accelbuf.planning.rules.costs import Costs

_ROW = made_by(
    "squeeze",
    made_by("slice", named("stack"), label="row"),
    where=lambda op: tuple(op.params["dimensions"]) == (0,),
)


class Unrolled(NamedTuple):
    graph: Graph
    rows: tuple[Row, ...]  # the stacked input and row that each added graph input stands for


def unrolled(graph: Graph, costs: Costs) -> Unrolled | None:
    """Unrolls scans over stacked layers. None if no large input is used a row at a time."""
    unroller = _Unroller(graph, costs)
    for op in graph.ops:
        unroller.add(op)
    if not unroller.inputs:
        return None
    result = Graph([*graph.inputs, *unroller.inputs.values()], unroller.ops, graph.outputs)
    return Unrolled(result.pruned(), tuple(unroller.inputs))


class _Unroller:
    def __init__(self, graph: Graph, costs: Costs) -> None:
        self._costs, self._producer = costs, graph.producers()
        self._positions = {value: at for at, value in enumerate(graph.inputs)}
        self._rows: dict[tuple[Value, int], Value] = {}
        self._made: set[Value] = set()  # the stacked results of loops that have been unrolled
        self.inputs: dict[Row, Value] = {}
        self.ops: list[Op] = []

    def add(self, op: Op) -> None:
        if op.name == "scan" and self._is_over_layers(op):
            self._unroll(op)
        elif (rows := self._rows_taken(op)) is not None:
            self.ops += map(identity, rows, op.outputs)
        else:
            self.ops.append(op)

    def _is_stack(self, value: Value) -> bool:
        """Whether `value` is a stack of layers whose rows can be had without computing it all."""
        if not 1 < (value.shape or (0,))[0] <= self._costs.most_unrolled or value.type.spec[0]:
            return False
        maker = self._producer.get(value)
        if maker is not None and maker.name in CASTS and len(value.shape) > 1:
            return self._is_stack(maker.inputs[0])
        is_input = value in self._positions and value.type.sharding.is_fully_addressable
        return value in self._made or (is_input and value.nbytes > self._costs.tiny)

    def _is_over_layers(self, op: Op) -> bool:
        if op.effectful or op.has_opaque:
            return False
        stacks = filter(self._is_stack, Scan.of(op).parts(op.inputs)[2])
        return sum(value.nbytes for value in stacks) > self._costs.large

    def _rows_taken(self, op: Op) -> list[Value] | None:
        """The rows that `op` gives, if it is `stack[i]` or `for row in stack`; otherwise None."""
        if op.name == "unstack" and not op.params["axis"] and self._is_stack(op.inputs[0]):
            return [self._row(op.inputs[0], at, op) for at in range(len(op.outputs))]
        for found in matches(_ROW, op, self._producer):
            stack, starts = found["stack"], self._producer[found["row"]].params["start_indices"]
            if self._is_stack(stack) and op.outputs[0].shape == stack.shape[1:]:
                return [self._row(stack, int(starts[0]), op)]
        return None

    def _unroll(self, op: Op) -> None:
        scan = Scan.of(op)
        constants, carry, stacked = scan.parts(op.inputs)
        finals, results = op.outputs[: scan.carried], op.outputs[scan.carried :]
        carried = [value.type for value in finals]
        inputs = [v.type for v in constants] + carried + [_new_row(v).type for v in stacked]
        body = subgraph(scan.body, inputs, carried + [_new_row(value).type for value in results])
        for at in range(scan.length)[:: -1 if scan.reverse else 1]:
            rows = [self._row(value, at, op) for value in stacked]
            made = [*(value.fresh() for value in finals), *map(_new_row, results)]
            self.ops += body.inlined([*constants, *carry, *rows], made)
            carry = made[: scan.carried]
            self._rows.update(zip(((v, at) for v in results), made[scan.carried :], strict=True))
        self.ops += map(identity, carry, finals)
        self._made.update(results)
        for value in results:  # restacking is pruned if only another unrolled loop reads it
            rows = [self._rows[value, at] for at in range(scan.length)]
            self.ops += spliced(_stacked, rows, [value], op)

    def _row(self, stack: Value, at: int, user: Op) -> Value:
        if (stack, at) not in self._rows:
            row = self._rows[stack, at] = _new_row(stack)
            if not self._is_stack(stack):
                self.ops += spliced(functools.partial(_indexed, at), [stack], [row], user)
            elif stack in self._positions:
                self.inputs[Row(self._positions[stack], at)] = row
            else:
                cast = self._producer[stack]
                source = self._row(cast.inputs[0], at, user)
                self.ops.append(replace(cast, inputs=(source,), outputs=(row,)))
        return self._rows[stack, at]


def _new_row(stack: Value) -> Value:
    return Value(stack.type.shaped(stack.shape[1:], stack.type.spec[1:]))


def _indexed(at: int, stack: Any) -> list[Any]:
    return [lax.index_in_dim(stack, at, keepdims=False)]


def _stacked(*rows: Any) -> Sequence[Any]:
    return [lax.concatenate([jnp.expand_dims(row, 0) for row in rows], 0)]
