"""Turns the mutable references that a function creates into plain values, which can be split."""

import contextlib
import functools

from accelbuf.compat import jaxprs
from accelbuf.planning.ir.graph import Graph
from accelbuf.planning.ir.importing import trace

_MAKERS = ("new_ref", "empty_ref")


def without_references(graph: Graph) -> Graph:
    """Discharges a graph's references. Changes nothing if one is an input or an output."""
    maker = next((op for op in graph.ops if op.name in _MAKERS), None)
    if maker is None or any(value.opaque for value in (*graph.inputs, *graph.outputs)):
        return graph
    results = graph.outputs
    # JAX cannot discharge some uses of references. The function can then still run whole.
    with contextlib.suppress(NotImplementedError, TypeError, ValueError):
        run = functools.partial(jaxprs.discharging, graph.evaluate, results)
        plain = trace(run, [value.type for value in graph.inputs], maker)
        if not any(op.name in _MAKERS for op in plain.ops):
            outputs = [value.fresh() for value in graph.outputs]
            return Graph(graph.inputs, plain.inlined(graph.inputs, outputs), outputs)
    return graph
