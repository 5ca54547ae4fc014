"""The disk tier: extents of one private file that has no name, so it cannot outlive the process."""

import ctypes
import errno
import os
import shutil
import sys
import tempfile
import threading
import warnings
from collections import defaultdict, deque
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil

from accelbuf.dtypes import HostArray
from accelbuf.errors import StorageError
from accelbuf.memory.tiers.files import read_at, uncache, write_at
from accelbuf.memory.tiers.media import Sequential
from accelbuf.sizes import format_size

_PAGE = 4096
_PUNCH_HOLE = 0x03  # FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE


class SpillFile:
    """Allocates extents in four size classes per doubling, so a free one is found in constant time.

    The slack costs no disk space, since the file is sparse. Extents are released under the pool's
    lock, where I/O is not allowed, so their space goes back in `sweep`.
    """

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self.folder = Path(tempfile.gettempdir() if folder is None else folder).expanduser()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(
                f"spill_dir {self.folder} cannot be used as a folder: {error.strerror}."
            ) from error
        self.folder = self.folder.resolve()
        self.used = 0
        self.released: deque[Extent] = deque()
        self._file: IO[bytes] | None = None
        self._end = 0
        self._free: defaultdict[int, list[int]] = defaultdict(list)
        self._lock = threading.RLock()

    @property
    def descriptor(self) -> int:
        if self._file is None:
            raise StorageError("The spill file is closed.")
        return self._file.fileno()

    def allocate(self, nbytes: int, dtype: np.dtype[Any]) -> "Extent":
        """Allocates an extent with real disk space, so that no later write finds the disk full."""
        step = max(64 if nbytes < _PAGE else _PAGE, 1 << max(nbytes.bit_length() - 3, 0))
        capacity = -(-nbytes // step) * step
        self.sweep()
        with self._lock:
            if self._file is None:
                self._open()
            if self._free[capacity]:
                position = self._free[capacity].pop()
            else:
                position = self._end + (-self._end % _PAGE if capacity >= _PAGE else 0)
                self._end = position + capacity
            self.used += nbytes
        extent = Extent(self, position, capacity, nbytes, dtype)
        try:
            if nbytes and sys.platform == "linux":
                os.posix_fallocate(self.descriptor, position, nbytes)
        except BaseException as error:
            self.released.append(extent)
            self.sweep()
            if isinstance(error, OSError):
                raise self.failure(nbytes, error) from error
            raise
        return extent

    def check_room(self, nbytes: int, what: str, disk_bytes: int | None) -> None:
        """Refuses a call that would add `nbytes` to the file. `disk_bytes` may limit its size."""
        self.sweep()
        free = shutil.disk_usage(self.folder).free
        if nbytes > (free := min(free, max(disk_bytes - self.used, 0) if disk_bytes else free)):
            error = StorageError(
                f"{what} needs {format_size(nbytes)} more of the disk at {self.folder}, which has "
                f"{format_size(free)} free. Nothing has run. Free some disk space or buffers, or "
                "give the pool another spill_dir or a larger host_budget."
            )
            error.errno = errno.ENOSPC
            raise error

    def sweep(self) -> None:
        with self._lock:
            while self.released:
                extent = self.released.popleft()
                self.used -= extent.nbytes
                if not self.used:  # shrink the file; any extents left are empty ones
                    self._free.clear()
                    self._end = 0
                    os.ftruncate(self.descriptor, 0)
                    continue
                if extent.capacity >= _PAGE and sys.platform == "linux":
                    span = map(ctypes.c_int64, (extent.position, extent.capacity))
                    _libc.fallocate(self.descriptor, _PUNCH_HOLE, *span)
                self._free[extent.capacity].append(extent.position)

    def close(self) -> None:
        with self._lock:
            self.released.clear()
            self.used = 0
            if self._file is not None:
                self._file.close()
                self._file = None

    def failure(self, nbytes: int, error: OSError) -> StorageError:
        failure = StorageError(
            f"Spilling {format_size(nbytes)} to {self.folder} failed: {error.strerror or error}. "
            f"The pool has {format_size(self.used)} there. Free some disk space or buffers, or "
            "give the pool another spill_dir or a larger host_budget."
        )
        failure.errno = error.errno
        return failure

    def _open(self) -> None:
        mounts = [
            m for m in psutil.disk_partitions(True) if self.folder.is_relative_to(m.mountpoint)
        ]
        mount = max(reversed(mounts), key=lambda m: len(m.mountpoint), default=None)
        if mount and mount.fstype in ("tmpfs", "ramfs"):
            warnings.warn(
                f"The spill folder {self.folder} is on {mount.fstype}, which is memory: spilling "
                "there frees no RAM. Give MemoryPool a spill_dir on a real disk.",
                RuntimeWarning,
                stacklevel=2,
            )
        try:
            self._file = tempfile.TemporaryFile(prefix="accelbuf-", dir=self.folder, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise self.failure(0, error) from error


class Extent(Sequential):
    writable = True

    def __init__(
        self, file: SpillFile, position: int, capacity: int, nbytes: int, dtype: np.dtype[Any]
    ) -> None:
        super().__init__(dtype)
        self._file = file
        self.position, self.capacity, self.nbytes = position, capacity, nbytes

    def read_run(self, start: int, out: HostArray) -> None:
        position = self.position + start * self.dtype.itemsize
        read_at(self._file.descriptor, position, out, f"The spill file in {self._file.folder}")

    def write_run(self, start: int, values: HostArray) -> None:
        try:
            write_at(self._file.descriptor, self.position + start * self.dtype.itemsize, values)
        except OSError as error:
            raise self._file.failure(values.nbytes, error) from error

    def uncache(self, start: int, count: int) -> None:
        width = self.dtype.itemsize
        uncache(self._file.descriptor, self.position + start * width, count * width)

    def release(self, *, reuse: bool) -> None:
        self._file.released.append(self)


_libc = ctypes.CDLL(None)
