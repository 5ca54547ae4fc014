"""Moves storages to the host or disk: hold the storage, copy without the pool's lock, record it."""

import contextlib
import time
from collections.abc import Iterator

import jax

from accelbuf.errors import OutOfBudgetError
from accelbuf.memory.allocator import holds
from accelbuf.memory.allocator.state import Memory, memory_of
from accelbuf.memory.allocator.storage import Residency, Storage
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.tiers import page_locked
from accelbuf.memory.tiers.media import Medium
from accelbuf.memory.tiers.page_locked import allowance
from accelbuf.memory.tiers.regions import Region
from accelbuf.memory.tiers.segments import Segments
from accelbuf.memory.transports import accelerator, transfer
from accelbuf.sizes import format_size, suggest_size
from accelbuf.tensor_type import TensorType

# A function here that takes a storage expects its caller to hold it exclusively.


def evict(storage: Storage, *, reuse: bool = True) -> None:
    """Gives up the device copy, saving the values first unless a lower tier has them."""
    back_up(storage)
    memory_of(storage).wait_for(storage.call)
    with memory_of(storage):
        memory_of(storage).detach(storage, reuse=reuse)
        memory_of(storage).drop_rows(storage)


def back_up(storage: Storage) -> None:
    """Makes sure that a lower tier holds the values."""
    memory_of(storage).wait_for(storage.producer)
    if storage.fate is None and storage.lower is None:
        copy_down(storage)


def copy_down(storage: Storage, tier: Residency | None = None) -> None:
    """Gives the storage a copy of the pool's own in `tier`; by default the fastest with room.

    It replaces any copy that the pool does not own.
    """
    memory, type = memory_of(storage), storage.type
    start = time.perf_counter()
    medium = None if tier is Residency.DISK else on_host(memory, type)
    if medium is None and tier is Residency.HOST:
        raise OutOfBudgetError(
            f"Buffer {storage} needs {format_size(type.nbytes)} on the host, but host_budget is "
            f"{format_size(memory.host.budget)}. Keep it on 'disk', or give the pool "
            f"host_budget={suggest_size(memory.host.used + type.nbytes)}."
        )
    medium = medium or memory.spill.allocate(type.nbytes, type.raw_dtype)
    from_device = storage.array is not None and storage.host is None
    with jax.profiler.TraceAnnotation("accelbuf.spill"), _released_on_failure(memory, medium):
        with jax.core.eval_context():
            is_locked = _lock_whole(storage, medium)
        if not is_locked:
            _copy(storage, medium, from_device=from_device)
    with memory:
        memory.add_lower(storage, medium, host=not medium.on_disk)
        if from_device:
            memory.history.note_download(storage, start, type.nbytes)
        else:
            memory.history.log("spill", str(storage), start, type.nbytes)


def keep_on_host(storage: Storage) -> None:
    """Copies a storage from its file to the host tier, if that has room without evicting."""
    memory, (file, whole, type, _) = memory_of(storage), whole_of(storage)
    if (medium := cache_of(memory, type, file)) is None:
        return
    with _released_on_failure(memory, medium):
        accelerator.stage(Region(medium, whole, type))
        medium.complete()
    with memory:
        memory.add_lower(storage, medium, host=True)


def cache_of(memory: Memory, type: TensorType, file: Medium) -> Segments | None:
    """A host copy that fills from `file` as it is read, if there is room without evicting."""
    with memory:
        if not memory.host.has_room(type.nbytes):
            return None
        memory.host.reserve(type.nbytes)
    medium = Segments(memory.host, type)
    medium.source = file
    return medium


def on_host(memory: Memory, type: TensorType) -> Medium | None:
    """Allocates an unwritten host copy, spilling older ones to disk. None if there is no room."""
    host = memory.host
    if type.nbytes > host.budget or not host.budget:
        return None
    while True:
        with memory.lock:
            if host.has_room(type.nbytes):
                block = host.reserve(type.nbytes)
                break
        if not _spill_oldest(memory, type.nbytes):
            return None
    try:
        return memory.transport(type).host_copy(host, type, block)
    except BaseException as error:
        with memory:
            host.release(type.nbytes)
        if isinstance(error, MemoryError):
            return None  # the host itself is full, and the disk may not be
        raise


def whole_of(storage: Storage) -> Region:
    """A region over all of the storage's host copy, or else of its disk copy."""
    assert storage.lower is not None
    return Region(storage.lower, storage.type.raw_layout, storage.type)


def _spill_oldest(memory: Memory, wanted: int) -> bool:
    """Spills the least recently used host copy. Returns whether the host may now have room."""
    with memory:
        if memory.host.has_room(wanted):  # taking the lock may have freed dropped storages
            return True
        victim = next((s for s in memory.host.order if not (s.busy or s.readers)), None)
        if victim is None:
            return False
        holds.hold(memory, victim, exclusive=True)
    try:
        # Write to disk even if the victim is resident: its device copy may be about to be donated.
        if victim.disk is None:
            copy_down(victim, Residency.DISK)
        with memory:
            memory.drop_lower(victim, disk=False)
    finally:
        with memory:
            holds.unhold(memory, victim)
    deferred.check()
    return True


@contextlib.contextmanager
def _released_on_failure(memory: Memory, medium: Medium) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with memory:
            medium.release(reuse=False)
        raise


def _lock_whole(storage: Storage, medium: Medium) -> bool:
    """Tries to fill `medium` with one page-locked array, unless it will likely be read in tiles."""
    type, array = storage.type, storage.array
    if not isinstance(medium, Segments) or type.device_bytes > memory_of(storage).budget // 2:
        return False
    if type.page_locked is None or not allowance.may_keep(type.nbytes):
        return False
    source = transfer.gather(type, whole_of(storage).fill) if array is None else array
    locked = page_locked.finished(transfer.page_lock(type, source))
    return locked is not None and medium.keep(type.raw_layout, locked, type)


def _copy(storage: Storage, target: Medium, *, from_device: bool) -> None:
    type, whole = storage.type, storage.type.raw_layout
    if from_device and storage.array is not None:
        memory_of(storage).transport(type).store(storage.array, Region(target, whole, type))
        return
    source = whole_of(storage)
    is_direct = type.is_complete and target.writable_view(whole) is not None
    for box in [()] if is_direct else source.boxes():
        source.copy_into(target, whole, box)
        deferred.check()
