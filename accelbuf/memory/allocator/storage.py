"""The record that a pool keeps of each array."""

from __future__ import annotations

import enum

import jax

from accelbuf.errors import BufferFreedError
from accelbuf.memory.allocator.dispatch import Dispatch
from accelbuf.memory.tiers.media import Medium
from accelbuf.tensor_type import TensorType

Place = tuple[int, int]  # a part of a stacked array: (first row, band height or 0 for one layer)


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

        # Cached copies of single layers or bands of rows. Each is valid for one `version`.
        self.rows: dict[Place, Storage] | None = None

        self.version = 0  # counts changes to the array's values
        self.references = 1  # the number of handles on this storage
        self.fate: str | None = None  # once freed, the reason, which completes "Buffer x ..."
        self.reusable = True  # whether its memory may be kept for reuse once it is freed
        self.read_only: str | None = None  # if set, the reason for refusing writes and donation
        self.stale: str | None = None  # if set, the reason why the values cannot be read just now

        # Holds: `busy` is exclusive and `readers` are shared, so no move can miss a write.
        self.busy = False
        self.readers = self.pins = 0
        self.call = producer  # the latest call to use `array`
        self.producer = producer  # the call that makes `array`, until it is known to have succeeded

        self.shared = False  # code outside the pool has seen `array`, and may still hold its memory
        self.borrowed = False  # `array` is the caller's, never to be deleted or reused
        self.mapped = False  # `array` is in pages that XLA does not own, so cannot be donated
        self.last_use = self.cold_hits = self.passed_over = 0  # kept by the eviction policy
        self.excerpted = 0  # bytes uploaded through views since the storage was last resident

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
        """Whether the storage's only copy off the device is in a user's file."""
        return self.host is None and self.disk is not None and self.disk.is_users_file

    @property
    def is_running(self) -> bool:
        return self.call is not None and not self.call.done

    @property
    def has_earned_upload(self) -> bool:
        """Whether views have uploaded as many bytes as it has, so uploading it whole would pay."""
        return self.excerpted >= self.type.nbytes

    # A storage's copies change only through these methods, called under the pool's lock.

    def attach(self, array: jax.Array, *, mapped: bool = False, borrowed: bool = False) -> None:
        """Sets `array` as the device copy of the storage's current values."""
        self.array, self.mapped, self.borrowed, self.excerpted = array, mapped, borrowed, 0

    def detach(self) -> None:
        self.array = self.call = self.producer = None
        self.shared = self.borrowed = self.mapped = False

    def renew(self, type: TensorType, array: jax.Array | None, producer: Dispatch | None) -> None:
        """Gives the storage a new version of its values, which `producer` may still be making."""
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
