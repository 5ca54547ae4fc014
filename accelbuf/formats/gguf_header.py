"""Parses GGUF headers, because the `gguf` package takes many seconds over a large vocabulary."""

import struct
from typing import Any, NamedTuple

from accelbuf.dtypes import Shape
from accelbuf.errors import StorageError
from accelbuf.formats.entry import MOST_AXES
from accelbuf.memory.tiers.files import OpenFile
from accelbuf.sizes import MiB

MAGIC = b"GGUF"
_STRING, _ARRAY = 8, 9
_NUMBERS = {
    kind: struct.Struct(f"<{code}") for kind, code in enumerate("BbHhIif?..Qqd") if code != "."
}
_U32, _U64 = _NUMBERS[4], _NUMBERS[10]


class Tensor(NamedTuple):
    shape: Shape
    kind: int
    position: int  # the byte offset of its data in the file


class Header(NamedTuple):
    numbers: dict[str, Any]  # the numeric metadata; text and lists are skipped
    tensors: dict[str, Tensor]


class _Cursor:
    def __init__(self, file: OpenFile) -> None:
        self._file, self._window, self._start = file, b"", 0
        self.position = 0

    def skip(self, count: int) -> None:
        self.position += count
        if self.position > self._file.size:
            raise ValueError("its header runs past its end")

    def take(self, count: int) -> bytes:
        at = self.position
        self.skip(count)
        if self.position > self._start + len(self._window):
            size = min(max(count, MiB), self._file.size - at)
            self._window, self._start = self._file.read_bytes(at, size), at
        return self._window[at - self._start : self.position - self._start]

    def number(self, form: struct.Struct) -> Any:
        return form.unpack(self.take(form.size))[0]

    def count(self) -> int:
        """Reads a count of items, and checks that the file has at least a byte left for each."""
        count: int = self.number(_U64)
        if count > self._file.size - self.position:
            raise ValueError(f"its header lists more than its {self._file.size:,} bytes can hold")
        return count

    def name(self) -> str:
        if (length := self.count()) >= 2**16:
            raise ValueError(f"its header has a name of {length:,} bytes")
        return self.take(length).decode()

    def skip_values(self, kind: int, count: int) -> None:
        if kind in _NUMBERS:
            self.skip(count * _NUMBERS[kind].size)
        elif kind == _STRING:
            for _ in range(count):
                self.skip(self.number(_U64))
        elif kind == _ARRAY:
            for _ in range(count):
                self.skip_values(self.number(_U32), self.count())
        else:
            raise ValueError(f"its metadata has the unknown type {kind}")


def read_header(file: OpenFile) -> Header:
    try:
        return _parse(_Cursor(file), file)
    except (ValueError, RecursionError) as error:
        raise StorageError(
            f"{file.path} is a truncated or damaged GGUF file: {error}. Download it again."
        ) from None


def _parse(cursor: _Cursor, file: OpenFile) -> Header:
    cursor.skip(len(MAGIC))
    version = cursor.number(_U32)
    if version in (2 << 24, 3 << 24):
        raise StorageError(f"{file.path} is big-endian. Convert it with gguf-convert-endian.")
    if version not in (2, 3):
        raise StorageError(f"{file.path} has GGUF version {version}. Versions 2 and 3 are read.")
    tensor_count, field_count = cursor.count(), cursor.count()
    numbers = {}
    for _ in range(field_count):
        key, kind = cursor.name(), cursor.number(_U32)
        if kind in _NUMBERS:
            numbers[key] = cursor.number(_NUMBERS[kind])
        else:
            cursor.skip_values(kind, 1)
    tensors = {}
    for _ in range(tensor_count):
        name, rank = cursor.name(), cursor.number(_U32)
        if name in tensors or rank > MOST_AXES:
            raise ValueError(f"tensor {name!r} is listed twice, or has over {MOST_AXES} axes")
        shape = tuple(cursor.number(_U64) for _ in range(rank))[::-1]
        tensors[name] = Tensor(shape, cursor.number(_U32), cursor.number(_U64))
    alignment = numbers.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise ValueError(f"its alignment is {alignment}")
    start = -(-cursor.position // alignment) * alignment
    return Header(numbers, {n: t._replace(position=start + t.position) for n, t in tensors.items()})
