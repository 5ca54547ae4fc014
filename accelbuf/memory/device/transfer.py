"""Moves bytes between JAX arrays and NumPy. Keeps no accounts."""

import contextlib
import mmap
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from accelbuf.compat import backend
from accelbuf.compat.backend import Device
from accelbuf.dtypes import HostArray
from accelbuf.errors import DTypeError
from accelbuf.memory.tiers.media import Fill
from accelbuf.tensor_type import Box, TensorType

# On CPU, JAX adopts an aligned NumPy array instead of copying it, and then never reuses that
# memory when it is donated. From this address it must copy, so the block is XLA's own.
_MISALIGNED = 8
_HUGE_PAGE = 2 * 2**20


def is_addressable(type: TensorType) -> bool:
    return backend.is_addressable(type.devices[0], type.raw_dtype)


def upload(type: TensorType, fill: Fill, staging: HostArray, sharding: Sharding) -> jax.Array:
    """A new array, filled a shard at a time through `staging`, of `staging_bytes(type)`."""
    start = (_MISALIGNED - staging.ctypes.data) % 64
    shard = np.ndarray(type.shard_shape, type.raw_dtype, staging, start)

    def parts() -> Iterator[HostArray]:
        filled = None
        for box in type.boxes.values():
            if box != filled:
                fill(filled := box, shard)
            yield shard

    return _assemble(type, parts(), sharding)


def staging_bytes(type: TensorType) -> int:
    return type.upload_bytes // len(type.devices) + 64


def blank(type: TensorType, *, mapped: bool) -> jax.Array:
    """A new block of an addressable type. It compiles nothing and waits for no computation.

    A `mapped` one lies in huge pages of our own, which cost a fraction of XLA's to touch first.
    It can take uploads, but XLA would copy it rather than accept it as a donation.
    """
    # Otherwise the pages are only read, as the kernel's shared page of zeros, and take no memory.
    pages = mmap.mmap(-1, -(-staging_bytes(type) // _HUGE_PAGE) * _HUGE_PAGE, mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel without huge pages only faults more often
            pages.madvise(mmap.MADV_HUGEPAGE)
    zeros = np.ndarray(type.shard_shape, type.raw_dtype, pages, 0 if mapped else _MISALIGNED)
    return _assemble(type, (zeros for _ in type.devices), type.sharding)


def overwrite(type: TensorType, fill: Fill, block: jax.Array) -> None:
    """Fills an addressable block in place. Nothing else may hold it or be reading it."""
    for device, shard in _shards(type, block):
        fill(type.boxes[device], backend.memory_of(shard))


def download(type: TensorType, array: jax.Array) -> Iterator[tuple[Box, HostArray]]:
    """Each distinct shard, valid until the next is asked for."""
    seen = []
    for device, shard in _shards(type, array.block_until_ready()):
        if (box := type.boxes[device]) not in seen:
            seen.append(box)
            yield box, backend.memory_of(shard) if is_addressable(type) else _fetch(shard)


def copy(array: jax.Array, sharding: Sharding) -> jax.Array:
    with jax.ensure_compile_time_eval():
        made: jax.Array = jax.device_put(array, sharding, may_alias=False)
    return made.block_until_ready()


def _fetch(shard: jax.Array) -> HostArray:
    # An array keeps its host copy for life, so ask through a second, short-lived handle.
    return np.asarray(
        jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])
    )


def _shards(type: TensorType, array: jax.Array) -> list[tuple[Device, jax.Array]]:
    if not type.is_sharded:
        return [(type.devices[0], array)]
    return [(shard.device, shard.data) for shard in array.addressable_shards]


def _assemble(type: TensorType, parts: Iterator[HostArray], sharding: Sharding) -> jax.Array:
    with jax.ensure_compile_time_eval():
        if jax.dtypes.canonicalize_dtype(type.raw_dtype) != type.raw_dtype:
            raise DTypeError(
                f"A {type} buffer cannot return to the device while JAX's 64-bit mode is off. "
                "Turn jax_enable_x64 on again, or read it with to_host()."
            )
        if not type.is_sharded:
            array: jax.Array = jax.device_put(next(parts), sharding)
            return array.block_until_ready()
        kind: Any = sharding.memory_kind
        places = [backend.single_device(device).with_memory_kind(kind) for device in type.devices]
        pairs = zip(parts, places, strict=True)
        shards = [jax.device_put(part, place).block_until_ready() for part, place in pairs]
        return jax.make_array_from_single_device_arrays(type.raw_shape, sharding, shards)
