"""Slices, reshapes, joins, row look-ups and updates of large arrays, as nodes that move little."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import lax

from accelbuf.planning.ir.graph import Op, Value
from accelbuf.planning.ir.nodes import JoinNode, PutNode, ReshapeNode, SelectNode, TakeNode
from accelbuf.planning.ir.patterns import made_by, matches, named, number_in
from accelbuf.planning.passes.splicing import spliced, stored
from accelbuf.planning.rules.splits import RULES
from accelbuf.planning.rules.splits.indexing import MODES, as_int32
from accelbuf.planning.rules.updates import update_of

VIEWS = frozenset({"dynamic_slice", "reshape", "rev", "slice", "squeeze"})
SELECTIONS = frozenset({"dynamic_slice", "gather", "slice"})
CASTS = frozenset({"convert_element_type", "decode_blocks"})  # each row can be cast by itself

_IS_NEGATIVE = made_by("lt", named("ids"), named("zero"))
_WRAPPED = made_by("add", named("ids"), named("count"))
_FROM_THE_END = made_by(
    "broadcast_in_dim", made_by("select_n", _IS_NEGATIVE, named("ids"), _WRAPPED)
)


def can_look_up(op: Op) -> bool:
    table = op.inputs[0].type
    is_understood = RULES[op.name].params.issuperset(op.params)
    return is_understood and table.sharding.is_fully_addressable and table.size > 0


def view(op: Op, producer: Mapping[Value, Op]) -> list[Op] | None:
    """Replaces a slice, reshape or reversal with a node that copies nothing. None otherwise."""
    if op.name not in VIEWS or not can_look_up(op):
        return None
    ops: list[Op] = []
    inputs = tuple(stored(value, producer, ops) for value in op.inputs)
    if op.name in ("reshape", "squeeze"):
        return [*ops, ReshapeNode("view", inputs, op.outputs, source=op.source, origin=op)]
    axes, index = range(len(op.outputs[0].shape)), None
    if op.name == "slice":
        strides = op.params["strides"] or [1 for _ in axes]
        index = tuple(map(slice, op.params["start_indices"], op.params["limit_indices"], strides))
    elif op.name == "rev":
        index = tuple(slice(None, None, -1 if a in op.params["dimensions"] else 1) for a in axes)
    return [*ops, SelectNode("view", inputs, op.outputs, source=op.source, origin=op, index=index)]


def join(op: Op, producer: Mapping[Value, Op]) -> list[Op] | None:
    """Replaces a concatenation with a node that copies into place, using no device memory."""
    if any(value.type.is_sharded for value in op.outputs) or not can_look_up(op):
        return None
    ops: list[Op] = []
    inputs = tuple(stored(value, producer, ops) for value in op.inputs if value.type.size)
    axis = int(op.params["dimension"])
    return [*ops, JoinNode("join", inputs, op.outputs, source=op.source, origin=op, axis=axis)]


def takes_rows(op: Op) -> bool:
    if op.name != "gather" or not can_look_up(op) or op.params["mode"] not in MODES:
        return False
    (table, indices), numbers = op.inputs, op.params["dimension_numbers"]
    return bool(
        (numbers.start_index_map, numbers.collapsed_slice_dims) == ((0,), (0,))
        and not numbers.operand_batching_dims
        and op.params["slice_sizes"][1:] == table.shape[1:]
        and numbers.offset_dims == tuple(range(len(indices.shape) - 1, len(op.outputs[0].shape)))
    )


def row_lookup(op: Op, producer: Mapping[Value, Op]) -> list[Op]:
    """Replaces a gather of whole rows (see `takes_rows`) with a node that moves only those."""
    (table, indices), (output,) = op.inputs, op.outputs
    # A cast or a decoding of the whole table is applied to the gathered rows instead.
    maker = producer.get(table)
    is_cast = maker and maker.remat and maker.name in CASTS
    cast = maker if is_cast and table.shape[1:] else None
    source = cast.inputs[0] if cast else table

    def finish(found: Any, at: Any) -> list[Any]:
        found = cast.apply([found])[0] if cast else found
        if op.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
            return [found]
        row = at[..., 0] if at.dtype.itemsize >= 4 else as_int32(at[..., 0])
        exists = (row >= 0) & (row < table.shape[0])
        exists = lax.broadcast_in_dim(exists, found.shape, range(row.ndim))
        return [lax.select(exists, found, jnp.full_like(found, op.params["fill_value"]))]

    ops: list[Op] = []
    if (wanted := _as_written(indices, table.shape[0], producer)) is None:
        wanted = Value(indices.type.shaped(indices.shape[:-1], indices.type.spec))
        ops += spliced(lambda at: [jnp.maximum(at[..., 0], 0)], [indices], [wanted], op)
    inputs = stored(source, producer, ops), stored(wanted, producer, ops)
    rows = Value(source.type.shaped(wanted.shape + source.shape[1:], output.type.spec))
    after = spliced(finish, [rows, indices], [output], op)
    if after[0].inputs == (rows,) and after[0].function and rows.type is output.type:
        rows, after = output, []
    return [*ops, TakeNode("take", inputs, (rows,), source=op.source, origin=op), *after]


def _as_written(indices: Value, count: int, producer: Mapping[Value, Op]) -> Value | None:
    """The `ids` of `table[ids]`, before JAX made them positive. The host may have them already."""
    maker = producer.get(indices)
    for found in matches(_FROM_THE_END, maker, producer) if maker else ():
        numbers = [number_in(found[label], producer) for label in ("zero", "count")]
        if numbers == [0, count] and found["ids"].shape == indices.shape[:-1]:
            return found["ids"]
    return None


def put(op: Op, producer: Mapping[Value, Op]) -> list[Op]:
    """Replaces an update that `update_of` describes with a node that writes only its windows."""
    update, ops = update_of(op), list[Op]()
    assert update is not None
    table = stored(op.inputs[0], producer, ops)
    starts = Value(table.type.counting((update.count, len(update.axes))))
    windows = Value(table.type.shaped((update.count, *update.window)))
    ops += spliced(update.parts, op.inputs[1:], [starts, windows], op)
    how: dict[str, Any] = {"axes": update.axes, "combine": update.combine}
    return [
        *ops,
        PutNode("put", (table, starts, windows), op.outputs, source=op.source, origin=op, **how),
    ]
