"""Finds what an upload is issued from: page-locked memory, for whatever may cross again."""

from collections.abc import Callable

import jax

from accelbuf.dtypes import HostArray
from accelbuf.layout.strided import Layout
from accelbuf.memory.books.storage import Storage
from accelbuf.memory.device import moves
from accelbuf.memory.tiers import page_locked
from accelbuf.memory.tiers.media import Medium
from accelbuf.memory.tiers.page_locked import allowance
from accelbuf.memory.tiers.segments import Segments
from accelbuf.memory.transports import transfer
from accelbuf.tensor_type import TensorType

Read = Callable[[Medium, Layout, TensorType], transfer.Shards]


class Staged(Medium):
    """The values of a new storage, ready to be uploaded as they are."""

    fleeting = True

    def __init__(self, values: transfer.Shards | jax.Array) -> None:
        self.values = values

    def read(self, layout: Layout, out: HostArray) -> None:
        raise NotImplementedError


def source_of(storage: Storage, read: Read, *, keep: bool) -> transfer.Shards | jax.Array:
    """The values of a storage that is held exclusively.

    With `keep`, those from a user's file stay in the host tier if it has room to spare.
    """
    type, lower = storage.type, storage.lower
    assert lower is not None
    if isinstance(lower, Staged):
        return lower.values
    whole = lower.array
    if whole is not None and whole.is_fully_addressable and not storage.memory.is_addressable(type):
        return whole
    if lower.fleeting or not storage.memory.is_staged(type):
        # For one crossing, a page-locked copy would only repeat the staging that XLA does.
        return read(lower, type.raw_layout, type)
    if not (keep and is_worth_keeping(storage)):
        return part_of(lower, type.raw_layout, type, read)
    shards = read(lower, type.raw_layout, type)
    moves.keep_on_host(storage, shards)
    locked = storage.host.page_locked(type.raw_layout, type) if storage.host else None
    return _locked_if_possible(type, shards) if locked is None else locked


def part_of(
    medium: Medium, layout: Layout, type: TensorType, read: Read
) -> transfer.Shards | jax.Array:
    """The raw `layout` of a held medium. The host tier keeps it page-locked if it can."""
    if (locked := medium.page_locked(layout, type)) is not None:
        return locked
    shards = read(medium, layout, type)
    if isinstance(medium, Segments) and medium.can_keep(layout) and allowance.may_keep(type.nbytes):
        # Awaited, this once, because the only other copy is about to be dropped.
        locked = page_locked.finished(transfer.page_lock(type, shards))
        if locked is not None:
            medium.keep(layout, locked)
        return shards if locked is None else locked
    return _locked_if_possible(type, shards)


def is_worth_keeping(storage: Storage) -> bool:
    """Whether it is only in a user's file, and the host tier has room without evicting."""
    is_alone = storage.host is None and storage.disk is not None and storage.disk.is_users_file
    return is_alone and storage.memory.host.has_room(storage.type.nbytes)


def _locked_if_possible(type: TensorType, shards: transfer.Shards) -> transfer.Shards | jax.Array:
    locked = transfer.page_lock(type, shards)
    return shards if locked is None else locked
