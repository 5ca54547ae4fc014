"""What a register holds while a schedule is replayed."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import jax

from accelbuf.memory.allocator.dispatch import Dispatch
from accelbuf.memory.allocator.storage import Storage
from accelbuf.memory.tiers.media import Medium
from accelbuf.memory.transports.base import Staged
from accelbuf.tensor_type import TensorType


class Step(Dispatch):
    """A dispatched step, and the bytes that are free again once it has finished."""

    dispatched = True

    def __init__(self, name: str, arrays: Sequence[jax.Array], nbytes: int, start: float) -> None:
        self.name, self.arrays, self.temporaries, self.started = name, arrays, nbytes, start


class Slot:
    """The copies of one value. Defaults are class attributes, as a call makes hundreds of slots."""

    # On the device. While a thread uploads the array, `arriving` has the future and an index in it.
    array: Any = None
    arriving: tuple[Future[list[jax.Array]], int] | None = None
    type: TensorType
    mapped = False  # see `transfer.blank`
    shared = False  # see `Storage.shared`
    maker: Step | None = None

    # Off the device.
    lower: Medium | None = None
    file: Medium | None = None  # the user's file, if `lower` is only a copy of it
    staged: Staged | None = None  # host data prepared for a coming upload
    leaving: Any = None  # a download that has started, until its `Finish` command

    shift = 0
    fetched: Any = None
    storage: Storage | None = None  # set if the value is one of the call's arguments
    excerpted = 0  # see `Storage.excerpted`

    @property
    def label(self) -> str:
        """The value's name in the timeline."""
        storage = self.storage
        return self.type.text if storage is None or storage.name is None else str(storage)
