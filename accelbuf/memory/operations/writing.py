"""Writes into a view of a storage, in the tier that holds it."""

import time

import jax
import numpy as np

from accelbuf.compat import backend
from accelbuf.dtypes import HostArray
from accelbuf.errors import OutOfBudgetError, StateError, StorageError
from accelbuf.layout.lowering import lower
from accelbuf.layout.strided import Layout
from accelbuf.memory.books.storage import Storage
from accelbuf.memory.device import kernels, moves
from accelbuf.memory.device.launch import launch
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.operations import placing, reading
from accelbuf.memory.tiers.media import InMemory, Medium, chunks
from accelbuf.memory.tiers.page_locked import allowance
from accelbuf.memory.tiers.segments import Segments

Values = HostArray | jax.Array | Storage
"""Raw elements of the target's type, that broadcast to the part written."""


def write(storage: Storage, layout: Layout, values: Values, rows: HostArray | None = None) -> None:
    """Writes the raw `layout`, or its `rows`, which are in bounds. Of equal rows the last wins."""
    memory = storage.memory
    with deferred:
        if reading.can_compute_on(storage):
            try:
                return write_on_device(storage, layout, values, rows)
            except OutOfBudgetError:
                if storage.pins:
                    raise
        reading.check_complete(storage)
        if isinstance(values, Storage):
            values = reading.to_host(values, values.type.raw_layout)
        shape = layout.shape if rows is None else (rows.size, *layout.shape[1:])
        spread = np.broadcast_to(
            backend.to_numpy(values) if isinstance(values, jax.Array) else values, shape
        )
        placing.await_values(storage)
        with memory.holding(storage, exclusive=True, changing=True):
            if storage.pins:
                raise StateError(f"Buffer {storage} is pinned. Write after its scope ends.")
            moves.evict(storage)
            write_below(storage, layout, spread, rows)


def write_on_device(
    storage: Storage, layout: Layout, values: Values, rows: HostArray | None = None
) -> None:
    type, memory = storage.type, storage.memory
    view, starts = lower(layout, type.raw_shape)
    inputs, plain = [storage], [starts]
    if isinstance(values, Storage):
        inputs.append(values)
        given = values.type.kind
    else:
        given = kernels.beside(type, values.shape, values.dtype)
        # The call reads its arguments later, when the caller may have changed them.
        own = np.array(values) if isinstance(values, np.ndarray) else values
        plain.insert(0, own)  # type: ignore[arg-type]
    if rows is not None:
        at = np.full(rows.size, layout.shape[0], np.uint32)  # out of bounds, so dropped
        last = rows.size - 1 - np.unique(rows[::-1], return_index=True)[1]
        at[last] = rows[last]
        plain.append(at)
    count = None if rows is None else rows.size
    kernel = kernels.write(type, view, given, count, stored=len(inputs) > 1)
    launch(memory, kernel, inputs, plain, into=[storage])
    if isinstance(values, np.ndarray):
        with memory.lock:
            memory.ledger.count_upload(type.devices, values.nbytes)


def write_below(
    storage: Storage, layout: Layout, values: HostArray, rows: HostArray | None = None
) -> None:
    """Writes a storage that is held exclusively, and is not resident."""
    storage.check()
    if storage.lower is not None and not storage.lower.writable:
        moves.copy_down(storage)
    medium = storage.lower
    assert medium is not None
    if medium is storage.disk:
        _write_or_restore(storage, medium, layout, values, rows)
    else:
        _write(medium, layout, values, rows)
    with storage.memory:
        storage.version += 1
        storage.memory.drop_lower(storage, host=False, disk=medium is storage.host)


def paste(
    target: Storage, layout: Layout, source: Storage, part: Layout, fetched: jax.Array | None
) -> None:
    """Copies the raw `part` of one storage into another, which is new and off the device.

    `fetched` is a finished download of the source. If it can, the target keeps that as it is.
    """
    memory, type = target.memory, source.type
    placing.await_values(source)
    start = time.perf_counter()
    with memory.holding(source), memory.holding(target, exclusive=True):
        lower = target.lower
        assert lower is not None
        if direct := source.array is not None and part == type.raw_layout:
            may_keep = fetched is not None and allowance.may_keep()
            if not (may_keep and isinstance(lower, Segments) and lower.keep(layout, fetched)):  # type: ignore[arg-type]
                for box, shard in moves.shards_of(source, fetched):
                    lower.write(layout.indexed(box), shard)
            with memory:
                memory.note_download(source, start, type.nbytes)
    if not direct:
        with reading.lower_copy(source) as medium, memory.holding(target, exclusive=True):
            assert target.lower is not None
            for box in chunks(part.shape, type.raw_dtype.itemsize):
                values = np.empty(part.indexed(box).shape, type.raw_dtype)
                medium.read(part.indexed(box), values)
                target.lower.write(layout.indexed(box), values)


def _write_or_restore(
    storage: Storage, medium: Medium, layout: Layout, values: HostArray, rows: HostArray | None
) -> None:
    """A file can fail half way through a write, so the old values are kept until it is over."""
    old = np.empty(values.shape, values.dtype)
    if rows is None:
        medium.read(layout, old)
    else:
        medium.read_rows(layout, rows, old)
    try:
        _write(medium, layout, values, rows)
    except BaseException:
        try:
            _write(medium, layout, old, rows)
        except StorageError:
            # The disk takes no more writes, so memory has to hold the values, whatever its budget.
            whole = InMemory(np.empty(storage.type.raw_layout.size, values.dtype))
            medium.read(Layout.dense(whole.flat.shape), whole.flat)
            _write(whole, layout, old, rows)
            with storage.memory:
                storage.memory.drop_lower(storage)
                storage.memory.add_lower(storage, whole, host=False)
        raise


def _write(medium: Medium, layout: Layout, values: HostArray, rows: HostArray | None) -> None:
    if rows is None:
        medium.write(layout, values)
    else:
        medium.write_rows(layout, rows, values)
