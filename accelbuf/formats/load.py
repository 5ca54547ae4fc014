"""`ab.load`: opens a checkpoint as buffers, and matches, casts and packs its tensors."""

import difflib
import math
from collections.abc import Callable, Iterable
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from accelbuf.buffers import objects
from accelbuf.buffers.array_likes import is_array_like
from accelbuf.buffers.buffer import TPUTensorBuffer, created, is_array
from accelbuf.buffers.packed_shape import PackedShape
from accelbuf.compat import meshes
from accelbuf.dtypes import canonical, is_float
from accelbuf.errors import DTypeError, LayoutError, StorageError, UsageError
from accelbuf.formats.entry import Entry, Lone, Unreadable
from accelbuf.formats.leaves import is_scalar
from accelbuf.formats.locating import find_entries
from accelbuf.formats.picking import entry_of, stacked
from accelbuf.formats.scales import Scales, ones_like
from accelbuf.layout.blocks import PACKABLE
from accelbuf.layout.element import Element
from accelbuf.memory.allocator.storage import Residency
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.operations import placing
from accelbuf.memory.tiers.boxed import Viewed
from accelbuf.memory.tiers.files import Cast
from accelbuf.memory.tiers.media import Sequential, Source
from accelbuf.memory.tiers.packing import ReadAhead, packing, unpacking
from accelbuf.pool import MemoryPool
from accelbuf.render.progress import progress
from accelbuf.tensor_type import spread
from accelbuf.trees import dotted

Pick = Callable[[str, dict[str, TPUTensorBuffer]], Any]
_MOST_LISTED = 20


def load(
    path: str | PathLike[str],
    pool: MemoryPool,
    *,
    like: Any = None,
    pick: Pick | None = None,
    dtype: Any = None,
    device: Any = None,
) -> Any:
    """Buffers over a safetensors, GGUF, `.npy` or `.npz` checkpoint. Reads only headers.

    Returns a dict by name, one buffer for `.npy`, or the structure and dtypes of the tree `like`.
    `pick(name, tensors)` gives each leaf of `like`: one of the file's buffers, a view, any other
    array, or a list of those to stack. A leaf that `quantize` has marked is packed now.
    `dtype` casts the floats as they are read; quantised tensors stay packed. An 8-bit weight
    that is cast is multiplied by its scale. `device` is a device,
    a sharding or a tree of them. The file is never written, and must not be overwritten while its
    buffers live.

    >>> pool = ab.MemoryPool("1MiB")
    >>> ab.save("model.safetensors", {"fc.weight": np.ones((4, 2))})
    >>> ab.load("model.safetensors", pool)
    {'fc.weight': <TPUTensorBuffer 'fc.weight' float32[4,2], 32 B, disk>}
    >>> like = {"kernel": jax.ShapeDtypeStruct((2, 4), jnp.bfloat16)}
    >>> ab.load("model.safetensors", pool, like=like, pick=lambda name, t: t["fc.weight"].T)
    {'kernel': <TPUTensorBuffer 'kernel' bfloat16[2,4], 16 B, disk>}
    """
    pool._check_usable("load")
    floats = None if dtype is None else canonical(dtype)
    if floats is not None and not is_float(floats):
        raise DTypeError(
            f"dtype={floats} is not a floating-point type. Use `like` for other casts."
        )
    if pick is not None and (like is None or not callable(pick)):
        raise UsageError("pick is a function that fills the leaves of `like`. Give both.")
    file = Path(path).expanduser()
    entries = find_entries(file, pool._memory.spill.folder)
    if all(isinstance(entry.source, Unreadable) for entry in entries.values()):
        _check_readable(entries.values())
    whole = True if isinstance(entries, Lone) else dict.fromkeys(entries, True)
    tree = whole if like is None else like
    pure = objects.split(tree)
    paths, structure = jax.tree.flatten_with_path(pure)
    names, leaves = [dotted(keys) for keys, _ in paths], [leaf for _, leaf in paths]
    wanted = {at for at, leaf in enumerate(leaves) if like is None or _has_shape(leaf)}
    stored, found = entries, []
    if like is not None:
        asked = {names[at]: leaves[at] for at in sorted(wanted)}
        if pick is not None:
            entries = entries | _picked(path, pool, entries, asked, pick)
        found = [each for name in asked if name in entries for each in entries[name].tensors]
        _check_readable(found)
        _check_matches(path, entries, asked, has_picked=pick is not None)
    scales = Scales(stored, {entry.source for entry in found})
    converted = {}
    for at in sorted(wanted):
        shape = None if like is None else leaves[at]
        label, room = names[at] or file.name, pool.host_budget // 4
        converted[at] = _converted(label, entries[names[at]], shape, floats, scales, room)
    places = objects.per_leaf(device, tree, pure, "device")
    copied = sum(e.element.raw_bytes(e.shape) for e in converted.values() if e.is_copied)
    with progress("Loading", copied, shown=bool(copied)) as bar:
        for at, (name, leaf, place) in enumerate(zip(names, leaves, places, strict=True)):
            if at in wanted:
                label, entry = name or file.name, converted.pop(at)
                if like is None and name in scales.applied:
                    entry = _converted(label, ones_like(entry), None, floats)
                own = meshes.on_devices(getattr(leaf, "sharding", None))
                chosen = own if place is None and isinstance(own, NamedSharding) else place
                leaves[at] = _buffer(pool, label, entry, chosen)
                bar.update(entry.element.raw_bytes(entry.shape) * entry.is_copied)
            elif is_scalar(leaf) and name in entries and not entries[name].shape:
                value = np.empty(1, entries[name].source.dtype)
                entries[name].in_order.read_run(0, value)
                leaves[at] = value.item()  # a Python number in `like`, such as a step count
    return objects.merge(jax.tree.unflatten(structure, leaves))


def _buffer(pool: MemoryPool, name: str, entry: Entry, place: Any) -> TPUTensorBuffer:
    type = pool._type(entry.shape, entry.element, place, Residency.DISK, name)
    if entry.is_copied:
        return created(pool, type, Source.reading(entry.in_order, type.raw_layout), None, name)
    with deferred:
        return TPUTensorBuffer(pool, placing.register(pool._memory, type, name, entry.in_order))


def _picked(
    path: Any, pool: MemoryPool, entries: dict[str, Entry], names: Iterable[str], pick: Pick
) -> dict[str, Entry]:
    """Calls the user's `pick` for each name, and returns what it chose as entries."""
    place, picked = spread(pool._placement), {}
    tensors = {n: _buffer(pool, n, _converted(n, e, None, None), place) for n, e in entries.items()}
    for name in names:
        try:
            chosen = pick(name, tensors)
        except KeyError as error:
            key = error.args[0] if error.args else None
            if not isinstance(key, str) or key in tensors:
                raise
            raise MismatchError(
                f"For {name!r}, pick looked in vain for {key!r}{_nearest(key, list(tensors))}. "
                f"To see the names, print list(ab.load({str(path)!r}, pool))."
            ) from error
        picked[name] = entry_of(chosen, name, pool)
    return picked


def _check_readable(entries: Iterable[Entry]) -> None:
    for entry in entries:
        if isinstance(entry.source, Unreadable):
            raise StorageError(entry.source.reason)


def _nearest(name: str, names: list[str]) -> str:
    close = difflib.get_close_matches(name, names[:2000], 1)
    return f" (the file has {close[0]!r})" if close else ""


def _has_shape(leaf: Any) -> bool:
    return (
        is_array(leaf)
        or is_array_like(leaf)
        or isinstance(leaf, jax.ShapeDtypeStruct | PackedShape)
    )


def _converted(
    name: str,
    entry: Entry,
    like: Any,
    floats: np.dtype[Any] | None,
    scales: Scales | None = None,
    room: int = 0,
) -> Entry:
    """Casts or packs `entry` to match `like` and `floats`. Packing reads `room` bytes ahead."""
    element = entry.element
    if entry.parts:
        return _stack(name, entry, like, floats, scales, room)
    if isinstance(like, PackedShape):
        return entry if element.format == like.format else _packed(name, entry, like, scales, room)
    if like is not None and Element(like.dtype).is_key:
        return entry._replace(shape=like.shape, element=Element(like.dtype))
    if element.is_key and like is not None:
        return entry._replace(shape=like.shape, element=Element(element.raw_dtype))
    if element.is_key:
        return entry
    if element.format:
        if like is None or floats is not None or like.dtype == element.dtype:
            return entry
        entry = _unpacked(entry)
    target = canonical(element.dtype if like is None else like.dtype)
    target = floats if floats is not None and is_float(target) else target
    if target == entry.source.dtype:
        return entry
    source = _scaled(name, entry, scales) if is_float(target) else entry.source
    cast = source if source.dtype == target else Cast(source, target, f"Tensor {name!r}")
    return entry._replace(element=Element(target), source=cast)


def _scaled(name: str, entry: Entry, scales: Scales | None) -> Sequential:
    if scales and entry.is_copied:
        scales.check_computed(name, entry.element)
    return scales.scaled(entry.source) if scales else entry.source


def _unpacked(entry: Entry) -> Entry:
    if not entry.element.format:
        return entry
    source = unpacking(entry.in_order, entry.element.format)
    return entry._replace(element=Element(entry.element.dtype), source=source, layout=None)


def _packed(name: str, entry: Entry, like: PackedShape, scales: Scales | None, room: int) -> Entry:
    """An entry that quantises the tensor. It is copied into the pool, so it is packed only once."""
    if like.format not in PACKABLE:
        raise DTypeError(
            f"Tensor {name!r} is {entry.element}, and cannot be packed as {like.format}. Give "
            f"quantize one of {list(PACKABLE)}."
        )
    entry = _unpacked(entry)
    values = entry._replace(source=_scaled(name, entry, scales)).in_order
    if isinstance(values, Viewed):
        values = ReadAhead(values, math.prod(entry.shape), room)
    if values.dtype != like.dtype:
        values = Cast(values, like.dtype, f"Tensor {name!r}")
    return Entry(entry.shape, like.raw[1], packing(values, like.format), is_copied=True)


def _stack(
    name: str,
    entry: Entry,
    like: Any,
    floats: np.dtype[Any] | None,
    scales: Scales | None,
    room: int,
) -> Entry:
    """Converts a stack one layer at a time, since each may have its own scale or format."""
    is_packed, shape = isinstance(like, PackedShape), like.shape[1:]
    row = PackedShape(shape, like.format) if is_packed else jax.ShapeDtypeStruct(shape, like.dtype)
    parts = [_converted(name, part, row, floats, scales, room) for part in entry.parts]
    if len({part.element.format for part in parts}) > 1:
        parts = [_converted(name, _unpacked(part), row, floats, scales) for part in entry.parts]
    return stacked(parts)


def _check_matches(
    path: Any, entries: dict[str, Entry], wanted: dict[str, Any], *, has_picked: bool
) -> None:
    missing = [name for name in wanted if name not in entries]
    unclaimed = [name for name in entries if name not in wanted]
    problems = []
    for name in missing[:_MOST_LISTED]:
        problems.append(f"{name!r} is missing{_nearest(name, unclaimed)}")
    wrong = []
    for name, leaf in wanted.items():
        if entry := entries.get(name):
            asked = Element(leaf.dtype)
            if asked.is_key or entry.element.is_key:  # a PRNG key matches its raw data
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
        if has_picked:
            raise MismatchError(f"What pick chose from {path} does not match `like`:{lines}")
        raise MismatchError(
            f"{path} does not match `like`:{lines}\nTo rename, transpose, stack or tie tensors, "
            "give pick=lambda name, tensors: ..., which returns the values for each name."
        )


class MismatchError(StorageError, LayoutError):
    """A checkpoint lacks names, or has other shapes: a fault of the file, or of `like`."""
