"""`CachedTensor`: a host array with a cached copy, its twin, on the device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from accelbuf.buffers import intake
from accelbuf.buffers.buffer import TPUTensorBuffer
from accelbuf.buffers.owner import Owner
from accelbuf.dtypes import HostArray
from accelbuf.errors import DTypeError, OutOfBudgetError, StateError
from accelbuf.layout.element import Element
from accelbuf.layout.strided import Layout
from accelbuf.memory.allocator import holds
from accelbuf.memory.allocator.storage import Residency
from accelbuf.memory.device import moves
from accelbuf.memory.device.launch import bring_in
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.operations import placing, reading, writing
from accelbuf.memory.tiers.media import InMemory


class CachedTensor(TPUTensorBuffer):
    """A copy of `value` on the host, with a device copy (its twin) in `pool`. Usable as a buffer.

    The host array is the master copy, so evicting the twin copies nothing. The host array is
    outside `host_budget`, and never spills.

    >>> table = ab.CachedTensor(np.zeros((4, 2)), ab.MemoryPool("1MiB"))
    >>> with table.scoped_mut(3) as row:
    ...     row[:] = 1
    >>> ab.jit(jnp.sum)(table).item()
    2.0
    """

    __slots__ = ("_host", "_twin")

    def __init__(self, value: Any, pool: Owner, *, name: str | None = None) -> None:
        given = value.to_host() if isinstance(value, TPUTensorBuffer) else value
        raw, shape, element = intake.raw_array(given, "The value")
        if element.is_key:
            raise DTypeError("A CachedTensor holds a NumPy array, so not PRNG keys. Use pool.put.")
        self._host = np.array(intake.host_array(raw), order="C")
        type = pool._type(shape, Element(element.dtype), None, Residency.HOST, name)
        with deferred:
            storage = placing.register(pool._memory, type, name, None)
            with pool._memory:
                pool._memory.add_lower(storage, InMemory(self._host.reshape(-1)), host=True)
            storage.read_only = (
                "is a CachedTensor's twin. Change it with `with t.scoped_mut() as host:`"
            )
            storage.references += 1
            super().__init__(pool, storage)
            self._twin = TPUTensorBuffer(pool, storage)
            with contextlib.suppress(OutOfBudgetError):  # with no room, it stays on the host
                bring_in(pool._memory, [storage])

    @property
    def value(self) -> HostArray:
        """The host array, read-only."""
        self._check()
        view = self._host.view()
        view.flags.writeable = False
        return view

    @property
    def buffer(self) -> TPUTensorBuffer:
        """The device copy, as a plain read-only buffer."""
        return self._twin

    @contextlib.contextmanager
    def scoped_mut(self, index: Any = ...) -> Iterator[HostArray]:
        """Yields the host array, or the indexed part, to change. Only that is uploaded on exit."""
        storage, rows = self._use(), self._rows(index)
        layout = self._view if rows is not None else self._view.indexed(index)
        part = layout.over(self._host.reshape(-1)) if rows is None else self._host[rows]
        opened = False
        try:
            with deferred, holds.holding(self._pool._memory, storage, exclusive=True):
                if storage.stale:
                    raise StateError(
                        f"Buffer {storage} has an open scoped_mut, and they do not nest."
                    )
                storage.stale = (
                    "is being changed in an open scoped_mut. Use it after the scope ends"
                )
                storage.version += 1
                opened = True
            yield part
        finally:
            if opened:
                with deferred:
                    part.flags.writeable = False
                    if rows is not None:
                        self._host[rows] = part
                        part, rows = part.reshape(rows.size, *self.shape[1:]), rows.reshape(-1)
                    self._refresh(layout, part, rows)

    def _refresh(self, layout: Layout, part: HostArray, rows: HostArray | None) -> None:
        storage, fresh = self._storage, not part.size
        storage.stale = None
        try:
            if not fresh and storage.fate is None and reading.can_compute_on(storage):
                writing.write_on_device(storage, layout, part, rows)
                fresh = True
        except OutOfBudgetError:
            pass  # the changed part does not fit on the device, so the stale copy is evicted below
        finally:
            if not fresh and storage.fate is None:
                with holds.holding(self._pool._memory, storage, exclusive=True):
                    moves.evict(storage)
        if storage.pins and storage.fate is None:
            bring_in(self._pool._memory, [storage])

    def __deepcopy__(self, memo: Any) -> CachedTensor:
        return CachedTensor(self.to_host(), self._pool, name=self.name)

    def __repr__(self) -> str:
        return super().__repr__().replace("TPUTensorBuffer", "CachedTensor", 1)
