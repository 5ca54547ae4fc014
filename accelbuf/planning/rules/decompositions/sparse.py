"""Products with `jax.experimental.sparse` arrays, as gathers and scatters of their entries."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from accelbuf.planning.ir.graph import Function, Op, Value
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.decompositions.table import decomposition

# An entry whose position is out of bounds is padding, so reads fill with zero and writes drop.


def _entries(dense: Any, axes: Sequence[int], positions: Sequence[Any]) -> Any:
    """Gathers a row of `dense` for each sparse entry, at the entry's `positions` on `axes`."""
    moved = jnp.moveaxis(dense, axes, range(len(axes)))
    return moved.at[tuple(positions)].get(mode="fill", fill_value=0) if axes else moved[None]


def product(
    data: Any, positions: Sequence[Any], dense: Any, contracted: Any, result: Value
) -> list[Any]:
    own, other = contracted
    rows = _entries(dense, other, [positions[axis] for axis in own]).astype(result.dtype)
    terms = lax.expand_dims(data.astype(result.dtype), range(1, rows.ndim)) * rows
    free = tuple(at for axis, at in enumerate(positions) if axis not in own)
    if not free:
        return [terms.sum(0, result.dtype)]
    return [jnp.zeros(result.shape, result.dtype).at[free].add(terms, mode="drop")]


def _columns(indices: Any) -> list[Any]:
    return [indices[:, axis] for axis in range(indices.shape[1])]


def _is_plain(op: Op) -> bool:
    """Whether the sparse operand has no batch axes and no dense ones."""
    return len(op.inputs[0].shape) == 1 and not any(op.params["dimension_numbers"][1])


@decomposition("bcoo_dot_general", params="dimension_numbers preferred_element_type lhs_spinfo")
def _coordinates(op: Op, costs: Costs) -> Function | None:
    def run(data: Any, indices: Any, dense: Any) -> list[Any]:
        return product(
            data, _columns(indices), dense, op.params["dimension_numbers"][0], *op.outputs
        )

    return run if _is_plain(op) else None


@decomposition("bcsr_dot_general", params="dimension_numbers preferred_element_type lhs_spinfo")
def _compressed_rows(op: Op, costs: Costs) -> Function | None:
    def run(data: Any, columns: Any, starts: Any, dense: Any) -> list[Any]:
        rows = jnp.zeros(len(data), np.int32).at[starts[1:]].add(1, mode="drop").cumsum()
        return product(data, [rows, columns], dense, op.params["dimension_numbers"][0], *op.outputs)

    return run if _is_plain(op) else None


@decomposition("bcoo_dot_general_sampled", params="dimension_numbers")
def _sampled(op: Op, costs: Costs) -> Function | None:
    """Computes only some entries of a dense product, as the gradient of sparse data needs."""
    contracted, batch = op.params["dimension_numbers"]

    def run(left: Any, right: Any, indices: Any) -> list[Any]:
        positions, sides = _columns(indices), []
        for dense, axes in zip((left, right), contracted, strict=True):
            free = [axis for axis in range(dense.ndim) if axis not in axes]
            ordered = lax.transpose(dense, (*free, *axes))
            sides.append(_entries(ordered, range(len(free)), positions[: len(free)]))
            positions = positions[len(free) :]
        return [(sides[0] * sides[1]).sum(range(1, sides[0].ndim), op.outputs[0].dtype)]

    is_plain = len(op.outputs[0].shape) == 1 and len(op.inputs[2].shape) == 2
    return run if is_plain and not any(batch) else None


@decomposition("bcoo_todense", params="spinfo")
def _to_dense(op: Op, costs: Costs) -> Function | None:
    (result,) = op.outputs

    def run(data: Any, indices: Any) -> list[Any]:
        return [jnp.zeros(result.shape, result.dtype).at[*_columns(indices)].add(data, mode="drop")]

    return run if len(op.inputs[1].shape) == 2 and result.dtype.kind != "b" else None
