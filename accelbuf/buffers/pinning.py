"""The context manager that a buffer's `pinned()` returns."""

from typing import Any

import jax

from accelbuf.buffers.handle import Handle
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.operations import placing


class Pin:
    _threads: tuple[int, ...] = ()  # a default for `__del__`, in case Ctrl-C interrupts `__init__`

    def __init__(self, buffer: Handle[Any]) -> None:
        self._buffer = buffer

    def __enter__(self) -> jax.Array:
        storage = self._buffer._use()
        try:
            with deferred:
                self._threads += (placing.pin(storage),)
                array = placing.lend(storage)
            element = storage.type.element
            values: jax.Array = element.decode(array) if element.is_key else array
        except BaseException:
            self.__exit__()
            raise
        return values

    def __exit__(self, *exception: object) -> None:
        with deferred:
            if self._threads:
                thread, self._threads = self._threads[-1], self._threads[:-1]
                placing.unpin(self._buffer._storage, thread)

    def __del__(self) -> None:
        # Ctrl-C can land just outside `__enter__` or `__exit__`, where no handler can undo the pin.
        for thread in self._threads:
            self._buffer._pool._memory.abandoned_pins.append((self._buffer._storage, thread))
