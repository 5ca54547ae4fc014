"""Turns nodes back into JAX's own loops and slices, so that XLA runs them and not Python."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from accelbuf.compat import jaxprs, meshes
from accelbuf.planning.ir import nodes
from accelbuf.planning.ir.control import while_loop
from accelbuf.planning.ir.graph import Function, Graph, Op, Value, read
from accelbuf.planning.ir.indexing import shielded
from accelbuf.planning.ir.nodes import LoopNode, Node
from accelbuf.planning.ir.program import Tiles
from accelbuf.planning.rules.updates import applied
from accelbuf.tensor_type import TensorType


def emitted(graph: Graph, shards: int = 1) -> Function:
    """A plain JAX function that equals the graph. Its arrays may be spread over `shards` devices.

    XLA would merge what is recomputed with the first computation, or run it early, and on a CPU a
    barrier stops neither. So it gets a data dependency on the latest operation not recomputed.
    """

    @functools.cache
    def block(body: Graph) -> Function:
        return jax.jit(apart(body, shards))

    def applied_to(op: Op, operands: list[Any]) -> Sequence[Any]:
        if isinstance(op, nodes.BlockNode):
            return block(op.body)(*operands)
        return _node(op, shards)(*operands) if isinstance(op, Node) else op.apply(operands)

    def run(*arrays: Any) -> list[Any]:
        known = dict(zip(graph.inputs, arrays, strict=True))
        newest: Value | None = None
        fenced: set[Value] = set()  # the recomputed values that already depend on `newest`
        for op in graph.ops:
            operands = read(known, op.inputs)
            if not fenced.isdisjoint(op.inputs) and (op.remat or op.recomputed):
                fenced.update(op.outputs)
            elif op.recomputed and not op.remat and newest is not None:
                if (at := _cheapest(op.inputs)) is not None:
                    operands[at] = _after(known[newest], newest.type, operands[at])
                    fenced.update(op.outputs)
            elif not op.remat and (at := _cheapest(op.outputs)) is not None:
                newest, fenced = op.outputs[at], set()
            known.update(zip(op.outputs, applied_to(op, operands), strict=True))
        return read(known, graph.outputs)

    return run


def apart(graph: Graph, shards: int) -> Function:
    """Like `emitted`, but XLA can neither merge the graph with other work, nor interleave them.

    The graph runs in a `cond` that is always taken. Barriers would not do: a CPU's compiler removes
    them too early, and a GPU's still makes the first values of every loop at the very start.
    """
    function, at = emitted(graph, shards), _cheapest(graph.inputs)
    if at is None or any(value.opaque for value in (*graph.inputs, *graph.outputs)):
        return function

    def never(*_: Any) -> list[Any]:
        return [jaxprs.zeros(value) for value in graph.outputs]

    return lambda *xs: lax.cond(_always(xs[at], graph.inputs[at].type), function, never, *xs)


def _cheapest(values: Sequence[Value]) -> int | None:
    """Which value is cheapest to add a dependency to. A caller's array is last: it is copied."""
    plain = (at for at, v in enumerate(values) if v.literal is None and not v.opaque)
    numbers = (at for at in plain if values[at].type.size and not values[at].type.element.is_key)
    return min(numbers, key=lambda at: (values[at].outside, values[at].type.nbytes), default=None)


def _always(array: Any, type: TensorType) -> Any:
    """A predicate that is always true, but depends on `array` in a way that XLA cannot remove."""
    corner = array[tuple(slice(None if entry else 1) for entry in type.spec)]
    same = lax.optimization_barrier(corner)
    return ((corner == same) | (corner != same)).all()


def _after(other: Any, type: TensorType, array: Any) -> Any:
    """Gives `array` unchanged, with a data dependency that delays it until `other` exists."""
    return jnp.where(_always(other, type), array, jnp.zeros_like(array))


def _node(node: Node, shards: int) -> Function:
    if isinstance(node, LoopNode):
        return functools.partial(_loop, node, shards)
    if isinstance(node, nodes.WhileNode):
        return functools.partial(_while, node, shards)
    if isinstance(node, nodes.BranchNode):
        branches = [emitted(graph, shards) for graph in node.branches]
        return lambda index, *arrays: lax.switch(index, branches, *arrays)
    if isinstance(node, nodes.TakeNode):
        return _taken
    if isinstance(node, nodes.PutNode):
        return lambda *arrays: [applied(node.axes, node.combine, *arrays)]
    if isinstance(node, nodes.JoinNode):
        return lambda *arrays: [lax.concatenate(arrays, node.axis)]
    return lambda *arrays: node.origin.apply(arrays)


def _taken(table: Any, ids: Any) -> list[Any]:
    ids = ids if ids.dtype.itemsize >= 4 else ids.astype(jnp.int32)  # the row count may not fit
    return [jnp.asarray(table).at[ids].get(mode="clip")]


def _while(node: nodes.WhileNode, shards: int, *arrays: Any) -> list[Any]:
    test, body = emitted(node.test, shards), emitted(node.body, shards)
    shared = len(arrays) - len(node.outputs)
    tested = len(node.test.inputs) - len(node.outputs)
    return while_loop(
        lambda carry: test(*arrays[:tested], *carry)[0],
        lambda carry: body(*arrays[tested:shared], *carry),
        arrays[shared:],
    )


def _loop(node: LoopNode, shards: int, *arrays: Any) -> list[Any]:
    """Runs a loop node in XLA. If it can, a tile takes part of every shard, so no data moves."""
    carried, parts = node.carried, math.gcd(node.stretches, shards)
    sources = [
        array if tiles is None else _divided(array, value.type, tiles.axis, parts)
        for array, value, tiles in zip(
            arrays[carried:], node.inputs[carried:], node.reads, strict=True
        )
    ]
    results = list(zip(node.outputs[carried:], node.writes, strict=True))
    blanks = [_divided(jaxprs.zeros(v), v.type, p.axis, parts) for v, p in results]

    def iteration(body: Graph, at: Any, state: list[Any]) -> list[Any]:
        operands = [
            array if tiles is None else _tile(array, value.type, tiles, at, parts)
            for array, value, tiles in zip(sources, body.inputs[carried:], node.reads, strict=True)
        ]
        sliced = [at for at, tiles in enumerate(node.reads, carried) if tiles]
        made = list(emitted(body, shards)(*shielded(body, [*state[:carried], *operands], sliced)))
        for position, tiles in enumerate(node.writes, carried):
            type, start = body.outputs[position].type, _start(tiles, at) // parts
            tile, axis = _divided(made[position], type, tiles.axis, parts), _within(tiles, parts)
            made[position] = lax.dynamic_update_slice_in_dim(
                state[position], tile, start, axis, allow_negative_indices=False
            )
        return made

    def regular(number: Any, state: list[Any]) -> list[Any]:
        return iteration(node.body, node.count - 1 - number if node.reverse else number, state)

    def last(state: list[Any]) -> list[Any]:
        """Runs the odd last tile in a loop, or XLA would copy the results to update them."""
        if node.last is None:
            return state
        at = _cheapest(node.inputs)
        once = 1 if at is None else _always(arrays[at], node.inputs[at].type).astype(np.int32)
        run = functools.partial(iteration, node.last)
        return lax.fori_loop(np.int32(node.count), node.count + once, run, state)  # type: ignore[no-any-return]

    state = [*arrays[:carried], *blanks]
    with node.traced():
        state = last(state) if node.reverse else state
        state = lax.fori_loop(np.int32(0), np.int32(node.count), regular, state)
        state = state if node.reverse else last(state)
    whole = (_shaped(x, value.type) for x, (value, _) in zip(state[carried:], results, strict=True))
    return [*state[:carried], *whole]


def _divided(array: Any, type: TensorType, axis: int, parts: int) -> Any:
    """Reshapes `axis` into two axes: `parts` equal parts, and the positions within a part."""
    if parts == 1:  # XLA may copy the whole array, only to lay out an axis of one
        return _shaped(array, type)
    shape = (*type.shape[:axis], parts, type.shape[axis] // parts, *type.shape[axis + 1 :])
    spec = (*type.spec[: axis + 1], None, *type.spec[axis + 1 :])
    return _shaped(array, type.shaped(shape, spec))


def _within(tiles: Tiles, parts: int) -> int:
    """The axis of a `_divided` array that is tiled."""
    return tiles.axis + (parts > 1)


def _shaped(array: Any, type: TensorType) -> Any:
    return meshes.constrained(lax.reshape(array, type.shape), type.sharding)


def _tile(array: Any, type: TensorType, tiles: Tiles, at: Any, parts: int) -> Any:
    start, size = _start(tiles, at) // parts, type.shape[tiles.axis] // parts
    found = lax.dynamic_slice_in_dim(
        array, start, size, _within(tiles, parts), allow_negative_indices=False
    )
    return _shaped(found, type)


def _start(tiles: Tiles, at: Any) -> Any:
    starts = tiles.starts
    if isinstance(starts, range):
        return starts.start + starts.step * at
    return jnp.asarray(starts, np.int32)[at]
