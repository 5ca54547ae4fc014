"""Gives each value of a graph a sharding, so that its size is known before anything compiles.

Any choice is correct, since XLA adds the collectives that it needs. A good one follows the axes
that the splitting rules say correspond.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from accelbuf.compat import meshes
from accelbuf.planning.ir.graph import Graph, Op, Value, identity
from accelbuf.planning.ir.primitives import CONTROL
from accelbuf.planning.rules.splits import true_tilings
from accelbuf.tensor_type import TensorType, axis_names

Types = dict[Value, TensorType]


def placed(graph: Graph, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Graph:
    """Propagates shardings through the graph, given exactly those of its inputs and outputs."""
    settled = dict(zip(graph.inputs, inputs, strict=True))
    if not any(type.is_sharded for type in (*inputs, *outputs)):
        return graph
    ops, results = list(graph.ops), list[Value]()
    for value, type in zip(graph.outputs, outputs, strict=True):
        if value.literal is not None or settled.setdefault(value, type).sharding != type.sharding:
            ops.append(identity(value, Value(type)))
            settled[ops[-1].outputs[0]] = type
            results += ops[-1].outputs
        else:
            results.append(value)
    types = {value: value.type for op in ops for value in op.inputs + op.outputs} | settled
    # Under an explicit mesh, tracing has already sharded some values.
    if meshes.is_explicit([*inputs, *outputs][0].sharding):
        settled = {value: type for value, type in types.items() if any(type.spec)} | settled
    links = {op: _links(op, types) for op in ops if op.name not in CONTROL}
    for op in ops:
        _forward(op, links[op] if op in links else _links(op, types), types, settled)
    for op in reversed(ops):
        _backward(op, links[op] if op in links else _links(op, types), types, settled)
    names = {v: replace(v, type=type) for v, type in types.items() if type is not v.type}
    return Graph(graph.inputs, ops, results).renamed(names)


Link = tuple[Value, int, Value, int]  # an operand and its axis, then a result and its matching axis


def _forward(op: Op, links: list[Link], types: Types, settled: Types) -> None:
    for result in (value for value in op.outputs if value not in settled):
        spec: list[Any] = [None] * len(result.shape)
        if op.name == "sharding_constraint":
            given = getattr(op.params["sharding"], "spec", ())
            spec = [axes if isinstance(axes, str | tuple) else None for axes in given]
        else:
            mine = [link for link in links if link[2] is result]
            for operand, source, _, axis in sorted(mine, key=lambda link: -link[0].type.size):
                _assign(spec, axis, types[operand].spec[source])
        types[result] = result.type.shaped(result.shape, tuple(spec))


def _backward(op: Op, links: list[Link], types: Types, settled: Types) -> None:
    """A value that is replicated so far takes the sharding of what is made from it."""
    for operand in op.inputs:
        if operand not in settled and operand.literal is None and not any(types[operand].spec):
            spec: list[Any] = [None] * len(operand.shape)
            for _, source, result, axis in (link for link in links if link[0] is operand):
                _assign(spec, source, types[result].spec[axis])
            types[operand] = operand.type.shaped(operand.shape, tuple(spec))


def _links(op: Op, types: Types) -> list[Link]:
    if op.name in CONTROL:  # assume that a result is sharded like an operand of the same shape
        alike = {value.shape: value for value in op.inputs if any(types[value].spec)}
        results = [value for value in op.outputs if value.shape in alike]
        return [(alike[r.shape], axis, r, axis) for r in results for axis in range(len(r.shape))]
    return [
        (operand, reach.axis, result, axis)
        for tiling in true_tilings(op)
        if not tiling.shifts and not tiling.fold
        for operand, reach in zip(op.inputs, tiling.inputs, strict=True)
        for result, axis in zip(op.outputs, tiling.outputs, strict=True)
        if reach is not None and axis is not None
    ]


def _assign(spec: list[Any], axis: int, axes: Any) -> None:
    taken = {name for entry in spec for name in axis_names(entry)}
    if spec[axis] is None and taken.isdisjoint(axis_names(axes)):
        spec[axis] = axes
