"""A bounded least-recently-used cache, which the whole package uses."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

_moments = itertools.count()


@dataclass(slots=True)
class _Entry(Generic[Value]):
    value: Value
    used_at: int


class Cache(Generic[Key, Value]):
    """Keeps the values that were used most recently. Threads may share it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: dict[Key, _Entry[Value]] = {}
        self._lock = threading.Lock()

    def peek(self, key: Key) -> Value | None:
        """The value for `key`, or None. It takes no lock and hashes the key once, for hot paths."""
        if (entry := self._entries.get(key)) is None:
            return None
        entry.used_at = next(_moments)
        return entry.value

    def get(self, key: Key, make: Callable[[], Value]) -> Value:
        """The value for `key`, from `make` if it is missing. If `make` raises, nothing is kept.

        `make` runs outside the lock, so two threads may both make a value for one key.
        """
        if (entry := self._entries.get(key)) is None:
            self.put(key, value := make())
            return value
        entry.used_at = next(_moments)
        return entry.value

    def put(self, key: Key, value: Value) -> None:
        with self._lock:
            self._entries[key] = _Entry(value, next(_moments))
            if len(self._entries) > self._size:
                oldest, _ = min(self._entries.items(), key=lambda item: item[1].used_at)
                del self._entries[oldest]
