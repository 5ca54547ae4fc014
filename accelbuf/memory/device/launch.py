"""The one place that runs compiled code: reserve, upload, donate, dispatch, commit."""

import time
from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import jax
import numpy as np

from accelbuf.compat import backend
from accelbuf.errors import StateError
from accelbuf.memory.books.ledger import Block, is_reusable
from accelbuf.memory.books.state import Memory
from accelbuf.memory.books.storage import Call, Storage
from accelbuf.memory.device import kernels, moves, transfer
from accelbuf.memory.device.admission import MOST_RUNNING, Needs, admit
from accelbuf.memory.device.compiling import Executable
from accelbuf.memory.device.recovery import Relief
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.tiers.media import Medium
from accelbuf.tensor_type import TensorType

_BATCH = MOST_RUNNING // 2  # small calls are retired together, which is quicker
_array_of = attrgetter("array")


def launch(
    memory: Memory,
    executable: Executable,
    inputs: list[Storage],
    plain: Sequence[Any] = (),
    *,
    into: Sequence[Storage | None] = (),
    fate: str | None = None,
    ceiling: int | None = None,
) -> list[Storage]:
    """Starts a call and returns its outputs. The caller defers Ctrl-C until it owns them.

    An output goes `into` the donated storage given for it, or else into a new one. Other donated
    storages end with `fate`; with none, they live on in their lower tier.
    """
    needs, relief = executable.needs, None
    while True:
        call = admit(memory, needs, inputs, ceiling)
        try:
            spares = _prepare(memory, call, needs, inputs)
            arrays = executable.compiled(*[storage.array for storage in inputs], *plain, *spares)
        except BaseException as error:
            if not _abandon(memory, call, needs, inputs, error):
                raise
            relief = relief or Relief(memory, needs, executable.peak_bytes)
            relief.make_room(error)
            continue
        outputs = _commit(memory, call, executable, inputs, arrays, into, fate)
        if executable.proven:
            return outputs
        # A device that runs out says so only after dispatch, so a first run is awaited.
        memory.wait_for(call)
        if call.error is None:
            executable.prove()
        if call.error is None or needs.donated or not backend.is_out_of_memory(call.error):
            return outputs
        relief = relief or Relief(memory, needs, executable.peak_bytes)
        relief.make_room(call.error, repeatable=executable.outputs[0].sharding.is_fully_addressable)


def bring_in(memory: Memory, storages: list[Storage], ceiling: int | None = None) -> None:
    """Makes storages of one placement resident."""
    what = storages[0] if len(storages) == 1 else f"{len(storages)} buffers"
    needs = Needs(f"uploading {what}", storages[0].type.devices)
    relief = Relief(memory, needs, sum(storage.type.device_bytes for storage in storages))
    with deferred:
        while True:
            call = admit(memory, needs, storages, ceiling)
            try:
                _prepare(memory, call, needs, storages)
            except BaseException as error:
                if not _abandon(memory, call, needs, storages, error):
                    raise
                relief.make_room(error)
            else:
                with memory:
                    call.dispatched = True
                    memory.settle()
                return


def launch_small(
    memory: Memory, executable: Executable, inputs: list[Storage], plain: Sequence[Any]
) -> list[Storage]:
    """`launch`, spelled out for the usual call: one with no block to upload, claim or give up.

    Python's own overhead is most of what such a call costs, so this makes few calls of its own.
    """
    needs, running = executable.needs, memory.running
    if not executable.is_small or memory.forked:
        return launch(memory, executable, inputs, plain)
    call = None
    with memory.lock:
        if len(running) >= _BATCH or (memory.dropped and needs.extra > memory.budget // 1024):
            memory.settle()
        accounts = memory.groups.get(needs.devices) or memory.accounts_of(needs.devices)
        account = accounts[0]
        used = account.used + needs.extra
        if used <= memory.budget and len(running) < MOST_RUNNING and not memory.closed:
            for s in inputs:
                if s.array is None or s.busy or s.fate or s.stale or s.memory is not memory:
                    break
            else:
                call = Call(accounts, needs.extra, needs.name)
                for s in inputs:
                    s.call = call
                if inputs != memory.touched:
                    account.policy.touch(inputs)
                    memory.touched = inputs
                account.used = used
                if used > account.peak:
                    account.peak = used
                running.append(call)
    if call is None:
        return launch(memory, executable, inputs, plain)
    try:
        arrays = executable.compiled(*map(_array_of, inputs), *plain)
    except BaseException as error:
        if not _abandon(memory, call, needs, inputs, error):
            raise
        return launch(memory, executable, inputs, plain)  # which makes room if it fails again
    outputs = list(
        map(Storage, repeat(memory), executable.outputs, repeat(None), arrays, repeat(call))
    )
    with memory.lock:
        memory.live.update(outputs)
        account.policy.add_all(outputs)
        call.charge -= executable.output_bytes
        call.arrays, call.outputs, call.dispatched = arrays, outputs, True
        if memory.closed or memory.waiting:
            _announce(memory, outputs)
    return outputs


def _announce(memory: Memory, outputs: list[Storage]) -> None:
    for storage in outputs if memory.closed else ():
        memory.end(storage, "was freed: its pool is closed", reuse=False)
    memory.notify()


def _prepare(memory: Memory, call: Call, needs: Needs, inputs: list[Storage]) -> list[jax.Array]:
    """Uploads what is missing, and returns the spare blocks."""
    donated = {inputs[i] for i in needs.donated}
    missing = call.missing = list(reversed(call.missing))
    while missing:
        storage, start = missing[-1], time.perf_counter()
        type = storage.type
        with jax.profiler.TraceAnnotation("accelbuf.upload"):
            array, mapped = _upload(storage, _claimed(call, type.kind), storage in donated)
        with memory:
            storage.array, storage.mapped = array, mapped
            call.charge -= type.device_bytes
            for account in call.accounts:
                account.to_device += type.upload_bytes // len(call.accounts)
            if storage.host is not None and storage in memory.host.order:
                memory.host.order.move_to_end(storage)
            if storage.lower is not None and storage.lower.fleeting:
                memory.drop_lower(storage)
            memory.enlist(storage, crowded=call.crowds(type))
            memory.log("upload", str(storage), start, type.upload_bytes)
            missing.pop()
            if storage not in donated:
                memory.unhold(storage)
        deferred.check()
    return [_spare(kind, _claimed(call, kind)) for kind in needs.spares]


def _claimed(call: Call, kind: TensorType) -> Block | None:
    blocks = call.blocks.get(kind) if call.blocks else None
    return blocks.pop() if blocks else None


def _upload(storage: Storage, block: Block | None, will_donate: bool) -> tuple[jax.Array, bool]:
    """The array, and whether it is mapped."""
    type, lower = storage.type, storage.lower
    assert lower is not None
    if not (transfer.is_addressable(type) and is_reusable(type)):
        if block is not None:
            block.array.delete()  # no transfer can target a block; the device's allocator reuses it
        return _transferred(storage, lower), False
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
            (array,) = jax.block_until_ready(kernels.identity(type.kind).compiled(array))
    try:
        transfer.overwrite(type, moves.reader(storage), array)
    except BaseException:
        array.delete()
        raise
    return array, mapped


def _transferred(storage: Storage, lower: Medium) -> jax.Array:
    type, host = storage.type, storage.memory.host
    whole = lower.array
    if whole is not None and whole.is_fully_addressable and not transfer.is_addressable(type):
        return transfer.copy(whole, type.sharding)
    with storage.memory.lock:
        staging = host.take_staging(transfer.staging_bytes(type))
    array = transfer.upload(type, moves.reader(storage), staging, type.sharding)
    with storage.memory.lock:
        host.return_staging(staging)
    return array


def _spare(kind: TensorType, block: Block | None) -> jax.Array:
    if block is not None and not block.mapped:
        return block.array
    if block is not None:
        block.array.delete()
    zero = np.zeros((), kind.raw_dtype)
    blank = kernels.fill(kind, kernels.beside(kind, (), kind.raw_dtype), pooled=False)
    # Awaited, since a failure in flight would pass to the call that it is donated to.
    array: jax.Array = blank.compiled(zero)[0].block_until_ready()
    return array


def _commit(
    memory: Memory,
    call: Call,
    executable: Executable,
    inputs: list[Storage],
    arrays: Sequence[jax.Array],
    into: Sequence[Storage | None],
    fate: str | None,
) -> list[Storage]:
    donated = [inputs[i] for i in executable.needs.donated]
    outputs = []
    with memory.lock:
        for storage in donated:
            memory.delist(storage)
            call.charge += storage.type.device_bytes
            storage.array = storage.producer = None
            storage.shared = storage.borrowed = False
        for position, type in enumerate(executable.outputs):
            target = into[position] if into else None
            if target is None:
                target = Storage(memory, type)
                memory.live.add(target)
            else:
                if not target.read_only:  # else the host has the new values already
                    memory.drop_lower(target)
                target.type = type
                target.version += 1
            target.array = arrays[position]
            target.call = target.producer = call
            call.charge -= type.device_bytes
            memory.enlist(target, crowded=call.crowds(type))
            outputs.append(target)
        call.arrays, call.outputs, call.dispatched = arrays, outputs, True
        for storage in donated:
            if storage.array is None and (fate or storage.lower is None):
                memory.end(storage, fate or "was donated")
            memory.unhold(storage)
        memory.log("run", call.name, time.perf_counter(), executable.peak_bytes)
        _announce(memory, outputs)
    if memory.spill.released:
        memory.spill.sweep()
    return outputs


def _abandon(
    memory: Memory, call: Call, needs: Needs, inputs: list[Storage], error: BaseException
) -> bool:
    """Undoes an admission after `error`. Returns whether more room might let it succeed."""
    intact = True
    with memory:
        donated = [inputs[i] for i in needs.donated]
        for storage in donated:
            if storage.array is not None and storage.array.is_deleted():
                intact = False
                call.error = StateError(str(error))
                memory.lose(storage, call)
        for storage in dict.fromkeys([*call.missing, *donated]):
            memory.unhold(storage)
        for blocks in (call.blocks or {}).values():
            while blocks:
                blocks.pop().array.delete()
        call.dispatched = True
        memory.settle()
    alone = not inputs or inputs[0].type.sharding.is_fully_addressable
    return intact and alone and backend.is_out_of_memory(error)
