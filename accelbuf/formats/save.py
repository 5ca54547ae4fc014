"""`ab.save`."""

import os
import shutil
import uuid
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np

from accelbuf.buffers import intake
from accelbuf.buffers.buffer import TPUTensorBuffer
from accelbuf.compat import backend
from accelbuf.dtypes import HostArray, Shape, canonical
from accelbuf.errors import AccelbufError, StorageError, UsageError
from accelbuf.formats.safetensors import encode_header, stored_form
from accelbuf.layout.element import Element
from accelbuf.memory.operations import reading
from accelbuf.memory.tiers.media import chunks, part_of
from accelbuf.render.progress import progress
from accelbuf.run.arguments import is_number
from accelbuf.tensor_type import Box
from accelbuf.trees import dotted

Tensor = tuple[Shape, Element, Callable[[Box], HostArray]]


def save(path: str | PathLike[str], tree: Any) -> None:
    """Writes the arrays, buffers and numbers of `tree` as safetensors, under dotted paths.

    Each is read in small parts from wherever it lives. The file appears whole or not at all, so
    it may be the one that the buffers were loaded from.
    """
    tensors: dict[str, Tensor] = {}
    for keys, leaf in jax.tree.flatten_with_path(tree)[0]:
        if intake.is_foreign_array(leaf) or is_number(leaf):
            name = dotted(keys)
            if name in tensors or name == "__metadata__":
                raise UsageError(
                    f"Two leaves would be saved as {name!r}, or the name is reserved. Rename one."
                )
            tensors[name] = _tensor(name, leaf)
    forms = {name: stored_form(shape, element) for name, (shape, element, _) in tensors.items()}
    forms = dict(sorted(forms.items(), key=lambda item: -item[1][1].itemsize))  # keeps all aligned
    target = Path(path).expanduser()
    if target.is_dir():
        raise StorageError(
            f"{target} is a folder. Give a file name, such as {target / 'model.safetensors'}."
        )
    # A link is replaced, not followed: in a Hugging Face cache it leads to a shared, hashed blob.
    temporary = target.with_name(f".accelbuf-{uuid.uuid4().hex}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, temporary)
                _write(file, target.name, tensors, forms)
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


def _tensor(name: str, leaf: Any) -> Tensor:
    if isinstance(leaf, TPUTensorBuffer):
        storage, layout = leaf._use(), leaf._raw
        return (
            leaf.shape,
            storage.type.element,
            lambda box: reading.to_host(storage, layout.indexed(box)),
        )
    if isinstance(leaf, jax.Array):
        raw, shape, element = intake.raw_array(leaf, f"Array {name!r}")
        handle = backend.second_handle(raw)  # type: ignore[arg-type]
        return shape, element, lambda box: part_of(handle, box)
    values = intake.host_array(
        leaf, f"Array {name!r}"
    )  # never narrowed: a file can hold 64-bit types
    canonical(values.dtype)
    dtype = values.dtype if values.dtype.isnative else values.dtype.newbyteorder("=")
    return values.shape, Element(dtype), lambda box: values[(*box, ...)].astype(dtype, copy=False)


def _write(file: IO[bytes], label: str, tensors: dict[str, Tensor], forms: dict[str, Any]) -> None:
    file.write(encode_header(forms))
    total = sum(int(np.prod(shape)) * dtype.itemsize for shape, dtype, _ in forms.values())
    with progress(f"Saving {label}", total) as bar:
        for name, (_, dtype, _) in forms.items():
            shape, element, read = tensors.pop(name)  # so that any host copy goes once written
            for box in chunks(element.raw_shape(shape), element.raw_dtype.itemsize):
                part = read(box)
                part = np.ascontiguousarray(part, None if part.dtype.kind == "c" else dtype)
                bar.update(file.write(part.reshape(-1).view(np.uint8).data))
    file.flush()
    os.fsync(file.fileno())
