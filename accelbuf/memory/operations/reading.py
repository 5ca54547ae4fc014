"""Reads views of a storage: to the host, or into a new storage. Only the view's elements move."""

import contextlib
import time
from collections.abc import Iterator

import jax
import numpy as np

from accelbuf.compat import backend, meshes
from accelbuf.dtypes import HostArray
from accelbuf.errors import OutOfBudgetError, UsageError
from accelbuf.layout.element import Element
from accelbuf.layout.lowering import lower
from accelbuf.layout.strided import Layout
from accelbuf.memory.allocator import holds
from accelbuf.memory.allocator.state import DROPPED, memory_of
from accelbuf.memory.allocator.storage import Residency, Storage
from accelbuf.memory.device import kernels, moves
from accelbuf.memory.device.launch import launch
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.operations import placing
from accelbuf.memory.tiers.media import Fill, InMemory, Medium, Source, chunks, inside
from accelbuf.memory.tiers.regions import Region
from accelbuf.tensor_type import Box, TensorType, tensor_type


def can_compute_on(storage: Storage) -> bool:
    return storage.array is not None and can_slice(storage.type)


def can_slice(type: TensorType) -> bool:
    """Whether accelbuf's own slicing programs may run on a device array of this type.

    They may not across processes, where residency differs, nor with explicit mesh axes, where JAX
    refuses most slicing.
    """
    return (
        type.sharding.is_fully_addressable
        and not meshes.is_explicit(type.sharding)
        and backend.can_rearrange(type.devices[0], type.raw_dtype)
    )


def check_complete(storage: Storage) -> None:
    if not storage.type.is_complete:
        raise UsageError(
            f"Buffer {storage} has shards that other processes hold, so this one cannot read or "
            "write it alone. Replicate it inside ab.jit, with jax.lax.with_sharding_constraint."
        )


def to_host(storage: Storage, layout: Layout) -> HostArray:
    """Reads the view `layout` of a storage's raw array into a new NumPy array."""
    memory, type = memory_of(storage), storage.type
    check_complete(storage)
    placing.await_values(storage)
    out = np.empty(layout.shape, type.raw_dtype)
    start = time.perf_counter()
    with holds.holding(memory, storage):
        placing.await_values(storage)
        array = storage.array
        if array is None or storage.host is not None:
            assert storage.lower is not None
            storage.lower.read(layout, out)
            return out
        transport = memory.transport(type)
        direct = transport.is_addressable(type) and not type.is_sharded
        if direct:
            InMemory(backend.memory_of(array).reshape(-1)).read(layout, out)
        elif direct := layout == type.raw_layout:
            for box, shard in transport.shards(type, array):
                np.copyto(inside(out, box), shard)
    if direct:
        with memory:
            memory.history.note_download(storage, start, out.nbytes)
        return out
    needed, view = layout.compacted() if out.size else (layout, layout)
    with deferred:
        part = _copy_on_device(storage, needed, type.kind.shaped(needed.shape))
        if part is None:
            with lower_copy(storage) as medium:
                medium.read(layout, out)
            return out
        try:
            np.copyto(out, view.over(to_host(part, part.type.raw_layout).reshape(-1)))
        finally:
            placing.release(part)
    return out


def in_chunks(storage: Storage, layout: Layout) -> Fill:
    """A function that reads boxes of the view `layout` a few megabytes at a time, from any tier."""

    def fill(box: Box, out: HostArray) -> None:
        part = layout.indexed(box)
        for chunk in chunks(part.shape, out.itemsize):
            np.copyto(inside(out, chunk), to_host(storage, part.indexed(chunk)))

    return fill


def copy_view(
    storage: Storage, layout: Layout, type: TensorType, tier: Residency | None
) -> Storage:
    """Copies the raw view `layout` densely into a new storage in `tier`, as `Region` reads it."""
    if tier is Residency.DEVICE and (made := _copy_on_device(storage, layout, type)):
        return made
    if tier is Residency.DEVICE:
        storage.excerpted += type.nbytes
    return _copy_below(storage, layout, None, type, tier)


def copy_rows(
    storage: Storage, layout: Layout, rows: HostArray, type: TensorType, tier: Residency | None
) -> Storage:
    """Gathers `rows`, all in bounds, of the raw view `layout` into a new storage in `tier`."""
    memory = memory_of(storage)
    check_complete(storage)
    if tier is Residency.DEVICE and type.size and can_compute_on(storage):
        view, starts = lower(layout, storage.type.raw_shape)
        kernel = kernels.copy_rows(storage.type, view, rows.shape, type)
        with contextlib.suppress(OutOfBudgetError):
            return launch(memory, kernel, [storage], [starts, rows.astype(np.uint32)])[0]
    return _copy_below(storage, layout, rows, type, tier)


def hand_out(storage: Storage, layout: Layout, type: TensorType) -> jax.Array:
    """Copies the raw view `layout` into a `jax.Array` that the caller owns, outside the budget."""
    memory = memory_of(storage)
    with deferred:
        made = [copy_view(storage, layout, type, Residency.DEVICE)]
        try:
            if type.element.format:
                decoded = tensor_type(type.shape, Element(type.element.dtype), type.sharding)
                made += launch(memory, kernels.decode(type, decoded), made[:1])
            elif type.element.weak:
                placing.take_over(made[0])
            result = made[-1]
            thread = placing.pin(result)
            try:
                placing.await_values(result)
                array = result.array
                with memory:
                    result.borrowed = True
                    memory.end(result, DROPPED)
            finally:
                placing.unpin(result, thread)
        finally:
            placing.release(*made)
    assert array is not None
    values: jax.Array = type.element.decode(array) if type.element.is_key else array
    return values


@contextlib.contextmanager
def lower_copy(storage: Storage, *, evict: bool = False) -> Iterator[Medium]:
    """Yields a storage's host or disk copy under a read hold, making that copy if there is none."""
    memory = memory_of(storage)
    while True:
        placing.await_values(storage)
        with holds.holding(memory, storage):
            in_the_way = evict and storage.array is not None and not storage.pins
            if storage.lower is not None and not in_the_way:
                yield storage.lower
                return
        with holds.holding(memory, storage, exclusive=True):
            if evict and not storage.pins:
                moves.evict(storage)
            else:
                moves.back_up(storage)


def _copy_on_device(storage: Storage, layout: Layout, type: TensorType) -> Storage | None:
    """Copies a view into a new resident storage. None if it cannot be done on the device."""
    if not can_compute_on(storage) or type.devices != storage.type.devices:
        return None
    view, starts = lower(layout, storage.type.raw_shape)
    kernel = kernels.copy_view(storage.type, view, type)
    if kernel.peak_bytes <= memory_of(storage).budget:
        with contextlib.suppress(OutOfBudgetError):
            return launch(memory_of(storage), kernel, [storage], [starts])[0]
    return None


def _copy_below(
    storage: Storage,
    layout: Layout,
    rows: HostArray | None,
    type: TensorType,
    tier: Residency | None,
) -> Storage:
    # Evict the source first: to avoid deadlock, no thread waits for room holding a resident one.
    with lower_copy(storage, evict=tier is Residency.DEVICE) as medium:
        source = Source(Region(medium, layout, type, rows).fill)
        return placing.create(memory_of(storage), type, source, tier)
