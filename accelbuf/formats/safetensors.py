"""The safetensors format: an 8-byte length, a JSON header, then the tensors' bytes."""

import json
import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from accelbuf.dtypes import Shape, TPUDataType, is_float
from accelbuf.errors import StorageError
from accelbuf.formats.entry import MOST_AXES, Entry, truncated, unreadable
from accelbuf.layout.blocks import FORMATS
from accelbuf.layout.element import Element
from accelbuf.layout.strided import has_too_many_elements
from accelbuf.memory.tiers.files import Cast, FileRegion, OpenFile
from accelbuf.memory.tiers.media import Sequential

LARGEST_HEADER = 100_000_000  # bytes, as in the reference implementation

_CODES: dict[str, np.dtype[Any]] = {
    code: np.dtype(dtype)
    for code, dtype in {
        "BOOL": bool,
        **{f"{kind.upper()}{8 * n}": f"<{kind}{n}" for kind in "iu" for n in (1, 2, 4, 8)},
        **{f"F{8 * n}": f"<f{n}" for n in (2, 4, 8)},
        "BF16": ml_dtypes.bfloat16,
        "C64": "<c8",
        "F8_E4M3": ml_dtypes.float8_e4m3fn,
        "F8_E5M2": ml_dtypes.float8_e5m2,
        "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
        "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
        "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    }.items()
}
_CODE_OF = {dtype: code for code, dtype in _CODES.items()}

# What safetensors cannot express (keys, block formats, other dtypes) goes in this metadata entry,
# as JSON. Files keep it, so a change needs a new version, and older ones must still be read.
_NOTES, _VERSION = "accelbuf", 1


def stored_form(shape: Shape, element: Element) -> tuple[Shape, np.dtype[Any], dict[str, Any]]:
    """The shape and dtype that a tensor has in a file, and the metadata that restores its type."""
    shape, dtype = element.raw_shape(shape), element.raw_dtype
    note: dict[str, Any] = {"weak": True} if element.weak else {}
    if element.format:
        note["format"] = element.format
    elif element.is_key:
        note["key"] = str(element.key_impl)
    elif dtype not in _CODE_OF or dtype.name.endswith("fnuz"):  # older readers lack those codes
        note["dtype"] = dtype.name
        if dtype == np.complex128:
            return (*shape, 2), np.dtype(np.float64), note
        return shape, np.dtype(np.float32 if is_float(dtype) else np.int8), note
    return shape, dtype, note


def encode_header(tensors: Mapping[str, tuple[Shape, np.dtype[Any], dict[str, Any]]]) -> bytes:
    """The length prefix and the JSON header, for tensors whose data follows in the order given."""
    header: dict[str, Any] = {}
    if notes := {name: note for name, (_, _, note) in tensors.items() if note}:
        header["__metadata__"] = {_NOTES: json.dumps({"version": _VERSION, "tensors": notes})}
    start = 0
    for name, (shape, dtype, _) in tensors.items():
        end = start + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _CODE_OF[dtype], "shape": shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def read_entries(file: OpenFile) -> dict[str, Entry]:
    start = file.head(512)
    length = int.from_bytes(start[:8], "little")
    if start[8:].lstrip(b" \t\r\n")[:1] != b"{" or length > LARGEST_HEADER:
        raise StorageError(f"{file.path} is not a safetensors file: {_diagnosis(start, length)}.")
    if 8 + length > file.size:
        raise truncated(file.path, file.size, 8 + length)
    try:
        header = json.loads(file.read_bytes(8, length).decode(), object_pairs_hook=_no_repeats)
        notes = _notes(header.pop("__metadata__", None) or {})
        spans = {name: _span(name, fields) for name, fields in header.items()}
        end = 0
        for name, (first, last) in sorted(spans.items(), key=lambda item: item[1]):
            if first != end:
                raise ValueError(f"tensor {name!r} does not start where the one before it ends")
            end = last
        if 8 + length + end > file.size:
            raise truncated(file.path, file.size, 8 + length + end)
        if extra := file.size - (8 + length + end):
            raise StorageError(
                f"{file.path} has {extra:,} bytes after its last tensor, so it is damaged, as by "
                "a download that was resumed wrongly. Download or copy it again."
            )
        return {
            name: _entry(file, 8 + length + spans[name][0], name, fields, notes.get(name, {}))
            for name, fields in header.items()
        }
    except (ValueError, TypeError, KeyError, AttributeError, IndexError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:300]
        raise StorageError(
            f"{file.path} has a safetensors header that cannot be read: {cause}."
        ) from None


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("it holds a name twice")
    return found


def _notes(metadata: dict[str, Any]) -> dict[str, Any]:
    if _NOTES not in metadata:
        return {}
    notes = json.loads(metadata[_NOTES])
    if notes["version"] > _VERSION:
        raise ValueError("a newer accelbuf wrote it, so upgrade accelbuf")
    return dict(notes["tensors"])


def _span(name: str, fields: dict[str, Any]) -> tuple[int, int]:
    shape, (first, last) = fields["shape"], fields["data_offsets"]
    if type(shape) is not list or len(shape) > MOST_AXES:
        raise ValueError(f"tensor {name!r} has no shape, or more than {MOST_AXES} axes")
    are_counts = all(type(n) is int and n >= 0 for n in (*shape, first, last))
    if not are_counts or has_too_many_elements(shape):
        raise ValueError(f"tensor {name!r} has a size or an offset that is out of range")
    dtype = _CODES.get(fields["dtype"])
    if last < first or (dtype is not None and math.prod(shape) * dtype.itemsize != last - first):
        raise ValueError(f"tensor {name!r} of shape {shape} does not fill its {last - first} bytes")
    return first, last


def _entry(
    file: OpenFile, position: int, name: str, fields: dict[str, Any], note: dict[str, Any]
) -> Entry:
    stored, dtype = tuple(fields["shape"]), _CODES.get(fields["dtype"])
    if dtype is None:
        what = f"Tensor {name!r} of {file.path} has dtype {fields['dtype']!r}"
        return unreadable(stored, f"{what}, which accelbuf does not read. Convert or omit it.")
    shape, element = stored, Element(dtype, bool(note.get("weak")))
    if "format" in note:
        size, width = FORMATS[note["format"]]
        shape = (*stored[:-1], stored[-1] // width * size)
        element = Element(np.dtype(np.float32), format=note["format"])
    elif "key" in note:
        element = Element.of_key(note["key"])
        shape = stored[: len(stored) - len(element.raw_shape(()))]
    elif "dtype" in note:
        element = Element(TPUDataType(note["dtype"]).dtype, element.weak)
        shape = stored[:-1] if element.dtype == np.complex128 else stored
    if note and stored_form(shape, element)[:2] != (stored, dtype):
        raise ValueError(f"tensor {name!r} is not what its metadata says")
    source: Sequential = FileRegion(
        file, position, element.raw_dtype if element.raw_dtype == np.complex128 else dtype
    )
    if source.dtype != element.raw_dtype:
        source = Cast(source, element.raw_dtype, f"Tensor {name!r}")
    return Entry(shape, element, source)


def impostor(start: bytes) -> str | None:
    """What a file really is, if it is one of those that are mistaken for checkpoints."""
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Fetch the real file with `git lfs pull`"
    if start.startswith((b"\x89HDF", b"CDF\x01", b"CDF\x02")):
        return "it is HDF5 or netCDF. Open it with h5py or xarray, and pass the dataset itself"
    if start.startswith((b"PAR1", b"ARROW1")):
        return "it is a Parquet or Arrow table. Read it with pyarrow, and convert with to_numpy()"
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        return "it is an HTML page, such as a failed download leaves. Download the raw file"
    if start.startswith((b"PK\x03\x04", *(bytes([0x80, protocol]) for protocol in range(2, 6)))):
        return (
            "it is a pickle or a zip archive, as torch.save writes. accelbuf never unpickles, "
            "since that runs the file's code. Convert it to safetensors"
        )
    return None


def _diagnosis(start: bytes, length: int) -> str:
    if kind := impostor(start):
        return kind
    if len(start) <= 8:
        return f"it is empty or truncated, with only {len(start)} bytes"
    if start[8:9] == b"{":
        return f"its header claims {length:,} bytes, and the limit is {LARGEST_HEADER:,}"
    return f"it starts with {start[:16]!r}"
