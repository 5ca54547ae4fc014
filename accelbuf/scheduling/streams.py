"""Models time as parallel streams: the calling thread, copy threads, device, link and disk."""

import copy
import enum

from accelbuf.hardware import Hardware

# On a CPU, compute loses this share of the time that another thread works. That is more than one
# core of two, since XLA divides an operation evenly and then waits for its slowest part.
_SHARE_OF_CORES = 2 / 3


class Stream(enum.IntEnum):
    HOST = 0
    READER = 1
    WRITER = 2
    COMPUTE = 3
    UP = 4
    DOWN = 5
    DISK = 6
    STAGER = 7  # XLA's own thread, which copies an upload from ordinary to page-locked memory


class Streams:
    """Tracks when each stream is free. A method that starts work returns the time when it ends."""

    def __init__(self, hardware: Hardware, *, has_link: bool) -> None:
        """Without a link, as on a CPU, transfers and copies compete with compute for cores."""
        self._hardware, self._has_link = hardware, has_link
        self._free = [0.0] * len(Stream)  # the time at which each stream is next free
        self._skipped = 0.0
        self.busy = [0.0] * len(Stream)

    @property
    def seconds(self) -> float:
        return max(self._free) + self._skipped

    @property
    def link_seconds(self) -> float:
        each = self.busy[Stream.UP], self.busy[Stream.DOWN]
        return max(each) if self._has_link else sum(each)

    def compute(self, seconds: float, after: float) -> float:
        self._use(Stream.HOST, self._hardware.call_seconds)
        return self._use(Stream.COMPUTE, seconds, after)

    def upload(self, nbytes: float, after: float, pageable: float) -> float:
        """Models an upload, which the calling thread issues once its source is ready at `after`.

        XLA first copies the `pageable` fraction of the bytes to page-locked memory.
        """
        self._use(Stream.HOST, self._hardware.transfer_seconds, after if self._has_link else 0.0)
        if self._has_link:  # XLA makes an upload wait for all the compute enqueued before it
            after = max(
                self.copy(Stream.STAGER, nbytes * pageable, after), self._free[Stream.COMPUTE]
            )
        return self._use(Stream.UP, nbytes / self._hardware.link_bandwidth, after)

    def download(self, nbytes: float, after: float) -> float:
        self._use(Stream.HOST, self._hardware.transfer_seconds)
        return self._use(Stream.DOWN, nbytes / self._hardware.link_bandwidth, after)

    def copy(self, stream: Stream, nbytes: float, after: float) -> float:
        return self._use(stream, nbytes / self._hardware.copy_bandwidth, after) if nbytes else after

    def disk(self, nbytes: float, after: float) -> float:
        rate = self._hardware.disk_bandwidth
        return self._use(Stream.DISK, nbytes / rate, after) if rate and nbytes else after

    def wait(self, moment: float) -> None:
        self._free[Stream.HOST] = max(self._free[Stream.HOST], moment)

    def fork(self) -> "Streams":
        return copy.deepcopy(self, {id(self._hardware): self._hardware})

    def measure(self) -> list[float]:
        return [*self.busy, self.seconds]

    def repeat(self, since: list[float], times: int) -> None:
        """Extrapolates a loop: adds the time since the `measure()` in `since`, `times` more."""
        *busy, total = (
            (now - then) * times for now, then in zip(self.measure(), since, strict=True)
        )
        self.busy = [old + more for old, more in zip(self.busy, busy, strict=True)]
        self._skipped += total

    def _use(self, stream: Stream, seconds: float, after: float = 0.0) -> float:
        free = self._free
        start = max(free[Stream.HOST], free[stream], after)
        if not self._has_link and stream not in (Stream.COMPUTE, Stream.DISK):
            free[Stream.COMPUTE] = max(free[Stream.COMPUTE], start) + seconds * _SHARE_OF_CORES
        self.busy[stream] += seconds
        free[stream] = start + seconds
        return free[stream]
