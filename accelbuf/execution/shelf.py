"""The host and disk copies that one cut call makes."""

from accelbuf.memory.allocator.state import Memory
from accelbuf.memory.allocator.storage import Storage
from accelbuf.memory.device import moves
from accelbuf.memory.tiers.media import Medium
from accelbuf.memory.transports.crew import Crew
from accelbuf.scheduling.commands import Tier
from accelbuf.tensor_type import TensorType


class Shelf:
    """Reference counts for a cut call's host and disk copies. Frees any that the pool leaves."""

    def __init__(self, memory: Memory, crew: Crew) -> None:
        self._memory, self._crew = memory, crew
        self.users: dict[Medium, int] = {}
        self.handed_over: set[Medium] = set()  # the state's copies, which may be updated in place
        self._borrowers: dict[Medium, int] = {}  # how many registers share an argument's copy
        self._owners: dict[Medium, Storage] = {}  # the storage that each forfeited copy came from
        self.has_overwritten = False  # whether any copy has been changed in place

    def forfeit(self, storage: Storage) -> None:
        """Lets the call overwrite or free a storage's copy, which stays attached until dropped."""
        if storage.host is not None and storage.disk is not None:
            with self._memory:
                self._memory.drop_lower(storage, host=False)
        if (medium := storage.lower) is not None and medium.writable:
            self.users[medium], self._owners[medium] = 1, storage

    def disown(self) -> None:
        """Detaches forfeited copies from their storages on commit, under the pool's lock."""
        while self._owners:
            self._memory.disown_lower(self._owners.popitem()[1])

    def new(self, type: TensorType, tier: Tier) -> Medium:
        """Allocates an unwritten copy in `tier`, or on disk if the host has no room after all."""
        medium = moves.on_host(self._memory, type) if tier is Tier.HOST else None
        medium = medium or self._memory.spill.allocate(type.nbytes, type.raw_dtype)
        self.users[medium] = 1
        return medium

    def cache(self, type: TensorType, file: Medium) -> Medium | None:
        if (medium := moves.cache_of(self._memory, type, file)) is not None:
            self.users[medium] = 1
        return medium

    def is_private(self, medium: Medium) -> bool:
        """Whether `medium` is writable and only one register uses it, so it may change in place."""
        users = self._borrowers if medium in self.handed_over else self.users
        return medium.writable and users.get(medium) == 1

    def share(self, medium: Medium, *, hands_over: bool) -> None:
        if medium not in self.users or hands_over or medium in self._borrowers:
            self._borrowers[medium] = self._borrowers.get(medium, self.users.get(medium, 1) - 1) + 1
        if hands_over:
            self.handed_over.add(medium)
        if medium in self.users:
            self.users[medium] += 1

    def drop(self, medium: Medium) -> None:
        """Drops a reference to `medium`. The last frees it, unless it is the caller's own copy."""
        if medium in self._borrowers:
            self._borrowers[medium] -= 1
        if medium not in self.users:
            return
        if self.users[medium] > 1:
            self.users[medium] -= 1
            return
        self._crew.settle(medium)
        del self.users[medium]
        with self._memory.lock:
            if medium in self._owners:
                self._memory.disown_lower(self._owners.pop(medium))
            medium.release(reuse=True)
        if medium.on_disk:
            self._memory.spill.sweep()

    def take(self, medium: Medium) -> None:
        """Hands a copy over to the pool."""
        del self.users[medium]

    def clear(self) -> None:
        """Frees the copies that the call still owns. Needs the pool's lock, and a stopped crew."""
        for medium in self.users.keys() - self._owners.keys():
            medium.release(reuse=True)
        self.users.clear()
        self._owners.clear()
