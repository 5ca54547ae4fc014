"""A pool's books. `with memory:` holds its one lock, which is never held over I/O or a wait."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Sequence

import jax

from accelbuf.compat.backend import Device
from accelbuf.errors import BufferFreedError, StateError
from accelbuf.memory.books import ledger
from accelbuf.memory.books.advice import Adviser
from accelbuf.memory.books.ledger import Account, Block, IdleBlocks, discard, is_reusable
from accelbuf.memory.books.storage import Call, Storage
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.tiers.host import HostTier
from accelbuf.memory.tiers.spill import SpillFile

DROPPED = "was dropped"
_MOST_EVENTS = 20_000

everywhere: weakref.WeakSet[Memory] = weakref.WeakSet()
"""Every open pool. They share the real devices, so one may ask another to make room."""


class Memory:
    def __init__(self, budget: int, host: HostTier, spill: SpillFile) -> None:
        self.budget = budget
        self.host = host
        self.spill = spill
        self.idle = IdleBlocks()
        self.adviser = Adviser(budget)
        self.accounts: dict[Device, Account] = {}
        self.live: set[Storage] = set()
        self.running: deque[Call] = deque()  # retired strictly oldest first
        self.dropped: deque[Storage] = deque()  # finalisers touch only this queue and the next
        self.abandoned_pins: deque[tuple[Storage, int]] = deque()
        self.events: deque[tuple[str, str, float, float, int, int, int, int]] = deque(
            maxlen=_MOST_EVENTS
        )
        self.holders: Counter[int] = Counter()  # holds by thread
        self.pinners: Counter[int] = Counter()
        self.program_lock = threading.Lock()  # cut programs take turns: each wants all the budget
        self.program_thread: int | None = None
        self.touched: Sequence[Storage] = ()
        self.closed = self.forked = False
        self.lock = threading.RLock()
        self._changed = threading.Condition(self.lock)
        self.waiting = 0
        self.groups: dict[tuple[Device, ...], tuple[Account, ...]] = {}
        everywhere.add(self)

    def __enter__(self) -> None:
        if self.forked:
            raise StateError(
                "This pool belongs to the parent process, and a forked child cannot use it. "
                "Give workers NumPy arrays (buf.to_host()), or start them with 'spawn'."
            )
        deferred.__enter__()
        self.lock.acquire()
        try:
            if self.running or self.dropped or self.abandoned_pins:
                self.settle()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            self.notify()
            self.lock.release()
            if self.spill.released:
                self.spill.sweep()
        finally:
            deferred.__exit__()

    def check_open(self) -> None:
        if self.closed:
            raise BufferFreedError("This pool is closed. Make a new ab.MemoryPool.")

    def accounts_of(self, devices: tuple[Device, ...]) -> tuple[Account, ...]:
        group = self.groups.get(devices)
        if group is None:
            group = tuple(self.accounts.setdefault(d, Account(d)) for d in devices)
            self.groups[devices] = group
        return group

    def log(self, kind: str, name: str, start: float, nbytes: int) -> None:
        used = max([account.used for account in self.accounts.values()], default=0)
        now = time.perf_counter()
        self.events.append((kind, name, start, now, nbytes, used, self.host.used, self.spill.used))
        if kind in ("upload", "download", "spill"):
            self.adviser.note(start, now, nbytes, self.live)

    # Storages. Everything here is called with the lock held.

    def adopt(self, storage: Storage) -> Storage:
        self.check_open()
        self.live.add(storage)
        return storage

    def enlist(self, storage: Storage, *, crowded: bool = False) -> None:
        """Files a resident storage by who may evict it."""
        for account in self.accounts_of(storage.type.devices):
            if storage.pins:
                account.pinned[storage] = None
            elif storage.leased:
                account.leased[storage] = None
            else:
                account.policy.add(storage, crowded=crowded)

    def delist(self, storage: Storage) -> None:
        for account in self.accounts_of(storage.type.devices):
            if storage.pins:
                account.pinned.pop(storage, None)
            elif storage.leased:
                account.leased.pop(storage, None)
            else:
                account.policy.remove(storage)

    @contextlib.contextmanager
    def refiling(self, storage: Storage) -> Iterator[None]:
        """Surrounds a change to `pins` or `leased`."""
        self.delist(storage)
        yield
        if storage.array is not None and storage.fate is None:
            self.enlist(storage)

    def unpin(self, storage: Storage, thread: int) -> None:
        with self.refiling(storage):
            storage.pins -= 1
        _decrement(self.pinners, thread)

    def detach(self, storage: Storage, *, reuse: bool) -> None:
        """Takes the device copy from a storage that no call is using."""
        array, kind = storage.array, storage.type.kind
        if array is None:
            return
        self.delist(storage)
        accounts = self.accounts_of(kind.devices)
        if storage.borrowed:
            for account in accounts:
                account.used -= kind.device_bytes
        elif reuse and is_reusable(kind):
            self.idle.add(Block(array, kind, accounts, storage.shared, storage.mapped))
        else:
            discard(Block(array, kind, accounts, storage.shared, storage.mapped))
        storage.array = storage.call = None
        storage.shared = storage.borrowed = storage.mapped = False

    def drop_lower(self, storage: Storage, *, host: bool = True, disk: bool = True) -> None:
        if host and storage.host is not None:
            self.host.order.pop(storage, None)
            storage.host.release(reuse=storage.reusable)
            storage.host = None
        if disk and storage.disk is not None:
            storage.disk.release(reuse=storage.reusable)
            storage.disk = None

    def end(self, storage: Storage, fate: str, *, reuse: bool = True) -> None:
        """Ends a storage now. Its memory follows as soon as nothing holds it."""
        if storage.fate is None:
            storage.fate, storage.reusable = fate, reuse
            self.live.discard(storage)
        if storage.busy or storage.readers:
            return  # `unhold` comes back here
        if storage.host is not None or storage.disk is not None:
            self.drop_lower(storage)
        if storage.array is None:
            return
        if (call := storage.call) is not None and not call.done:
            self.delist(storage)
            if not isinstance(call.orphans, list):
                call.orphans = []
            call.orphans.append(storage)
        elif is_reusable(storage.type):
            self.detach(storage, reuse=storage.reusable and self._has_room_to_idle(storage))
            self.log("free", str(storage), time.perf_counter(), storage.type.nbytes)
        else:
            self.detach(storage, reuse=False)

    def unreference(self, storage: Storage) -> None:
        storage.references -= 1
        if not storage.references:
            self.end(storage, DROPPED)

    def _has_room_to_idle(self, storage: Storage) -> bool:
        kind = storage.type.kind
        idle_bytes = self.accounts_of(kind.devices)[0].idle_bytes
        if storage.leased:  # the program's next steps will want it
            return True
        return idle_bytes <= self.budget // 4 and self.idle.is_wanted(kind)

    # Holds.

    def is_blocked(self, storage: Storage, *, exclusive: bool, changing: bool = False) -> bool:
        if storage.busy or not exclusive:
            return storage.busy
        if changing and storage.leased and self.program_thread != threading.get_ident():
            return True
        if storage.is_running:
            for call in self.running:  # an earlier call may be yet to hand the array to JAX
                if not call.dispatched:
                    return True
                if call is storage.call:
                    break
        return storage.readers > 0

    def hold(self, storage: Storage, *, exclusive: bool) -> None:
        self.holders[threading.get_ident()] += 1
        if exclusive:
            storage.busy = True
        else:
            storage.readers += 1

    def unhold(self, storage: Storage) -> None:
        _decrement(self.holders, threading.get_ident())
        if storage.busy:
            storage.busy = False
        else:
            storage.readers -= 1
        if storage.fate is not None:
            self.end(storage, storage.fate)

    @contextlib.contextmanager
    def holding(
        self, *storages: Storage, exclusive: bool = False, changing: bool = False
    ) -> Iterator[None]:
        """Holds distinct, live storages, all at once, with the lock released."""
        with deferred:
            with self:
                while any(
                    self.is_blocked(s, exclusive=exclusive, changing=changing) for s in storages
                ):
                    self.wait()
                for storage in storages:
                    storage.check()
                for storage in storages:
                    self.hold(storage, exclusive=exclusive)
            try:
                yield
            finally:
                with self:
                    for storage in storages:
                        self.unhold(storage)

    def others_pin(self) -> bool:
        return bool(self.pinners.keys() - {threading.get_ident()})

    def wait(self) -> float:
        """Releases the lock until something changes or a moment passes. Returns the seconds."""
        start = time.monotonic()
        self.waiting += 1
        try:
            self._changed.wait(0.05)
        finally:
            self.waiting -= 1
        deferred.check()
        self.settle()
        return time.monotonic() - start

    def notify(self) -> None:
        if self.waiting:
            self._changed.notify_all()

    # Calls.

    def settle(self) -> None:
        """Retires the calls that have finished, and ends what finalisers have queued."""
        running, dropped = self.running, self.dropped
        while running:
            witness = running[0].witness()
            if isinstance(witness, Call):
                break
            try:
                if witness is not None:
                    if not witness.is_ready():
                        break
                    witness.block_until_ready()  # a failed array is ready too
            except Exception as error:
                if witness is not None and witness.is_deleted():
                    continue  # another thread donated it just now
                running[0].error = error.with_traceback(None)
            self._retire(running.popleft())
        while dropped:
            s = dropped.popleft()
            call, size = s.call, s.type.device_bytes
            is_free = not (s.busy or s.readers or s.pins or s.leased or s.shared or s.borrowed)
            is_sole = s.references == 1 and s.array is not None and not (s.fate or s.host or s.disk)
            is_small = size < ledger.SMALLEST_REUSED
            if is_free and is_sole and is_small and call and call.done and len(call.accounts) == 1:
                # What `unreference` comes to for a small, finished result, which most are.
                s.fate, s.array = DROPPED, None
                self.live.remove(s)
                account = call.accounts[0]
                account.policy.remove(s)
                account.used -= size
            else:
                self.unreference(s)
        while self.abandoned_pins:
            self.unpin(*self.abandoned_pins.popleft())

    def wait_for(self, call: Call | None) -> None:
        """Returns once `call`, and so every earlier call, is retired. Called without the lock."""
        while call is not None and not call.done:
            with self:
                witness = self.running[0].witness() if not call.done else None
                if isinstance(witness, Call):
                    self.wait()
            if isinstance(witness, jax.Array):
                with contextlib.suppress(Exception):  # `settle` reads the outcome
                    witness.block_until_ready()

    def drain(self) -> None:
        with self:
            last = self.running[-1] if self.running else None
        self.wait_for(last)

    def _retire(self, call: Call) -> None:
        call.done = True
        for account in call.accounts:
            account.used -= call.charge
        for storage in call.outputs:
            if storage.producer is call:
                storage.producer = None
                if call.error is not None:
                    self.lose(storage, call)
        for storage in call.orphans:
            self.end(storage, DROPPED)
        call.arrays = call.outputs = call.orphans = ()
        if call.heir is not None:
            call.heir = None

    def lose(self, storage: Storage, call: Call) -> None:
        storage.reusable = False
        self.end(
            storage, f"was lost when {call.name} failed on the device: {call.error}", reuse=False
        )

    def close(self, fate: str) -> None:
        if self.forked:  # the spill file is the parent's too
            return
        with deferred:
            with self:
                self.closed = True
                for storage in list(self.live):
                    self.end(storage, fate, reuse=False)
                while self.holders.keys() - {threading.get_ident()}:
                    self.wait()
            self.drain()
            with self:
                self.idle.clear()
                self.host.trim()
                self.touched = ()
            self.spill.close()
            everywhere.discard(self)


def _decrement(counts: Counter[int], key: int) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]


def _disown_all() -> None:
    for memory in everywhere:
        memory.forked = True
    everywhere.clear()


os.register_at_fork(after_in_child=_disown_all)
