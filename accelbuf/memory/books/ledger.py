"""The account of one device: every byte is charged here before it is allocated."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from dataclasses import dataclass

import jax

from accelbuf.compat.backend import Device
from accelbuf.memory.books.policy import Policy
from accelbuf.memory.books.storage import Storage
from accelbuf.sizes import MiB
from accelbuf.tensor_type import TensorType

SMALLEST_REUSED = MiB  # below this, fresh memory costs less than finding and donating a block
_PATIENCE = 8  # an idle block goes after this many requests that it could not serve
_SLACK = 2


class Account:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.used = self.peak = 0
        self.to_device = self.from_device = 0
        self.policy = Policy()  # resident storages, but for the pinned and the leased
        self.pinned: dict[Storage, None] = {}
        self.leased: dict[Storage, None] = {}
        self.idle: OrderedDict[Block, None] = OrderedDict()  # oldest first
        self.idle_bytes = 0

    def charge(self, nbytes: int) -> None:
        self.used = used = self.used + nbytes
        if used > self.peak:
            self.peak = used


@dataclass(eq=False, slots=True)
class Block:
    """Finished device memory whose values nobody wants."""

    array: jax.Array
    kind: TensorType
    accounts: tuple[Account, ...]
    shared: bool  # see `Storage.shared`
    mapped: bool
    since: int = 0


def is_reusable(type: TensorType) -> bool:
    # What is idle differs between processes, which must all run the same programs.
    return type.device_bytes >= SMALLEST_REUSED and type.sharding.is_fully_addressable


class IdleBlocks:
    """Blocks waiting to become an output or an upload. They stay charged until they are dropped."""

    def __init__(self) -> None:
        self.hits = self.misses = 0
        self._kinds: dict[TensorType, dict[Block, None]] = {}
        self._demand: weakref.WeakKeyDictionary[TensorType, int] = weakref.WeakKeyDictionary()
        self._failed_requests = 0

    def count(self, kind: TensorType) -> int:
        return len(self._kinds.get(kind, ()))

    def is_wanted(self, kind: TensorType) -> bool:
        """Whether one more is likely to be used: no request has asked for many more at once."""
        return self.count(kind) < self._demand.get(kind, 0) + _SLACK

    def add(self, block: Block) -> None:
        block.since = self._failed_requests
        self._kinds.setdefault(block.kind, {})[block] = None
        for account in block.accounts:
            account.idle[block] = None
            account.idle_bytes += block.kind.device_bytes

    def take(self, wanted: dict[TensorType, int]) -> dict[TensorType, list[Block]]:
        """As many of each kind as there are, newest first: their pages are the warmest."""
        taken = {}
        for kind, count in wanted.items():
            self._demand[kind] = max(count, self._demand.get(kind, 0))
            available = min(count, self.count(kind))
            taken[kind] = [
                self._remove(next(reversed(self._kinds[kind]))) for _ in range(available)
            ]
        return taken

    def record(self, hits: int, misses: int, account: Account) -> None:
        self.hits += hits
        self.misses += misses
        self._failed_requests += misses > 0
        while account.idle:
            oldest = next(iter(account.idle))
            if oldest.since + _PATIENCE > self._failed_requests:
                break
            self.drop(oldest)

    def drop(self, block: Block) -> None:
        discard(self._remove(block))

    def clear(self) -> None:
        for block in [block for blocks in self._kinds.values() for block in blocks]:
            self.drop(block)

    def _remove(self, block: Block) -> Block:
        blocks = self._kinds[block.kind]
        del blocks[block]
        if not blocks:
            del self._kinds[block.kind]
        for account in block.accounts:
            del account.idle[block]
            account.idle_bytes -= block.kind.device_bytes
        return block


def discard(block: Block) -> None:
    block.array.delete()
    for account in block.accounts:
        account.used -= block.kind.device_bytes
