"""Decomposes rearrangements that act on the axis to be tiled into simpler operations."""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from accelbuf.planning.ir.graph import Function, Op
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.decompositions.table import decomposition
from accelbuf.planning.rules.splits import RULES
from accelbuf.planning.rules.splits.indexing import as_int32
from accelbuf.planning.rules.tilings import changed, positions


@decomposition("split", params="sizes axis")
def _split(op: Op, costs: Costs) -> Function:
    ends = list(itertools.pairwise(itertools.accumulate(map(int, op.params["sizes"]), initial=0)))
    return lambda x: [lax.slice_in_dim(x, *pair, axis=op.params["axis"]) for pair in ends]


@decomposition("unstack", params="axis")
def _unstack(op: Op, costs: Costs) -> Function:
    count = len(op.outputs)
    return lambda x: [lax.index_in_dim(x, at, op.params["axis"], False) for at in range(count)]


@decomposition("tile", params="reps")
def _tile(op: Op, costs: Costs) -> Function | None:
    reps, shape = op.params["reps"], op.inputs[0].shape

    def tile(x: Any) -> list[Any]:
        spread = [size for pair in zip(reps, shape, strict=True) for size in pair]
        repeated = lax.broadcast_in_dim(x, spread, range(1, len(spread), 2))
        return [repeated.reshape(op.outputs[0].shape)]

    return tile if len(reps) == len(shape) else None


def spaced(x: Any, fill: Any, axis: int, between: int) -> Any:
    """Inserts `between` copies of `fill` between neighbouring elements of `x` along `axis`."""
    wide = lax.expand_dims(x, [axis + 1])
    wide = lax.pad(wide, fill, changed(((0, 0, 0),) * wide.ndim, axis + 1, (0, between, 0)))
    length = x.shape[axis] * (between + 1)
    return lax.slice_in_dim(
        wide.reshape(changed(x.shape, axis, length)), 0, length - between, axis=axis
    )


@decomposition("pad", params="padding_config")
def _interior_pad(op: Op, costs: Costs) -> Function | None:
    config = op.params["padding_config"]

    def pad(x: Any, fill: Any) -> list[Any]:
        for axis, (_, _, between) in enumerate(config):
            x = spaced(x, fill, axis, int(between)) if between else x
        return [lax.pad(x, fill, [(before, after, 0) for before, after, _ in config])]

    return pad if any(between for *_, between in config) and op.inputs[0].type.size else None


@decomposition("conv_general_dilated", params=" ".join(RULES["conv_general_dilated"].params))
def _transposed_convolution(op: Op, costs: Costs) -> Function | None:
    dilations, axes = op.params["lhs_dilation"], op.params["dimension_numbers"].lhs_spec[2:]

    def convolve(x: Any, kernel: Any) -> list[Any]:
        for axis, dilation in zip(axes, dilations, strict=True):
            x = spaced(x, np.zeros((), x.dtype), axis, int(dilation) - 1) if dilation > 1 else x
        return op.apply([x, kernel], {**op.params, "lhs_dilation": (1,) * len(axes)})

    return convolve if max(dilations, default=1) > 1 and op.inputs[0].type.size else None


@decomposition("dynamic_update_slice")
def _large_update(op: Op, costs: Costs) -> Function | None:
    """Pads and shifts a large update to line up with its target, so that both tile alike."""

    def update(target: Any, new: Any, *starts: Any) -> list[Any]:
        gaps = [full - size for full, size in zip(target.shape, new.shape, strict=True)]
        at = [
            jnp.clip(as_int32(jnp.asarray(s)), 0, gap) for s, gap in zip(starts, gaps, strict=True)
        ]
        padded = lax.pad(new, np.zeros((), new.dtype), [(gap, gap, 0) for gap in gaps])
        lined = lax.dynamic_slice(
            padded, [g - s for g, s in zip(gaps, at, strict=True)], target.shape
        )
        inside: Any = True
        for axis, start in enumerate(at):
            offset = positions(-start, target.shape[axis], axis, target.ndim)
            inside = inside & (offset >= 0) & (offset < new.shape[axis])
        return [jnp.where(inside, lined, target)]

    target = op.inputs[0]
    return (
        update
        if isinstance(target.dtype, np.dtype) and max(target.shape, default=0) < 2**30
        else None
    )


@decomposition("unmerged", params="merged along")
def _merged_again(op: Op, costs: Costs) -> Function:
    """Unwraps an `unmerged` operation, so that the one inside can use its own decomposition."""
    return lambda *arrays: op.apply(arrays)
