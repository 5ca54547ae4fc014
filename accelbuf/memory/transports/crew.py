"""The threads that do a call's copying on the host, so that its own thread only dispatches."""

import contextlib
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from accelbuf.compat import backend
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.tiers.media import Medium

Result = TypeVar("Result")


class _Job(NamedTuple):
    future: Future[Any]
    media: Collection[Medium]
    held_bytes: int = 0


class Crew:
    """Three reader threads and a writer, started on first use, each taking its jobs in order.

    Only the thread that made the crew calls its methods.
    """

    def __init__(self, most_held: int) -> None:
        """`most_held` limits the bytes of host memory that queued writes may hold."""
        self._workers: dict[str, ThreadPoolExecutor] = {}
        # One disk reader keeps the disk busy while the other stages what it has just read.
        self._disk_readers = deque(["disk-0", "disk-1"])
        self._reads: deque[_Job] = deque()
        self._writes: deque[_Job] = deque()
        self._room = most_held

    @property
    def is_idle(self) -> bool:
        return not (self._writes or self._reads)

    def read(
        self, media: Collection[Medium], job: Callable[[], Result], *, is_far: bool = False
    ) -> Future[Result]:
        """Starts a job that reads `media`, after any pending writes to them.

        Jobs that may be far ahead of need (`is_far`) alternate between the two disk readers.
        """
        while self._reads and self._reads[0].future.done():
            self._reads.popleft()
        self._disk_readers.rotate(is_far)
        reader = self._worker(self._disk_readers[0] if is_far else "read")
        future = reader.submit(_work, job, _last_with(self._writes, media))
        self._reads.append(_Job(future, media))
        return future

    def write(
        self, media: Collection[Medium], job: Callable[[], None], held_bytes: int = 0
    ) -> Future[None]:
        """Starts a job that writes `media`. Raises if an earlier write has failed."""
        writes = self._writes
        while writes and (writes[0].future.done() or 0 < held_bytes > self._room):
            self._retire()
        future = self._worker("write").submit(_work, job, None)
        writes.append(_Job(future, media, held_bytes))
        self._room -= held_bytes
        return future

    def settle(self, medium: Medium) -> None:
        """Waits until no job uses `medium`."""
        if self._writes and (write := _last_with(self._writes, [medium])):
            while any(job.future is write for job in self._writes):
                self._retire()
        for read in self._reads:
            if medium in read.media:
                _await(read.future)  # a failed read raises later, where its result is used

    def finish(self) -> None:
        """Waits for every write, and raises if one failed."""
        while self._writes:
            self._retire()

    def close(self) -> None:
        """Cancels what has not begun, and waits for the rest."""
        for wait in (False, True):
            for worker in self._workers.values():
                worker.shutdown(wait, cancel_futures=True)
        self._reads.clear()
        self._writes.clear()

    def _worker(self, name: str) -> ThreadPoolExecutor:
        if name not in self._workers:
            self._workers[name] = ThreadPoolExecutor(1, f"accelbuf-{name}")
        return self._workers[name]

    def _retire(self) -> None:
        result(self._writes[0].future)
        self._room += self._writes.popleft().held_bytes


def result(future: Future[Result]) -> Result:
    """Waits for `future.result()`, and delivers any deferred Ctrl-C meanwhile."""
    _await(future)
    return future.result()


def _await(future: Future[Any]) -> None:
    while True:
        with contextlib.suppress(TimeoutError):
            future.exception(0.05)
            return
        deferred.check()


def _last_with(jobs: deque[_Job], media: Collection[Medium]) -> Future[Any] | None:
    for job in reversed(jobs):
        if any(medium in job.media for medium in media):
            future: Future[Any] = job.future
            return future
    return None


def _work(job: Callable[[], Result], after: Future[Any] | None) -> Result:
    if after is not None:
        after.result()
    with backend.keeping_64_bits():  # the caller may have enabled x64 for its own thread only
        return job()
