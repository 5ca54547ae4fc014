"""The small programs behind buffer methods. Offsets are arguments, so each compiles only once."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accelbuf.dtypes import Shape
from accelbuf.layout.element import Element
from accelbuf.layout.lowering import Lowering, as_bits, from_bits
from accelbuf.memory.device.compiling import Executable, compile_function
from accelbuf.tensor_type import TensorType, spread, tensor_type

_cached = functools.lru_cache(maxsize=128)


def beside(type: TensorType, shape: Shape, dtype: Any) -> TensorType:
    """The type of an unmanaged argument, such as indices, replicated on the devices of `type`."""
    return tensor_type(shape, Element(np.dtype(dtype)), spread(type.sharding))


def starts_type(type: TensorType, view: Lowering) -> TensorType:
    return beside(type, (len(view.groups),), np.uint32)


@_cached
def identity(type: TensorType) -> Executable:
    """An identity that donates its input, which XLA copies only if something else refers to it."""
    return compile_function("a hand-over", lambda x: [x], [type], [type], donatable=[0])


@_cached
def fill(type: TensorType, value: TensorType, *, pooled: bool = True) -> Executable:
    def broadcast(x: jax.Array) -> list[jax.Array]:
        return [from_bits(jnp.broadcast_to(as_bits(x), type.raw_shape), x.dtype)]

    return compile_function(f"filling {type}", broadcast, [], [type], plain=[value], pooled=pooled)


def zeros(kind: TensorType) -> jax.Array:
    """Dispatches a new array of zeros that can be donated, and does not wait for it."""
    kernel = fill(kind, beside(kind, (), kind.raw_dtype), pooled=False)
    array: jax.Array = kernel(np.zeros((), kind.raw_dtype))[0]
    return array


@_cached
def decode(packed: TensorType, decoded: TensorType) -> Executable:
    name = f"decoding {packed}"
    return compile_function(name, lambda x: [packed.element.decode(x)], [packed], [decoded])


@_cached
def copy_view(
    type: TensorType, view: Lowering, result: TensorType, *, pooled: bool = True
) -> Executable:
    def copy(x: jax.Array, starts: jax.Array) -> list[jax.Array]:
        return [from_bits(view.read(as_bits(x), starts).reshape(result.raw_shape), x.dtype)]

    plain = [starts_type(type, view)]
    return compile_function(f"copying {result}", copy, [type], [result], plain=plain, pooled=pooled)


@_cached
def copy_rows(
    type: TensorType, view: Lowering, rows: Shape, result: TensorType, *, pooled: bool = True
) -> Executable:
    def copy(x: jax.Array, starts: jax.Array, at: jax.Array) -> list[jax.Array]:
        taken = view.read(as_bits(x), starts).at[at].get(mode="promise_in_bounds")
        return [from_bits(taken, x.dtype)]

    plain = [starts_type(type, view), beside(type, rows, np.uint32)]
    return compile_function(
        f"reading rows of {type}", copy, [type], [result], plain=plain, pooled=pooled
    )


@_cached
def through_slab(slab: TensorType, new: TensorType, rows: Shape, result: TensorType) -> Executable:
    """A program that stores any `new` rows in a slab (a cache of table rows), then gathers from it.

    It maps (slab, [new rows, their indices], indices to gather) to ([updated slab], gathered rows).
    """
    count = new.shape[0]

    def take(x: jax.Array, *rest: jax.Array) -> list[jax.Array]:
        bits = as_bits(x)
        if count:
            bits = bits.at[rest[1]].set(as_bits(rest[0]), mode="promise_in_bounds")
        found = bits.at[rest[-1]].get(mode="promise_in_bounds")
        return [from_bits(each, x.dtype) for each in ([bits, found] if count else [found])]

    given, wanted = [slab, new][: 1 + bool(count)], beside(slab, rows, np.int32)
    return compile_function(
        f"looking up {result}",
        take,
        given,
        [slab, result] if count else [result],
        plain=[beside(slab, (count,), np.int32), wanted] if count else [wanted],
        donatable=[0] if count else [],
        pooled=False,
    )


@_cached
def write(
    type: TensorType, view: Lowering, values: TensorType, rows: int | None, *, stored: bool
) -> Executable:
    """A program that writes a view in place: (array, values, starts, [row indices]) -> array.

    The values are a storage if `stored`, and otherwise an unmanaged argument.
    """

    def update(x: jax.Array, new: jax.Array, starts: jax.Array, *at: jax.Array) -> list[jax.Array]:
        bits, new = as_bits(x), as_bits(new)
        if at:
            new = view.read(bits, starts).at[at].set(new, mode="drop")
        return [from_bits(view.write(bits, starts, new), x.dtype)]

    arguments = [type, values, starts_type(type, view)]
    arguments += [] if rows is None else [beside(type, (rows,), np.uint32)]
    count = 2 if stored else 1
    return compile_function(
        f"a write to {type}",
        update,
        arguments[:count],
        [type],
        plain=arguments[count:],
        donatable=[0],
    )
