"""Gives the plain JAX function that runs in place of a bounded one."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from jax.extend import core

from accelbuf.bounding.finding import Finder, typed
from accelbuf.cache import Cache
from accelbuf.compat import backend, effects, jaxprs, meshes
from accelbuf.compat.lowering import Target
from accelbuf.errors import UsageError
from accelbuf.hardware import Hardware, hardware_for, typical
from accelbuf.memory import limits
from accelbuf.planning.ir import manual
from accelbuf.planning.ir.graph import Function, Graph
from accelbuf.planning.ir.importing import graph_of
from accelbuf.planning.ir.keys import graph_key
from accelbuf.planning.ir.opening import without_calls, without_mesh
from accelbuf.planning.passes.splicing import subgraph
from accelbuf.planning.rules.costs import OnDevice
from accelbuf.sizes import format_size

_chosen: Cache[Hashable, Function | None] = Cache(64)


@dataclass(frozen=True)
class Bound:
    name: str
    budget: int | None
    hardware: Hardware | None

    def __repr__(self) -> str:
        return self.name + (f" in {format_size(self.budget)}" if self.budget else "")


def rewritten(jaxpr: Any, bound: Bound, target: Target) -> Function | None:
    """Rewrites the jaxpr into a function that fits the budget. None if it can run as it is."""
    graph = graph_of(jaxpr, base := target.base(jaxpr))
    own: Graph | None = None
    is_manual = jaxprs.is_manual(jaxpr)  # under `shard_map`, where it is a function of one device
    if is_manual:
        if (own := manual.plain(without_calls(graph), None, without_calls)) is None:
            raise UsageError(f"Under shard_map, ab.bounded cannot see into all of {bound.name}.")
    elif meshes.explicit_devices(jaxpr) or meshes.is_explicit(base):
        own = without_mesh(graph)  # calls stay, so that an inner `bounded` keeps its budget
    if effects.outward(jaxpr) != jaxpr.effects and not effects.takes_references(jaxpr):
        own = without_calls(own or graph)  # JAX does not discharge `Ref`s inside a lowering rule
    graph, plain = (own, typed(own.evaluate, own)) if own else (graph, core.jaxpr_as_fun(jaxpr))
    if len(base.device_set) > 1 and not is_manual:
        types = ([value.type for value in x] for x in (graph.inputs, graph.outputs))
        graph = subgraph(graph, *types)
    device = target.device
    hardware = bound.hardware or (
        hardware_for(None, device) if device else typical(target.platform)
    )
    budget = bound.budget or _spare(graph, bound.hardware, hardware, device)
    finder = Finder(graph, OnDevice(hardware, budget, shards=target.shards), target, bound.name)
    key = graph_key(graph), budget, hardware, target, jaxprs.config_key()
    # One that takes references is planned while JAX traces, where it can keep its own types.
    unsplit = plain if own and not effects.takes_references(jaxpr) else None
    return _chosen.get(key, lambda: finder.run(plain)) or unsplit


def _spare(graph: Graph, given: Hardware | None, hardware: Hardware, device: Any) -> int:
    """The default budget: half of the memory that arguments and results leave free.

    The caller's own temporaries need the other half.
    """
    is_real = given is None and device is not None and backend.can_run(device)
    total = limits.default_budget(device, 0) if is_real else limits.default_budget_on(hardware)
    held = sum(value.nbytes for value in (*graph.inputs, *graph.outputs))
    spare = max(total - held, total // 4) // 2
    return 1 << max(spare.bit_length() - 1, 0)  # a power of two, since free memory varies
