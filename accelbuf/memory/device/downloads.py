"""The downloads of a running program, which start as soon as their step is dispatched."""

import contextlib
from typing import Any

import jax

from accelbuf.memory.books.state import Memory
from accelbuf.memory.books.storage import Storage
from accelbuf.memory.device import moves
from accelbuf.memory.tiers import page_locked
from accelbuf.memory.transports import transfer


class Downloads:
    """Copies of leased storages on their way to page-locked memory, oldest first.

    The program never donates or frees a storage before it has taken its download from here, so
    the device memory that a copy reads stays charged.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._started: dict[Storage, jax.Array] = {}
        self._leaving: dict[Storage, None] = {}  # to be saved as soon as they arrive

    def start(self, storage: Storage) -> None:
        """Does nothing if there is no page-locked room: the values are then fetched when needed."""
        if storage in self._started:
            return
        with self._memory.holding(storage):
            if storage.array is not None and storage.lower is None:
                copy = transfer.page_lock(storage.type, storage.array)
                if copy is not None:
                    self._started[storage] = copy

    def expect_to_leave(self, storage: Storage) -> None:
        self._leaving[storage] = None

    def advance(self) -> None:
        """Saves what has arrived of the storages that will leave, and starts more. Never waits."""
        room = self._memory.budget // 2  # until it is saved, a copy is outside `host_budget`
        for storage in list(self._leaving):
            copy: Any = self._started.get(storage)
            if copy is not None and copy.is_ready():
                self.save(storage)
                continue
            self.start(storage)
            room -= storage.type.nbytes
            if room <= 0:
                break

    def save(self, storage: Storage) -> None:
        """Makes sure that a lower tier holds the values."""
        if storage.lower is not None:
            return self.drop(storage)
        copy = self.take(storage)
        with self._memory.holding(storage, exclusive=True):
            moves.back_up(storage, copy)

    def take(self, storage: Storage) -> jax.Array | None:
        """Waits for the storage's download, if one was started."""
        self._leaving.pop(storage, None)
        if (copy := self._started.pop(storage, None)) is None:
            return None
        self._memory.wait_for(storage.producer)
        storage.check()
        return page_locked.finished(copy)

    def drop(self, storage: Storage) -> None:
        """Waits out a download that turned out not to be needed."""
        self._leaving.pop(storage, None)
        if (copy := self._started.pop(storage, None)) is not None:
            with contextlib.suppress(Exception):  # nobody wants its values
                copy.block_until_ready()
            with self._memory:
                self._memory.ledger.count_download(storage.type.devices, storage.type.nbytes)

    def finish(self) -> None:
        """Saves what is on its way, since the next run would only have to fetch it again."""
        for storage in list(self._started):
            self.save(storage)

    def close(self) -> None:
        for storage in list(self._started):
            self.drop(storage)
