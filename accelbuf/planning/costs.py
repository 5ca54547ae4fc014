"""The one cost model: seconds, from a `Hardware` record."""

import math

from accelbuf.hardware import Hardware
from accelbuf.planning.graph import Graph, Op


def compute_seconds(graph: Graph, hardware: Hardware) -> float:
    """The time that the device spends on a graph that is compiled as one program."""
    touched = sum(value.type.device_bytes for value in {*graph.inputs, *graph.outputs})
    arithmetic = sum(
        _flops(op) / hardware.rate(op.inputs[0].type.element.dtype)
        for op in graph.ops
        if op.name == "dot_general"
    )
    return arithmetic + touched / hardware.memory_bandwidth


def _flops(op: Op) -> int:
    (contracted, _), _ = op.params["dimension_numbers"]
    return 2 * op.outputs[0].type.size * math.prod(op.inputs[0].shape[a] for a in contracted)
