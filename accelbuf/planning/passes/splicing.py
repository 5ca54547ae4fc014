"""Traces plain JAX functions into operations that can replace part of a graph."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from accelbuf.planning.ir.graph import Function, Graph, Op, Value, identity
from accelbuf.planning.ir.importing import trace
from accelbuf.planning.ir.opening import without_calls
from accelbuf.planning.passes.shardings import placed
from accelbuf.planning.passes.simplifying import simplified
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.decompositions import DECOMPOSITIONS
from accelbuf.tensor_type import TensorType


def subgraph(graph: Graph, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Graph:
    """Readies a loop's or branch's body for planning: inlines calls, and propagates shardings."""
    return placed(without_calls(graph), inputs, outputs)


def spliced(
    function: Function, inputs: Sequence[Value], outputs: Sequence[Value], like: Op
) -> list[Op]:
    """Traces `function` into operations from `inputs` to `outputs`, with `like`'s source line."""
    variables = [value for value in dict.fromkeys(inputs) if value.literal is None]

    def with_literals(*arrays: Any) -> Sequence[Any]:
        known = dict(zip(variables, arrays, strict=True))
        return function(*(known.get(value, value.literal) for value in inputs))

    types = [value.type for value in variables]
    graph = subgraph(trace(with_literals, types, like), types, [value.type for value in outputs])
    found, wanted = ([(v.shape, v.dtype) for v in values] for values in (graph.outputs, outputs))
    assert found == wanted, f"{like} cannot be replaced by what gives {found}"
    return simplified(graph).inlined(variables, outputs)


def stored(
    value: Value, producer: Mapping[Value, Op], ops: list[Op], type: TensorType | None = None
) -> Value:
    """`value` as a stored array, sharded like `type`, for a node. Appends any producer to `ops`."""
    maker, result = producer.get(value), Value(type or value.type)
    if value.literal is not None or value.type.sharding != result.type.sharding:
        ops.append(identity(value, result))
    elif maker is not None and maker.remat:
        ops.append(replace(maker, outputs=(result,), remat=False))
    else:
        return value
    return result


def decomposed(op: Op, costs: Costs) -> list[Op] | None:
    found = DECOMPOSITIONS.get(op.name)
    if found is None or not found.params.issuperset(op.params):
        return None
    function = found.choose(op, costs)
    if function is None:
        return None
    ops = spliced(function, op.inputs, op.outputs, op)
    return [replace(each, runs_once=True) for each in ops] if op.runs_once else ops
