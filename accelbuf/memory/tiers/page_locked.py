"""Page-locked host memory, which a device copies from and to at the link's full speed.

XLA has one allocator for such arrays in the whole process, so the allowance here is the process's
too. It leaves room for a second allocator, in which XLA stages uploads from ordinary memory.
"""

import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable

import jax

from accelbuf.compat import backend
from accelbuf.memory import limits
from accelbuf.sizes import GiB
from accelbuf.tensor_type import TensorType


class Allowance:
    """Limits the process's page-locked bytes. An array counts until Python collects it."""

    def __init__(self) -> None:
        self._used = 0
        self._dropped: deque[int] = deque()  # sizes queued by finalisers, which take no lock
        self._lock = threading.Lock()

    @functools.cached_property
    def limit(self) -> int:
        return self._limit_beside(0)

    def leave_room(self, promised: int) -> None:
        """Sets the limit, given the bytes that the host budgets of all pools may yet take."""
        self.limit = self._limit_beside(promised)

    def _limit_beside(self, promised: int) -> int:
        allocator = float(os.environ.get("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "64")) * GiB
        own = limits.page_locked_limit(limits.host_memory() + self.used, promised)
        return min(own, int(allocator / 2))

    @property
    def used(self) -> int:
        with self._lock:
            return self._settled()

    def may_keep(self, more: int = 0) -> bool:
        """Whether the page-locked bytes in use, plus `more`, may be kept after their transfers."""
        return self.used + more <= limits.page_locked_kept(self.limit)

    def allocate(self, type: TensorType, make: Callable[[], jax.Array]) -> jax.Array | None:
        """The page-locked array that `make` gives. None if there is no room for it."""
        if type.page_locked is None:
            return None
        with self._lock:
            if self._settled() + type.nbytes > self.limit:
                return None
            self._used += type.nbytes
        try:
            array = make()
        except BaseException as error:
            self._dropped.append(type.nbytes)
            if backend.is_out_of_memory(error):
                return None
            raise
        weakref.finalize(array, self._dropped.append, type.nbytes).atexit = False
        return array

    def _settled(self) -> int:
        while self._dropped:
            self._used -= self._dropped.popleft()
        return self._used


allowance = Allowance()


def finished(array: jax.Array | None) -> jax.Array | None:
    """Waits for a page-locked array. None if the host turned out to have no room for it."""
    try:
        return None if array is None else array.block_until_ready()
    except Exception as error:
        if backend.is_out_of_memory(error):
            return None
        raise
