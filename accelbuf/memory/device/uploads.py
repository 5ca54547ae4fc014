"""Brings an admitted call's missing inputs to the device."""

import time
from collections.abc import Collection, Iterator
from typing import Any

import jax

from accelbuf.memory.books.calls import Call
from accelbuf.memory.books.idle import Block
from accelbuf.memory.books.ledger import is_reusable
from accelbuf.memory.books.state import Memory
from accelbuf.memory.books.storage import Storage
from accelbuf.memory.device import kernels, moves, read_ahead, staging
from accelbuf.memory.device.read_ahead import ReadAhead
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.transports import transfer
from accelbuf.sizes import MiB

_LARGEST_BATCH = 256 * MiB  # a batch's sources are all on the host at once


def upload_missing(
    memory: Memory, call: Call, donated: Collection[Storage] = (), ahead: ReadAhead | None = None
) -> None:
    """Uploads `call.missing`, and ends the hold on each but the `donated`.

    Given `ahead`, the uploads are part of a program's pipeline: they are queued and not awaited.
    Otherwise each batch is awaited, so that a failure leaves its storages where they were.
    """
    if not call.missing:
        return
    keep = ahead is not None or _will_return(memory, call.missing)
    for batch in _batches(memory, list(call.missing)):
        start, mapped = time.perf_counter(), False
        sources: list[Any] = []
        with jax.profiler.TraceAnnotation("accelbuf.upload"):
            if _is_written_in_place(memory, batch[0]):
                block = call.take_block(batch[0].type.kind)
                array, mapped = _write_in_place(batch[0], block, batch[0] in donated)
                arrays = [array]
            else:
                read = ahead.take if ahead else read_ahead.read
                sources = [staging.source_of(storage, read, keep=keep) for storage in batch]
                arrays = _issue(call, batch, sources, awaited=ahead is None)
        with memory:
            for storage, array in zip(batch, arrays, strict=True):
                memory.arrive(storage, array, call, mapped=mapped)
                memory.history.note_upload(storage, start)
                start = time.perf_counter()
            if ahead is not None and sources:
                memory.queue_upload(call.name, batch, sources)
            call.missing = call.missing[len(batch) :]
            for storage in batch:
                if storage not in donated:
                    memory.unhold(storage)
        deferred.check()


def _will_return(memory: Memory, storages: Collection[Storage]) -> bool:
    """Whether what comes from a file is likely to be evicted, and so to be uploaded again."""
    wanted = [s for s in storages if memory.is_staged(s.type) and staging.is_worth_keeping(s)]
    if not wanted:
        return False
    with memory:
        held = sum(storage.type.device_bytes for storage in memory.live)
    return held > memory.budget or any(storage.last_use for storage in wanted)


def _batches(memory: Memory, storages: list[Storage]) -> Iterator[list[Storage]]:
    batch: list[Storage] = []
    size = 0
    for storage in storages:
        nbytes = _LARGEST_BATCH if _is_written_in_place(memory, storage) else storage.type.nbytes
        if batch and (size + nbytes >= _LARGEST_BATCH):
            yield batch
            batch, size = [], 0
        batch.append(storage)
        size += nbytes
    yield batch


def _issue(
    call: Call, batch: list[Storage], sources: list[Any], *, awaited: bool
) -> list[jax.Array]:
    for storage in batch:
        if block := call.take_block(storage.type.kind):
            block.array.delete()  # no transfer can target a block; the device's allocator reuses it
    arrays = transfer.issue(sources, [storage.type for storage in batch])
    try:
        for array in arrays if awaited else ():
            array.block_until_ready()
    except BaseException:
        for array in arrays:
            array.delete()
        raise
    return arrays


def _is_written_in_place(memory: Memory, storage: Storage) -> bool:
    return memory.is_addressable(storage.type) and is_reusable(storage.type)


def _write_in_place(
    storage: Storage, block: Block | None, will_donate: bool
) -> tuple[jax.Array, bool]:
    """On CPU, reads straight into a block. Returns the array, and whether it is mapped."""
    type, lower = storage.type, storage.lower
    assert lower is not None
    # Weights in a user's file are seldom changed, so seldom donated.
    mapped = not (
        lower.writable or lower.fleeting or storage.read_only or type.is_sharded or will_donate
    )
    if block is not None and block.mapped and (block.shared or not mapped):
        block.array.delete()
        block = None
    if block is None:
        array = transfer.blank(type, mapped=mapped)
    else:
        array, mapped = block.array, block.mapped
        if block.shared:
            (array,) = jax.block_until_ready(kernels.identity(type.kind)(array))
    try:
        transfer.overwrite(type, moves.reader(storage), array)
    except BaseException:
        array.delete()
        raise
    return array, mapped
