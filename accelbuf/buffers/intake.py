"""Turns what callers give into raw arrays: NumPy, JAX and DLPack arrays, numbers, and indices."""

import contextvars
from typing import Any

import jax
import numpy as np

from accelbuf.buffers import array_likes
from accelbuf.compat import backend
from accelbuf.dtypes import HostArray, Shape, canonical, is_integer, narrow
from accelbuf.errors import BadIndexError, DTypeError, LayoutError, UsageError
from accelbuf.layout.element import Element
from accelbuf.memory.tiers.boxed import dtype_of
from accelbuf.memory.tiers.lent import TINY
from accelbuf.memory.tiers.media import Medium

tracing: contextvars.ContextVar[bool] = contextvars.ContextVar("accelbuf.tracing", default=False)
"""Whether `ab.jit` is tracing a function in this context."""


def is_foreign_array(value: Any) -> bool:
    is_exporter = hasattr(type(value), "__dlpack__")
    return (
        is_exporter or isinstance(value, np.generic | jax.Array) or array_likes.is_array_like(value)
    )


def raw_array(value: Any, what: str) -> tuple[HostArray | jax.Array, Shape, Element]:
    """An array's raw data, not copied if that can be avoided, with its shape and element type."""
    if isinstance(value, jax.core.Tracer):
        raise UsageError(f"{what} is being traced by JAX, so it has no values. Return it instead.")
    if isinstance(value, jax.Array):
        if value.is_deleted():
            raise UsageError(f"{what} is a JAX array that was deleted or donated.")
        element = Element.of(value)
        return element.encode(value), value.shape, element
    if array_likes.is_array_like(value) or _needs_converting(value, what):
        values = array_likes.whole(array_likes.sliced(value, what))
        return values, values.shape, Element(values.dtype)
    values = host_array(value, what)
    try:
        dtype = canonical(values.dtype)
    except DTypeError as error:
        raise DTypeError(f"{what}: {error}") from None
    return narrow(values, dtype, what), values.shape, Element(dtype)


def lendable(value: Any, what: str, most_kept: int) -> HostArray | jax.Array | Medium:
    """The raw data of an array, for reading parts of it. Nothing large is read or converted yet.

    `most_kept` bounds the bytes of an array-like's decoded chunks that wait for the next read.
    """
    if isinstance(value, Medium):
        return value
    if array_likes.is_read_in_parts(value, beyond=TINY):
        is_dense = isinstance(value, np.ndarray) and value.flags.c_contiguous
        if not is_dense or array_likes.own_type(value, what)[1] != value.dtype:
            return array_likes.sliced(value, what, most_kept=most_kept)
    return raw_array(value, what)[0]


def _needs_converting(value: Any, what: str) -> bool:
    is_large = array_likes.is_read_in_parts(value)
    return is_large and array_likes.own_type(value, what)[1] != value.dtype


def host_array(value: Any, what: str = "The array") -> HostArray:
    """Any array or number as a NumPy array, without a copy where possible."""
    check_unmasked(value, what)
    if array_likes.is_array_like(value):
        return array_likes.whole(array_likes.sliced(value, what, dtype=dtype_of(value)))
    if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
        return backend.to_numpy(value)
    if isinstance(value, np.ndarray | jax.Array) or not hasattr(type(value), "__dlpack__"):
        return np.asarray(value)
    if hasattr(value, "resolve_conj"):  # PyTorch cannot export a lazy conjugate or negation
        value = value.detach().cpu().resolve_conj().resolve_neg()
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError):  # NumPy takes no device memory, nor bfloat16 and its kin
        compact = value.contiguous() if hasattr(value, "contiguous") else value
        return np.asarray(jax.dlpack.from_dlpack(compact))


def check_unmasked(value: Any, what: str) -> None:
    if isinstance(value, np.ma.MaskedArray):
        raise DTypeError(
            f"{what} is a NumPy masked array, whose mask would be lost. Give array.filled(value), "
            "or the data and the mask as two arrays."
        )


def assigned(value: Any, element: Element, what: str) -> HostArray | jax.Array:
    """`value` as raw data of `element`, cast as in a NumPy assignment, but never overflowing."""
    if isinstance(value, jax.Array):
        raw, _, given = raw_array(value, what)
        if given.dtype == element.dtype:
            return raw
        if given.is_key:
            raise DTypeError(f"{what} is a PRNG key, which does not convert to {element}.")
    if element.is_key:
        raise DTypeError(f"{what} must be a PRNG key of type {element}.")
    try:
        values = host_array(value, what)
    except ValueError as error:
        raise DTypeError(f"{what} is not an array: {error}") from None
    canonical(values.dtype)
    return narrow(values, element.dtype, what)


def fitted(given: Shape, target: Shape) -> Shape:
    """Shape `given`, less leading unit axes that `target` lacks. Raises unless it broadcasts."""
    shape = given
    while len(shape) > len(target) and shape[0] == 1:
        shape = shape[1:]
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size not in (1, wanted) for size, wanted in pairs):
        raise LayoutError(f"Values of shape {given} do not broadcast to shape {target}.")
    return shape


def row_numbers(index: Any, shape: Shape) -> HostArray:
    """An index array as non-negative row numbers. Raises if any is out of bounds."""
    check_unmasked(index, "The index")
    rows = host_array(index) if array_likes.is_array_like(index) else np.asarray(index)
    if not shape or (rows.size and not is_integer(rows.dtype)):
        raise BadIndexError(
            f"Rows of shape {shape} cannot be chosen by an array of {rows.dtype}. Give integers "
            "(np.flatnonzero turns a mask into them), or index inside ab.jit."
        )
    for row in (int(rows.min()), int(rows.max())) if rows.size else ():
        if not -shape[0] <= row < shape[0]:
            raise BadIndexError(f"Index {row} is out of bounds for axis 0 with size {shape[0]}.")
    return np.asarray(rows.astype(np.int64) % max(shape[0], 1))
