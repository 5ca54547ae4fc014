"""One common form for scatters and `dynamic_update_slice`: equal windows, and their starts."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from accelbuf.dtypes import Shape, is_float, is_integer
from accelbuf.planning.ir.graph import Op
from accelbuf.planning.ir.primitives import NAN_IF
from accelbuf.planning.rules.splits import RULES
from accelbuf.planning.rules.splits.indexing import MODES, SCATTERS, Mode, as_int32

_COMBINING = {"scatter": "set", "scatter-sub": "add"}


class Update(NamedTuple):
    """An update of windows. `parts` maps the operands after the target to starts and windows.

    The starts have a row for each window, and a column for each of `axes`. They are in bounds, or
    else negative, for a window that is dropped.
    """

    axes: tuple[int, ...]
    window: Shape
    count: int  # type: ignore[assignment]
    combine: str  # "set", "add", "mul", "min", "max" or `NAN_IF`
    parts: Callable[..., list[Any]]


def nan_if(table: Any, flag: Any) -> list[Any]:
    """Turns every finite element into NaN if the scalar `flag` is set, which it seldom is.

    As an `Update` it is one window, which is dropped unless the flag is set.
    """
    return [jnp.where(jnp.where(flag, jnp.isfinite(table), False), np.nan, table)]


def update_of(op: Op) -> Update | None:
    if op.name not in ("dynamic_update_slice", NAN_IF) and op.name not in SCATTERS:
        return None
    table = op.inputs[0].type
    is_plain = table.kind is table and not table.is_sharded and max(table.shape, default=0) < 2**31
    if not (is_plain and table.shape and all(value.type.size for value in op.inputs)):
        return None
    if op.name == "dynamic_update_slice":
        return _window(op)
    if op.name == NAN_IF:
        return _rare(op)
    is_known = RULES[op.name].params.issuperset(op.params) and op.params["mode"] in MODES
    is_real = table.raw_dtype.itemsize > 1 and (
        is_float(table.raw_dtype) or is_integer(table.raw_dtype)
    )
    is_setting = op.name == "scatter" and op.params["update_jaxpr"] is None
    return _scatter(op) if is_known and (is_setting or (is_real and op.name != "scatter")) else None


def applied(axes: tuple[int, ...], combine: str, table: Any, starts: Any, windows: Any) -> Any:
    """Applies an `Update`'s windows to `table` as one XLA scatter."""
    if combine == NAN_IF:  # XLA runs a loop in place, where a `cond` would copy the table
        start = [table, starts[0, 0] >= 0]
        return lax.while_loop(lambda s: s[1], lambda s: [*nan_if(*s), False], start)[0]
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, windows.ndim)), (), axes)
    scatter = lax.scatter if combine == "set" else getattr(lax, f"scatter_{combine}")
    return scatter(table, starts, windows, numbers, mode=Mode.FILL_OR_DROP)


def _window(op: Op) -> Update:
    full, window = op.inputs[0].shape, op.inputs[1].shape

    def parts(values: Any, *starts: Any) -> list[Any]:
        found = jnp.stack([as_int32(jnp.asarray(start)) for start in starts])
        return [found.clip(0, np.subtract(full, window, dtype=np.int32))[None], values[None]]

    return Update(tuple(range(len(full))), window, 1, "set", parts)


def _rare(op: Op) -> Update:
    window = (1,) * len(op.inputs[0].shape)

    def parts(flag: Any) -> list[Any]:
        start = jnp.where(flag, np.int32(0), np.int32(-1)).reshape(1, 1)
        return [start, jnp.full((1, *window), np.nan, op.inputs[0].dtype)]

    return Update((0,), window, 1, NAN_IF, parts)


def _scatter(op: Op) -> Update | None:
    numbers, (full, indices, given) = op.params["dimension_numbers"], (v.shape for v in op.inputs)
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    sizes = iter(given[axis] for axis in numbers.update_window_dims)
    window = tuple(1 if axis in gone else next(sizes) for axis in range(len(full)))
    indexed, count = tuple(numbers.scatter_dims_to_operand_dims), math.prod(indices[:-1])
    axes = tuple(map(int, (*indexed, *numbers.operand_batching_dims)))
    last = np.array([full[axis] - window[axis] for axis in axes], np.int32)

    def parts(indices: Any, values: Any) -> list[Any]:
        shape = (*indices.shape[:-1], 1)
        own = [
            lax.broadcasted_iota(np.int32, shape, a) for a in numbers.scatter_indices_batching_dims
        ]
        starts = jnp.concatenate([as_int32(jnp.asarray(indices)), *own], -1).reshape(count, -1)
        if op.params["mode"] == Mode.CLIP:
            starts = starts.clip(0, last)
        inside = ((starts >= 0) & (starts <= last)).all(1, keepdims=True)
        batch = [axis for axis in range(len(given)) if axis not in numbers.update_window_dims]
        values = lax.transpose(values, (*batch, *numbers.update_window_dims))
        values = -values if op.name == "scatter-sub" else values
        return [jnp.where(inside, starts, -1), values.reshape(count, *window)]

    combine = _COMBINING.get(op.name, op.name.removeprefix("scatter-"))
    return Update(axes, window, count, combine, parts) if axes else None
