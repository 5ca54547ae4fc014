"""Freed device memory, kept for reuse by the next array of the same shape, dtype and sharding."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax

from accelbuf.compat.backend import Device
from accelbuf.tensor_type import TensorType

_PATIENCE = 8  # an idle block is freed after this many requests that idle blocks could not meet
_SLACK = 2


@dataclass(eq=False, slots=True)
class Block:
    """A freed device array that no running computation uses, so its memory can be reused."""

    array: jax.Array
    kind: TensorType
    shared: bool  # see `Storage.shared`
    mapped: bool  # see `Storage.mapped`
    since: int = 0


class IdleBlocks:
    """Freed device blocks, oldest first, kept for reuse by a result or an upload.

    A pool has one such store. A cut call has its own, so that it needs no lock to use the blocks.
    """

    def __init__(self, on_drop: Callable[[TensorType], None] | None = None) -> None:
        self._on_drop = on_drop
        self._all: dict[Block, None] = {}
        self._kinds: dict[TensorType, dict[Block, None]] = {}
        self._demand: weakref.WeakKeyDictionary[TensorType, int] = weakref.WeakKeyDictionary()
        self._failed_requests = 0
        self.bytes_on: Counter[Device] = Counter()

    def __iter__(self) -> Iterator[Block]:
        return iter(self._all)

    def oldest(self, device: Device) -> Block | None:
        return next((block for block in self._all if device in block.kind.devices), None)

    def is_wanted(self, kind: TensorType) -> bool:
        """Whether another idle block of `kind` would be used, going by the largest request."""
        return len(self._kinds.get(kind, ())) < self._demand.get(kind, 0) + _SLACK

    def add(self, block: Block) -> None:
        block.since = self._failed_requests
        self._all[block] = self._kinds.setdefault(block.kind, {})[block] = None
        for device in block.kind.devices:
            self.bytes_on[device] += block.kind.device_bytes

    def take(self, kind: TensorType, *, may_be_mapped: bool = True) -> Block | None:
        """Removes the newest suitable block, whose pages are the most likely to be in a cache."""
        for block in reversed(self._kinds.get(kind, {})):
            if may_be_mapped or not block.mapped:
                return self.remove(block)
        return None

    def take_many(self, kind: TensorType, count: int) -> list[Block]:
        self._demand[kind] = max(count, self._demand.get(kind, 0))
        return list(filter(None, (self.take(kind) for _ in range(count))))

    def age(self, device: Device, *, missed: bool) -> None:
        """Counts a request that `missed`, and frees blocks idle through `_PATIENCE` misses."""
        self._failed_requests += missed
        while (block := self.oldest(device)) and block.since + _PATIENCE <= self._failed_requests:
            self.drop(block)

    def drop(self, block: Block) -> None:
        self.remove(block).array.delete()
        if self._on_drop is not None:
            self._on_drop(block.kind)

    def clear(self) -> None:
        for block in list(self._all):
            self.drop(block)

    def remove(self, block: Block) -> Block:
        blocks = self._kinds[block.kind]
        del blocks[block], self._all[block]
        if not blocks:
            del self._kinds[block.kind]
        for device in block.kind.devices:
            self.bytes_on[device] -= block.kind.device_bytes
        return block
