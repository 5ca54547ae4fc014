"""Moves down the tiers. Each is: hold, copy with the lock released, commit."""

import contextlib
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import jax
import numpy as np

from accelbuf.dtypes import HostArray
from accelbuf.errors import OutOfBudgetError
from accelbuf.memory.books.storage import Residency, Storage
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.tiers import page_locked
from accelbuf.memory.tiers.host import HostBlock
from accelbuf.memory.tiers.media import Fill, InMemory, Medium, chunks
from accelbuf.memory.tiers.page_locked import allowance
from accelbuf.memory.tiers.segments import Segments
from accelbuf.memory.transports import transfer
from accelbuf.sizes import format_size, suggest_size
from accelbuf.tensor_type import Box, TensorType

# Every function here expects its caller to hold the storage exclusively.


def evict(storage: Storage, *, reuse: bool = True) -> None:
    """Gives up the device copy, saving the values first unless a lower tier has them."""
    back_up(storage)
    storage.memory.wait_for(storage.call)
    with storage.memory:
        storage.memory.detach(storage, reuse=reuse)


def back_up(storage: Storage, fetched: jax.Array | None = None) -> None:
    """Makes sure that a lower tier holds the values. `fetched` is a finished download of them."""
    storage.memory.wait_for(storage.producer)
    if storage.fate is None and storage.lower is None:
        copy_down(storage, fetched=fetched)


def copy_down(
    storage: Storage,
    tier: Residency | None = None,
    *,
    blank: bool = False,
    fetched: jax.Array | None = None,
) -> None:
    """Gives the storage a copy of the pool's own in `tier`; by default the fastest with room.

    It replaces any copy that the pool does not own. A `blank` one is left unwritten.
    """
    memory, type = storage.memory, storage.type
    start = time.perf_counter()
    with jax.profiler.TraceAnnotation("accelbuf.spill"), _new_medium(storage, tier) as medium:
        if not blank and not _lock_whole(storage, medium, fetched):
            _copy(storage, medium, fetched)
    with memory:
        from_device = storage.array is not None and storage.host is None
        memory.add_lower(storage, medium, host=not medium.on_disk)
        if from_device:
            memory.history.note_download(storage, start, type.nbytes)
        else:
            memory.history.log("spill", str(storage), start, type.nbytes)


def keep_on_host(storage: Storage, shards: transfer.Shards | None = None) -> None:
    """Copies a storage from its file to the host tier, if that has room without evicting.

    `shards` are its values, if they have been read. Without them it is left to be page-locked a
    piece at a time.
    """
    memory, type = storage.memory, storage.type
    medium = _host_medium(storage, may_evict=False)
    if medium is None:
        return
    with _released_on_failure(storage, medium):
        if shards is None:
            _copy(storage, medium, None)
        elif not _keep_locked(medium, type, lambda: shards):
            for box, shard in zip(type.boxes.values(), shards, strict=True):
                medium.write(type.raw_layout.indexed(box), shard)
    with memory:
        memory.add_lower(storage, medium, host=True)


def _new_medium(storage: Storage, tier: Residency | None) -> AbstractContextManager[Medium]:
    memory, type = storage.memory, storage.type
    medium = None if tier is Residency.DISK else _host_medium(storage, may_evict=True)
    if medium is None and tier is Residency.HOST:
        raise OutOfBudgetError(
            f"Buffer {storage} needs {format_size(type.nbytes)} on the host, but host_budget is "
            f"{format_size(memory.host.budget)}. Keep it on 'disk', or give the pool "
            f"host_budget={suggest_size(memory.host.used + type.nbytes)}."
        )
    medium = medium or memory.spill.allocate(type.nbytes, type.raw_dtype)
    return _released_on_failure(storage, medium)


@contextlib.contextmanager
def _released_on_failure(storage: Storage, medium: Medium) -> Iterator[Medium]:
    try:
        yield medium
    except BaseException:
        with storage.memory:
            medium.release(reuse=False)
        raise


def _host_medium(storage: Storage, *, may_evict: bool) -> Medium | None:
    """Room on the host, made by sending its oldest copies to disk. None if there is none."""
    memory, type, host = storage.memory, storage.type, storage.memory.host
    if type.nbytes > host.budget or not host.budget:
        return None
    while True:
        with memory:
            if host.has_room(type.nbytes):
                block = host.reserve(type.nbytes)
                break
            victim = next((s for s in host.order if not (s.busy or s.readers)), None)
            if victim is None or not may_evict:
                return None
            memory.hold(victim, exclusive=True)
        try:
            # Even if it is resident too: the device copy may be about to be donated.
            if victim.disk is None:
                copy_down(victim, Residency.DISK)
            with memory:
                memory.drop_lower(victim, disk=False)
        finally:
            with memory:
                memory.unhold(victim)
        deferred.check()
    try:
        if memory.is_staged(type):
            return Segments(host, type)
        return HostBlock(host, np.empty(type.nbytes, np.uint8) if block is None else block, type)
    except BaseException as error:
        with memory:
            host.release(type.nbytes)
        if isinstance(error, MemoryError):
            return None  # the host itself is full, and the disk may not be
        raise


def _lock_whole(storage: Storage, medium: Medium, fetched: jax.Array | None) -> bool:
    """Fills `medium` with one page-locked array, unless the storage is likely to go in pieces."""
    type, array = storage.type, storage.array
    if not isinstance(medium, Segments) or type.device_bytes > storage.memory.budget // 2:
        return False
    if fetched is not None:
        return allowance.may_keep() and medium.keep(type.raw_layout, fetched)
    return _keep_locked(
        medium, type, lambda: transfer.gather(type, reader(storage)) if array is None else array
    )


def _keep_locked(
    medium: Medium, type: TensorType, source: Callable[[], transfer.Shards | jax.Array]
) -> bool:
    has_room = page_locked.is_possible(type) and allowance.may_keep(type.nbytes)
    if not (has_room and isinstance(medium, Segments)):
        return False
    locked = page_locked.finished(transfer.page_lock(type, source()))
    return locked is not None and medium.keep(type.raw_layout, locked)


def shards_of(storage: Storage, fetched: jax.Array | None) -> Iterator[tuple[Box, HostArray]]:
    """The distinct shards of a resident storage, or of its finished download."""
    type, array = storage.type, storage.array if fetched is None else fetched
    assert array is not None
    return transfer.download(type, array, addressable=storage.memory.is_addressable(type))


def reader(storage: Storage) -> Fill:
    """Reads boxes of the storage from its fastest lower tier."""
    lower, whole = storage.lower, storage.type.raw_layout
    assert lower is not None
    return lambda box, out: lower.read_box(whole, box, out)


def _copy(storage: Storage, target: Medium, fetched: jax.Array | None) -> None:
    type, whole = storage.type, storage.type.raw_layout
    if isinstance(storage.host, InMemory) and type.is_complete:
        target.write(whole, whole.over(storage.host.flat))
    elif storage.array is not None and storage.host is None:
        for box, shard in shards_of(storage, fetched):
            target.write(whole.indexed(box), shard)
    elif isinstance(target, InMemory) and type.is_complete:
        reader(storage)((), whole.over(target.flat))
    else:
        read = reader(storage)
        for part in [()] if type.is_complete else type.boxes.values():
            for box in chunks(type.raw_shape, type.raw_dtype.itemsize, part):
                layout = whole.indexed(box)
                values = np.empty(layout.shape, type.raw_dtype)
                read(box, values)
                target.write(layout, values)
                deferred.check()
