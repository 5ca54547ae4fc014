"""Slices and row look-ups of a large array, as steps that move only what they select."""

import functools
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from accelbuf.planning.graph import Op, Value
from accelbuf.planning.program import Select, Take
from accelbuf.planning.splitting.pieces import spliced, stored


def selection(op: Op) -> list[Op] | None:
    """The operation as a view, if it is a slice."""
    if op.name not in ("slice", "dynamic_slice"):
        return None
    index = None
    if op.name == "slice":
        strides = op.params["strides"] or (1,) * len(op.outputs[0].shape)
        index = tuple(map(slice, op.params["start_indices"], op.params["limit_indices"], strides))
    ops: list[Op] = []
    inputs = stored(op.inputs, [value.type for value in op.inputs], ops)
    return [*ops, replace(op, inputs=inputs, step=functools.partial(Select, index=index))]


def row_lookup(op: Op, maker: Op | None) -> list[Op] | None:
    """The operation as a `Take`, if it gathers whole rows. `maker` is glued to its table."""
    if op.name != "gather":
        return None
    (table, indices), (output,) = op.inputs, op.outputs
    numbers, batch = op.params["dimension_numbers"], len(indices.shape) - 1
    if (
        (numbers.start_index_map, numbers.collapsed_slice_dims) != ((0,), (0,))
        or numbers.operand_batching_dims
        or op.params["slice_sizes"][1:] != table.shape[1:]
        or numbers.offset_dims != tuple(range(batch, len(output.shape)))
    ):
        return None
    # A cast or a decoding of the table is done to the rows instead.
    rowwise = maker and maker.name in ("decode_blocks", "convert_element_type") and table.shape[1:]
    source = maker.inputs[0] if maker and rowwise else table
    rows = Value(source.type.shaped(indices.shape[:-1] + source.shape[1:], output.type.spec))

    def finish(found: Any, at: Any) -> list[Any]:
        found = maker.apply([found])[0] if maker and rowwise else found
        if op.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
            return [found]
        at = at[..., 0] if at.dtype.itemsize >= 4 else at[..., 0].astype(np.int32)
        exists = lax.broadcast_in_dim((at >= 0) & (at < table.shape[0]), found.shape, range(batch))
        return [lax.select(exists, found, jnp.full_like(found, op.params["fill_value"]))]

    take = replace(op, inputs=[source, indices], outputs=[rows], step=Take)
    return [take, *spliced(finish, [rows, indices], [output], op)]
