"""Keeps XLA from merging a function's own indexing with the slice that gave it its operand.

In JAX 0.7 and 0.10, XLA turns a dynamic slice of a dynamic slice into one, without clamping the
inner start. An index that is out of range, as a dropped update's is, then reads other data.
"""

from collections.abc import Collection, Sequence
from typing import Any

from jax import lax

from accelbuf.planning.ir.graph import Graph, Value
from accelbuf.planning.ir.nodes import LoopNode, Node
from accelbuf.planning.ir.primitives import CALLS, COPIES, REARRANGEMENTS

_SEEN_THROUGH = REARRANGEMENTS | COPIES | {"convert_element_type", "slice"}


def shielded(graph: Graph, arrays: Sequence[Any], sliced: Collection[int]) -> list[Any]:
    """Puts an optimisation barrier on each argument that is `sliced` and that the graph indexes."""
    indexed = _indexed(graph) if sliced else ()
    return [
        lax.optimization_barrier(array) if at in sliced and value in indexed else array
        for at, (value, array) in enumerate(zip(graph.inputs, arrays, strict=True))
    ]


def _indexed(graph: Graph) -> set[Value]:
    found: set[Value] = set()
    for op in reversed(graph.ops):
        if isinstance(op, LoopNode):  # XLA may see into a loop of one iteration
            inside = _indexed(op.body)
            found.update(
                v for v, own in zip(op.inputs, op.body.inputs, strict=True) if own in inside
            )
        elif op.name in CALLS:
            found.update(op.inputs)
        elif isinstance(op, Node) or op.name.startswith(("dynamic_slice", "gather", "scatter")):
            found.update(op.inputs[:1])
        elif op.name in _SEEN_THROUGH and op.outputs[0] in found:
            found.update(op.inputs)
    return found
