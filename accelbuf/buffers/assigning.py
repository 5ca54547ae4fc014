"""Turns the value in `buffer[index] = value` into raw data that can be written."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from accelbuf.buffers import array_likes, intake
from accelbuf.buffers.handle import Handle
from accelbuf.dtypes import HostArray, Shape
from accelbuf.layout.element import Element
from accelbuf.layout.strided import Layout
from accelbuf.memory.allocator.state import memory_of
from accelbuf.memory.allocator.storage import Residency, Storage
from accelbuf.memory.operations import placing, reading, writing
from accelbuf.memory.tiers.media import CHUNK, Source
from accelbuf.tensor_type import TensorType, spread, tensor_type

_WHAT = "The value written"


@contextlib.contextmanager
def prepared(
    storage: Storage, value: Any, target: Shape, rows: HostArray | None
) -> Iterator[writing.Values]:
    """Yields `value` as raw data that broadcasts to `target`, the shape of the indexed part.

    If the index is an array of `rows`, its axes are flattened into one. A buffer is always copied
    first, so that it may overlap the target, as in NumPy.
    """
    copy = _on_device(storage, value, target) if rows is None else None
    copy = copy or _below(storage, value, target, rows)
    if copy is None:
        yield _as_array(storage.type, value, target, rows)
        return
    try:
        yield copy
    finally:
        placing.release(copy)


def _on_device(storage: Storage, value: Any, target: Shape) -> Storage | None:
    """A device copy of `value`, if it is a buffer that can be written without a host transfer."""
    if not (isinstance(value, Handle) and reading.can_compute_on(storage)):
        return None
    mine, theirs = storage.type, value._storage.type
    if not (
        value._storage.owner is storage.owner
        and theirs.devices == mine.devices
        and (value.dtype, value.opaque_fact) == (mine.element.dtype, None)
        and mine.device_bytes + value._type.device_bytes <= memory_of(storage).budget
    ):
        return None
    dense = value._view.reshaped(intake.fitted(value.shape, target))
    assert dense is not None
    layout = mine.element.raw_layout(dense)
    return reading.copy_view(value._use(), layout, theirs.viewed(dense), Residency.DEVICE)


def _below(storage: Storage, value: Any, target: Shape, rows: HostArray | None) -> Storage | None:
    """Converts a large value in parts, to a copy on the host or disk. None if it needs no copy.

    Converting it all first finds a value that does not fit the dtype before anything is written.
    """
    type, given = storage.type, value
    if isinstance(value, Handle):
        if value._storage.type.element.is_key or value.size * value.dtype.itemsize <= CHUNK:
            return None
        given = array_likes.Decoded(value._use(), value._view)
    is_ready = isinstance(given, np.ndarray) and given.dtype == type.raw_dtype
    if is_ready or type.element.is_key or not array_likes.is_read_in_parts(given):
        return None
    values = array_likes.sliced(given, _WHAT, dtype=type.raw_dtype)
    layout = Layout.dense(intake.fitted(values.shape, target))
    if rows is not None:
        joined = layout.broadcast(target).reshaped((rows.size, *target[rows.ndim :]))
        if joined is None:  # the value is broadcast over only some axes of the row index
            return None
        layout = joined
    own = tensor_type(layout.shape, Element(type.raw_dtype), spread(type.sharding))
    return placing.create(memory_of(storage), own, Source.reading(values, layout), None)


def _as_array(
    type: TensorType, value: Any, target: Shape, rows: HostArray | None
) -> HostArray | jax.Array:
    if isinstance(value, Handle):
        buffer: Any = value
        value = buffer.device_buffer() if buffer._storage.type.element.is_key else buffer.to_host()
    values = intake.assigned(value, type.element, _WHAT)
    given = values.shape[: values.ndim - len(type.raw_shape) + len(type.shape)]
    shape = type.element.raw_shape(intake.fitted(given, target))
    as_it_is = rows is None and shape == values.shape and not type.is_sharded
    if as_it_is and isinstance(values, jax.Array) and values.devices() == set(type.devices):
        return values
    values = intake.host_array(values).reshape(shape)
    if rows is None:
        return values
    full = np.broadcast_to(values, type.element.raw_shape(target))
    return full.reshape(rows.size, *full.shape[rows.ndim :])
