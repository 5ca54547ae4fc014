"""Positioned reads and writes. Files are never mapped, as one that shrinks would raise SIGBUS."""

import os
import stat
import sys
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from accelbuf.dtypes import HostArray, narrow_into
from accelbuf.errors import MissingFileError, StorageError
from accelbuf.memory.tiers.identities import file_identity
from accelbuf.memory.tiers.media import CHUNK, Sequential
from accelbuf.sizes import GiB


def read_at(descriptor: int, position: int, out: HostArray, what: str) -> None:
    data = out.view(np.uint8).data
    while data:
        try:
            count = os.preadv(descriptor, [data[:GiB]], position)
        except OSError as error:
            raise StorageError(f"Reading {what} failed: {error}.") from error
        if not count:
            raise StorageError(f"{what} ends at byte {position}: it was truncated.")
        data, position = data[count:], position + count


def write_at(descriptor: int, position: int, values: HostArray) -> None:
    data = values.view(np.uint8).data
    while data:
        count = os.pwrite(descriptor, data[:GiB], position)
        data, position = data[count:], position + count


def uncache(descriptor: int, position: int, nbytes: int) -> None:
    """Drops a file's byte range from the page cache, and starts to write any dirty pages."""
    if nbytes and sys.platform == "linux":
        os.posix_fadvise(descriptor, position, nbytes, os.POSIX_FADV_DONTNEED)


class OpenFile:
    """A user's file, held open: it still reads after it is replaced or deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            cause = "is a link to a file that is gone" if path.is_symlink() else "does not exist"
            raise MissingFileError(f"{path} {cause}. Check the path.") from None
        except OSError as error:
            raise StorageError(f"Cannot open {path}: {error.strerror}.") from error
        weakref.finalize(self, os.close, self.descriptor)
        status = os.fstat(self.descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise StorageError(f"{path} is not a regular file.")
        self.size, self._modified = status.st_size, status.st_mtime_ns
        self.files = frozenset({file_identity(self.descriptor)})

    def read(self, position: int, out: HostArray) -> None:
        try:
            read_at(self.descriptor, position, out, str(self.path))
        finally:
            # Check after the read: a writer updates the mtime before its new bytes are visible.
            status = os.fstat(self.descriptor)
            if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
                change = "truncated" if status.st_size < self.size else "overwritten"
                raise StorageError(
                    f"{self.path} changed after it was loaded: it was {change}, so its old values "
                    "are gone. Load it again. (Replacing a file, as ab.save does, is safe.)"
                )

    def read_bytes(self, position: int, count: int) -> bytes:
        data = np.empty(count, np.uint8)
        self.read(position, data)
        return data.tobytes()

    def head(self, count: int) -> bytes:
        """The first `count` bytes, or all of a shorter file."""
        return self.read_bytes(0, min(self.size, count))


class FileRegion(Sequential):
    """An array in a user's file."""

    def __init__(self, file: OpenFile, position: int, dtype: np.dtype[Any]) -> None:
        super().__init__(dtype)
        self._file, self._position, self.files = file, position, file.files

    def read_run(self, start: int, out: HostArray) -> None:
        self._file.read(self._position + start * self.dtype.itemsize, out)

    def uncache(self, start: int, count: int) -> None:
        width = self.dtype.itemsize
        uncache(self._file.descriptor, self._position + start * width, count * width)


class Cast(Sequential):
    """Another medium's elements as `dtype`, converted as they are read."""

    def __init__(self, source: Sequential, dtype: np.dtype[Any], what: str) -> None:
        super().__init__(dtype)
        self._source, self._what, self.files = source, what, source.files
        self.file_ratio = source.file_ratio * source.dtype.itemsize / dtype.itemsize

    def read_run(self, start: int, out: HostArray) -> None:
        step = CHUNK // self._source.dtype.itemsize
        stored = np.empty(min(step, out.size), self._source.dtype)
        for at in range(0, out.size, step):
            part = stored[: out.size - at]
            self._source.read_run(start + at, part)
            narrow_into(out[at : at + step], part, self._what)

    def uncache(self, start: int, count: int) -> None:
        self._source.uncache(start, count)
