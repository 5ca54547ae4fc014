"""The part of a pool that its buffers use. `MemoryPool` adds what makes buffers."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from jax.sharding import Sharding

from accelbuf.buffers import intake
from accelbuf.errors import OutOfBudgetError, UsageError
from accelbuf.hardware import Hardware
from accelbuf.layout.element import Element
from accelbuf.memory.allocator.state import Memory
from accelbuf.memory.allocator.storage import Residency, Storage
from accelbuf.memory.device.launch import bring_in
from accelbuf.sizes import format_size, suggest_size
from accelbuf.tensor_type import TensorType, placement, spread, tensor_type


class Owner:
    def __init__(self, memory: Memory, default: Sharding) -> None:
        self._memory, self._placement = memory, default
        self._uploader = ThreadPoolExecutor(1, "accelbuf-prefetch")  # has no thread until used
        # The pool's part of `ab.jit`'s cache key, in forms that are quick to hash.
        device, host, hardware = memory.budgets
        place = tensor_type((), Element(np.dtype(bool)), spread(default))
        self._key = device, place, repr(hardware), hardware.disk_bandwidth and host

    def _pickled(self, buffer: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        raise NotImplementedError

    @property
    def budget(self) -> int:
        """The most bytes that the pool may use on each device."""
        return self._memory.budget

    @property
    def host_budget(self) -> int:
        return self._memory.host.budget

    @property
    def hardware(self) -> Hardware:
        """The machine that the pool's calls are planned for."""
        return self._memory.budgets.hardware

    def _check_usable(self, what: str) -> None:
        self._memory.check_open()
        if intake.tracing.get():
            raise UsageError(f"pool.{what} was called while ab.jit traces. Use jax.numpy there.")

    def _type(
        self,
        shape: tuple[int, ...],
        element: Element,
        place: Any,
        tier: Residency,
        name: str | None,
    ) -> TensorType:
        sharding = self._placement if place is None else placement(place)
        if place is None and len(getattr(sharding, "spec", ())) > len(shape):
            sharding = spread(sharding)  # a default that shards rows cannot apply to a scalar
        type = tensor_type(shape, element, sharding)
        if tier is Residency.DEVICE:
            self._check_fits(type, name)
        return type

    def _check_fits(self, type: TensorType, name: str | None) -> None:
        if type.device_bytes > self.budget:
            raise OutOfBudgetError(
                f"Buffer {f'{name!r} ' if name else ''}{type} needs "
                f"{format_size(type.device_bytes)} on {type.devices[0]}, but the budget is "
                f"{format_size(self.budget)}. Keep it with residency='host' or 'disk', from where "
                f"ab.jit reads it in tiles, or use budget={suggest_size(type.device_bytes)}."
            )

    def _prefetch(self, storage: Storage) -> None:
        def upload() -> None:
            with contextlib.suppress(Exception):  # the buffer's next use retries, and raises
                bring_in(self._memory, [storage])

        self._check_fits(storage.type, storage.name)
        with self._memory:
            if storage.array is None:
                self._uploader.submit(upload)
