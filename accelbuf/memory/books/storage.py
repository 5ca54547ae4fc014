"""The records that a pool keeps: one for each array, and one for each running call."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax

from accelbuf.errors import BufferFreedError
from accelbuf.memory.tiers.media import Medium
from accelbuf.tensor_type import TensorType

if TYPE_CHECKING:
    from accelbuf.memory.books.ledger import Account, Block
    from accelbuf.memory.books.state import Memory


class Residency(enum.StrEnum):
    """The fastest tier that holds a buffer's values."""

    DEVICE = "device"
    HOST = "host"
    DISK = "disk"
    FREED = "freed"


class Storage:
    """One array, and the tiers that hold a valid copy of it. Changed under the pool's lock."""

    __slots__ = (
        "__weakref__", "array", "borrowed", "busy", "call", "cold_hits", "disk", "fate", "host",
        "last_use", "leased", "mapped", "memory", "name", "pins", "producer", "read_only",
        "readers", "references", "reusable", "shared", "spared", "stale", "type", "version",
    )  # fmt: skip

    def __init__(
        self,
        memory: Memory,
        type: TensorType,
        name: str | None = None,
        array: jax.Array | None = None,
        producer: Call | None = None,
    ) -> None:
        self.memory = memory
        self.type = type
        self.name = name
        self.array = array
        self.host: Medium | None = None
        self.disk: Medium | None = None

        self.version = 0  # counts changes to its values
        self.references = 1  # handles
        self.fate: str | None = None  # why it is gone, as the end of a sentence
        self.reusable = True  # whether its blocks should wait for another use once it is gone
        self.read_only: str | None = None  # why it refuses writes and donation
        self.stale: str | None = None  # why it cannot be read just now

        # Holds. `busy` excludes all others, so no move can miss a write.
        self.busy = False
        self.readers = self.pins = 0
        self.leased = False  # to the running cut program, which chooses when it is evicted
        self.call = producer  # the latest call to use `array`
        self.producer = producer  # the call that makes `array`, until it is known to have succeeded

        self.shared = False  # code outside the pool has seen `array`, and may still hold its memory
        self.borrowed = False  # `array` is the caller's, never to be deleted or reused
        self.mapped = False  # `array` cannot be donated; see `transfer.blank`
        self.last_use = self.cold_hits = self.spared = 0  # the eviction policy's

    @property
    def residency(self) -> Residency:
        if self.fate is not None:
            return Residency.FREED
        if self.array is not None:
            return Residency.DEVICE
        return Residency.DISK if self.host is None else Residency.HOST

    @property
    def lower(self) -> Medium | None:
        return self.host or self.disk

    @property
    def is_running(self) -> bool:
        return self.call is not None and not self.call.done

    def check(self) -> None:
        if self.fate is not None:
            raise BufferFreedError(f"Buffer {self} {self.fate}.")

    def __str__(self) -> str:
        return f"{self.name!r} ({self.type})" if self.name else str(self.type)


class Call:
    """Work that holds device memory, from its admission until the device has finished it."""

    # Set only by a call that needed them.
    error: Exception | None = None
    heir: Call | None = None  # a later call, to which an output of this one was donated
    missing: Sequence[Storage] = ()  # inputs that it has yet to upload
    blocks: dict[TensorType, list[Block]] | None = None  # idle blocks that it has claimed
    evicted_for = 0  # the bytes that it asked for, if something was evicted to admit it

    def __init__(self, accounts: Sequence[Account], charge: int, name: str) -> None:
        self.accounts = accounts
        self.name = name
        self.charge = charge  # reserved bytes that no storage owns
        self.dispatched = self.done = False
        self.arrays: Sequence[jax.Array] = ()
        self.outputs: Sequence[Storage] = ()
        self.orphans: Sequence[Storage] = ()  # released when this call is done with them

    def crowds(self, type: TensorType) -> bool:
        """Whether a storage that it brings is to blame for an eviction. A bias never is."""
        return 0 < self.evicted_for < 64 * type.device_bytes

    def witness(self) -> Any:
        """An array whose readiness shows that the call is over, or a call that has none yet."""
        call: Call | None = self
        while call is not None:
            if not call.dispatched:
                return call
            for array in call.arrays:
                if not array.is_deleted():
                    return array
            call = call.heir
        return None
