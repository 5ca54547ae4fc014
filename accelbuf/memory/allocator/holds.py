"""Holds keep a storage as it is while the pool's lock is released for I/O.

Many threads may hold one for reading, or one thread exclusively. A storage that ends while it is
held gives its memory back with the last hold. All but `holding` are called under the lock.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence

from accelbuf.memory.allocator.state import Memory, decrement
from accelbuf.memory.allocator.storage import Storage
from accelbuf.memory.interrupts import deferred


def is_blocked(memory: Memory, storage: Storage, *, exclusive: bool) -> bool:
    if storage.busy or not exclusive:
        return storage.busy
    if storage.is_running:
        for call in memory.running:  # an earlier call may not have passed the array to JAX yet
            if not call.dispatched:
                return True
            if call is storage.call:
                break
    return storage.readers > 0


def hold(memory: Memory, storage: Storage, *, exclusive: bool) -> None:
    memory.holders[threading.get_ident()] += 1
    if exclusive:
        storage.busy = True
    else:
        storage.readers += 1


def unhold(memory: Memory, storage: Storage) -> None:
    decrement(memory.holders, threading.get_ident())
    if storage.busy:
        storage.busy = False
    else:
        storage.readers -= 1
    if storage.fate is not None:
        memory.end(storage, storage.fate)


def hold_all(memory: Memory, storages: Sequence[Storage]) -> None:
    """Holds the storages exclusively. The thread counts as a holder even if there are none."""
    memory.holders[threading.get_ident()] += 1
    for storage in storages:
        storage.busy = True


def unhold_all(memory: Memory, storages: Sequence[Storage]) -> None:
    decrement(memory.holders, threading.get_ident())
    for storage in storages:
        storage.busy = False
        if storage.fate is not None:
            memory.end(storage, storage.fate)


@contextlib.contextmanager
def holding(memory: Memory, *storages: Storage, exclusive: bool = False) -> Iterator[None]:
    """Holds distinct, live storages, all or none, for a block that runs without the pool's lock."""
    with deferred:
        with memory:
            while any(is_blocked(memory, s, exclusive=exclusive) for s in storages):
                memory.wait()
            for storage in storages:
                storage.check()
            for storage in storages:
                hold(memory, storage, exclusive=exclusive)
        try:
            yield
        finally:
            with memory:
                for storage in storages:
                    unhold(memory, storage)
