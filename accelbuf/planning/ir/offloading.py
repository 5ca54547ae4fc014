"""Removes a function's own host offloading, since in a cut call the pool decides what moves."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, Sharding

from accelbuf.planning.ir.control import graphs_held, graphs_in, with_graphs
from accelbuf.planning.ir.graph import Graph, Op
from accelbuf.planning.ir.primitives import CONTROL

Open = Callable[[Graph], Graph]


def replacement(op: Op, opened: Open) -> Callable[..., list[Any]] | None:
    """An equivalent of `op` that stays in device memory. None if `op` offloads nothing."""
    if op.name == "device_put":
        places = op.params["devices"]
        if not all(_stays(place, op) for place in places):
            return None
        return lambda *arrays: list(map(_constrained, arrays, places))
    if op.name not in CONTROL or not _offloads(op):
        return None
    # A body's types record which memory its operands are in, so it has to be traced again.
    return with_graphs(op, list(map(opened, graphs_in(op))))


def _stays(place: Any, op: Op) -> bool:
    """Whether a `device_put` target names only a kind of memory, or the devices `op` is on."""
    if isinstance(place, jax.Device):
        return {place} == op.base.device_set
    return not isinstance(place, Sharding) or place.device_set == op.base.device_set


def _constrained(array: Any, place: Any) -> Any:
    if not isinstance(place, NamedSharding) or place.num_devices == 1:
        return array
    return lax.with_sharding_constraint(array, NamedSharding(place.mesh, place.spec))


def _offloads(op: Op) -> bool:
    if op.name == "device_put":
        return any(place is not None and _stays(place, op) for place in op.params["devices"])
    inside = (each for graph in graphs_held(op) for each in graph.ops)
    return op.name == "compute_on" or any(map(_offloads, inside))
