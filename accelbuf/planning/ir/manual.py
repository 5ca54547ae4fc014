"""Inlines `shard_map`: its body becomes plain operations on arrays with an axis for the devices.

That is `jax.vmap` with the mesh's axis names, under which JAX turns each collective into a sum, a
transpose or the like. XLA then shards those operations as it does any others.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax

from accelbuf.compat import jaxprs
from accelbuf.planning.ir.control import graphs_in, inner, with_graphs
from accelbuf.planning.ir.graph import Graph, Op, Value, identity
from accelbuf.planning.ir.primitives import CONTROL
from accelbuf.tensor_type import axis_names

Open = Callable[[Graph], Graph]

# These differ from the usual collectives only in the types that `shard_map` checks.
_UNCHECKED: dict[str, Callable[..., Sequence[Any]]] = {
    "psum_invariant": lambda *arrays, axes, **_: lax.psum(arrays, axes),
    "all_gather_invariant": lambda x, axis_name, all_gather_dimension, tiled, **_: [
        lax.all_gather(x, axis_name, axis=all_gather_dimension, tiled=tiled)
    ],
}


def mapped(op: Op, opened: Open) -> Callable[..., list[Any]] | None:
    """A `vmap` equivalent of a `shard_map`. None if its body holds a kernel that needs the mesh."""
    body = plain(opened(inner(op, op.params["jaxpr"])), op.context, opened)
    if body is None:
        return None
    mesh, is_checked = op.params["mesh"], op.params["check_vma"]
    inputs, outputs = (
        [[axis_names(entry) for entry in spec] for spec in op.params[key]]
        for key in ("in_specs", "out_specs")
    )
    names = [name for name in mesh.axis_names if name in jaxprs.manual_axes(op.params)]

    def run(*arrays: Any) -> list[Any]:
        function: Callable[..., Any] = body.evaluate
        for name in reversed(names):
            given = [0 if _spreads(spec, name) else None for spec in inputs]
            made = [None if is_checked and not _spreads(spec, name) else 0 for spec in outputs]
            function = jax.vmap(function, tuple(given), made, name, mesh.shape[name])
        results = function(*map(functools.partial(_by_device, names, mesh), arrays, inputs))
        if not is_checked:
            results = list(map(functools.partial(_firsts, names), results, outputs))
        return list(map(functools.partial(_joined, names), results, outputs))

    return run


Spec = list[tuple[str, ...]]


def _spreads(spec: Spec, name: str) -> bool:
    return any(name in entry for entry in spec)


def _labels(spec: Spec, rank: int) -> list[Any]:
    """An array's axis numbers, each preceded by the names of the mesh axes that shard that axis."""
    entries = spec + [()] * (rank - len(spec))
    return [label for axis, entry in enumerate(entries) for label in (*entry, axis)]


def _by_device(names: list[str], mesh: Any, array: Any, spec: Spec) -> Any:
    """Reshapes an array to have a leading axis for each mesh axis that it is sharded over."""
    labels, local, sizes = _labels(spec, array.ndim), list(array.shape), mesh.shape
    for axis, entry in enumerate(spec):
        local[axis] //= math.prod(sizes[name] for name in entry)
    shape = [sizes[label] if isinstance(label, str) else local[label] for label in labels]
    wanted = [*(name for name in names if name in labels), *range(array.ndim)]
    return lax.transpose(lax.reshape(array, shape), list(map(labels.index, wanted)))


def _firsts(names: list[str], array: Any, spec: Spec) -> Any:
    """Takes the first device's copy along each mesh axis on which `spec` declares replication."""
    return array[tuple(slice(None) if _spreads(spec, name) else 0 for name in names)]


def _joined(names: list[str], array: Any, spec: Spec) -> Any:
    leading = [name for name in names if _spreads(spec, name)]
    found = [*leading, *range(array.ndim - len(leading))]
    shape = list(array.shape[len(leading) :])
    for axis, entry in enumerate(spec):
        shape[axis] *= math.prod(array.shape[found.index(name)] for name in entry)
    ordered = lax.transpose(array, list(map(found.index, _labels(spec, len(shape)))))
    return lax.reshape(ordered, shape)


def plain(graph: Graph, context: Any, opened: Open) -> Graph | None:
    """Strips the manual mesh from a `shard_map` body's settings, shardings and inner types."""
    ops: list[Op] = []
    for op in graph.ops:
        if op.name in ("pvary", "reshard"):
            ops += map(identity, map(_untyped, op.inputs), op.outputs)
            continue
        function, params = _UNCHECKED.get(op.name, op.function), dict(op.params)
        if op.name in CONTROL:
            graphs = [plain(opened(each), context, opened) for each in graphs_in(op)]
            if None in graphs:
                return None
            function, params = with_graphs(op, list(filter(None, graphs))), {}
        elif any(jaxprs.is_jaxpr(v) and jaxprs.is_manual(v) for v in params.values()):
            return None
        params.update({key: None for key in ("sharding", "out_sharding") if key in params})
        changes: dict[str, Any] = {"function": function, "params": params, "context": context}
        ops.append(replace(op, inputs=tuple(map(_untyped, op.inputs)), **changes))
    return Graph(graph.inputs, ops, list(map(_untyped, graph.outputs)))


def _untyped(value: Value) -> Value:
    is_number = value.literal is not None and not value.type.element.is_key
    return replace(value, literal=np.asarray(value.literal, value.dtype)) if is_number else value
