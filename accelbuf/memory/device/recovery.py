"""Recovery for when a device runs out of memory although the pool is within its budget."""

import contextlib

import jax

from accelbuf.compat import backend
from accelbuf.errors import OutOfBudgetError, StorageError
from accelbuf.memory.allocator import holds
from accelbuf.memory.allocator.state import Memory, everywhere
from accelbuf.memory.device import moves
from accelbuf.memory.device.admission import Needs
from accelbuf.sizes import format_size


class Relief:
    """Frees more after each out-of-memory error: idle blocks, other pools' buffers, then ours."""

    def __init__(self, memory: Memory | None, needs: Needs, nbytes: int) -> None:
        """`memory` is None for work that belongs to no pool, such as compiling."""
        self._memory, self._needs, self._nbytes = memory, needs, nbytes
        self._failures = 0

    def make_room(self, error: BaseException, *, repeatable: bool = True) -> None:
        self._failures += 1
        if self._failures > 3 or not repeatable:
            raise self._exhausted(error) from error
        for memory in list(everywhere):
            memory.drain()
            if self._failures >= (3 if memory is self._memory else 2):
                with contextlib.suppress(StorageError):  # a partial spill may free enough
                    self._spill(memory)
            with memory:
                memory.idle.clear()
                memory.host.trim()

    def _spill(self, memory: Memory) -> None:
        devices = set(self._needs.devices)
        with memory:
            resident = [s for s in memory.live if s.array is not None or s.rows]
        for storage in resident:
            with memory:
                held = (
                    storage.fate
                    or storage.pins
                    or holds.is_blocked(memory, storage, exclusive=True)
                )
                if held or devices.isdisjoint(storage.type.devices):
                    continue
                holds.hold(memory, storage, exclusive=True)
            try:
                moves.evict(storage, reuse=False)
            finally:
                with memory:
                    holds.unhold(memory, storage)

    def _exhausted(self, error: BaseException) -> OutOfBudgetError:
        device = self._needs.devices[0]
        used = {memory: memory.ledger.used_on(device) for memory in list(everywhere)}
        alive = sum(
            array.addressable_data(0).nbytes
            for array in jax.live_arrays(device.platform)
            if device in array.devices() and array.sharding.memory_kind != backend.PAGE_LOCKED
        )
        pools, said = sum(used.values()), str(error).splitlines()[0]
        if self._memory is None:
            share, held = "", f"pools hold {format_size(pools)}"
        else:
            ours = used.get(self._memory, 0)
            share = f" of a budget of {format_size(self._memory.budget)}"
            held = f"this pool holds {format_size(ours)}, other pools {format_size(pools - ours)}"
        return OutOfBudgetError(
            f"{device} itself ran out of memory for {self._needs.name}, which needs "
            f"{format_size(self._nbytes)}{share}. After spilling, {held}, and JAX arrays outside "
            f"any pool {format_size(max(alive - pools, 0))}. ab.report() names them. Delete some, "
            f"or lower the budget so that work is cut smaller. JAX said: {said}"
        )
