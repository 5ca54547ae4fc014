"""A cut call takes the pool's lock to reserve its memory, and again to record its results.

In between it holds its arguments exclusively, and has its peak charged as one reservation. The
arguments' records then say where their copies were, and the slots say where they are.
"""

from collections.abc import Sequence

from accelbuf.compat.backend import Device
from accelbuf.execution.hot import SLAB, slabs_for
from accelbuf.execution.reservation import Reservation
from accelbuf.execution.shelf import Shelf
from accelbuf.execution.slots import Slot
from accelbuf.memory.allocator import filing, holds
from accelbuf.memory.allocator.state import Memory
from accelbuf.memory.allocator.storage import Place, Storage
from accelbuf.memory.device.admission import Needs, admit, check_usable
from accelbuf.memory.tiers.journal import Replacements
from accelbuf.memory.tiers.media import Medium
from accelbuf.scheduling.cells import Standing
from accelbuf.scheduling.commands import Register, Tier
from accelbuf.scheduling.scheduler import Schedule
from accelbuf.tensor_type import TensorType


def standing(
    storage: Storage, *, is_viewed: bool = False, is_given: bool = False, may_forfeit: bool = False
) -> Standing:
    """Tells the scheduler which tiers hold a storage. `is_given` marks state or a donated input."""
    host, disk = storage.host, storage.disk
    if disk is None:
        tier = None if host is None else Tier.HOST if host.writable else Tier.LENT
    elif not (disk.writable or disk.is_users_file):
        tier = Tier.LENT if host is None else Tier.HOST
    elif is_given and (disk.writable or (host is not None and may_forfeit)):
        tier = Tier.DISK if host is None else Tier.HOST
    else:
        tier = Tier.FILE if host is None else Tier.CACHED
    return Standing(
        storage.array is not None,
        tier,
        storage.pins > 0,
        is_viewed and storage.has_earned_upload,
        disk is not None and disk.writable and not is_given,
        may_forfeit and not storage.pins and tier is not Tier.LENT,
        1.0 if disk is None else disk.file_ratio,
    )


class Lease:
    """Holds a cut call's distinct arguments exclusively, once no earlier call is using them."""

    def __init__(
        self, memory: Memory, storages: Sequence[Storage], devices: tuple[Device, ...]
    ) -> None:
        self._memory, self._storages, self.devices = memory, list(storages), devices
        self._accounts = memory.ledger.accounts_of(devices)
        self._charge = 0  # the reserved bytes that no storage and no idle block accounts for

    def __enter__(self) -> "Lease":
        memory = self._memory
        with memory:
            memory.check_open()
            while [storage for storage in self._storages if storage.busy or storage.readers]:
                memory.wait()
            self._check()
            holds.hold_all(memory, self._storages)
        try:
            if calls := [s.call for s in self._storages if s.call is not None and not s.call.done]:
                for call in calls:
                    memory.wait_for(call)
                self._check()  # the call that computed an argument may have failed
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        with self._memory:
            for account in self._accounts:
                account.credit(self._charge)
            holds.unhold_all(self._memory, self._storages)

    def hold_rows(self, wanted: Sequence[tuple[Storage, Place, TensorType]]) -> list[Storage]:
        """Also holds cached layers or bands of the arguments, given as (stack, place, type)."""
        with self._memory.lock:
            rows = [self._memory.row_of(*each) for each in wanted]
            while [row for row in rows if row.busy]:  # another thread is evicting a row
                self._memory.wait()
            for row in rows:
                row.busy = True
        self._storages += rows
        return rows

    def hold_slabs(self, schedule: Schedule) -> dict[Register, tuple[Storage, Storage, int]]:
        """Also holds a row cache for each table with room. Gives (table, slab, scratch bytes)."""
        memory, storages = self._memory, self._storages
        tables = {register: storages[register - 1] for register in schedule.lookups}
        spare = schedule.start.room - schedule.peak
        with memory.lock:
            own = sum(s.type.device_bytes for s in storages if s.array is not None)
            others = self._accounts[0].used - memory.idle.bytes_on[self.devices[0]] - own
            wanted = slabs_for(
                schedule.lookups, tables, spare, memory.budget - others - schedule.peak
            )
        slabs = self.hold_rows([(tables[at], SLAB, each.slab) for at, each in wanted.items()])
        pairs = zip(wanted.items(), slabs, strict=True)
        return {at: (tables[at], slab, each.scratch) for (at, each), slab in pairs}

    def room(self) -> int:
        """The device bytes that this call may use: the budget, less other pinned storages."""
        pinned = 0
        with self._memory.lock:
            for account in (account for account in self._accounts if account.pinned):
                others = account.pinned.keys() - set(self._storages)
                pinned = max(pinned, sum(storage.type.device_bytes for storage in others))
        return self._memory.budget - pinned

    def reserve(self, name: str, peak: int) -> Reservation:
        """Reserves `peak` bytes. Raises `CrowdedError` where waiting for room might deadlock."""
        memory = self._memory
        resident = sum([s.type.device_bytes for s in self._storages if s.array is not None])
        blocks = Reservation(self.devices[0], resident, peak)
        with memory:
            for block in [each for each in memory.idle if each.kind.devices == self.devices]:
                self._charge += memory.idle.remove(block).kind.device_bytes
                if block.shared:
                    block.array.delete()
                else:
                    blocks.idle.add(block)
            blocks.claim(0)
            self._recharge(blocks.idle.bytes_on[self.devices[0]])
        needs = Needs(name, self.devices, peak - resident - self._charge)
        call = admit(memory, needs, [], may_wait=False)
        with memory:
            self._charge, call.charge = self._charge + call.charge, 0
            filing.withdraw(memory, call)
        return blocks

    # The methods below are called under the pool's lock, once no step or transfer is running.

    def give_back(self, slots: Sequence[Slot], shelf: Shelf, *, failed: bool) -> None:
        """Records where the storages' copies are now. After a failure, no new upload is trusted."""
        memory = self._memory
        for storage, slot in zip(self._storages, slots, strict=False):
            storage.excerpted += slot.excerpted
            if slot.lower is not storage.host and slot.lower is not storage.disk:
                self._file_lower(storage, slot.lower, shelf, failed=failed)
            if slot.array is storage.array and not (failed and _is_deleted(slot.array)):
                continue
            if storage.array is not None:  # the call has freed, reused or donated that array
                memory.delist(storage)
                storage.detach()
                self._charge += storage.type.device_bytes
            if slot.array is not None and not failed:
                storage.attach(slot.array, mapped=slot.mapped)
                memory.enlist(storage)
                self._charge -= storage.type.device_bytes
            elif failed and storage.lower is None:
                memory.end(storage, "was lost when a call failed after taking it over", reuse=False)
        memory.touch(self._storages)

    def lose(self, state: Sequence[Storage], name: str) -> None:
        for storage in state:
            fate = f"was lost when {name} failed part of the way, under atomic=False"
            self._memory.end(storage, fate, reuse=False)

    def adopt(self, type: TensorType, slot: Slot, shelf: Shelf, into: Storage | None) -> Storage:
        """Records a result as the new values of the storage `into`, or else as a new storage."""
        memory = self._memory
        storage = into or memory.adopt(Storage(memory, type))
        is_in_place = slot.lower is not None and slot.lower is storage.lower
        if into is not None:
            memory.detach(into, reuse=False)
            memory.drop_lower(into, host=not is_in_place, disk=into.disk is not slot.lower)
            into.renew(type, None, None)
        if slot.lower is not None and not is_in_place:
            shelf.take(slot.lower)
            memory.add_lower(storage, slot.lower, host=not slot.lower.on_disk)
        if slot.array is not None:
            storage.attach(slot.array)
            memory.enlist(storage)
            self._charge -= type.device_bytes
        return storage

    def replace_lower(self, replaced: Replacements) -> None:
        for storage in self._storages if replaced else ():
            self._memory.replace_lower(storage, replaced)

    def keep_idle(self, blocks: Reservation) -> None:
        self._memory.ledger.count_reuse(blocks.hits, blocks.misses)
        for block in list(blocks.idle):
            self._memory.idle.add(blocks.idle.remove(block))
            self._charge -= block.kind.device_bytes

    def _file_lower(
        self, storage: Storage, lower: Medium | None, shelf: Shelf, *, failed: bool
    ) -> None:
        # After a failure, a copy of the storage's file may be incomplete, and is not needed.
        if lower is not None and not (failed and storage.lower is not None):
            shelf.take(lower)
            self._memory.add_lower(storage, lower, host=not lower.on_disk)

    def _recharge(self, nbytes: int) -> None:
        for account in self._accounts:
            account.credit(self._charge - nbytes)
        self._charge = nbytes

    def _check(self) -> None:
        for s in self._storages:
            if s.fate or s.stale or s.owner is not self._memory:
                check_usable(self._memory, s)


def _is_deleted(array: object) -> bool:
    return array is not None and bool(array.is_deleted())  # type: ignore[attr-defined]
