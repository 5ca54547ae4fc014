"""The eviction policy: which resident storage leaves a device next."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from accelbuf.memory.allocator.storage import Storage

OVERSIZE = 4
_MOST_SKIPPED = 4
_PROVING_HITS = 3  # uses before a cold storage may turn hot; one visit can make a few in a row


class Policy:
    """LIRS (Jiang and Zhang, 2002), with times of last use in place of its stack.

    A loop over more than fits always evicts, under LRU, just what it needs next. Here storages are
    hot or cold, and the cold ones go first. A newcomer is hot if there was room for it, or if it
    came back sooner than the oldest hot storage was reused; that one then turns cold. So a loop
    keeps a fixed share resident, while a working set that changes still takes over.

    Every operation takes constant time, but for stepping over storages that are in use.
    """

    def __init__(self) -> None:
        self._hot: OrderedDict[Storage, None] = OrderedDict()  # least recently used first
        self._cold: OrderedDict[Storage, None] = OrderedDict()
        self._clock = 0

    def add(self, storage: Storage, *, crowded: bool) -> None:
        """Adds a newly resident storage. `crowded` says that something was evicted for it."""
        storage.cold_hits = 0
        (self._cold if crowded and not self._displace(storage) else self._hot)[storage] = None
        storage.last_use = self._clock = self._clock + 1

    def add_all(self, storages: list[Storage]) -> None:
        """Adds, as hot, newly resident storages for which nothing had to be evicted."""
        hot = self._hot
        now = self._clock = self._clock + 1
        for storage in storages:
            hot[storage], storage.last_use = None, now

    def touch(self, storages: Iterable[Storage]) -> None:
        hot, cold = self._hot, self._cold
        now = self._clock = self._clock + 1
        for storage in storages:
            if storage in hot:
                hot.move_to_end(storage)
            elif storage in cold:
                cold.move_to_end(storage)
                storage.cold_hits += 1
                if storage.cold_hits >= _PROVING_HITS and self._displace(storage):
                    hot[storage] = cold.pop(storage)
            else:
                continue
            storage.last_use, storage.passed_over = now, 0

    def _displace(self, storage: Storage) -> bool:
        """Demotes hot storages staler than `storage`, up to its size. True if enough were."""
        hot, owed = self._hot, storage.type.device_bytes
        while owed > 0 and hot and next(iter(hot)).last_use < storage.last_use:
            oldest, _ = hot.popitem(last=False)
            self._cold[oldest], oldest.cold_hits = None, 0
            self._cold.move_to_end(oldest, last=False)
            owed -= oldest.type.device_bytes
        return owed <= 0

    def __iter__(self) -> Iterator[Storage]:
        return chain(self._cold, self._hot)

    def remove(self, storage: Storage) -> None:
        if self._hot.pop(storage, self) is self:
            self._cold.pop(storage, None)

    def remove_all(self, storages: list[Storage]) -> None:
        hot, cold = self._hot, self._cold
        for storage in storages:
            if hot.pop(storage, self) is self:
                cold.pop(storage, None)

    def victim(self, is_free: Callable[[Storage], bool], wanted: int) -> Storage | None:
        """The storage to evict for a request of `wanted` bytes.

        One far larger than the request is skipped in favour of smaller ones, until that has cost
        several times its own size: a loop over layers should not reload its embedding each lap.
        """
        skipped: list[Storage] = []
        for storage in filter(is_free, self):
            size = storage.type.device_bytes
            if size <= OVERSIZE * wanted or storage.passed_over >= OVERSIZE * size:
                for larger in skipped:
                    larger.passed_over += size
                return storage
            skipped.append(storage)
            if len(skipped) == _MOST_SKIPPED:
                break
        return skipped[0] if skipped else None
