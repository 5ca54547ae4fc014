"""GGUF files, whole or split. The `gguf` package knows the types, and decodes the rarer ones."""

import functools
import math
import re
from typing import Any

import ml_dtypes
import numpy as np

from accelbuf.errors import MissingFileError, StorageError
from accelbuf.formats.entry import Entry, unreadable
from accelbuf.formats.gguf_header import Header, Tensor, read_header
from accelbuf.layout.blocks import FORMATS
from accelbuf.layout.element import Element
from accelbuf.layout.strided import has_too_many_elements
from accelbuf.memory.tiers.files import FileRegion, OpenFile
from accelbuf.memory.tiers.packing import Recoded

PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_FLOAT32, _BYTE = np.dtype(np.float32), np.dtype(np.uint8)
_PLAIN: dict[str, Any] = {"F16": "f2", "F32": "f4", "F64": "f8", "BF16": ml_dtypes.bfloat16}
_PLAIN |= {"I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8"}
_PACKED = FORMATS.keys() - {"Q8_1"}  # no file holds Q8_1, and `gguf` gives the wrong size for it


def read_entries(file: OpenFile) -> dict[str, Entry]:
    """The tensors of the file, or of the whole set that it is a part of."""
    entries: dict[str, Entry] = {}
    for part, header in _parts(file):
        if repeated := entries.keys() & header.tensors.keys():
            raise StorageError(f"{part.path} repeats tensor {min(repeated)!r} of another part.")
        entries |= {name: _entry(part, name, tensor) for name, tensor in header.tensors.items()}
    return entries


def _parts(file: OpenFile) -> list[tuple[OpenFile, Header]]:
    given = read_header(file)
    count, numbered = given.numbers.get("split.count", 1), PART.search(file.path.name)
    if count in (0, 1):  # merging parts leaves a count of zero
        return [(file, given)]
    if numbered is None or int(numbered[2]) != count:
        raise MissingFileError(
            f"{file.path} is one of {count} parts, and its name does not lead to the others. Put "
            f"them in one folder, with names such as model-00001-of-{count:05}.gguf."
        )
    parts = []
    for index in range(count):
        path = file.path.with_name(PART.sub(rf"-{index + 1:05}-of-\2", file.path.name))
        if not path.exists():
            raise MissingFileError(
                f"{file.path} is one of {count} parts, and {path.name} is missing. Download it too."
            )
        part = file if path == file.path else OpenFile(path)
        header = given if part is file else read_header(part)
        expected = given.numbers | {"split.no": index}
        keys = "split.no", "split.count", "split.tensors.count"
        if any(header.numbers.get(key) != expected.get(key) for key in keys):
            raise StorageError(f"{path} is not part {index + 1} of this set. Download it again.")
        parts.append((part, header))
    return parts


def _entry(file: OpenFile, name: str, tensor: Tensor) -> Entry:
    try:
        import gguf
    except ImportError as error:
        raise StorageError(
            f"{file.path} is a GGUF file, which needs `pip install gguf`."
        ) from error
    shape, what = tensor.shape, f"Tensor {name!r} of {file.path}"
    remedy = "Upgrade the gguf package, or choose a file of another type."
    if has_too_many_elements(shape):
        raise StorageError(f"{what} is damaged: it has shape {shape}.")
    if tensor.kind not in gguf.GGML_QUANT_SIZES:
        return unreadable(shape, f"{what} has the unknown type {tensor.kind}. {remedy}")
    kind = gguf.GGMLQuantizationType(tensor.kind)
    size, width = gguf.GGML_QUANT_SIZES[kind]
    if (shape[-1] if shape else 1) % size:
        raise StorageError(f"{what} is damaged: shape {shape} is not whole {kind.name} blocks.")
    if tensor.position + math.prod(shape) // size * width > file.size:
        raise StorageError(f"{file.path} is truncated inside tensor {name!r}. Download it again.")
    source = FileRegion(file, tensor.position, np.dtype(_PLAIN.get(kind.name, _BYTE)))
    if kind.name in _PLAIN:
        return Entry(shape, Element(source.dtype), source)
    if kind.name in _PACKED:
        return Entry(shape, Element(_FLOAT32, format=kind.name), source)
    decode = functools.partial(gguf.dequantize, qtype=kind)
    try:
        decode(np.zeros((1, width), _BYTE))
    except NotImplementedError:
        return unreadable(shape, f"{what} is {kind.name}, which cannot be decoded. {remedy}")
    return Entry(shape, Element(_FLOAT32), Recoded(source, _FLOAT32, width, size, decode))
