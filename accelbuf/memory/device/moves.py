"""Moves down the tiers. Each is: hold, copy with the lock released, commit."""

import contextlib
import time
from collections.abc import Iterator

import jax
import numpy as np

from accelbuf.compat import backend
from accelbuf.errors import OutOfBudgetError
from accelbuf.memory.books.storage import Residency, Storage
from accelbuf.memory.device import transfer
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.tiers.host import PINNED_HOST, HostBlock, PinnedBlock
from accelbuf.memory.tiers.media import Fill, InMemory, Medium, chunks
from accelbuf.memory.tiers.spill import Extent
from accelbuf.sizes import format_size, suggest_size

# Every function here expects its caller to hold the storage exclusively.


def evict(storage: Storage, *, reuse: bool = True) -> None:
    """Gives up the device copy, saving the values first unless a lower tier has them."""
    back_up(storage)
    storage.memory.wait_for(storage.call)
    with storage.memory:
        storage.memory.detach(storage, reuse=reuse)


def back_up(storage: Storage) -> None:
    """Makes sure that a lower tier holds the values."""
    storage.memory.wait_for(storage.producer)
    if storage.fate is None and storage.lower is None:
        copy_down(storage)


def copy_down(storage: Storage, tier: Residency | None = None, *, blank: bool = False) -> None:
    """Gives the storage a copy of the pool's own in `tier`; by default the fastest with room.

    It replaces any copy that the pool does not own. A `blank` one is left unwritten.
    """
    memory, type = storage.memory, storage.type
    start = time.perf_counter()
    with (
        jax.profiler.TraceAnnotation("accelbuf.spill"),
        _new_medium(storage, tier, blank) as medium,
    ):
        if not blank and not isinstance(medium, PinnedBlock):
            _copy(storage, medium)
    with memory:
        on_host = not isinstance(medium, Extent)
        from_device = storage.array is not None and storage.host is None
        for old, is_host in ((storage.host, True), (storage.disk, False)):
            if old is not None and (old.fleeting or is_host == on_host):
                memory.drop_lower(storage, host=is_host, disk=not is_host)
        if on_host:
            storage.host = medium
            memory.host.order[storage] = None
        else:
            storage.disk = medium
        if from_device:
            memory.accounts_of(type.devices)[0].from_device += type.nbytes
        memory.log("download" if from_device else "spill", str(storage), start, type.nbytes)


@contextlib.contextmanager
def _new_medium(storage: Storage, tier: Residency | None, blank: bool) -> Iterator[Medium]:
    memory, type = storage.memory, storage.type
    medium = None if tier is Residency.DISK else _host_medium(storage, blank)
    if medium is None and tier is Residency.HOST:
        raise OutOfBudgetError(
            f"Buffer {storage} needs {format_size(type.nbytes)} on the host, but host_budget is "
            f"{format_size(memory.host.budget)}. Keep it on 'disk', or give the pool "
            f"host_budget={suggest_size(memory.host.used + type.nbytes)}."
        )
    medium = medium or memory.spill.allocate(type.nbytes, type.raw_dtype)
    try:
        yield medium
    except BaseException:
        with memory:
            medium.release(reuse=False)
        raise


def _host_medium(storage: Storage, blank: bool) -> Medium | None:
    """Room on the host, made by sending its oldest copies to disk. None if there is none."""
    memory, type, host = storage.memory, storage.type, storage.memory.host
    if type.nbytes > host.budget or not host.budget:
        return None
    while True:
        with memory:
            if host.used + type.nbytes <= host.budget:
                block = host.reserve(type.nbytes)
                pin = not blank and host.may_pin(type, memory.budget)
                host.pinned += type.nbytes if pin else 0
                break
            victim = next((s for s in host.order if not (s.busy or s.readers)), None)
            if victim is None:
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
        if pin:
            return PinnedBlock(host, _page_locked(storage))
        return HostBlock(host, np.empty(type.nbytes, np.uint8) if block is None else block, type)
    except BaseException as error:
        with memory:
            host.release(type.nbytes)
            host.pinned -= type.nbytes if pin else 0
        if isinstance(error, MemoryError) or backend.is_out_of_memory(error):
            return None  # the host itself is full, and the disk may not be
        raise


def _page_locked(storage: Storage) -> jax.Array:
    type = storage.type
    sharding = type.sharding.with_memory_kind(PINNED_HOST)
    if storage.array is not None:
        return transfer.copy(storage.array, sharding)
    staging = np.empty(transfer.staging_bytes(type), np.uint8)
    return transfer.upload(type, reader(storage), staging, sharding)


def reader(storage: Storage) -> Fill:
    """Reads boxes of the storage from its fastest lower tier."""
    lower, whole = storage.lower, storage.type.raw_layout
    assert lower is not None
    return lambda box, out: lower.read_box(whole, box, out)


def _copy(storage: Storage, target: Medium) -> None:
    type, whole = storage.type, storage.type.raw_layout
    if isinstance(storage.host, InMemory) and type.is_complete:
        target.write(whole, whole.over(storage.host.flat))
    elif storage.array is not None and storage.host is None:
        for box, shard in transfer.download(type, storage.array):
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
