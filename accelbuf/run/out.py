"""`ab.jit(out=...)`: sends results to the caller's files and array-likes."""

import contextlib
import itertools
import os
from collections.abc import Sequence
from numbers import Number
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np

from accelbuf.buffers import array_likes, objects
from accelbuf.buffers.buffer import TPUTensorBuffer, check_writable
from accelbuf.errors import UsageError
from accelbuf.formats import npy
from accelbuf.formats.load import load
from accelbuf.formats.save import npy_dtype, replacing
from accelbuf.memory.allocator.storage import Storage
from accelbuf.memory.operations import placing
from accelbuf.memory.tiers.identities import Identity, file_identity, identities_of
from accelbuf.memory.tiers.media import Medium, chunks
from accelbuf.memory.tiers.targets import ArrayTarget, FileTarget
from accelbuf.pool import MemoryPool
from accelbuf.run.tracing import Trace
from accelbuf.run.variables import Outcome
from accelbuf.tensor_type import TensorType


def check_out(out: Any) -> None:
    """Checks that each path in `out` names a `.npy` file. Other checks need the results' types."""
    for leaf in jax.tree.leaves(out):
        if (path := _path(leaf)) and (path.suffix.lower() != ".npy" or path.is_dir()):
            raise UsageError(f"out={str(path)!r} is not the name of a .npy file.")


def wanted(out: Any, trace: Trace) -> dict[int, Any]:
    """Maps the position of each output that has a destination in `out` to that destination."""
    if not jax.tree.leaves(out):
        return {}
    numbers = trace.structure.unflatten(range(len(trace.template)))
    if type(numbers) is Outcome:
        numbers = objects.merge(numbers).result
    try:
        pairs: list[tuple[Any, Any]] = []
        jax.tree.map(lambda *pair: pairs.append(pair), out, numbers, is_leaf=lambda x: x is None)
    except (ValueError, TypeError):
        pairs = [(out, None)]
    found = {}
    for leaf, number in pairs:
        if leaf is not None and (type(number) is not int or number not in trace.positions):
            raise UsageError(
                f"out must be a tree like the result of {trace.name}, {trace.structure}, with None "
                "for whatever is not an array or is to stay in the pool."
            )
        if leaf is not None:
            found[trace.positions.index(number)] = leaf
    return found


class Delivery(contextlib.ExitStack):
    """Writes a call's results to `out`. Files get their final names only if the call succeeds."""

    def __init__(self, out: Any, trace: Trace, types: Sequence[TensorType]) -> None:
        super().__init__()
        self._trace, self._types, self._wanted = trace, types, wanted(out, trace)
        self._media: dict[int, Any] = {}
        self._late: set[int] = set()  # targets written after the call, which may be using them

    def open(self, arguments: Sequence[Any], donated: Sequence[int]) -> dict[int, Medium]:
        """Opens every target, and returns those that tiles may be written to during the call."""
        trace, targets = self._trace, self._wanted
        places = {at: _identities(leaf) for at, leaf in targets.items()}
        for first, second in itertools.combinations(targets, 2):
            if _are_one(targets[first], targets[second], places[first], places[second]):
                raise UsageError(
                    f"out names one place twice, for {trace.names[first]} and "
                    f"{trace.names[second]}, so one result would be lost."
                )
        freed = {arguments[at]._storage for at in donated}
        self._media = {at: self._medium(at, leaf, freed) for at, leaf in targets.items()}
        arrays = [at for at, leaf in targets.items() if not _path(leaf)]
        lent = [arguments[at] for at in trace.plain] + trace.constants if arrays else []
        read = [identities_of(x) for x in lent if not isinstance(x, Number | np.generic | Medium)]
        disks = (arguments[at]._storage.disk for at in trace.stored)
        has_files = any(disk is not None and disk.files for disk in disks)
        for at in arrays:
            placing.leave_files(places[at])
            is_read = any(_may_overlap(places[at], each) for each in read)
            # Writing to a buffer during the call would wait for that same call, and deadlock.
            if (
                is_read
                or isinstance(targets[at], TPUTensorBuffer)
                or (has_files and not places[at])
            ):
                self._late.add(at)
        return {
            at: medium
            for at, medium in self._media.items()
            if at not in self._late and not self._types[at].is_sharded
        }

    def _medium(self, at: int, leaf: Any, freed: set[Storage]) -> Medium:
        type, what = self._types[at], f"out for {self._trace.names[at]}"
        if not type.is_complete:
            raise UsageError(f"{what} is not all in this process. Save it with Orbax.")
        if isinstance(leaf, TPUTensorBuffer):
            check_writable(leaf._use())
            if leaf._storage in freed:
                raise UsageError(
                    f"{what} is also donated, so the result would be freed. To update a buffer, "
                    "use ab.inplace."
                )
        shape, dtype = type.raw_shape, type.raw_dtype
        if (path := _path(leaf)) is None:
            return ArrayTarget(leaf, shape, dtype, what)
        file, stored = self.enter_context(replacing(path)), npy_dtype(dtype)
        start = file.write(npy.encode_header(shape, stored))
        file.flush()
        return FileTarget(file.fileno(), start, type.raw_layout.size, dtype, stored)

    def finish(self, results: list[Any], pool: MemoryPool) -> list[Any]:
        """Writes those results that are still in the pool, and gives what the call returns."""
        waiting = {at: results[at] for at in self._media if results[at] is not None}
        sources = {at: array_likes.Decoded(x._use(), x._view) for at, x in waiting.items()}
        for at in self._late:  # check first, or a failure could leave an argument half overwritten
            self._media[at].check_fits(sources[at].__getitem__)
        for at, buffer in waiting.items():
            if isinstance(medium := self._media[at], FileTarget):
                for box in chunks(sources[at].shape, sources[at].dtype.itemsize):
                    medium.write(self._types[at].raw_layout.indexed(box), sources[at][box])
            elif isinstance(target := self._wanted[at], TPUTensorBuffer):
                target[...] = buffer
            else:
                array_likes.write_into(medium, sources[at])
            buffer.free()
        self.close()
        given = list(results)
        for at, leaf in self._wanted.items():
            type, path = self._types[at], _path(leaf)
            like = jax.ShapeDtypeStruct(type.raw_shape, type.raw_dtype)
            given[at] = leaf if path is None else load(path, pool, like=like, device=type.sharding)
        return given


def _path(leaf: Any) -> Path | None:
    return Path(leaf).expanduser() if isinstance(leaf, str | PathLike) else None


def _identities(target: Any) -> list[Identity] | None:
    if isinstance(target, TPUTensorBuffer):
        return [Identity(target._storage)]
    if (path := _path(target)) is None:
        return identities_of(target)
    # A symlink at the path itself is replaced, so only the links in its folder's path are resolved.
    name = Path(os.path.realpath(path.parent), path.name)
    is_sole = name.is_file() and not name.is_symlink() and name.stat().st_nlink == 1
    return [Identity(file_identity(name) if is_sole else name)]


def _may_overlap(first: list[Identity] | None, second: list[Identity] | None) -> bool:
    return first is None or second is None or any(a.overlaps(b) for a in first for b in second)


def _are_one(first: Any, second: Any, *places: list[Identity] | None) -> bool:
    """Whether two targets are known to share elements. Two columns of one array do not."""
    if first is second or None in places or not _may_overlap(*places):
        return first is second
    if isinstance(first, TPUTensorBuffer):
        elements = np.empty(first._storage.type.size, np.uint8)  # never touched, so never paged in
        return np.shares_memory(first._view.over(elements), second._view.over(elements))
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        is_mapped_twice = not np.may_share_memory(first, second)
        return is_mapped_twice or np.shares_memory(first, second)
    # Two TensorStore arrays may view different parts of the same store.
    return bool(getattr(first, "domain", None) == getattr(second, "domain", None))
