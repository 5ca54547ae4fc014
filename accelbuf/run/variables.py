"""Flax NNX's variables, which a function may change without returning them, as under `nnx.jit`."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from accelbuf.buffers.buffer import tier_below
from accelbuf.pool import MemoryPool


def variables_in(tree: Any) -> dict[int, Any]:
    """The variables that hold one leaf each, by that leaf's position."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return {}
    found, position = {}, 0
    for item in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, nnx.Variable)):
        count = len(jax.tree.leaves(item))
        if isinstance(item, nnx.Variable) and count == 1:
            found[position] = item
        position += count
    return found


def assign(tree: Any, positions: Sequence[int], values: Sequence[Any]) -> None:
    variables = variables_in(tree)
    for variable, value in zip(map(variables.__getitem__, positions), values, strict=True):
        variable.update_from_state(jax.tree.unflatten(jax.tree.structure(variable), [value]))


class Unpooled(NamedTuple):
    """Variables that the function changes hold plain arrays, and afterwards would hold buffers.

    Putting them in the pool first spares a second plan for the second call.
    """

    positions: Sequence[int]

    def remedy(self, tree: Any, pool: MemoryPool) -> None:
        for variable in map(variables_in(tree).__getitem__, self.positions):
            value = jnp.asarray(*jax.tree.leaves(variable))
            tier = tier_below(value.nbytes, pool.host_budget)
            assign(variable, [0], [pool.put(value, residency=tier)])
