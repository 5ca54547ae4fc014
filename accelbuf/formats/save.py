"""`ab.save`: writes a pytree as safetensors, `.npy` or `.npz`, and replaces the file atomically."""

import contextlib
import math
import os
import shutil
import uuid
import warnings
import zipfile
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np

from accelbuf.dtypes import is_integer
from accelbuf.errors import AccelbufError, StorageError
from accelbuf.formats import npy, safetensors
from accelbuf.formats.leaves import Tensor, tensors_of
from accelbuf.memory.tiers.files import uncache
from accelbuf.memory.tiers.media import chunks
from accelbuf.render.progress import progress
from accelbuf.sizes import MiB

Advance = Callable[[int], object]

_FLUSHED_AT_ONCE = 32 * MiB


def save(path: str | PathLike[str], tree: Any) -> None:
    """Writes the arrays, buffers and numbers of `tree` as safetensors, under dotted paths.

    A name that ends in `.npy` or `.npz` gets NumPy's format. Each array is read in small parts
    from wherever it lives. The file appears whole or not at all, so it may be the one that the
    buffers were loaded from.

    >>> ab.save("ones.npy", ab.MemoryPool("1MiB").full(3, 1.0))
    >>> np.load("ones.npy")
    array([1., 1., 1.], dtype=float32)
    """
    tensors, target = tensors_of(tree), Path(path).expanduser()
    if target.is_dir():
        raise StorageError(
            f"{target} is a folder. Give a file name, such as {target / 'model.safetensors'}."
        )
    write = {".npy": _write_npy, ".npz": _write_npz}.get(target.suffix.lower(), _write_safetensors)
    if write is _write_npy and not (tensors and jax.tree_util.all_leaves([tree])):
        warnings.warn(
            f"A .npy file holds one array, so {target} is written as safetensors, which np.load "
            "cannot read. Give one array, or end the name in .npz or .safetensors.",
            stacklevel=2,
        )
        write = _write_safetensors
    total = sum(tensor.element.raw_bytes(tensor.shape) for tensor in tensors.values())
    with replacing(target) as file, progress(f"Saving {target.name}", total) as bar:
        write(file, tensors, _flushing(file, bar.update))


def _flushing(file: IO[bytes], advance: Advance) -> Advance:
    """Wraps the progress callback to start write-back as it goes, so the final `fsync` is short."""
    start = 0

    def advanced(nbytes: int) -> None:
        nonlocal start
        advance(nbytes)
        if (end := file.tell()) - start >= _FLUSHED_AT_ONCE:
            uncache(file.fileno(), start, end - start)
            start = end

    return advanced


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[IO[bytes]]:
    # A link is replaced, not followed: in a Hugging Face cache it leads to a shared, hashed blob.
    temporary = target.with_name(f".accelbuf-{uuid.uuid4().hex}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("x+b") as file:
                if target.exists():
                    shutil.copymode(target, temporary)
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except AccelbufError:
        raise
    except OSError as error:
        raise StorageError(
            f"Saving {target} failed: {error.strerror or error}. "
            "Any file that was there is unchanged."
        ) from error


def _write_safetensors(file: IO[bytes], tensors: dict[str, Tensor], advance: Advance) -> None:
    forms = {name: safetensors.stored_form(t.shape, t.element) for name, t in tensors.items()}
    forms = dict(sorted(forms.items(), key=lambda item: -item[1][1].itemsize))  # keeps data aligned
    file.write(safetensors.encode_header(forms))
    for name, (_, dtype, _) in forms.items():
        shape, element, read = tensors.pop(name)  # so that any host copy is freed once written
        for box in chunks(element.raw_shape(shape), element.raw_dtype.itemsize):
            part = read(box)
            _write_values(file, part, None if part.dtype.kind == "c" else dtype)
            advance(part.nbytes)


def _write_npz(file: IO[bytes], tensors: dict[str, Tensor], advance: Advance) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name in list(tensors):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _write_npy(member, {name: tensors.pop(name)}, advance)


def _write_npy(file: IO[bytes], tensors: dict[str, Tensor], advance: Advance) -> None:
    ((shape, element, read),) = tensors.values()
    dtype = element.dtype
    raw_bytes = element.raw_bytes(shape)
    if element.is_key:
        shape, dtype = element.raw_shape(shape), element.raw_dtype
    file.write(npy.encode_header(shape, dtype := npy_dtype(dtype)))
    for box in chunks(shape, dtype.itemsize):
        values = element.read_decoded(box, read)
        _write_values(file, values, dtype)
        advance(raw_bytes * values.size // max(math.prod(shape), 1))


def npy_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype for a `.npy` file. One that NumPy lacks, such as bfloat16, is widened exactly."""
    if dtype.type.__module__ == "numpy":
        return dtype
    return np.dtype(np.int8 if is_integer(dtype) else np.float32)


def _write_values(file: IO[bytes], values: Any, dtype: np.dtype[Any] | None) -> None:
    file.write(np.ascontiguousarray(values, dtype).reshape(-1).view(np.uint8).data)
