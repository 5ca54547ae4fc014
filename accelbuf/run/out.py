"""`ab.jit(out=...)`: sends results to the caller's files and array-likes."""

import contextlib
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np

from accelbuf.buffers import array_likes
from accelbuf.buffers.buffer import TPUTensorBuffer
from accelbuf.errors import UsageError
from accelbuf.formats import npy
from accelbuf.formats.load import load
from accelbuf.formats.save import npy_dtype, replacing
from accelbuf.memory.tiers.boxed import alone
from accelbuf.memory.tiers.media import Medium, chunks
from accelbuf.memory.tiers.targets import ArrayTarget, FileTarget
from accelbuf.pool import MemoryPool
from accelbuf.run.tracing import Trace
from accelbuf.tensor_type import TensorType


def check_out(out: Any) -> None:
    """What can be said before the results are known."""
    seen: set[Any] = set()
    for leaf in jax.tree.leaves(out):
        if (path := _path(leaf)) and (path.suffix.lower() != ".npy" or path.is_dir()):
            raise UsageError(f"out={str(path)!r} is not the name of a .npy file.")
        if (key := path.absolute() if path else id(leaf)) in seen:
            raise UsageError(f"out names {leaf!r} twice, so one result would be lost.")
        seen.add(key)


def wanted(out: Any, trace: Trace) -> dict[int, Any]:
    """Each leaf of `out`, by the position of its result among the outputs."""
    numbers = trace.structure.unflatten(range(len(trace.template)))
    try:
        pairs: list[tuple[Any, Any]] = []
        jax.tree.map(lambda *pair: pairs.append(pair), out, numbers, is_leaf=lambda x: x is None)
    except (ValueError, TypeError):
        pairs = [(out, None)]
    found = {}
    for leaf, number in pairs:
        if leaf is not None and (type(number) is not int or number not in trace.slots):
            raise UsageError(
                f"out must be a tree like the result of {trace.name}, {trace.structure}, with None "
                "for whatever is not an array or is to stay in the pool."
            )
        if leaf is not None:
            found[trace.slots.index(number)] = leaf
    return found


class Delivery(contextlib.ExitStack):
    """Opens every target before the call. Files take their names only if it ends without error."""

    def __init__(self, out: Any, trace: Trace, types: Sequence[TensorType]) -> None:
        super().__init__()
        self._trace, self._types, self._wanted = trace, types, wanted(out, trace)
        self._media: dict[int, Any] = {}

    def open(self, arguments: Sequence[Any]) -> dict[int, Medium]:
        """The targets that pieces may be written to while the arguments are still being read."""
        for at, leaf in self._wanted.items():
            type, what = self._types[at], f"out for {self._trace.names[at]}"
            if not type.is_complete:
                raise UsageError(f"{what} is not all in this process. Save it with Orbax.")
            shape, dtype = type.raw_shape, type.raw_dtype
            if (path := _path(leaf)) is None:
                self._media[at] = ArrayTarget(leaf, shape, dtype, what)
                continue
            file, stored = self.enter_context(replacing(path)), npy_dtype(dtype)
            start = file.write(npy.encode_header(shape, stored))
            file.flush()
            self._media[at] = FileTarget(file.fileno(), start, type.raw_layout.size, dtype, stored)
        return {
            at: medium
            for at, medium in self._media.items()
            if not any(_may_be_same(self._wanted[at], argument) for argument in arguments)
            if not self._types[at].is_sharded
        }

    def finish(self, results: list[TPUTensorBuffer | None], pool: MemoryPool) -> list[Any]:
        """Writes those results that are still in the pool, and gives what the call returns."""
        for at, medium in self._media.items():
            if (buffer := results[at]) is None:
                continue
            source = array_likes.Decoded(buffer._use(), buffer._view)
            if isinstance(medium, ArrayTarget):
                array_likes.write_into(medium, source)
            else:
                for box in chunks(source.shape, source.dtype.itemsize):
                    medium.write(self._types[at].raw_layout.indexed(box), source[box])
            buffer.free()
        self.close()
        given: list[Any] = list(results)
        for at, leaf in self._wanted.items():
            type, path = self._types[at], _path(leaf)
            like = jax.ShapeDtypeStruct(type.raw_shape, type.raw_dtype)
            given[at] = leaf if path is None else load(path, pool, like=like, device=type.sharding)
        return given


def _path(leaf: Any) -> Path | None:
    return Path(leaf).expanduser() if isinstance(leaf, str | PathLike) else None


def _may_be_same(target: Any, argument: Any) -> bool:
    """Two handles on one file or dataset are not the same object, but they describe it alike."""
    if isinstance(target, np.ndarray) and isinstance(argument, np.ndarray):
        files = getattr(target, "filename", None), getattr(argument, "filename", None)
        return np.may_share_memory(target, argument) or files[0] == files[1] is not None
    if _path(target) or not array_likes.is_array_like(argument):
        return False
    if type(target) is not type(argument):
        return not isinstance(argument, TPUTensorBuffer)  # it may wrap the target, as Dask does
    with alone(target):
        return target is argument or repr(target) == repr(argument)
