"""Moves bytes between JAX arrays and NumPy. It updates no ledger, and waits only where stated.

A user may call the pool while JAX traces, so callers surround these with `jax.core.eval_context`.
"""

import contextlib
import math
import mmap
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from accelbuf.compat import backend
from accelbuf.compat.backend import Device
from accelbuf.dtypes import HostArray, Shape
from accelbuf.errors import DTypeError
from accelbuf.memory.tiers.media import Fill
from accelbuf.memory.tiers.page_locked import allowance
from accelbuf.memory.tiers.regions import Region
from accelbuf.tensor_type import Box, TensorType

Shards = list[HostArray]
"""One for each of a type's devices. Replicas are one object."""

Source = Shards | jax.Array | HostArray

# On CPU, JAX adopts an aligned NumPy array instead of copying it, and then never reuses that
# memory when it is donated. From this address it must copy, so the block is XLA's own.
_MISALIGNED = 8
_HUGE_PAGE = 2 * 2**20


def gather(type: TensorType, fill: Fill) -> Shards:
    """Copies the values into private NumPy shards, so that their upload need not be awaited."""
    shards: dict[Device, HostArray] = {}
    for device in dict.fromkeys(type.originals.values()):
        shards[device] = _misaligned(type.shard_shape, type.raw_dtype)
        fill(type.boxes[device], shards[device])
    return [shards[device] for device in type.originals.values()]


def as_it_is(region: Region) -> Source | None:
    """The caller's own array, if the region is all of it and JAX can upload it by itself."""
    array, type = region.medium.array, region.type
    if array is None or region.rows is not None or region.layout != type.raw_layout:
        return None
    sharding = array.sharding if isinstance(array, jax.Array) else type.sharding
    return array if array.shape == type.raw_shape and sharding.is_fully_addressable else None


def issue(
    sources: Sequence[Source], types: Sequence[TensorType], *, locked: bool = False
) -> list[jax.Array]:
    """Starts all the copies in one `device_put`: to device memory, or page-locked if `locked`."""
    values: list[Any] = []
    places: list[Any] = []
    is_apart = False
    for source, type in zip(sources, types, strict=True):
        if type.raw_dtype.itemsize >= 8:
            _check_dtype(type)
        place = type.page_locked if locked else type.sharding
        if not isinstance(source, list):
            values.append(source)
            places.append(place)
        elif type.is_sharded:
            singles = map(backend.single_device, type.devices)
            values += source
            places += [s.with_memory_kind(backend.PAGE_LOCKED) if locked else s for s in singles]
            is_apart = True
        else:
            values += source
            places.append(place)
    made: list[jax.Array] = jax.device_put(values, places, may_alias=False)
    return _joined(made, sources, types, locked=locked) if is_apart else made


def page_lock(type: TensorType, source: Source, *, to_keep: bool = False) -> jax.Array | None:
    """Starts a copy into page-locked memory. None if there is no room there."""
    if to_keep and not allowance.may_keep(type.nbytes):
        return None
    return allowance.allocate(type, lambda: issue([source], [type], locked=True)[0])


@contextlib.contextmanager
def deleting_on_failure(arrays: Sequence[jax.Array | None]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        for array in arrays:
            if array is not None:
                array.delete()
        raise


def blank(type: TensorType, *, mapped: bool) -> jax.Array:
    """Allocates a CPU device array for uploads to overwrite, and waits. It compiles nothing.

    A `mapped` array lies in huge pages of our own, whose first touch is far cheaper than XLA's. It
    can take uploads, but XLA would copy it rather than accept it as a donation.
    """
    _check_dtype(type)
    nbytes = type.upload_bytes // len(type.devices) + _MISALIGNED
    # Unless `mapped`, the pages are only read, as the kernel's shared zero page, so take no memory.
    pages = mmap.mmap(-1, -(-nbytes // _HUGE_PAGE) * _HUGE_PAGE, mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel without huge pages only faults more often
            pages.madvise(mmap.MADV_HUGEPAGE)
    zeros = np.ndarray(type.shard_shape, type.raw_dtype, pages, 0 if mapped else _MISALIGNED)
    if not mapped:
        return issue([[zeros] * len(type.devices)], [type])[0].block_until_ready()
    array: jax.Array = jax.device_put(zeros, type.sharding)
    return array.block_until_ready()


def overwrite(type: TensorType, fill: Fill, block: jax.Array) -> None:
    """Fills an addressable block in place. Nothing else may hold it or be reading it."""
    for device, shard in _shards(type, block):
        fill(type.boxes[device], backend.memory_of(shard))


def by_address(type: TensorType, array: jax.Array) -> Iterator[tuple[Box, HostArray]]:
    """Waits for an addressable array, and gives the memory of each distinct shard."""
    return ((box, backend.memory_of(shard)) for box, shard in _distinct(type, array))


def download(type: TensorType, array: jax.Array) -> Iterator[tuple[Box, HostArray]]:
    """Waits for the array, and gives each distinct shard, valid until the next is asked for."""
    handles = [(box, backend.second_handle(shard)) for box, shard in _distinct(type, array)]
    for _, handle in handles if len(handles) > 1 else ():
        handle.copy_to_host_async()
    while handles:
        box, handle = handles.pop()
        yield box, np.asarray(handle)


def _misaligned(shape: Shape, dtype: np.dtype[Any]) -> HostArray:
    block = np.empty(math.prod(shape) * dtype.itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, block, (_MISALIGNED - block.ctypes.data) % 64)


def _joined(
    made: list[jax.Array], sources: Sequence[Source], types: Sequence[TensorType], *, locked: bool
) -> list[jax.Array]:
    copies = iter(made)
    arrays: list[jax.Array] = []
    for source, type in zip(sources, types, strict=True):
        if isinstance(source, list) and type.is_sharded:
            place: Any = type.page_locked if locked else type.sharding
            shards = [next(copies) for _ in source]
            arrays.append(jax.make_array_from_single_device_arrays(type.raw_shape, place, shards))
        else:
            arrays.append(next(copies))
    return arrays


def _distinct(type: TensorType, array: jax.Array) -> list[tuple[Box, jax.Array]]:
    shards = _shards(type, array.block_until_ready())
    return [(type.boxes[d], shard) for d, shard in shards if type.originals[d] == d]


def _shards(type: TensorType, array: jax.Array) -> list[tuple[Device, jax.Array]]:
    if not type.is_sharded:
        return [(type.devices[0], array)]
    return [(shard.device, shard.data) for shard in array.addressable_shards]


def _check_dtype(type: TensorType) -> None:
    if jax.dtypes.canonicalize_dtype(type.raw_dtype) != type.raw_dtype:
        raise DTypeError(
            f"A {type} buffer cannot return to the device while JAX's 64-bit mode is off. "
            "Turn jax_enable_x64 on again, or read it with to_host()."
        )
