"""NumPy's `.npy` files, and `.npz` archives of them. Nothing is ever unpickled."""

import contextlib
import functools
import io
import math
import struct
import threading
import tokenize
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from accelbuf.dtypes import HostArray, Shape, canonical
from accelbuf.errors import AccelbufError, DTypeError, StorageError
from accelbuf.formats.entry import Entry, Lone, truncated, unreadable
from accelbuf.layout.element import Element
from accelbuf.layout.strided import Layout, checked_shape
from accelbuf.memory.tiers.files import FileRegion, OpenFile
from accelbuf.memory.tiers.media import CHUNK, Sequential
from accelbuf.memory.tiers.spill import Extent, SpillFile

MAGIC = npy_format.MAGIC_PREFIX
ZIP_MAGICS = b"PK\x03\x04", b"PK\x05\x06"  # the second starts an empty archive
_BAD_ZIP = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, struct.error
_BAD_HEADER = ValueError, TypeError, SyntaxError, tokenize.TokenError


def encode_header(shape: Shape, dtype: np.dtype[Any]) -> bytes:
    header = io.BytesIO()
    fields = {"descr": npy_format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy_format.write_array_header_1_0(header, fields)
    return header.getvalue()


def read_array(file: OpenFile) -> Lone:
    source = functools.partial(FileRegion, file)
    return Lone({"": _entry(_stream(file), file.size, str(file.path), source)})


def read_archive(file: OpenFile, spill_dir: Path) -> dict[str, Entry] | None:
    """The arrays of a `.npz` file, by name. None if the file is some other zip archive."""
    try:
        archive = _Archive(file, spill_dir)
    except _BAD_ZIP:
        if b".npy" not in file.head(512):
            return None
        raise StorageError(f"{file.path} is a truncated or damaged .npz file.") from None
    # macOS adds hidden members when it compresses a folder.
    members = [m for m in archive.zip.infolist() if not m.is_dir() and "/._" not in m.filename]
    if members and not any(member.filename.endswith(".npy") for member in members):
        return None
    with _naming_damage(f"{file.path} is a damaged .npz file"):
        return {m.filename.removesuffix(".npy"): archive.entry(m) for m in members}


@contextlib.contextmanager
def _naming_damage(what: str) -> Iterator[None]:
    """Turns errors into `StorageError`, since each zip compression method raises its own kinds."""
    try:
        yield
    except (AccelbufError, MemoryError):
        raise
    except Exception as error:
        raise StorageError(f"{what}: {error}. Download or copy it again.") from None


def _entry(
    stream: IO[bytes], size: int, what: str, source: Callable[[int, np.dtype[Any]], Sequential]
) -> Entry:
    try:
        major, _ = npy_format.read_magic(stream)  # type: ignore[no-untyped-call, unused-ignore]
        if major not in (1, 2, 3):
            raise ValueError(f"it has version {major}")
        # Version 3 differs from 2 only in how the names of fields are encoded.
        read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
        shape, is_fortran, dtype = read(stream)
        shape = checked_shape(shape)
    except _BAD_HEADER as error:
        raise StorageError(
            f"{what} is damaged, or is not a .npy file. Its header cannot be read: {error}"
        ) from None
    if reason := _refusal(dtype):
        return unreadable(shape, f"{what} {reason}.")
    if (end := stream.tell() + math.prod(shape) * dtype.itemsize) > size:
        raise truncated(what, size, end)
    layout = Layout.dense(shape[::-1]).transposed(None) if is_fortran else None
    return Entry(shape, Element(dtype.newbyteorder("=")), source(stream.tell(), dtype), layout)


def _refusal(dtype: np.dtype[Any]) -> str | None:
    if dtype.hasobject:
        return "holds Python objects, and accelbuf never unpickles. Save it as numbers"
    if dtype.names:
        return (
            f"holds records with the fields {dtype.names}. Open it with np.load(path, "
            "mmap_mode='r'), and pass the fields that you need"
        )
    try:
        canonical(dtype)
    except DTypeError:
        return (
            f"has dtype {dtype}, which JAX lacks. Open it with np.load(path, mmap_mode='r'), and "
            "pass a view() of it as numbers"
        )
    return None


class _Archive:
    def __init__(self, file: OpenFile, spill_dir: Path) -> None:
        self.file, self.zip = file, zipfile.ZipFile(_stream(file))
        self.spill, self.lock = SpillFile(spill_dir), threading.Lock()
        weakref.finalize(self, self.spill.close)

    def entry(self, member: zipfile.ZipInfo) -> Entry:
        what = f"Member {member.filename!r} of {self.file.path}"
        if not member.filename.endswith(".npy"):
            return unreadable((member.file_size,), f"{what} is not an array. Read it with zipfile.")

        def source(start: int, dtype: np.dtype[Any]) -> Sequential:
            if member.compress_type != zipfile.ZIP_STORED:
                return _Compressed(self, member, start, dtype)
            # The data follows a local header of 30 bytes, which ends with two more lengths.
            lengths = struct.unpack("<HH", self.file.read_bytes(member.header_offset + 26, 4))
            return _Stored(
                self.file, member, member.header_offset + 30 + sum(lengths), start, dtype
            )

        with self.zip.open(member) as stream:
            return _entry(stream, member.file_size, what, source)


class _Stored(FileRegion):
    """An uncompressed `.npz` member. Its first read checks all of it against its checksum."""

    def __init__(
        self,
        file: OpenFile,
        member: zipfile.ZipInfo,
        position: int,
        start: int,
        dtype: np.dtype[Any],
    ) -> None:
        super().__init__(file, position + start, dtype)
        self._member, self._span = member, range(position, position + member.file_size)
        self._is_checked = False

    def read_run(self, start: int, out: HostArray) -> None:
        super().read_run(start, out)
        if self._is_checked:
            return
        first = self._position + start * self.dtype.itemsize
        checksum = zlib.crc32(out.view(np.uint8).data, self._checksum(self._span.start, first, 0))
        if self._checksum(first + out.nbytes, self._span.stop, checksum) != self._member.CRC:
            raise StorageError(
                f"Member {self._member.filename!r} of {self._file.path} is damaged: its checksum "
                "does not match. Download or copy it again."
            )
        self._is_checked = True

    def _checksum(self, start: int, end: int, checksum: int) -> int:
        for at in range(start, end, CHUNK):
            checksum = zlib.crc32(self._file.read_bytes(at, min(CHUNK, end - at)), checksum)
        return checksum


class _Compressed(Sequential):
    """A compressed `.npz` member. It cannot be read at an offset, so is expanded to disk on use."""

    def __init__(
        self, archive: _Archive, member: zipfile.ZipInfo, start: int, dtype: np.dtype[Any]
    ) -> None:
        super().__init__(dtype)
        self._archive, self._member, self._start = archive, member, start
        self._expanded: Extent | None = None
        self.files = archive.file.files

    def read_run(self, start: int, out: HostArray) -> None:
        with self._archive.lock:
            self._expanded = self._expanded or self._expand()
        self._expanded.read_run(start, out)

    def _expand(self) -> Extent:
        archive, member = self._archive, self._member
        extent = archive.spill.allocate(member.file_size - self._start, self.dtype)
        what = f"Member {member.filename!r} of {archive.file.path} is damaged"
        try:
            with _naming_damage(what), archive.zip.open(member) as stream:
                stream.read(self._start)
                at = 0
                while data := stream.read(CHUNK):
                    extent.write_run(at, np.frombuffer(data, np.uint8))
                    at += len(data) // self.dtype.itemsize
        except BaseException:
            extent.release(reuse=False)
            raise
        return extent


def _stream(file: OpenFile) -> IO[bytes]:
    return io.BufferedReader(_Positioned(file))


class _Positioned(io.RawIOBase):
    """An `OpenFile` as the stream that NumPy and `zipfile` expect."""

    def __init__(self, file: OpenFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, self._file.size)[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        out = np.frombuffer(buffer, np.uint8)[: max(self._file.size - self._position, 0)]
        self._file.read(self._position, out)
        self._position += out.size
        return out.size
