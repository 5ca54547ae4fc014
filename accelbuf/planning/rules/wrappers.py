"""Inlines the primitives that have no splitting rule, but are themselves implemented in JAX."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from accelbuf.compat import jaxprs
from accelbuf.planning.ir import primitives
from accelbuf.planning.ir.graph import Op
from accelbuf.planning.ir.importing import trace
from accelbuf.planning.ir.opening import in_place_of, without_calls
from accelbuf.planning.rules.tilings import RULES


def unwrapped(op: Op) -> list[Op] | None:
    """The operations that a primitive's implementation traces to. None if it is not JAX code."""
    is_known = op.name in RULES or op.name in primitives.LIMITS or jaxprs.is_sparse(op.primitive)
    if op.primitive is None or op.effectful or is_known or op.has_opaque:
        return None
    if op.name == "device_put":  # one that is still here moves data to other devices
        return None
    # Any failure means only that the implementation needs real arrays, so is not JAX code.
    with contextlib.suppress(Exception):
        run = functools.partial(jaxprs.implementation, op.primitive, op.params)
        graph = without_calls(trace(run, [value.type for value in op.inputs], op))
        is_alike = _forms(graph.outputs) == _forms(op.outputs)
        if is_alike and not any(_repeats(each, op) or each.effectful for each in graph.ops):
            return in_place_of(op, graph, recomputed=op.recomputed)
    return None


def _repeats(found: Op, op: Op) -> bool:
    """Whether tracing `op`'s implementation only gave `op` back, as for a built-in primitive."""
    return found.primitive is op.primitive and found.params == op.params


def _forms(values: Sequence[Any]) -> list[Any]:
    return [(value.shape, value.dtype) for value in values]
