"""Inlines ("opens") calls, so that the later passes see the operations inside."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace

from jax import lax

from accelbuf.compat import jaxprs, meshes
from accelbuf.planning.ir import manual, offloading, primitives
from accelbuf.planning.ir.control import Scan, graphs_in, inner, with_graphs
from accelbuf.planning.ir.graph import Function, Graph, Op, Value, identity
from accelbuf.planning.ir.importing import trace

# Under `vmap`, a collective over the mapped axis gets positional axes, so is a plain reduction.
_BY_POSITION = {"psum": lax.reduce_sum, "pmax": lax.reduce_max, "pmin": lax.reduce_min}
_NEW_REFERENCES = ("new_ref", "empty_ref")


def without_calls(graph: Graph) -> Graph:
    """Inlines a graph's calls so that it can be cut. A whole call keeps them, as XLA uses them."""
    opened = graph.rewritten(_inside_call).pruned()
    plain = _without_references(opened)
    return opened if plain is opened else plain.rewritten(_inside_call).pruned()


def _inside_call(op: Op) -> Sequence[Op] | None:
    if op.name in primitives.CALLS or op.name == "compute_on":
        jaxpr = op.params["jaxpr"]
    elif op.name == "cond" and op.params.get("branches_platforms"):
        device = next(iter(op.base.device_set))
        jaxpr = op.params["branches"][jaxprs.branch_for(device, op.params["branches_platforms"])]
        op = replace(op, inputs=op.inputs[1:])
    elif op.name == "scan" and not op.params["length"]:
        return _no_iterations(op)
    elif op.name == "scan" and op.params["length"] == 1:
        return _replaced(op, with_graphs(op, graphs_in(op)))
    elif op.name == "shard_map":
        return _unmapped(op)
    elif op.name in _BY_POSITION and all(isinstance(axis, int) for axis in op.params["axes"]):
        reduce = functools.partial(_BY_POSITION[op.name], axes=op.params["axes"])
        return _replaced(op, lambda *arrays: list(map(reduce, arrays)))
    elif op.name == "reshape" and (order := op.params["dimensions"]):
        return _replaced(op, lambda x: [x.transpose(order).reshape(op.outputs[0].shape)])
    elif op.name == "optimization_barrier" and len(op.inputs) > 1:
        # One barrier per value still stops XLA folding it, and leaves the order to the planner.
        pairs = zip(op.inputs, op.outputs, strict=True)
        return [replace(op, inputs=(value,), outputs=(result,)) for value, result in pairs]
    elif (function := offloading.replacement(op, without_calls)) is not None:
        return _replaced(op, function)
    else:
        return None
    again = op.recomputed or op.params.get("differentiated", False)
    return in_place_of(op, inner(op, jaxpr), recomputed=again)


def _replaced(op: Op, function: Function) -> list[Op] | None:
    if op.has_opaque:
        return None
    graph = trace(function, [value.type for value in op.inputs], op)
    return in_place_of(op, graph, recomputed=op.recomputed)


def _unmapped(op: Op) -> list[Op] | None:
    # Any failure means that `vmap` cannot do something in the body, which then stays whole.
    with contextlib.suppress(Exception):
        function = manual.mapped(op, without_calls)
        return None if function is None or op.effectful else _replaced(op, function)
    return None


def _no_iterations(op: Op) -> list[Op]:
    scan = Scan.of(op)
    empty = op.outputs[scan.carried :]
    made = trace(lambda: [jaxprs.zeros(value) for value in empty], [], op)
    return [*map(identity, scan.parts(op.inputs)[1], op.outputs), *made.inlined([], empty)]


def _without_references(graph: Graph) -> Graph:
    """Turns the mutable references that a graph creates into plain values, which can be split.

    Changes nothing if a reference is an input or an output.
    """
    maker = next((op for op in graph.ops if op.name in _NEW_REFERENCES), None)
    if maker is None or any(value.opaque for value in (*graph.inputs, *graph.outputs)):
        return graph
    results = graph.outputs
    # JAX cannot discharge some uses of references. The function can then still run whole.
    with contextlib.suppress(NotImplementedError, TypeError, ValueError):
        run = functools.partial(jaxprs.discharging, graph.evaluate, results)
        plain = trace(run, [value.type for value in graph.inputs], maker)
        if not any(op.name in _NEW_REFERENCES for op in plain.ops):
            outputs = [value.fresh() for value in graph.outputs]
            return Graph(graph.inputs, plain.inlined(graph.inputs, outputs), outputs)
    return graph


def in_place_of(op: Op, graph: Graph, *, recomputed: bool) -> list[Op]:
    ops = graph.inlined(op.inputs, op.outputs)
    return [replace(each, recomputed=True) for each in ops] if recomputed else ops


def without_mesh(graph: Graph) -> Graph:
    """Retypes a graph as if its mesh's axes were automatic. Values keep their shardings."""

    def untyped(value: Value) -> Value:
        if value.literal is None:
            return value
        return replace(value, literal=meshes.constant_without_mesh(value.literal))

    def erased(op: Op) -> Op:
        inputs = tuple(map(untyped, op.inputs))
        if op.name in meshes.CASTS:
            return identity(inputs[0], op.outputs[0])
        params = meshes.params_without_mesh(op.name, op.params)
        context = meshes.context_without_mesh(op.context)
        return replace(op, inputs=inputs, params=params, context=context)

    return Graph(graph.inputs, list(map(erased, graph.ops)), list(map(untyped, graph.outputs)))
