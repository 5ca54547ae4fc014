"""Admission: finds room on the devices for a call, all of it or none.

A thread never waits while it holds a storage that is on a device. It tries; if it must first wait
or spill, it does so holding nothing else, and tries again. So threads cannot deadlock over room.
"""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from accelbuf.compat.backend import Device
from accelbuf.errors import OutOfBudgetError, StateError, UsageError
from accelbuf.memory.allocator import filing, holds
from accelbuf.memory.allocator.calls import Call
from accelbuf.memory.allocator.idle import Block
from accelbuf.memory.allocator.ledger import Account, is_reusable
from accelbuf.memory.allocator.policy import OVERSIZE
from accelbuf.memory.allocator.state import Memory
from accelbuf.memory.allocator.storage import Storage
from accelbuf.memory.device import moves
from accelbuf.memory.interrupts import deferred
from accelbuf.sizes import format_size, suggest_size
from accelbuf.tensor_type import TensorType

MOST_RUNNING = 16
_BATCH = MOST_RUNNING // 2  # small calls are retired once this many are queued, for speed
_MOST_DROPPED = 32  # dropped storages that may queue; more would linger for the GC to scan
PIN_PATIENCE = 5.0  # seconds to wait for another thread's pin, which may never be released


@dataclass(frozen=True, slots=True)
class Needs:
    """The memory that a call takes on each of its devices, in addition to its inputs."""

    name: str
    devices: tuple[Device, ...]
    extra: int = 0  # bytes of unmanaged arguments, temporaries, and outputs with no donated block
    spares: tuple[TensorType, ...] = ()  # blocks to donate for outputs
    donated: tuple[int, ...] = ()  # the positions of the inputs that are donated


class CrowdedError(Exception):
    """Only another thread can make room, and the caller may not wait for one."""


def admit(memory: Memory, needs: Needs, inputs: list[Storage], *, may_wait: bool = True) -> Call:
    """Charges for a call and queues it, holding the inputs that it must upload or donate."""
    crowded, deadline = False, None
    while True:
        with memory:
            memory.check_open()
            missing = _ready_inputs(memory, needs, inputs)
            accounts = memory.ledger.accounts_of(needs.devices)
            total = needs.extra + sum(t.device_bytes for t in needs.spares)
            total += sum(storage.type.device_bytes for storage in missing)
            attempt = _Attempt(memory, accounts, inputs, total, _wanted(needs, missing))
            if shortage := attempt.beyond_pins():
                if not may_wait:
                    raise CrowdedError
                deadline = deadline or time.monotonic() + PIN_PATIENCE
                attempt.wait_for_pins(needs.name, shortage, deadline)
                continue
            # XLA cannot take a `mapped` array as a donation, so it is evicted and uploaded anew.
            obstacle: Call | Storage | Account | None
            obstacle = next((inputs[i] for i in needs.donated if inputs[i].mapped), None)
            obstacle = obstacle or attempt.clear_way()
            crowded |= attempt.evicted
            if obstacle is None:
                return attempt.commit(needs, missing, crowded)
            attempt.return_blocks()
            if isinstance(obstacle, Storage):
                holds.hold(memory, obstacle, exclusive=True)
            elif isinstance(obstacle, Account):
                if not may_wait:
                    raise CrowdedError
                attempt.wait_for_holders(needs.name, obstacle)
        if isinstance(obstacle, Call):
            memory.wait_for(obstacle)
        elif isinstance(obstacle, Storage):
            try:
                moves.evict(obstacle)
            finally:
                with memory:
                    holds.unhold(memory, obstacle)
        deferred.check()


def admit_at_once(memory: Memory, needs: Needs, inputs: list[Storage]) -> Call | None:
    """A fast `admit` for one device and no idle blocks. None if it must upload, evict or wait."""
    if memory.forked:
        return None
    running = memory.running
    with memory.lock:
        most_dropped = 0 if needs.extra > memory.budget // 1024 else _MOST_DROPPED
        if len(running) >= _BATCH or len(memory.dropped) > most_dropped:
            memory.settle()
        accounts = memory.ledger.accounts_of(needs.devices)
        is_full = accounts[0].used + needs.extra > memory.budget or len(running) >= MOST_RUNNING
        if is_full or memory.closed:
            return None
        for s in inputs:
            if s.array is None or s.busy or s.fate or s.stale or s.owner is not memory:
                return None
        call = Call(accounts, needs.extra, needs.name)
        filing.begin(memory, call, inputs, needs.extra)
    return call


def _ready_inputs(memory: Memory, needs: Needs, inputs: list[Storage]) -> list[Storage]:
    """Waits until the inputs can all be held, and returns those that are not resident."""
    donated = [inputs[i] for i in needs.donated]
    while True:
        for storage in inputs:
            check_usable(memory, storage)
            if storage.type.devices != needs.devices:
                raise StateError(f"Buffer {storage} moved to other devices during {needs.name}.")
        missing = list(dict.fromkeys(s for s in inputs if s.array is None))
        if not (
            any(storage.busy for storage in inputs)
            or any(storage.readers for storage in missing)
            or any(holds.is_blocked(memory, s, exclusive=True) for s in donated)
        ):
            return missing
        memory.wait()


def check_usable(memory: Memory, storage: Storage) -> None:
    if storage.owner is not memory:
        raise UsageError(
            f"Buffer {storage} belongs to another pool. A call takes the buffers of one pool: "
            "copy this one over with pool.put(buffer)."
        )
    storage.check()
    if storage.stale:
        raise StateError(f"Buffer {storage} {storage.stale}.")


def _wanted(needs: Needs, missing: list[Storage]) -> dict[TensorType, int]:
    kinds = [storage.type.kind for storage in missing if is_reusable(storage.type)]
    return Counter([*needs.spares, *kinds]) if kinds or needs.spares else {}


class _Attempt:
    """One try at admission, within one hold of the lock."""

    def __init__(
        self,
        memory: Memory,
        accounts: Sequence[Account],
        inputs: list[Storage],
        total: int,
        wanted: dict[TensorType, int],
    ) -> None:
        self.memory, self.accounts, self.total, self.wanted = memory, accounts, total, wanted
        self.order, self.inputs = inputs, set(inputs)
        self.blocks: dict[TensorType, list[Block]] = {}
        self.short = total  # bytes left to charge, after the idle blocks that were claimed
        self.evicted = False

    def beyond_pins(self) -> Account | None:
        """The account of a device where the call cannot fit even if all unpinned data goes."""
        budget = self.memory.budget
        crowded = (a for a in self.accounts if a.used + self.total > budget)
        return next((a for a in crowded if self._need() + self._pinned_bytes(a) > budget), None)

    def clear_way(self) -> Call | Storage | Account | None:
        """Frees what device memory it can without I/O, and returns None if the call then fits.

        Otherwise it returns a call to wait for, a storage to spill, or the account of a device on
        which other threads hold everything.
        """
        memory, running = self.memory, self.memory.running
        if len(running) >= MOST_RUNNING:
            return running[0]
        self._claim()
        if coming := self._coming_block():
            return coming
        for account in self.accounts:
            while account.used + self.short > memory.budget:
                if block := memory.idle.oldest(account.device):
                    memory.idle.drop(block)
                    continue
                if running and self._should_wait(account):
                    return running[0]
                victim = account.policy.victim(self._is_free, self.total)
                if running and not (victim and self._is_comparable(victim)):
                    return running[0]
                if victim is None:
                    return account
                self.evicted = True
                if victim.lower is None:
                    return victim
                memory.detach(victim, reuse=True)
                self._claim()
        return None

    def commit(self, needs: Needs, missing: list[Storage], crowded: bool) -> Call:
        memory = self.memory
        call = Call(self.accounts, self.total, needs.name)
        call.missing, call.blocks, call.evicted_for = missing, self.blocks, self.total * crowded
        filing.begin(memory, call, self.order, self.short)
        if self.wanted:
            hits = sum(map(len, self.blocks.values()))
            misses = sum(self.wanted.values()) - hits
            memory.ledger.count_reuse(hits, misses)
            memory.idle.age(self.accounts[0].device, missed=misses > 0)
        donated = [self.order[i] for i in needs.donated]
        for storage in dict.fromkeys(missing + donated):
            holds.hold(memory, storage, exclusive=True)
        for storage in donated:
            if storage.producer is not None:
                storage.producer.heir = call
        return call

    def return_blocks(self) -> None:
        for blocks in self.blocks.values():
            for block in blocks:
                self.memory.idle.add(block)

    def wait_for_pins(self, name: str, account: Account, deadline: float) -> None:
        hopeless = self._need() > self.memory.budget or not self.memory.others_pin()
        if hopeless or time.monotonic() > deadline:
            raise refusal(self.memory, name, self._need(), account, self._pinned(account))
        self.memory.wait()

    def wait_for_holders(self, name: str, account: Account) -> None:
        if not self.memory.holders.keys() - {threading.get_ident()}:
            raise refusal(self.memory, name, account.used + self.total, account, [])
        self.memory.wait()

    def _claim(self) -> None:
        for kind, count in self.wanted.items():
            claimed = self.blocks.setdefault(kind, [])
            claimed += (blocks := self.memory.idle.take_many(kind, count - len(claimed)))
            self.short -= len(blocks) * kind.device_bytes

    def _coming_block(self) -> Call | None:
        """A running call that will free a wanted block. Not the last: it keeps the device busy."""
        lacking = {kind for kind, n in self.wanted.items() if len(self.blocks[kind]) < n}
        lacking = {kind for kind in lacking if self.memory.transport(kind).reuses_blocks}
        for call in list(self.memory.running)[:-1] if lacking else ():
            if any(storage.type.kind in lacking for storage in self.memory.orphans.get(call, ())):
                return call
        return None

    def _should_wait(self, account: Account) -> bool:
        """Whether to wait, not evict: several calls are running, or the only one frees enough."""
        calls = [call for call in self.memory.running if call.arrays or not call.dispatched]
        ended = (storage for call in calls for storage in self.memory.orphans.get(call, ()))
        freed = sum(call.charge for call in calls) + sum(s.type.device_bytes for s in ended)
        return len(calls) > 1 or account.used + self.short - freed <= self.memory.budget

    def _is_comparable(self, victim: Storage) -> bool:
        """Whether `victim` is near enough to the request's size that evicting beats waiting."""
        return self.total // 16 <= victim.type.device_bytes <= OVERSIZE * self.total

    def _is_free(self, storage: Storage) -> bool:
        held = storage.busy or storage.readers or storage.is_running
        return not (held or storage in self.inputs)

    def _need(self) -> int:
        return self.total + sum(s.type.device_bytes for s in self.inputs if s.array is not None)

    def _pinned(self, account: Account) -> list[Storage]:
        return [storage for storage in account.pinned if storage not in self.inputs]

    def _pinned_bytes(self, account: Account) -> int:
        return sum(storage.type.device_bytes for storage in self._pinned(account))


def refusal(
    memory: Memory, name: str, need: int, account: Account, pinned: list[Storage]
) -> OutOfBudgetError:
    held = sum(storage.type.device_bytes for storage in pinned)
    pins, remedy = "nothing is pinned", "Use"
    if pinned:
        largest = sorted(pinned, key=lambda storage: -storage.type.device_bytes)
        names = ", ".join(map(str, largest[:5])) + (", ..." if len(largest) > 5 else "")
        pins, remedy = f"{format_size(held)} of it is pinned: {names}", "Unpin them, or use"
    return OutOfBudgetError(
        f"{name[0].upper()}{name[1:]} needs {format_size(need)} on {account.device}. The budget is "
        f"{format_size(memory.budget)}, and {pins}. {remedy} budget={suggest_size(need + held)}."
    )
