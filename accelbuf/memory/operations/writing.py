"""Writes into a view of a storage, in the tier that holds it."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from accelbuf.compat import backend
from accelbuf.dtypes import HostArray, Shape
from accelbuf.errors import OutOfBudgetError, StateError
from accelbuf.layout.lowering import lower
from accelbuf.layout.strided import Layout
from accelbuf.memory.allocator import holds
from accelbuf.memory.allocator.state import memory_of
from accelbuf.memory.allocator.storage import Storage
from accelbuf.memory.device import kernels, moves
from accelbuf.memory.device.launch import launch
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.operations import placing, reading
from accelbuf.memory.tiers.journal import Journal
from accelbuf.memory.tiers.media import chunks, inside, selected_shape
from accelbuf.tensor_type import Box

Values = HostArray | jax.Array | Storage
"""Raw elements of the target's type, that broadcast to the part written."""

Read = Callable[[Box], HostArray]


def write(storage: Storage, layout: Layout, values: Values, rows: HostArray | None = None) -> None:
    """Writes the raw view `layout`, or its in-bounds `rows`. For a repeated row, the last wins."""
    memory = memory_of(storage)
    with deferred:
        if reading.can_compute_on(storage):
            try:
                return write_on_device(storage, layout, values, rows)
            except OutOfBudgetError:
                if storage.pins:
                    raise
        reading.check_complete(storage)
        placing.await_values(storage)
        with (
            _parts(values, selected_shape(layout, rows)) as (read, may_fail),
            holds.holding(memory, storage, exclusive=True),
        ):
            if storage.pins:
                raise StateError(f"Buffer {storage} is pinned. Write after its scope ends.")
            moves.evict(storage)
            with _all_or_none(storage, may_fail) as journal:
                _write_below(storage, layout, rows, read, journal)


def write_on_device(
    storage: Storage, layout: Layout, values: Values, rows: HostArray | None = None
) -> None:
    type, memory = storage.type, memory_of(storage)
    view, starts = lower(layout, type.raw_shape)
    inputs, plain = [storage], [starts]
    if isinstance(values, Storage):
        inputs.append(values)
        given = values.type.kind
    else:
        given = kernels.beside(type, values.shape, values.dtype)
        # Copy NumPy values: the asynchronous call may read them after the caller changes them.
        own = np.array(values) if isinstance(values, np.ndarray) else values
        plain.insert(0, own)  # type: ignore[arg-type]
    if rows is not None:
        at = np.full(rows.size, layout.shape[0], np.uint32)  # all but a row's last write is dropped
        last = rows.size - 1 - np.unique(rows[::-1], return_index=True)[1]
        at[last] = rows[last]
        plain.append(at)
    count = None if rows is None else rows.size
    kernel = kernels.write(type, view, given, count, stored=len(inputs) > 1)
    launch(memory, kernel, inputs, plain, into=[storage])
    if isinstance(values, np.ndarray):
        with memory.lock:
            memory.ledger.count_upload(type.devices, values.nbytes)


@contextlib.contextmanager
def _parts(values: Values, shape: Shape) -> Iterator[tuple[Read, bool]]:
    """Yields a reader of boxes of `values`, broadcast to `shape`, and whether a read can fail."""
    if isinstance(values, Storage):
        with reading.lower_copy(values) as medium:
            layout, dtype = values.type.raw_layout.broadcast(shape), values.type.raw_dtype
            yield lambda box: medium.get(layout.indexed(box), dtype), medium.on_disk
    else:
        on_host = backend.to_numpy(values) if isinstance(values, jax.Array) else values
        yield functools.partial(inside, np.broadcast_to(on_host, shape)), False


def _write_below(
    storage: Storage,
    layout: Layout,
    rows: HostArray | None,
    read: Read,
    journal: Journal | None,
) -> None:
    medium, type = storage.lower, storage.type
    assert medium is not None
    for box in chunks(selected_shape(layout, rows), type.raw_dtype.itemsize):
        values, chosen = read(box), None if rows is None else rows[box[0]]
        part = layout.indexed(box if rows is None else (slice(None), *box[1:]))
        if journal is not None:
            journal.keep(medium, type, part, chosen, medium.get(part, type.raw_dtype, chosen))
        medium.put(part, values, chosen)


@contextlib.contextmanager
def _all_or_none(storage: Storage, may_fail: bool) -> Iterator[Journal | None]:
    """Makes a write atomic by journalling. The storage is held exclusively, and is not resident."""
    memory = memory_of(storage)
    storage.check()
    if storage.lower is not None and not storage.lower.writable:
        moves.copy_down(storage)
    journal = Journal(memory.spill, memory.host.budget)
    try:
        # Journal only a write that reads or writes a file, since a file can fail halfway.
        yield journal if may_fail or storage.host is None else None
    except BaseException:
        replaced = journal.undo()
        with memory:
            memory.replace_lower(storage, replaced)
        raise
    finally:
        with memory:
            journal.clear()
    with memory:
        storage.version += 1
        memory.drop_lower(storage, host=False, disk=storage.host is not None)
