"""The common folds, which merge tiles' partial results: reductions, and compensated sums."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from accelbuf.compat import jaxprs
from accelbuf.dtypes import is_float
from accelbuf.planning.ir.graph import Op, Value
from accelbuf.planning.rules.tilings import Fold, Tile

Arrays = Sequence[Any]


def accumulator(dtype: Any) -> Any:
    """The dtype to accumulate in: float32 for narrower floats, as inside XLA, or else `dtype`."""
    return np.dtype(np.float32) if is_float(dtype) and dtype.itemsize < 4 else dtype


def reducing(
    state: Sequence[tuple[Value, Any]],
    partial: Callable[[Tile], Arrays],
    combine: Callable[[Arrays, Arrays], Arrays],
    finish: Callable[[list[Any]], Arrays] = list,
) -> Fold:
    """A fold that merges each tile's `partial` state into the running one with `combine`.

    `state` pairs a value, for the shape, with a dtype for each array of the state. The first tile's
    state replaces the initial one, so no neutral element is needed.
    """

    def merge(tile: Tile, old: list[Any]) -> tuple[Arrays, Arrays]:
        new = partial(tile)
        return unless_first(tile, combine(old, new), new), []

    return Fold(lambda: [jaxprs.zeros(v, dtype) for v, dtype in state], merge, finish)


def summing(op: Op, dtype: Any, partial: Callable[[Tile], Arrays], *, exactly: bool) -> Fold:
    """A fold that sums the tiles' partial results in `dtype`, and rounds once at the end.

    With `exactly` the sum is compensated: the state is twice the size, and the error does not grow
    with the number of tiles.
    """
    (result,) = op.outputs
    count = 1 + (exactly and jnp.issubdtype(dtype, np.inexact))

    def merge(tile: Tile, old: list[Any]) -> tuple[Arrays, Arrays]:
        (new,) = partial(tile)
        return added(old, new) if count > 1 else [jnp.add(old[0], new)], []

    return Fold(
        lambda: [jaxprs.zeros(result, dtype) for _ in range(count)],
        merge,
        lambda state: [sum(state[1:], state[0]).astype(result.dtype)],
    )


def added(total: Arrays, term: Any) -> list[Any]:
    """Adds a term to a compensated total, a pair of sum and rounding error (Knuth's TwoSum)."""
    high, low = total
    rounded = high + term
    taken = rounded - high
    lost = (high - (rounded - taken)) + (term - taken)
    return [rounded, low + jnp.where(jnp.isfinite(lost), lost, 0)]


def zeros_for(op: Op) -> Callable[[], Arrays]:
    """A function that makes a fold's initial state: zeros like the operation's results."""
    return lambda: [jaxprs.zeros(value) for value in op.outputs]


def unless_first(tile: Tile, usual: Arrays, first: Arrays) -> Arrays:
    if isinstance(tile.first, bool):
        return first if tile.first else usual
    return [jnp.where(tile.first, a, b) for a, b in zip(first, usual, strict=True)]
