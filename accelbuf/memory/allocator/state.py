"""A pool's allocator state. `with memory:` takes its lock, never held over I/O or a wait."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import cast

import jax

from accelbuf.compat.backend import Device
from accelbuf.errors import BufferFreedError, StateError
from accelbuf.memory.allocator import ledger
from accelbuf.memory.allocator.calls import Call
from accelbuf.memory.allocator.dispatch import Dispatch
from accelbuf.memory.allocator.history import History
from accelbuf.memory.allocator.idle import Block, IdleBlocks
from accelbuf.memory.allocator.ledger import Ledger, is_reusable
from accelbuf.memory.allocator.storage import Place, Storage
from accelbuf.memory.budgets import Budgets
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.tiers.host import HostTier
from accelbuf.memory.tiers.journal import Replacements
from accelbuf.memory.tiers.media import Medium, Source
from accelbuf.memory.tiers.spill import SpillFile
from accelbuf.memory.transports.base import Transport
from accelbuf.memory.transports.choice import transport_for
from accelbuf.tensor_type import TensorType

DROPPED = "was dropped"
_IN_ITS_STACK = Source(lambda box, out: None)  # a cached layer's dummy lower copy, never read
_IN_ITS_STACK.fleeting = False

everywhere: weakref.WeakSet[Memory] = weakref.WeakSet()
"""Every open pool. They share the real devices, so one may ask another to make room."""


class Memory:
    def __init__(self, budgets: Budgets, spill: SpillFile) -> None:
        self.budgets, self.budget = budgets, budgets.device
        self._transports: dict[Device, Transport] = {}
        self.ledger = Ledger()
        self.host = HostTier(budgets.host)
        self.spill = spill
        self.idle = IdleBlocks(self.ledger.credit)  # idle blocks stay charged until dropped
        self.history = History(self.ledger, self.host, spill)
        self.live: set[Storage] = set()
        self.running: deque[Call] = deque()  # retired strictly oldest first
        self.orphans: dict[Dispatch, list[Storage]] = {}  # freed, but still used by that call
        self.dropped: deque[Storage] = deque()  # finalisers touch only this and `abandoned_pins`
        self.abandoned_pins: deque[tuple[Storage, int]] = deque()
        self.holders: Counter[int] = Counter()  # the number of holds, by thread id
        self.pinners: Counter[int] = Counter()
        self.program_lock = threading.Lock()  # one cut call at a time: each wants the whole budget
        self.last_inputs: Sequence[Storage] = ()  # the last call's inputs, if still the most recent
        self.closed = self.forked = False
        self.lock = threading.RLock()
        self._changed = threading.Condition(self.lock)
        self.waiting = 0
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

    def transport(self, type: TensorType) -> Transport:
        device = type.devices[0]
        if device not in self._transports:
            self._transports[device] = transport_for(self.budgets.hardware, device)
        return self._transports[device]

    def reset_figures(self) -> None:
        self.ledger.reset()
        self.host.reset_peak()
        self.history.events.clear()

    # Storages. Everything here is called with the lock held.

    def adopt(self, storage: Storage) -> Storage:
        self.check_open()
        self.live.add(storage)
        return storage

    def enlist(self, storage: Storage, *, crowded: bool = False) -> None:
        """Lists a resident storage as pinned, or else as a candidate for eviction."""
        for account in self.ledger.accounts_of(storage.type.devices):
            if storage.pins:
                account.pinned[storage] = None
            else:
                account.policy.add(storage, crowded=crowded)

    def delist(self, storage: Storage) -> None:
        for account in self.ledger.accounts_of(storage.type.devices):
            if storage.pins:
                account.pinned.pop(storage, None)
            else:
                account.policy.remove(storage)

    @contextlib.contextmanager
    def refiling(self, storage: Storage) -> Iterator[None]:
        """Surrounds a change to `storage.pins`, and then lists it as pinned or as evictable."""
        self.delist(storage)
        yield
        if storage.array is not None and storage.fate is None:
            self.enlist(storage)

    def unpin(self, storage: Storage, thread: int) -> None:
        with self.refiling(storage):
            storage.pins -= 1
        decrement(self.pinners, thread)

    def arrive(
        self,
        storage: Storage,
        array: jax.Array,
        call: Call,
        *,
        mapped: bool = False,
        borrowed: bool = False,
    ) -> None:
        """Gives a storage its device copy, in bytes that `call` had reserved."""
        storage.attach(array, mapped=mapped, borrowed=borrowed)
        call.charge -= storage.type.device_bytes
        self.host.touch(storage)
        if storage.lower is not None and storage.lower.fleeting:
            self.drop_lower(storage)
        self.enlist(storage, crowded=call.crowds(storage.type))

    def detach(self, storage: Storage, *, reuse: bool, delete: bool = True) -> None:
        """Takes the device copy from a storage that no call is using."""
        array, kind = storage.array, storage.type.kind
        if array is None:
            return
        self.delist(storage)
        is_ours = delete and not storage.borrowed
        if is_ours and reuse and is_reusable(kind):
            self.idle.add(Block(array, kind, storage.shared, storage.mapped))
        else:
            if is_ours:
                array.delete()
            self.ledger.credit(kind)
        storage.detach()

    def add_lower(self, storage: Storage, medium: Medium, *, host: bool) -> None:
        """Gives a storage a host or disk copy, replacing that tier's and any `fleeting` one."""
        for old, is_host in ((storage.host, True), (storage.disk, False)):
            if old is not None and (old.fleeting or is_host == host):
                self.drop_lower(storage, host=is_host, disk=not is_host)
        storage.add_lower(medium, host=host)
        if host and medium.writable:  # a CachedTensor's array never spills
            self.host.order[storage] = None

    def drop_lower(self, storage: Storage, *, host: bool = True, disk: bool = True) -> None:
        if host:
            self.host.order.pop(storage, None)
        storage.drop_lower(host=host, disk=disk)

    def replace_lower(self, storage: Storage, replaced: Replacements) -> None:
        """Drops a storage's copy whose undo failed. A replacement may exceed host_budget."""
        if storage.lower is None or storage.lower not in replaced:
            return
        medium = replaced[storage.lower]
        self.drop_lower(storage, disk=storage.host is None)
        if medium is not None:
            self.add_lower(storage, medium, host=False)
        elif storage.lower is None and storage.array is None:
            self.end(storage, "was lost when a write failed, and the disk could not undo it")

    def disown_lower(self, storage: Storage) -> None:
        """Detaches a storage's host and disk copies, which the caller now has to release."""
        self.host.order.pop(storage, None)
        storage.host = storage.disk = None

    def row_of(self, stack: Storage, place: Place, type: TensorType) -> Storage:
        """The storage that caches one layer or band of `stack`. Evicting it copies nothing."""
        rows = stack.rows = stack.rows or {}
        row = rows.get(place)
        if row is None or row.version != stack.version or row.type is not type:
            if row is not None:
                self.detach(row, reuse=False)
                self.drop_lower(row, disk=False)
            row = rows[place] = Storage(self, type, f"{stack.name or 'layers'}[{place[0]}]")
            row.version, row.disk = stack.version, _IN_ITS_STACK
        return row

    def drop_rows(self, stack: Storage) -> None:
        for row in (stack.rows or {}).values():
            self.detach(row, reuse=False)
            self.drop_lower(row, disk=False)
        stack.rows = None

    def touch(self, storages: Sequence[Storage]) -> None:
        """Marks the storages as just used, in the eviction orders of the devices and the host."""
        self.last_inputs, order = (), self.host.order
        for account in self.ledger.accounts.values():
            account.policy.touch(storages)
        for storage in storages:
            if storage in order:
                order.move_to_end(storage)

    def end(self, storage: Storage, fate: str, *, reuse: bool = True) -> None:
        """Marks a storage as freed, for the reason `fate`. Memory goes once nothing uses it."""
        if storage.fate is None:
            storage.fate, storage.reusable = fate, reuse
            self.live.discard(storage)
        if storage.busy or storage.readers:
            return  # `unhold` calls this again when a hold is released
        if storage.rows:
            self.drop_rows(storage)
        if storage.host is not None or storage.disk is not None:
            self.drop_lower(storage)
        if storage.array is None:
            return
        call = storage.call
        if call is not None and not call.done:
            self.delist(storage)
            self.orphans.setdefault(call, []).append(storage)
        elif is_reusable(storage.type):
            self.detach(storage, reuse=storage.reusable and self._has_room_to_idle(storage))
            self.history.log("free", str(storage), time.perf_counter(), storage.type.nbytes)
        else:
            self.detach(storage, reuse=False)

    def unreference(self, storage: Storage) -> None:
        storage.references -= 1
        if not storage.references:
            self.end(storage, DROPPED)

    def _end_dropped(self) -> None:
        """Frees the storages that finalisers queued. Small, unused results are freed in bulk."""
        dropped, smallest = self.dropped, ledger.SMALLEST_REUSED
        small: defaultdict[TensorType, list[Storage]] = defaultdict(list)
        while dropped:
            s = dropped.popleft()
            is_held = s.busy or s.readers or s.pins or s.shared or s.references != 1
            has_more = s.fate or s.host or s.disk or s.rows or s.type.device_bytes >= smallest
            if is_held or has_more or s.call is None or not s.call.done or s.array is None:
                self.unreference(s)
            else:
                s.fate, s.array, s.call, s.references = DROPPED, None, None, 0
                small[s.type].append(s)
        for type, storages in small.items():
            self.live.difference_update(storages)
            for account in self.ledger.accounts_of(type.devices):
                account.policy.remove_all(storages)
                account.credit(type.device_bytes * len(storages))

    def _has_room_to_idle(self, storage: Storage) -> bool:
        kind = storage.type.kind
        idle_bytes = self.idle.bytes_on[kind.devices[0]]
        return idle_bytes <= self.budget // 4 and self.idle.is_wanted(kind)

    # Waiting, for other threads and for the device.

    def others_pin(self) -> bool:
        return bool(self.pinners.keys() - {threading.get_ident()})

    def wait(self) -> None:
        """Releases the lock until notified, or for 50 ms at most."""
        self.waiting += 1
        try:
            self._changed.wait(0.05)
        finally:
            self.waiting -= 1
        deferred.check()
        self.settle()

    def notify(self) -> None:
        if self.waiting:
            self._changed.notify_all()

    def settle(self) -> None:
        """Retires finished calls, and handles the drops and unpins that finalisers have queued."""
        while self.running and self.running[0].poll():
            self.retire(self.running.popleft())
        if self.running and self.running[0].started:
            self.running[0].seen_running = time.perf_counter()
        if self.dropped:
            self._end_dropped()
        while self.abandoned_pins:
            self.unpin(*self.abandoned_pins.popleft())

    def wait_for(self, call: Dispatch | None) -> None:
        """Waits until `call`, and so every earlier call, is retired. Takes the lock itself."""
        while call is not None and not call.done:
            with self:
                oldest = call if call.done else self.running[0]
                witness = None if call.done else oldest.witness()
                if isinstance(witness, Dispatch):
                    self.wait()
            if isinstance(witness, jax.Array):
                with contextlib.suppress(Exception):  # `settle` records any failure
                    witness.block_until_ready()
                oldest.seen_running = time.perf_counter()

    def drain(self) -> None:
        with self:
            newest = self.running[-1] if self.running else None
        self.wait_for(newest)

    def retire(self, call: Call) -> None:
        call.done = True
        if call.started:
            self.history.note_compute(call)
        for account in call.accounts:
            account.credit(call.charge)
        for storage in call.outputs:
            if storage.producer is call:
                storage.producer = None
                if call.error is not None:
                    self.lose(storage, call)
        for storage in self.orphans.pop(call, ()):
            self.end(storage, DROPPED)
        call.arrays = call.outputs = ()
        call.heir = None

    def lose(self, storage: Storage, call: Call) -> None:
        storage.reusable = False
        self.end(
            storage, f"was lost when {call.name} failed on the device: {call.error}", reuse=False
        )

    def close(self, fate: str) -> None:
        if self.forked:  # a forked child must not close the spill file that it shares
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
                self.last_inputs = ()
            self.spill.close()
            everywhere.discard(self)


def memory_of(storage: Storage) -> Memory:
    """The allocator state of the storage's pool. `storage.py` cannot import that type itself."""
    return cast(Memory, storage.owner)


def decrement(counts: Counter[int], key: int) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]


def _disown_all() -> None:
    for memory in everywhere:
        memory.forked = True
    everywhere.clear()


os.register_at_fork(after_in_child=_disown_all)
