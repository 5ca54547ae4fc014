"""Keeps a call that updates state from losing it.

JAX consumes a donated array even if the computation then fails. So state is donated outright only
to a call that cannot fail. Any other first keeps the old values, and puts them back if it does.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax

from accelbuf.memory import limits
from accelbuf.memory.allocator.state import Memory
from accelbuf.memory.allocator.storage import Storage
from accelbuf.memory.device import moves
from accelbuf.memory.device.compiling import Executable


def await_doubtful(memory: Memory, inputs: Sequence[Storage], plain: Sequence[Any]) -> None:
    """Waits for the inputs that might still fail, since a failed input fails the call too."""
    for storage in inputs:
        if (producer := storage.producer) is not None and not producer.is_trusted:
            memory.wait_for(producer)
    for array in plain:
        if isinstance(array, jax.Array):
            array.block_until_ready()


def could_fail(executable: Executable) -> bool:
    if not executable.proven or executable.has_callback:
        return True
    return not _has_room(executable, executable.growth)


def _has_room(executable: Executable, nbytes: int) -> bool:
    return all(limits.has_room(device, nbytes) for device in executable.needs.devices)


class Backup:
    """The old values of a call's donated inputs: on the device if they fit, or in a lower tier."""

    def __init__(
        self, memory: Memory, executable: Executable, inputs: Sequence[Storage], *, is_short: bool
    ) -> None:
        """Chooses where each backup goes. None goes on a device that `is_short` of memory."""
        needs = executable.needs
        self._memory, self._state = memory, [inputs[at] for at in needs.donated]
        with memory:
            accounts = memory.ledger.accounts_of(needs.devices)
            pinned = {storage for account in accounts for storage in account.pinned} - set(inputs)
        room = memory.budget - executable.peak_bytes - sum(s.type.device_bytes for s in pinned)
        self._beside, nbytes = list[Storage](), 0
        for storage in self._state:
            if storage.lower is None and nbytes + storage.type.device_bytes <= room:
                self._beside.append(storage)
                nbytes += storage.type.device_bytes
        if is_short or not _has_room(executable, executable.growth + nbytes):
            self._beside, nbytes = [], 0
        self.needs = replace(needs, extra=needs.extra + nbytes)

    def around(self, run: Callable[[], Sequence[jax.Array]]) -> Sequence[jax.Array]:
        """Backs up the state, calls `run` and waits. If that fails, restores the state."""
        with jax.core.eval_context():
            arrays = jax.device_put([storage.array for storage in self._beside], may_alias=False)
        copies = dict(zip(self._beside, arrays, strict=True))
        try:
            jax.block_until_ready(arrays)
            for storage in self._state:
                if storage not in copies:
                    moves.back_up(storage)
            results: Sequence[jax.Array] = jax.block_until_ready(run())
        except BaseException:
            self._restore(copies)
            raise
        finally:
            for copy in copies.values():
                copy.delete()
        return results

    def _restore(self, copies: dict[Storage, jax.Array]) -> None:
        """Restores the inputs that a failed call consumed, removing from `copies` those it uses."""
        with self._memory:
            for storage in self._state:
                if storage.array is None or not storage.array.is_deleted():
                    continue
                if storage in copies:
                    storage.attach(copies.pop(storage))
                elif storage.lower is not None:
                    self._memory.detach(storage, reuse=False, delete=False)
