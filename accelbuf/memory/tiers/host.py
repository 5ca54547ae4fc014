"""The host tier: its budget, the LRU order of its copies, and freed NumPy blocks for reuse."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import jax

from accelbuf.compat import backend
from accelbuf.dtypes import HostArray
from accelbuf.memory.tiers.media import InMemory
from accelbuf.sizes import KiB
from accelbuf.tensor_type import TensorType

_SMALLEST_KEPT = 256 * KiB  # the least bytes kept for reuse; malloc reuses smaller blocks itself


class HostTier:
    """The accounts of a pool's host memory. It copies no data. Changed under the pool's lock."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.used = self.peak = 0
        self.order: OrderedDict[Any, None] = OrderedDict()  # storages, least recently used first
        self._idle: OrderedDict[int, list[HostArray]] = OrderedDict()
        self._idle_bytes = self._most = 0
        self._view: tuple[jax.Array, HostArray] | None = None

    def has_room(self, nbytes: int) -> bool:
        return self.budget > 0 and self.used + nbytes <= self.budget

    def reserve(self, nbytes: int) -> HostArray | None:
        """Charges `nbytes`, and returns an idle block of that size if there is one."""
        self.used += nbytes
        self.peak, self._most = max(self.peak, self.used), max(self._most, self.used)
        block = self._take(nbytes) if nbytes in self._idle else None
        # Used and idle bytes together stay within the peak use, so idle blocks cannot pile up.
        while self.used + self._idle_bytes > self._most:
            self._take(next(iter(self._idle)))
        return block

    def release(self, nbytes: int, block: HostArray | None = None) -> None:
        self.used -= nbytes
        self.forget_view()
        if block is not None and nbytes >= _SMALLEST_KEPT:
            self._idle.setdefault(nbytes, []).append(block)
            self._idle_bytes += nbytes

    def touch(self, owner: Hashable) -> None:
        if owner in self.order:
            self.order.move_to_end(owner)

    def view_of(self, array: jax.Array) -> HostArray:
        """A page-locked array's elements, flat and read-only. It needs no lock.

        That is a copy if the array is sharded or tiled, so the latest is kept for the next read.
        """
        view = self._view
        if view is None or view[0] is not array:
            view = self._view = array, backend.to_numpy(array).reshape(-1)
        return view[1]

    def forget_view(self) -> None:
        self._view = None

    def reset_peak(self) -> None:
        self.peak = self.used

    def trim(self) -> None:
        self._idle.clear()
        self._idle_bytes, self._most, self._view = 0, self.used, None

    def _take(self, nbytes: int) -> HostArray:
        block = self._idle[nbytes].pop()
        if not self._idle[nbytes]:
            del self._idle[nbytes]
        self._idle_bytes -= nbytes
        return block


class HostBlock(InMemory):
    writable = True

    def __init__(self, tier: HostTier, block: HostArray, type: TensorType) -> None:
        super().__init__(block.view(type.raw_dtype))
        self._tier, self._block = tier, block

    def release(self, *, reuse: bool) -> None:
        self._tier.release(self._block.size, self._block if reuse else None)
