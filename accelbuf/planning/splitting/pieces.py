"""What a loop over pieces is made of, for a chain of operations and for a `scan`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from accelbuf.dtypes import is_float
from accelbuf.layout.element import Element
from accelbuf.planning.estimate import Lifetimes, Tally
from accelbuf.planning.graph import Graph, Op, Value, base_of, graph_of, identity, read, trace
from accelbuf.planning.shardings import placed
from accelbuf.planning.splitting.axes import CARRY, RULES, Piece, accumulator
from accelbuf.planning.splitting.chains import Chain
from accelbuf.tensor_type import TensorType, spread, tensor_type

_COMBINE = {
    "add": jnp.add,
    "mul": jnp.multiply,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
}


@dataclass
class Split:
    """A loop whose size of piece is still to be chosen. Sizes count `extent` to the whole."""

    seed: Op
    function: Callable[..., Sequence[Any]]  # of the piece's size, the carries, then the inputs
    extent: int
    carries: list[Value]
    results: list[Value]  # the carries after the last piece
    inputs: list[tuple[Value, int | None]]
    outputs: list[tuple[Value, int]]
    fixed_bytes: int
    split_bytes: int  # what one piece of the whole extent would need beside that
    reverse: bool = False
    before: list[Op] = field(default_factory=list)
    after: list[Op] = field(default_factory=list)

    def body(self, size: int) -> Graph:
        def piece(value: Value, axis: int | None) -> TensorType:
            if axis is None:
                return value.type
            return value.type.resized(axis, value.shape[axis] // self.extent * size)

        carried = [value.type for value in self.results]
        inputs = carried + [piece(*item) for item in self.inputs]
        graph = trace(functools.partial(self.function, size), inputs, self.seed)
        return placed(graph, inputs, carried + [piece(*item) for item in self.outputs])


def stored(values: Sequence[Value], types: Sequence[TensorType], ops: list[Op]) -> list[Value]:
    """The values as arrays placed like `types`, for a step that Python runs."""
    result = []
    for value, type in zip(values, types, strict=True):
        if value.literal is None and value.type.sharding == type.sharding:
            result.append(value)
        else:
            ops.append(identity(value, type))
            result += ops[-1].outputs
    return result


def spliced(
    function: Callable[..., Sequence[Any]],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    like: Op,
) -> list[Op]:
    """Operations that make exactly `outputs` from `inputs` by `function`."""
    types = [value.type for value in inputs]
    graph = placed(trace(function, types, like), types, [value.type for value in outputs])
    ops: list[Op] = []
    results = graph.splice(inputs, ops)
    for op in ops:
        op.source = like.source
    pairs = zip(results, outputs, strict=True)
    return ops + [replace(identity(result), outputs=[output]) for result, output in pairs]


def split_scan(op: Op) -> Split:
    # What is stacked has one more axis outside the body than inside. JAX's own record of which
    # operands those are differs between versions.
    body = graph_of(op.params["jaxpr"], base_of(op))
    carried = sum(a.shape == b.shape for a, b in zip(op.outputs, body.outputs, strict=True))
    shared = sum(a.shape == b.shape for a, b in zip(op.inputs, body.inputs, strict=True)) - carried
    reverse = op.params["reverse"]

    def run(size: int, *arguments: Any) -> list[Any]:
        constants, stacked = arguments[carried : carried + shared], arguments[carried + shared :]

        def once(carry: Any, items: Any) -> tuple[list[Any], list[Any]]:
            results = body.evaluate(*constants, *carry, *items)
            return results[:carried], results[carried:]

        if size == 1:  # no loop is left, so the body can be cut
            carry, made = once(arguments[:carried], [lax.squeeze(x, [0]) for x in stacked])
            return carry + [lax.expand_dims(x, [0]) for x in made]
        carry, made = lax.scan(once, list(arguments[:carried]), stacked, size, reverse)
        return carry + made

    before: list[Op] = []
    types = [value.type for value in op.inputs]
    types[shared : shared + carried] = [value.type for value in op.outputs[:carried]]
    for position in range(shared + carried, len(types)):  # a piece cannot span a sharded axis
        type = types[position]
        types[position] = type.shaped(type.shape, (None, *type.spec[1:]))
    operands = stored(op.inputs, types, before)
    constants, stacked = operands[:shared], operands[shared + carried :]
    made = [Value(v.type.shaped(v.shape, (None, *v.type.spec[1:]))) for v in op.outputs[carried:]]
    after = []
    for position, output in enumerate(op.outputs[carried:]):
        if made[position].type is output.type:
            made[position] = output
        else:
            after.append(replace(identity(made[position]), outputs=[output]))
    return Split(
        op,
        run,
        op.params["length"],
        carries=operands[shared : shared + carried],
        results=op.outputs[:carried],
        inputs=[(value, None) for value in constants] + [(value, 0) for value in stacked],
        outputs=[(value, 0) for value in made],
        fixed_bytes=sum(value.nbytes for value in constants + 2 * op.outputs[:carried]),
        split_bytes=sum(value.nbytes for value in stacked + made),
        reverse=reverse,
        before=before,
        after=after,
    )


def split_chain(chain: Chain, seed: Op, kept: list[Value]) -> Split:
    """The first carry is where the piece starts. The others accumulate what is combined."""
    position = Value(
        tensor_type((), Element(np.dtype(np.int32)), spread(seed.outputs[0].type.sharding))
    )
    before = spliced(lambda: [np.int32(0)], [], [position], seed)
    carries, results = [position], [replace(position)]
    after: list[Op] = []
    slots: dict[Op, slice] = {}
    for op, way in chain.members.items():
        if isinstance(way.output, str) and op.outputs[0] in kept:
            first = len(carries)
            _accumulate(op, way.output, carries, results, before, after)
            slots[op] = slice(first, len(carries))
    outputs = [(value, axis) for value in kept if isinstance(axis := chain.made[value], int)]

    def run(size: int, *arguments: Any) -> list[Any]:
        state = list(arguments[: len(carries)])
        taken = dict(zip(chain.taken, arguments[len(carries) :], strict=True))
        known: dict[Value, Any] = {}
        for op, way in chain.members.items():
            if isinstance(way.output, str) and op not in slots:
                continue
            operands = [
                taken.get((value, axis), known.get(value, value.literal))
                for value, axis in zip(op.inputs, way.inputs, strict=True)
            ]
            shape = op.outputs[0].shape
            if isinstance(axis := way.output, int):
                shape = (*shape[:axis], shape[axis] // chain.extent * size, *shape[axis + 1 :])
            if way.output == CARRY:
                operands[0] = state[slots[op].start]
            piece = Piece(
                op, way, operands, shape, lambda full: arguments[0] * (full // chain.extent)
            )
            made = piece.bind() if way.output is None else RULES[op.name].run(piece)
            if isinstance(way.output, str):
                state[slots[op]] = _combined(way.output, state[slots[op]], made)
            else:
                known.update(zip(op.outputs, made, strict=True))
        return [state[0] + size, *state[1:], *read(known, (value for value, _ in outputs))]

    split = {value for value, axis in chain.taken if axis is not None}
    split |= {value for value, how in chain.made.items() if isinstance(how, int)}
    tally = Tally(
        Lifetimes(list(chain.members), kept), lambda v: v.type.device_bytes * (v in split)
    )
    for op in chain.members:
        tally.add(op)
    inputs = list(chain.taken)
    return Split(
        seed, run, chain.extent, carries, results, inputs, outputs, chain.fixed_bytes, tally.need,
        before=before, after=after,
    )  # fmt: skip


def _accumulate(
    op: Op, how: str, carries: list[Value], results: list[Value], before: list[Op], after: list[Op]
) -> None:
    """Adds the accumulators of one combined result, with the operations that start and end them."""
    (output,) = op.outputs
    if how == CARRY:
        carries += stored(op.inputs[:1], [output.type], before)
        results.append(output)
        return
    dtype = output.type.element.dtype
    starts = [(accumulator(dtype) if how == "add" else dtype, how)]
    if how in ("argmax", "argmin"):
        starts = [(dtype, "add"), (op.inputs[0].type.element.dtype, how.removeprefix("arg"))]
    first = len(results)
    for kind, neutral in starts:
        carries.append(Value(tensor_type(output.shape, Element(kind), output.type.sharding)))
        results.append(replace(carries[-1]))
        fill = functools.partial(_neutral, neutral, carries[-1].type)
        before += spliced(fill, [], carries[-1:], op)
    if starts[0][0] == dtype:
        results[first] = output
    else:
        after += spliced(lambda total: [total.astype(dtype)], [results[first]], [output], op)


def _neutral(how: str, type: TensorType) -> list[Any]:
    dtype = type.element.dtype
    if how in ("max", "min") and dtype.kind != "b":
        limits = ml_dtypes.finfo(dtype) if is_float(dtype) else ml_dtypes.iinfo(dtype)
        value = np.array(limits.min if how == "max" else limits.max, dtype)
        if is_float(dtype) and np.isinf(infinite := np.array(float(value) * np.inf).astype(dtype)):
            value = infinite
    else:
        value = np.array({"mul": 1, "min": 1, "and": -1}.get(how, 0)).astype(dtype)
    return [jnp.broadcast_to(value, type.shape, out_sharding=type.struct().sharding)]


def _combined(how: str, old: list[Any], new: list[Any]) -> list[Any]:
    if how == CARRY:
        return new
    if how in _COMBINE:
        return [_COMBINE[how](old[0], new[0])]
    # As in NumPy: the first of equal values wins, and so does the first NaN.
    better = new[1] > old[1] if how == "argmax" else new[1] < old[1]
    better |= jnp.isnan(new[1]) & ~jnp.isnan(old[1])
    return [jnp.where(better, b, a) for a, b in zip(old, new, strict=True)]
