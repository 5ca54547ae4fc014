"""The host tier: reused NumPy blocks, and page-locked arrays where they speed up transfers."""

from collections import OrderedDict

import jax
import numpy as np

from accelbuf.compat import backend
from accelbuf.dtypes import HostArray
from accelbuf.layout.strided import Layout
from accelbuf.memory.books.storage import Storage
from accelbuf.memory.tiers.media import InMemory, Medium, part_of
from accelbuf.sizes import KiB, MiB
from accelbuf.tensor_type import Box, TensorType

_SMALLEST_KEPT = 256 * KiB  # malloc reuses smaller blocks by itself
_LARGEST_STAGING = 256 * MiB
PINNED_HOST = "pinned_host"


class HostTier:
    """Bookkeeping only, under the pool's lock."""

    def __init__(self, budget: int, pinned_limit: int) -> None:
        self.budget = budget
        self.used = self.peak = 0
        self.pinned, self.pinned_limit = 0, pinned_limit
        self.order: OrderedDict[Storage, None] = OrderedDict()  # least recently used first
        self._idle: OrderedDict[int, list[HostArray]] = OrderedDict()
        self._idle_bytes = self._most = 0
        self._staging: HostArray | None = None

    def reserve(self, nbytes: int) -> HostArray | None:
        """Charges `nbytes`, and returns an idle block of that size if there is one."""
        self.used += nbytes
        self.peak, self._most = max(self.peak, self.used), max(self._most, self.used)
        block = self._take(nbytes) if nbytes in self._idle else None
        # Idle blocks only fill the gap up to the most that was ever in use, so they cannot pile up.
        while self.used + self._idle_bytes > self._most:
            self._take(next(iter(self._idle)))
        return block

    def release(self, nbytes: int, block: HostArray | None = None) -> None:
        self.used -= nbytes
        if block is not None and nbytes >= _SMALLEST_KEPT:
            self._idle.setdefault(nbytes, []).append(block)
            self._idle_bytes += nbytes

    def may_pin(self, type: TensorType, device_budget: int) -> bool:
        """Page-locked arrays move only whole, so one that will be read in pieces is not pinned."""
        return (
            0 < type.device_bytes <= device_budget // 2
            and self.pinned + type.nbytes <= self.pinned_limit
            and type.upload_bytes == type.nbytes  # replicas would be stored once for each device
            and type.sharding.is_fully_addressable
            and backend.has_pinned_host(type.devices[0])
        )

    def take_staging(self, nbytes: int) -> HostArray:
        block, self._staging = self._staging, None
        return block if block is not None and block.size >= nbytes else np.empty(nbytes, np.uint8)

    def return_staging(self, block: HostArray) -> None:
        if block.size <= _LARGEST_STAGING:
            self._staging = block

    def trim(self) -> None:
        self._idle.clear()
        self._idle_bytes, self._most, self._staging = 0, self.used, None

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


class JaxCopy(Medium):
    """A JAX array that stands as a lower copy. Partial access turns it into a NumPy array, once."""

    def __init__(self, array: jax.Array) -> None:
        self.array = array
        self._numpy: InMemory | None = None

    def read(self, layout: Layout, out: HostArray) -> None:
        self._as_numpy().read(layout, out)

    def read_box(self, whole: Layout, box: Box, out: HostArray) -> None:
        if (array := self.array) is not None and not array.is_fully_addressable:
            np.copyto(out, part_of(array, box))
        else:
            super().read_box(whole, box, out)

    def write(self, layout: Layout, values: HostArray) -> None:
        self._as_numpy().write(layout, values)

    def _as_numpy(self) -> InMemory:
        # Readers may race here. `array` is cleared last, so each finds one form or the other.
        array = self.array
        if self._numpy is None:
            flat = np.array(array, copy=self.writable or None, order="C").reshape(-1)
            self._numpy = InMemory(flat)
            if self.writable:
                self.array = None
        return self._numpy


class PinnedBlock(JaxCopy):
    """Page-locked memory. XLA's host allocator keeps it locked after release, and reuses it."""

    writable = True

    def __init__(self, tier: HostTier, array: jax.Array) -> None:
        super().__init__(array)
        self._tier, self._nbytes = tier, array.nbytes

    def release(self, *, reuse: bool) -> None:
        self._tier.pinned -= self._nbytes
        self._tier.release(self._nbytes)
        self.array = None
