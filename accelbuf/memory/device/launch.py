"""Runs a function that fits, as one compiled call: reserve, upload, donate, dispatch, commit."""

import contextlib
import functools
import time
from collections.abc import Sequence
from typing import Any

import jax

from accelbuf.compat import backend
from accelbuf.errors import OutOfBudgetError, StateError
from accelbuf.memory.allocator import filing, holds, ledger
from accelbuf.memory.allocator.calls import Call
from accelbuf.memory.allocator.state import Memory
from accelbuf.memory.allocator.storage import Storage
from accelbuf.memory.device import kernels
from accelbuf.memory.device.admission import Needs, admit, admit_at_once
from accelbuf.memory.device.backups import Backup, await_doubtful, could_fail
from accelbuf.memory.device.compiling import Executable
from accelbuf.memory.device.recovery import Relief
from accelbuf.memory.device.uploads import upload_missing
from accelbuf.memory.interrupts import deferred
from accelbuf.tensor_type import TensorType

_LARGE_SHARE = 16  # a call that allocates 1/16 of the budget may fail through fragmentation


def launch(
    memory: Memory,
    executable: Executable,
    inputs: list[Storage],
    plain: Sequence[Any] = (),
    *,
    into: Sequence[Storage | None] = (),
    fate: str | None = None,
    atomic: bool = False,
) -> list[Storage]:
    """Starts a call and returns its outputs. The caller defers Ctrl-C until it owns them.

    An output goes `into` the donated storage given for it, or else into a new one. Other donated
    storages end with `fate`; with none, they live on in their lower tier.

    If an `atomic` call could fail, it keeps the old values of what it donates, and is awaited.
    """
    needs, relief = executable.needs, None
    donated = [inputs[i] for i in needs.donated]
    if any(into):
        await_doubtful(memory, inputs, plain)
    while True:
        # After running out once, the allocator's figures are not to be trusted.
        is_kept = atomic and (relief is not None or could_fail(executable))
        backup = Backup(memory, executable, inputs, is_short=bool(relief)) if is_kept else None
        call = admit(memory, backup.needs if backup else needs, inputs)
        spares: list[jax.Array] = []
        try:
            upload_missing(memory, call, donated)
            for kind in needs.spares:
                spares.append(_spare(memory, call, kind, needs))
            given = call.given or [storage.array for storage in inputs]
            start = time.perf_counter()
            run = functools.partial(executable, *given, *plain, *spares)
            arrays = backup.around(run) if backup else run()
        except BaseException as error:
            for spare in spares:
                spare.delete()
            may_repeat = _abandon(memory, call, needs, inputs, error)
            _restore_pins(memory, donated)
            if not may_repeat:
                raise
            relief = relief or Relief(memory, needs, executable.peak_bytes)
            relief.make_room(error, repeatable=not (backup and executable.has_callback))
            continue
        call.is_trusted = atomic
        with memory.lock:
            outputs = filing.commit(memory, call, executable.outputs, arrays, donated, into, fate)
            memory.history.note_dispatch(call, start, executable.peak_bytes)
        if memory.spill.released:
            memory.spill.sweep()
        failure = _early_failure(memory, executable, call)
        is_passed_on = failure is not None and any(storage.fate for storage in inputs)
        if failure is None or donated or is_passed_on or not backend.is_out_of_memory(failure):
            return outputs
        relief = relief or Relief(memory, needs, executable.peak_bytes)
        relief.make_room(failure, repeatable=executable.outputs[0].sharding.is_fully_addressable)


def launch_small(
    memory: Memory, executable: Executable, inputs: list[Storage], plain: Sequence[Any]
) -> list[Storage]:
    """A fast `launch` for the usual call, with no input to upload or donate and no spare block."""
    needs = executable.needs
    call = admit_at_once(memory, needs, inputs) if executable.is_small else None
    if call is None:
        return launch(memory, executable, inputs, plain)
    try:
        arrays = executable.compiled(*call.given, *plain)
    except BaseException as error:
        if not _abandon(memory, call, needs, inputs, error):
            raise
        return launch(memory, executable, inputs, plain)  # `launch` makes room if it fails again
    with memory.lock:
        outputs = filing.commit(memory, call, executable.outputs, arrays)
    if needs.extra >= ledger.SMALLEST_REUSED:
        failure = _early_failure(memory, executable, call)
        if failure and backend.is_out_of_memory(failure):
            return launch(memory, executable, inputs, plain)
    return outputs


def bring_in(memory: Memory, storages: list[Storage]) -> None:
    """Makes storages resident. They must all belong on the same devices."""
    what = storages[0] if len(storages) == 1 else f"{len(storages)} buffers"
    needs = Needs(f"uploading {what}", storages[0].type.devices)
    relief = Relief(memory, needs, sum(storage.type.device_bytes for storage in storages))
    with deferred:
        while True:
            call = admit(memory, needs, storages)
            try:
                upload_missing(memory, call)
            except BaseException as error:
                if not _abandon(memory, call, needs, storages, error):
                    raise
                relief.make_room(error)
            else:
                with memory:
                    filing.withdraw(memory, call, storages)
                return


def _restore_pins(memory: Memory, storages: list[Storage]) -> None:
    """Uploads again any pinned storage that a failed call left with only a host or disk copy."""
    if absent := [s for s in storages if s.pins and s.array is None and s.fate is None]:
        with contextlib.suppress(OutOfBudgetError):  # the original failure is more informative
            bring_in(memory, absent)


def _early_failure(memory: Memory, executable: Executable, call: Call) -> Exception | None:
    """Returns a just-dispatched call's error, if any, while the call can still be repeated.

    A device reports running out of memory only after dispatch. So a first run is awaited, as is a
    large call on a crowded accelerator, whose memory may be fragmented. Others are only polled.
    """
    is_large = executable.growth * _LARGE_SHARE >= memory.budget
    at_risk = is_large and call.accounts[0].used * 2 > memory.budget
    is_watched = memory.transport(executable.outputs[0]).fails_late and not executable.needs.donated
    if not executable.proven or (is_watched and (at_risk or _has_failed(memory, call))):
        memory.wait_for(call)
        if call.error is None:
            executable.prove()
    return call.error


def _has_failed(memory: Memory, call: Call) -> bool:
    with memory:
        return (call.done or call.poll()) and call.error is not None


def _spare(memory: Memory, call: Call, kind: TensorType, needs: Needs) -> jax.Array:
    block = call.take_block(kind)
    if block is not None and not block.mapped:
        return block.array
    if block is not None:
        block.array.delete()
    array = kernels.zeros(kind)
    # If making the spare fails, so does the call that it is donated to. That loses nothing unless
    # the call also has donated inputs, and waiting would leave an accelerator idle.
    is_awaited = needs.donated or not memory.transport(kind).has_link
    return array.block_until_ready() if is_awaited else array


def _abandon(
    memory: Memory, call: Call, needs: Needs, inputs: list[Storage], error: BaseException
) -> bool:
    """Undoes an admission after `error`. Returns whether to free memory and retry the call."""
    intact = True
    with memory:
        donated = [inputs[i] for i in needs.donated]
        for storage in donated:
            if storage.array is not None and storage.array.is_deleted():
                intact = False
                call.error = StateError(str(error))
                memory.lose(storage, call)
        for storage in dict.fromkeys([*call.missing, *donated]):
            holds.unhold(memory, storage)
        for blocks in (call.blocks or {}).values():
            while blocks:
                blocks.pop().array.delete()
        filing.withdraw(memory, call, inputs)
    alone = not inputs or inputs[0].type.sharding.is_fully_addressable
    return intact and alone and backend.is_out_of_memory(error)
