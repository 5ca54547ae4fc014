"""Notices a loop that spends most of its time on transfers."""

from collections.abc import Iterable

from accelbuf.memory.books.storage import Storage
from accelbuf.sizes import format_size

_WINDOW = 5.0  # seconds
_LAPS = 3  # the data must have moved this many times over, or it is a load and not a loop


class Adviser:
    def __init__(self, budget: int) -> None:
        self.message: str | None = None  # given out once, where raising it would harm nothing
        self._budget, self._spoken = budget, False
        self._start = self._seconds = 0.0
        self._bytes = 0

    def take(self) -> str:
        message, self.message = self.message, None
        return message or ""

    def note(self, start: float, end: float, nbytes: int, live: Iterable[Storage]) -> None:
        """Takes one transfer."""
        if not self._bytes:
            self._start = start
        self._seconds += end - start
        self._bytes += nbytes
        if self._spoken or end - self._start < _WINDOW:
            return
        share, moved = self._seconds / (end - self._start), self._bytes
        self._seconds, self._bytes = 0.0, 0
        data = sum(storage.type.device_bytes for storage in live) if share > 0.5 else 0
        if self._budget < data <= moved // _LAPS:
            self._spoken = True
            enough = format_size(data + self._budget, round_up=True).replace(" ", "")
            self.message = (
                f"This loop spends {min(share, 1):.0%} of its time moving data to and from the "
                f"device: its pool holds {format_size(data)} in a budget of "
                f"{format_size(self._budget)}. With budget='{enough}' the data and today's working "
                "room would both fit. Otherwise, do more in each call, as with a larger batch."
            )
