"""The record that a pool keeps of each array."""

from __future__ import annotations

import enum

import jax

from accelbuf.errors import BufferFreedError
from accelbuf.memory.allocator.dispatch import Dispatch
from accelbuf.memory.tiers.media import Medium
from accelbuf.tensor_type import TensorType

Place = tuple[int, int]  # in a stack: the first row, and the height of a band or 0 for a layer


class Residency(enum.StrEnum):
    """The fastest tier that holds a buffer's values."""

    DEVICE = "device"
    HOST = "host"
    DISK = "disk"
    FREED = "freed"


class Storage:
    """One array, and the tiers that hold a valid copy of it. Changed under the pool's lock."""

    __slots__ = (
        "__weakref__",
        "array",
        "borrowed",
        "busy",
        "call",
        "cold_hits",
        "disk",
        "excerpted",
        "fate",
        "host",
        "last_use",
        "mapped",
        "name",
        "owner",
        "passed_over",
        "pins",
        "producer",
        "read_only",
        "readers",
        "references",
        "reusable",
        "rows",
        "shared",
        "stale",
        "type",
        "version",
    )  # fmt: skip

    def __init__(
        self,
        owner: object,
        type: TensorType,
        name: str | None = None,
        array: jax.Array | None = None,
        producer: Dispatch | None = None,
    ) -> None:
        self.owner = owner  # its pool's allocator state; see `memory_of`
        self.type = type
        self.name = name
        self.array = array
        self.host: Medium | None = None
        self.disk: Medium | None = None

        # Copies of layers that are stacked in it, or of bands. Each is valid for one version.
        self.rows: dict[Place, Storage] | None = None

        self.version = 0  # counts changes to its values
        self.references = 1  # handles
        self.fate: str | None = None  # why it is gone, as the end of a sentence
        self.reusable = True  # whether its blocks should wait for another use once it is gone
        self.read_only: str | None = None  # why it refuses writes and donation
        self.stale: str | None = None  # why it cannot be read just now

        # Holds. `busy` excludes all others, so no move can miss a write.
        self.busy = False
        self.readers = self.pins = 0
        self.call = producer  # the latest call to use `array`
        self.producer = producer  # the call that makes `array`, until it is known to have succeeded

        self.shared = False  # code outside the pool has seen `array`, and may still hold its memory
        self.borrowed = False  # `array` is the caller's, never to be deleted or reused
        self.mapped = False  # `array` is in pages that XLA does not own, so cannot be donated
        self.last_use = self.cold_hits = self.passed_over = 0  # the eviction policy's
        self.excerpted = 0  # bytes of it that views have uploaded since it was last resident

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
    def is_only_in_file(self) -> bool:
        """Whether a user's file is all that it has off the device."""
        return self.host is None and self.disk is not None and self.disk.is_users_file

    @property
    def is_running(self) -> bool:
        return self.call is not None and not self.call.done

    @property
    def has_earned_upload(self) -> bool:
        """Whether its views have cost as much as uploading it whole, which may then stay."""
        return self.excerpted >= self.type.nbytes

    # Its copies change only through these, which `Memory` calls while it holds the pool's lock.

    def attach(self, array: jax.Array, *, mapped: bool = False, borrowed: bool = False) -> None:
        """Takes a device copy of the values that it has."""
        self.array, self.mapped, self.borrowed, self.excerpted = array, mapped, borrowed, 0

    def detach(self) -> None:
        self.array = self.call = self.producer = None
        self.shared = self.borrowed = self.mapped = False

    def renew(self, type: TensorType, array: jax.Array | None, producer: Dispatch | None) -> None:
        """Takes new values, which `producer` may still be making."""
        self.type, self.array = type, array
        self.call = self.producer = producer
        self.version += 1

    def add_lower(self, medium: Medium, *, host: bool) -> None:
        if host:
            self.host = medium
        else:
            self.disk = medium

    def drop_lower(self, *, host: bool, disk: bool) -> None:
        if host and self.host is not None:
            self.host.release(reuse=self.reusable)
            self.host = None
        if disk and self.disk is not None:
            self.disk.release(reuse=self.reusable)
            self.disk = None

    def check(self) -> None:
        if self.fate is not None:
            raise BufferFreedError(f"Buffer {self} {self.fate}.")

    def __str__(self) -> str:
        return f"{self.name!r} ({self.type})" if self.name else str(self.type)
