"""GGUF files, through the `gguf` package. It parses the header; the data is read like any other."""

import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from accelbuf.dtypes import HostArray
from accelbuf.errors import StorageError
from accelbuf.formats.entry import Entry
from accelbuf.layout.blocks import BLOCK_BYTES, unpack
from accelbuf.layout.element import Element
from accelbuf.memory.tiers.files import FileRegion, OpenFile
from accelbuf.memory.tiers.media import CHUNK, Sequential

MAGIC = b"GGUF"
_FLOAT32, _BYTE = np.dtype(np.float32), np.dtype(np.uint8)
_PLAIN: dict[str, Any] = {"F16": "f2", "F32": "f4", "F64": "f8", "BF16": ml_dtypes.bfloat16}
_PLAIN |= {"I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8"}


class Decoded(Sequential):
    """Blocks of `size` values in `width` bytes, decoded to float32 as they are read."""

    def __init__(
        self, packed: Sequential, size: int, width: int, decode: Callable[[HostArray], Any]
    ) -> None:
        super().__init__(_FLOAT32)
        self._packed, self._size, self._width, self._decode = packed, size, width, decode

    def read_run(self, start: int, out: HostArray) -> None:
        step = CHUNK // _FLOAT32.itemsize
        for at in range(0, out.size, step):
            part = out[at : at + step]
            first, skipped = divmod(start + at, self._size)
            blocks = np.empty((-(-(skipped + part.size) // self._size), self._width), _BYTE)
            self._packed.read_run(first * self._width, blocks.reshape(-1))
            part[...] = self._decode(blocks).reshape(-1)[skipped : skipped + part.size]


def unpacked(entry: Entry) -> Entry:
    """A Q4_0, Q8_0 or Q8_1 tensor as plain float32."""
    format = entry.element.format
    assert format is not None
    source = Decoded(
        entry.source, 32, BLOCK_BYTES[format], functools.partial(unpack, format=format)
    )
    return Entry(entry.shape, Element(_FLOAT32), source)


def read_entries(file: OpenFile) -> dict[str, Entry]:
    try:
        import gguf
    except ImportError as error:
        raise StorageError(
            f"{file.path} is a GGUF file, which needs `pip install gguf`."
        ) from error
    _check_counts(file)
    try:
        reader = gguf.GGUFReader(file.path)
    except Exception as error:
        raise StorageError(f"{file.path} is a truncated or damaged GGUF file: {error}.") from error
    if reader.byte_order != "I":
        raise StorageError(f"{file.path} is big-endian. Convert it with gguf-convert-endian.")
    entries = {}
    for tensor in reader.tensors:
        kind, shape = tensor.tensor_type, tuple(int(size) for size in reversed(tensor.shape))
        if tensor.data_offset + tensor.n_bytes > file.size:
            raise StorageError(
                f"{file.path} is truncated inside tensor {tensor.name!r}. Download it again."
            )
        dtype = np.dtype(_PLAIN.get(kind.name, _BYTE))
        source: Sequential = FileRegion(file, int(tensor.data_offset), dtype)
        element = Element(dtype if kind.name in _PLAIN else _FLOAT32)
        if kind.name in ("Q4_0", "Q8_0"):
            element = Element(_FLOAT32, format=kind.name)
        elif kind.name not in _PLAIN:
            size, width = gguf.GGML_QUANT_SIZES[kind]
            decode = functools.partial(gguf.dequantize, qtype=kind)
            try:
                decode(np.zeros((1, width), _BYTE))
            except NotImplementedError:
                raise StorageError(
                    f"Tensor {tensor.name!r} of {file.path} is {kind.name}, which the gguf package "
                    "cannot decode. Upgrade that, or choose a file of another type."
                ) from None
            source = Decoded(source, size, width, decode)
        entries[tensor.name] = Entry(shape, element, source)
    return entries


def _check_counts(file: OpenFile) -> None:
    """The package would loop for as long as a damaged header tells it to."""
    if file.size < 24 or int(np.frombuffer(file.read_bytes(8, 16), "<u8").max()) * 12 > file.size:
        raise StorageError(
            f"{file.path} is a truncated, damaged or big-endian GGUF file: its header lists more "
            f"entries than its {file.size:,} bytes can hold."
        )
