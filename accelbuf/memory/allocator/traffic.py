"""Adds up the time that a pool spends on transfers, so as to warn of a transfer-bound loop."""

from typing import NamedTuple

_PERIOD = 5.0  # the least number of seconds over which transfer time is added up


class Period(NamedTuple):
    seconds: float
    busy: float  # the seconds that the host spent on transfers
    nbytes: int


class TrafficMeter:
    def __init__(self) -> None:
        self.period: Period | None = None  # the latest complete period, until `take` is called
        self._is_on = True
        self._start = self._busy = 0.0
        self._bytes = 0

    def note(self, start: float, end: float, busy: float, nbytes: int) -> None:
        """Counts a transfer, or an entire cut call, of which `busy` seconds went on transfers."""
        if not self._bytes:
            self._start = start
        self._busy += busy
        self._bytes += nbytes
        if self._is_on and end - self._start >= _PERIOD:
            self.period = Period(end - self._start, self._busy, self._bytes)
            self._busy, self._bytes = 0.0, 0

    def take(self) -> Period | None:
        period, self.period = self.period, None
        return period

    def stop(self) -> None:
        self._is_on, self.period = False, None
