"""Gives each value of a graph a sharding, so that its size is known before anything compiles.

Any choice is correct, since XLA adds the collectives that it needs. A good one follows the axes
that the table of primitives says correspond.
"""

from collections.abc import Sequence
from typing import Any

from accelbuf.compat import backend
from accelbuf.planning.graph import Graph, Op, Value, identity
from accelbuf.planning.splitting.axes import ways_of
from accelbuf.tensor_type import TensorType


def placed(graph: Graph, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Graph:
    """A copy of `graph`, opened, that takes and gives exactly these placements."""
    graph = graph.opened()
    for value, type in zip(graph.inputs, inputs, strict=True):
        value.type = type
    if not any(type.is_sharded for type in (*inputs, *outputs)):
        return graph
    settled = set(graph.inputs)
    for position, (value, type) in enumerate(zip(graph.outputs, outputs, strict=True)):
        if value.literal is None and value not in settled:
            value.type = type
        elif value.literal is not None or value.type.sharding != type.sharding:
            graph.ops.append(identity(value, type))
            graph.outputs[position] = graph.ops[-1].outputs[0]
        settled.add(graph.outputs[position])
    if backend.has_explicit_axes([*inputs, *outputs][0].sharding):
        return graph  # tracing has placed every value already
    for op in graph.ops:
        _forward(op, settled)
    for op in reversed(graph.ops):
        _backward(op, settled)
    return graph


def _forward(op: Op, settled: set[Value]) -> None:
    links = _links(op)
    for result in (value for value in op.outputs if value not in settled):
        spec: list[Any] = [None] * len(result.shape)
        if op.name == "sharding_constraint":
            given = getattr(op.params["sharding"], "spec", ())
            spec = [axes if isinstance(axes, str | tuple) else None for axes in given]
        else:
            mine = [link for link in links if link[2] is result]
            for operand, source, _, axis in sorted(mine, key=lambda link: -link[0].type.size):
                _assign(spec, axis, operand.type.spec[source])
        result.type = result.type.shaped(result.shape, tuple(spec))


def _backward(op: Op, settled: set[Value]) -> None:
    """A value that is replicated so far takes the sharding of what is made from it."""
    links = _links(op)
    for operand in op.inputs:
        if operand not in settled and operand.literal is None and not any(operand.type.spec):
            spec: list[Any] = [None] * len(operand.shape)
            for _, source, result, axis in (link for link in links if link[0] is operand):
                _assign(spec, source, result.type.spec[axis])
            operand.type = operand.type.shaped(operand.shape, tuple(spec))


def _links(op: Op) -> list[tuple[Value, int, Value, int]]:
    """Axes that correspond: an operand and its axis, a result and its axis."""
    if op.name == "while" or op.name == "cond" or op.name == "scan":
        # What goes round a loop, or through a branch, keeps its shape.
        alike = {value.shape: value for value in op.inputs if any(value.type.spec)}
        results = [value for value in op.outputs if value.shape in alike]
        return [(alike[r.shape], axis, r, axis) for r in results for axis in range(len(r.shape))]
    return [
        (operand, source, result, way.output)
        for way in ways_of(op)
        if isinstance(way.output, int)
        for operand, source in zip(op.inputs, way.inputs, strict=True)
        if source is not None
        for result in op.outputs
    ]


def _assign(spec: list[Any], axis: int, axes: Any) -> None:
    taken = {name for entry in spec for name in _names(entry)}
    if spec[axis] is None and taken.isdisjoint(_names(axes)):
        spec[axis] = axes


def _names(entry: Any) -> tuple[str, ...]:
    return () if entry is None else (entry,) if isinstance(entry, str) else tuple(entry)
