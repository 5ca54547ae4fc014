"""The life of a storage: making it, moving it where it is asked for, pinning and freeing it."""

import contextlib
import threading
from collections.abc import Collection, Iterator, Sequence

import jax
from jax.sharding import Sharding

from accelbuf.errors import BufferFreedError, StateError, UsageError
from accelbuf.layout.element import Element
from accelbuf.memory.allocator import filing, holds
from accelbuf.memory.allocator.state import DROPPED, Memory, everywhere, memory_of
from accelbuf.memory.allocator.storage import Residency, Storage
from accelbuf.memory.device import kernels, moves
from accelbuf.memory.device.admission import Needs, admit, check_usable
from accelbuf.memory.device.launch import bring_in, launch
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.tiers.identities import Identity
from accelbuf.memory.tiers.media import Medium, Sequential
from accelbuf.memory.tiers.packing import unpacking
from accelbuf.tensor_type import TensorType, tensor_type

# Callers of a function that returns a new storage must defer Ctrl-C until they own that storage.


def register(memory: Memory, type: TensorType, name: str | None, lower: Medium | None) -> Storage:
    """Makes a storage whose values lie in `lower`, such as a file, which the pool does not own."""
    storage = Storage(memory, type, name)
    with memory:
        if lower is not None:
            memory.add_lower(storage, lower, host=False)
        return memory.adopt(storage)


def create(
    memory: Memory,
    type: TensorType,
    source: Medium,
    tier: Residency | None,
    name: str | None = None,
) -> Storage:
    """Makes a storage from a copy of `source`, in `tier` or else the fastest lower tier."""
    storage = register(memory, type, name, source)
    with abandoning([storage]):
        if tier is Residency.DEVICE:
            bring_in(memory, [storage])
        else:
            with holds.holding(memory, storage, exclusive=True):
                moves.copy_down(storage, tier)
    return storage


def decoded_from_file(storage: Storage) -> Storage | None:
    """A read-only storage that dequantises a user's packed file on the host. None for others."""
    type, packed = storage.type, storage.disk
    if not (type.element.format and isinstance(packed, Sequential) and packed.is_users_file):
        return None
    plain = tensor_type(type.shape, Element(type.element.dtype), type.sharding)
    twin = register(memory_of(storage), plain, storage.name, unpacking(packed, type.element.format))
    twin.read_only = "is a view of a packed tensor, so it cannot be changed. clone() it first"
    return twin


def can_borrow(array: object, type: TensorType) -> bool:
    return (
        isinstance(array, jax.Array)
        and array.size > 0  # an empty array cannot be donated, so would stay the caller's
        and array.sharding.is_equivalent_to(type.sharding, array.ndim)
        and array.sharding.memory_kind == type.sharding.memory_kind
    )


def borrow(memory: Memory, type: TensorType, array: jax.Array, name: str | None) -> Storage:
    """A resident storage over the caller's own array, which the pool never deletes or changes."""
    array.block_until_ready()
    storage = Storage(memory, type, name)
    call = admit(memory, Needs(f"holding {storage}", type.devices, type.device_bytes), [])
    with memory:
        try:
            memory.arrive(memory.adopt(storage), array, call, borrowed=True)
        finally:
            filing.withdraw(memory, call)
    return storage


def finish_donation(storages: Collection[Storage], donors: Collection[jax.Array]) -> None:
    """Takes ownership of the storages that still borrow an array, then deletes the `donors`."""
    for storage in storages:
        if storage.borrowed:
            take_over(storage)
    kept = {id(storage.array) for storage in storages}
    for array in donors:
        if id(array) not in kept and not array.is_deleted():
            array.delete()


def take_over(storage: Storage) -> None:
    """Makes a borrowed or lent array the pool's alone, by donating it to an identity program.

    The result also has the weak type that the storage records.
    """
    if storage.type.size:
        launch(memory_of(storage), kernels.identity(storage.type), [storage], into=[storage])


@contextlib.contextmanager
def abandoning(storages: Collection[Storage]) -> Iterator[None]:
    """Frees the storages if the `with` block raises. The block may add to them."""
    try:
        yield
    except BaseException:
        for storage in storages:
            with memory_of(storage):
                memory_of(storage).end(storage, DROPPED, reuse=False)
        raise


def release(*storages: Storage) -> None:
    """Drops one reference to each storage, and frees those that have none left."""
    for storage in storages:
        with memory_of(storage):
            memory_of(storage).unreference(storage)


def free(storage: Storage, fate: str) -> None:
    """Frees a storage for every handle, and waits until its memory is back with JAX."""
    memory = memory_of(storage)
    if storage.fate is not None or memory.forked:
        return
    with memory:
        while holds.is_blocked(memory, storage, exclusive=True):
            memory.wait()
        memory.end(storage, fate, reuse=False)
        call = storage.call if storage.array is not None else None
    memory.wait_for(call)


def await_values(storage: Storage) -> None:
    """Waits for the call that computes a storage. Raises if it failed, or the storage is freed."""
    while (producer := storage.producer) is not None:
        memory_of(storage).wait_for(producer)
    check_usable(memory_of(storage), storage)


def tier_below(nbytes: int, host_budget: int) -> Residency:
    """The fastest tier off the device that can take an array of that size."""
    return Residency.HOST if host_budget and nbytes <= host_budget else Residency.DISK


def tier_named(name: str) -> Residency:
    if name not in (Residency.DEVICE, Residency.HOST, Residency.DISK):
        raise UsageError(f"Residency {name!r} is not one of 'device', 'host' and 'disk'.")
    return Residency(name)


def move(storage: Storage, tier: Residency) -> None:
    memory = memory_of(storage)
    if tier is Residency.DEVICE:
        bring_in(memory, [storage])
        return
    await_values(storage)
    with holds.holding(memory, storage, exclusive=True):
        _check_movable(storage, tier)
        if (storage.host if tier is Residency.HOST else storage.disk) is None:
            moves.copy_down(storage, tier)
        moves.evict(storage, reuse=False)
        with memory:
            memory.drop_lower(storage, host=tier is Residency.DISK, disk=False)


def leave_files(identities: Sequence[Identity] | None) -> None:
    """Copies into its pool every storage in these files, which are about to be overwritten."""
    files = {identity.container for identity in identities or ()}

    def is_there(storage: Storage) -> bool:
        return storage.disk is not None and not files.isdisjoint(storage.disk.files)

    for memory in list(everywhere):
        with memory:
            found = list(filter(is_there, memory.live))
        for storage in found:
            with (
                contextlib.suppress(BufferFreedError),
                holds.holding(memory, storage, exclusive=True),
            ):
                if is_there(storage):
                    if storage.host is None:
                        moves.copy_down(storage)
                    with memory:
                        memory.drop_lower(storage, host=False, disk=is_there(storage))


def relocate(storage: Storage, sharding: Sharding) -> None:
    """Makes a storage resident under another sharding, by way of the host or the disk."""
    memory, old = memory_of(storage), storage.type
    new = tensor_type(old.shape, old.element, sharding)
    if new is not old:
        await_values(storage)
        if not old.is_complete:
            raise UsageError(
                f"Buffer {storage} has shards in other processes, so move_to cannot place it anew. "
                "Reshard it inside ab.jit, with jax.lax.with_sharding_constraint."
            )
        call = admit(memory, Needs(f"moving {storage}", new.devices, new.device_bytes), [])
        with memory:  # the admission only checked that the storage fits, before moving anything
            filing.withdraw(memory, call)
        with holds.holding(memory, storage, exclusive=True):
            _check_movable(storage, Residency.HOST)
            moves.evict(storage, reuse=False)
            storage.type = new
    try:
        bring_in(memory, [storage])
    except BaseException:
        with memory:
            if storage.array is None:
                storage.type = old
        raise


def _check_movable(storage: Storage, tier: Residency) -> None:
    if storage.pins:
        raise StateError(f"Buffer {storage} is pinned. Move it after its pinned() scope ends.")
    if tier is Residency.DISK and storage.host is not None and not storage.host.writable:
        raise UsageError(f"Buffer {storage} is a CachedTensor's, whose values stay on the host.")


def pin(storage: Storage) -> int:
    """Keeps a storage resident until `unpin`, which must be given the thread id returned here."""
    memory, thread = memory_of(storage), threading.get_ident()
    with deferred:
        while True:
            bring_in(memory, [storage])
            with memory:
                storage.check()
                if storage.array is not None and not storage.busy:
                    with memory.refiling(storage):
                        storage.pins += 1
                    memory.pinners[thread] += 1
                    return thread


def unpin(storage: Storage, thread: int) -> None:
    with memory_of(storage):
        memory_of(storage).unpin(storage, thread)


def lend(storage: Storage) -> jax.Array:
    """Waits for a pinned storage's device array, and returns it for use outside the pool."""
    await_values(storage)
    if storage.array is not None and storage.array.weak_type != storage.type.element.weak:
        take_over(storage)  # a trip through the host loses the weak type
        await_values(storage)
    with holds.holding(memory_of(storage), storage):
        storage.shared = True
        assert storage.array is not None
        return storage.array
