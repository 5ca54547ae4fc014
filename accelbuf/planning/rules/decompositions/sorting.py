"""A stable sort of any length, in two passes over the data."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from accelbuf.dtypes import is_float, is_integer
from accelbuf.planning.ir.graph import Function, Op
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.decompositions.table import decomposition


def merge_sort(operands: Sequence[Any], keys: int, run: int, block: int) -> list[Any]:
    """Sorts vectors by their first `keys`, sorting no more than 2 * `run` elements at once.

    The first pass sorts runs. The blocks of all runs are then put in the order of their first
    elements. Whatever part of that sequence has been read, only the latest block of each run can
    hold an element that belongs after something unread. So the second pass holds back one block's
    worth for each run, and all else that it has read is in its final place.
    """
    length = len(operands[0])
    runs = -(-length // (run - block))  # the padding at the end pushes out what is held back
    held, each = runs * block, run // block
    padded = [
        lax.pad(x, _extreme(x.dtype, last=True), [(0, runs * run - length, 0)]) for x in operands
    ]
    sorted_runs = lax.sort([x.reshape(runs, run) for x in padded], 1, True, keys)
    heads = [x[:, ::block].reshape(-1) for x in sorted_runs[:keys]]
    order = lax.sort([*heads, jnp.arange(runs * each, dtype=np.int32)], 0, True, keys)[-1]
    blocks = [x.reshape(-1, block).at[order].get(mode="promise_in_bounds") for x in sorted_runs]

    def merge(waiting: list[Any], read: list[Any]) -> tuple[list[Any], list[Any]]:
        # Ties are broken by block number, as an extra last key, which keeps the sort stable.
        *columns, numbers = read
        numbers = jnp.broadcast_to(numbers[:, None], (each, block)).reshape(-1)
        new = [*columns[:keys], numbers, *columns[keys:]]
        both = [jnp.concatenate(pair) for pair in zip(waiting, new, strict=True)]
        merged = lax.sort(both, 0, True, keys + 1)
        return [x[run:] for x in merged], [x[:run] for at, x in enumerate(merged) if at != keys]

    start = [jnp.full(held, _extreme(x.dtype, last=False)) for x in operands]
    start.insert(keys, jnp.full(held, -1, np.int32))
    sequence = [x.reshape(runs, run) for x in blocks] + [order.reshape(runs, each)]
    _, merged = lax.scan(merge, start, sequence)
    return [x.reshape(-1)[held : held + length] for x in merged]


def _extreme(dtype: Any, *, last: bool) -> Any:
    """A value of `dtype` that sorts after all others if `last`, and otherwise before them."""
    if dtype.kind == "b":
        return np.array(last)
    if is_integer(dtype):
        return np.array(ml_dtypes.iinfo(dtype).max if last else ml_dtypes.iinfo(dtype).min, dtype)
    value = np.nan if last else -np.inf
    return np.array(complex(value, value) if dtype.kind == "c" else value, dtype)


def _is_one_vector(op: Op, axis: int) -> bool:
    shape = op.inputs[0].shape
    is_plain = all(isinstance(value.dtype, np.dtype) for value in op.inputs)
    is_plain = is_plain and not any(is_float(v.dtype) and v.dtype.itemsize < 2 for v in op.inputs)
    return is_plain and math.prod(shape) == shape[axis]


@decomposition("sort", params="dimension is_stable num_keys")
def _sort(op: Op, costs: Costs) -> Function | None:
    shape, length = op.inputs[0].shape, op.inputs[0].type.size
    width = 4 + sum(value.dtype.itemsize for value in op.inputs)
    fitting = min(costs.large // 2 // width, length // 4)
    # For a very long vector the runs must be longer than fits, and are decomposed in turn.
    run = 2 ** max(int(math.log2(max(fitting, 1))), math.ceil(math.log2(length * 16) / 2))
    block = 2 ** int(math.log2(max(run * run // length // 4, 1)))
    block = min(block, run // 8)
    if not _is_one_vector(op, op.params["dimension"]) or 2 * run > length or length >= 2**31:
        return None

    def sort(*operands: Any) -> list[Any]:
        vectors = [x.reshape(-1) for x in operands]
        return [x.reshape(shape) for x in merge_sort(vectors, op.params["num_keys"], run, block)]

    return sort


def descending(x: Any) -> Any:
    """Integers that sort as `top_k` ranks: by a total order, in which NaN and zero have signs."""
    if not is_float(x.dtype):
        return ~x
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    return ~jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


@decomposition("top_k", params="k axis is_stable")
def _top_k(op: Op, costs: Costs) -> Function | None:
    """`top_k` as a full sort and a slice, for a `k` too large to carry from tile to tile."""
    axis, k = op.params.get("axis", len(op.inputs[0].shape) - 1), op.params["k"]

    def top_k(x: Any) -> list[Any]:
        positions = lax.broadcasted_iota(np.int32, x.shape, axis)
        ranked = lax.sort([descending(x), x, positions], axis, True, 1)[1:]
        return [lax.slice_in_dim(each, 0, k, axis=axis) for each in ranked]

    return top_k if _is_one_vector(op, axis) else None
