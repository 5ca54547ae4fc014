"""Brings an admitted call's missing inputs to the device."""

import time
from collections.abc import Collection, Iterator

import jax

from accelbuf.memory.allocator import holds
from accelbuf.memory.allocator.calls import Call
from accelbuf.memory.allocator.ledger import is_reusable
from accelbuf.memory.allocator.state import Memory
from accelbuf.memory.allocator.storage import Storage
from accelbuf.memory.device import kernels, moves
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.transports.base import Landing, Transport
from accelbuf.sizes import MiB

_LARGEST_BATCH = 256 * MiB  # bytes uploaded at once; all of a batch is staged on the host


def upload_missing(memory: Memory, call: Call, donated: Collection[Storage] = ()) -> None:
    """Uploads `call.missing`, and releases the hold on each storage that is not `donated`.

    Each batch is awaited, so that a failure leaves its storages where they were.
    """
    if not call.missing:
        return
    transport = memory.transport(call.missing[0].type)
    keep = transport.keeps_files and _will_return(memory, call.missing)
    for batch in _batches(list(call.missing)):
        start = time.perf_counter()
        with jax.profiler.TraceAnnotation("accelbuf.upload"), jax.core.eval_context():
            for storage in batch if keep else ():
                if storage.is_only_in_file:
                    moves.keep_on_host(storage)
            landings = [_landing(transport, call, s, will_donate=s in donated) for s in batch]
            arrays = transport.bring(list(map(moves.whole_of, batch)), landings)
        with memory:
            for storage, array, landing in zip(batch, arrays, landings, strict=True):
                memory.arrive(storage, array, call, mapped=landing is not None and landing.mapped)
                memory.history.note_upload(storage, start)
                start = time.perf_counter()
            call.missing = call.missing[len(batch) :]
            for storage in batch:
                if storage not in donated:
                    holds.unhold(memory, storage)
        deferred.check()


def _will_return(memory: Memory, storages: Collection[Storage]) -> bool:
    """Whether inputs read from a user's file are likely to be evicted, and so uploaded again."""
    wanted = [storage for storage in storages if storage.is_only_in_file]
    if not wanted:
        return False
    with memory:
        held = sum(storage.type.device_bytes for storage in memory.live)
    return held > memory.budget or any(storage.last_use for storage in wanted)


def _batches(storages: list[Storage]) -> Iterator[list[Storage]]:
    batch: list[Storage] = []
    size = 0
    for storage in storages:
        if batch and (size + storage.type.nbytes >= _LARGEST_BATCH):
            yield batch
            batch, size = [], 0
        batch.append(storage)
        size += storage.type.nbytes
    yield batch


def _landing(
    transport: Transport, call: Call, storage: Storage, *, will_donate: bool
) -> Landing | None:
    """The block that a CPU upload writes into, or None for `device_put`. Frees an unfit block."""
    type, lower, block = storage.type, storage.lower, call.take_block(storage.type.kind)
    assert lower is not None
    if not (is_reusable(type) and transport.is_addressable(type)):
        if block is not None:
            block.array.delete()  # `device_put` cannot target a block, but can reuse freed memory
        return None
    # Weights from a user's file are seldom donated, so they go in undonatable huge pages.
    mapped = not (
        lower.writable or lower.fleeting or storage.read_only or type.is_sharded or will_donate
    )
    if block is not None and block.mapped and (block.shared or not mapped):
        block.array.delete()
        block = None
    if block is None:
        return Landing(None, mapped)
    if block.shared:
        return Landing(kernels.identity(type.kind)(block.array)[0].block_until_ready(), False)
    return Landing(block.array, block.mapped)
