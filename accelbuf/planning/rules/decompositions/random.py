"""Decomposes threefry draws elementwise: element `i` depends only on the key and on `i`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from accelbuf.compat import jaxprs
from accelbuf.dtypes import Shape
from accelbuf.planning.ir.graph import Function, Op
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.decompositions.table import decomposition
from accelbuf.planning.rules.splits.batches import is_default_key

_WORD = 2**32
DRAWS = ("random_bits", "random_split")


def counters(indices: list[Any], shape: Shape) -> tuple[Any, Any]:
    """The high and low words of each element's row-major position, from its uint32 indices."""
    high = low = np.uint32(0)
    for axis, index in enumerate(indices):
        upper, lower = divmod(math.prod(shape[axis + 1 :]), _WORD)
        term = index * np.uint32(lower)
        low = low + term
        if math.prod(shape) > _WORD:
            carry = (low < term).astype(np.uint32)
            high = high + index * np.uint32(upper) + _high_word(index, lower) + carry
    return high, low


def _high_word(x: Any, factor: int) -> Any:
    """The high 32 bits of `x * factor`, from 16-bit halves so that no product overflows."""
    (x1, x0), (f1, f0) = (x >> 16, x & 0xFFFF), map(np.uint32, divmod(factor, 2**16))
    first = x1 * f0 + (x0 * f0 >> 16)
    second = x0 * f1 + (first & 0xFFFF)
    return x1 * f1 + (first >> 16) + (second >> 16)


def _words(keys: Any, shape: Shape, whole: Shape) -> list[Any]:
    data, axes = jax.random.key_data(keys), range(keys.ndim, len(whole))
    indices = [lax.broadcasted_iota(np.uint32, whole, axis) for axis in axes]
    operands = (data[..., 0], data[..., 1], *map(jnp.asarray, counters(indices, shape)))
    spread = (lax.broadcast_in_dim(x, whole, range(x.ndim)) for x in operands)
    return list(threefry2x32_p.bind(*spread))


@decomposition(*DRAWS, params="bit_width shape num_streams out_sharding")
def _draw(op: Op, costs: Costs) -> Function | None:
    (keys,), (result,), shape = op.inputs, op.outputs, tuple(op.params["shape"])
    if not (is_default_key(keys.dtype) and jaxprs.is_partitionable(op.context)):
        return None
    if op.params.get("num_streams", 1) != 1 or max(shape, default=0) >= _WORD:
        return None

    def draw(keys: Any) -> list[Any]:
        first, second = _words(keys, shape, result.shape)
        if op.name == "random_split":
            return [jax.random.wrap_key_data(jnp.stack([first, second], -1), impl="threefry2x32")]
        if result.dtype.itemsize == 8:
            return [first.astype(result.dtype) << 32 | second.astype(result.dtype)]
        return [(first ^ second).astype(result.dtype)]

    return draw
