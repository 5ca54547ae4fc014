"""`ab.load`."""

import difflib
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from accelbuf.buffers.buffer import TPUTensorBuffer, is_array
from accelbuf.dtypes import canonical, is_float
from accelbuf.errors import DTypeError, LayoutError, StorageError
from accelbuf.formats.entry import Entry
from accelbuf.formats.gguf import unpacked
from accelbuf.formats.locating import find_entries
from accelbuf.layout.element import Element
from accelbuf.memory.books.storage import Residency
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.operations import placing
from accelbuf.memory.tiers.files import Cast
from accelbuf.pool import MemoryPool
from accelbuf.run.arguments import is_number
from accelbuf.trees import dotted, per_leaf

_MOST_LISTED = 20


def load(
    path: str | PathLike[str],
    pool: MemoryPool,
    *,
    like: Any = None,
    dtype: Any = None,
    device: Any = None,
) -> Any:
    """Buffers over a safetensors file, shard index or folder, or a GGUF file. Reads only headers.

    Returns a dict by name, or the structure and dtypes of the tree `like`. `dtype` casts the
    floats as they are read; quantised tensors stay packed. `device` is a device, a sharding or a
    tree of them. The file is never written, and must not be overwritten while its buffers live.
    """
    pool._check_usable("load")
    floats = None if dtype is None else canonical(dtype)
    if floats is not None and not is_float(floats):
        raise DTypeError(
            f"dtype={floats} is not a floating-point type. Use `like` for other casts."
        )
    entries = find_entries(Path(path).expanduser())
    tree = dict.fromkeys(entries, True) if like is None else like
    paths, structure = jax.tree.flatten_with_path(tree)
    names, leaves = [dotted(keys) for keys, _ in paths], [leaf for _, leaf in paths]
    wanted = {at for at, leaf in enumerate(leaves) if like is None or _has_shape(leaf)}
    if like is not None:
        _check_matches(path, entries, {names[at]: leaves[at] for at in sorted(wanted)})
    for at, place in enumerate(per_leaf(device, tree, "device")):
        name, leaf = names[at], leaves[at]
        if at in wanted:
            entry = _converted(name, entries[name], None if like is None else leaf, floats)
            own = getattr(leaf, "sharding", None)
            chosen = own if place is None and isinstance(own, NamedSharding) else place
            type = pool._type(entry.shape, entry.element, chosen, Residency.DISK, name)
            with deferred:
                leaves[at] = TPUTensorBuffer(
                    pool, placing.register(pool._memory, type, name, entry.source)
                )
        elif is_number(leaf) and name in entries and not entries[name].shape:
            value = np.empty(1, entries[name].source.dtype)
            entries[name].source.read_run(0, value)
            leaves[at] = value.item()  # such as a step count
    return jax.tree.unflatten(structure, leaves)


def _has_shape(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def _converted(name: str, entry: Entry, like: Any, floats: np.dtype[Any] | None) -> Entry:
    element = entry.element
    if like is not None and Element(like.dtype).is_key:
        return Entry(like.shape, Element(like.dtype), entry.source)
    if element.is_key:
        return (
            entry if like is None else Entry(like.shape, Element(element.raw_dtype), entry.source)
        )
    if element.format:
        if like is None or floats is not None or like.dtype == element.dtype:
            return entry
        entry = unpacked(entry)
    target = canonical(element.dtype if like is None else like.dtype)
    target = floats if floats is not None and is_float(target) else target
    if target == entry.source.dtype:
        return entry
    return Entry(entry.shape, Element(target), Cast(entry.source, target, f"Tensor {name!r}"))


def _check_matches(path: Any, entries: dict[str, Entry], wanted: dict[str, Any]) -> None:
    missing = [name for name in wanted if name not in entries]
    unclaimed = [name for name in entries if name not in wanted]
    problems = []
    for name in missing[:_MOST_LISTED]:
        close = difflib.get_close_matches(name, unclaimed[:2000], 1)
        problems.append(f"{name!r} is missing" + (f" (the file has {close[0]!r})" if close else ""))
    wrong = []
    for name, leaf in wanted.items():
        if entry := entries.get(name):
            asked = Element(leaf.dtype)
            if asked.is_key or entry.element.is_key:  # a key may be stored as its data, and back
                found = entry.element.raw_shape(entry.shape), entry.element.raw_dtype
                fits = found == (asked.raw_shape(leaf.shape), asked.raw_dtype)
            else:
                fits = entry.shape == leaf.shape
            if not fits:
                wrong.append(
                    f"{name!r} is {entry.element} of shape {entry.shape}, not {leaf.shape}"
                )
    if problems := problems + wrong[:_MOST_LISTED]:
        more = len(missing) + len(wrong) - len(problems)
        lines = "".join(f"\n  {line}" for line in problems + [f"and {more} more"] * bool(more))
        raise MismatchError(f"{path} does not match `like`:{lines}")


class MismatchError(StorageError, LayoutError):
    """A checkpoint lacks names, or has other shapes: a fault of the file, or of `like`."""
