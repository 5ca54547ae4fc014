"""Reads from disk, on a thread, what a program will upload next."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from accelbuf.layout.strided import Layout
from accelbuf.memory.tiers.media import Medium
from accelbuf.memory.transports import transfer
from accelbuf.tensor_type import TensorType

_PATIENCE = 64  # requests after which a read that nobody took gives way to another

_Key = tuple[Medium, Layout, TensorType]


class _Read(NamedTuple):
    shards: Future[transfer.Shards]
    asked: int


class ReadAhead:
    """Serves one run of a program, during which nobody writes to what it reads.

    The thread takes no hold and never calls JAX. If a medium is released under a read, what was
    read is never asked for, since the key is the medium itself.
    """

    def __init__(self, most_bytes: int) -> None:
        self._room, self._requests = most_bytes, 0
        self._reads: dict[_Key, _Read] = {}
        self._thread = ThreadPoolExecutor(1, "accelbuf-read")  # has no thread until used

    def start(self, medium: Medium, layout: Layout, type: TensorType) -> None:
        """Begins to read the raw `layout` as an array of `type`, unless too much is waiting."""
        if (medium, layout, type) in self._reads:
            return
        self._requests += 1
        while self._reads and type.nbytes > self._room:
            key, oldest = next(iter(self._reads.items()))
            if oldest.asked + _PATIENCE > self._requests:
                return
            self._remove(key).cancel()
        shards = self._thread.submit(read, medium, layout, type)
        self._reads[medium, layout, type] = _Read(shards, self._requests)
        self._room -= type.nbytes

    def take(self, medium: Medium, layout: Layout, type: TensorType) -> transfer.Shards:
        """The values, read now if that was not begun. Raises what the read raised."""
        if (medium, layout, type) in self._reads:
            return self._remove((medium, layout, type)).result()
        return read(medium, layout, type)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._reads.clear()

    def _remove(self, key: _Key) -> Future[transfer.Shards]:
        self._room += key[2].nbytes
        return self._reads.pop(key).shards


def read(medium: Medium, layout: Layout, type: TensorType) -> transfer.Shards:
    return transfer.gather(type, lambda box, out: medium.read_box(layout, box, out))
