"""What each kind of device, and each version of JAX's runtime, can do."""

import errno
import functools
import math
import os
import re
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any, TypeAlias, cast

import jax
import jax.experimental
import numpy as np
from jax.extend.backend import backends
from jax.sharding import Sharding

from accelbuf.compat import caching
from accelbuf.dtypes import HostArray, Shape, bit_width

Device: TypeAlias = Any  # jax.Device is not a type that mypy can see

PAGE_LOCKED = "pinned_host"  # JAX's memory kind for page-locked host memory
_GPU_ALIGNMENT = 256


@functools.cache
def single_device(device: Device) -> Sharding:
    make = getattr(jax.sharding, "make_single_device_sharding", None)
    sharding: Sharding = (make or jax.sharding.SingleDeviceSharding)(device)
    return sharding


def default_device() -> Device:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def can_run(device: Device) -> bool:
    """Whether `device` can execute. One that was made from a topology can only be compiled for."""
    return any(device.client is client for client in backends().values())


def is_host_memory(device: Device) -> bool:
    """Whether the process can read and write the device's memory by address."""
    return bool(device.platform == "cpu")


def is_addressable(device: Device, dtype: np.dtype[Any]) -> bool:
    """Whether arrays of `dtype` lie in the process's memory just as NumPy would lay them out."""
    return is_host_memory(device) and bit_width(dtype) >= 8


@functools.cache
def has_page_locked(device: Device) -> bool:
    return any(memory.kind == PAGE_LOCKED for memory in device.addressable_memories())


def second_handle(array: jax.Array) -> jax.Array:
    """A second `jax.Array` object over the same device memory.

    A `jax.Array` caches its host copy for life, so a long-lived one is read through such a handle.
    """
    make = jax.make_array_from_single_device_arrays
    with jax.ensure_compile_time_eval():
        if len(array.sharding.device_set) == 1:
            return make(array.shape, array.sharding, [array])
        shards = [second_handle(shard.data) for shard in array.addressable_shards]
        return make(array.shape, array.sharding, shards)


def to_numpy(array: jax.Array) -> HostArray:
    """The values as a read-only NumPy array, without leaving a cached host copy on `array`."""
    return np.asarray(second_handle(array))


def memory_of(shard: jax.Array) -> HostArray:
    """A NumPy view of a finished, addressable, single-device array, which must outlive the view.

    Unlike `np.asarray`, this is writable, and leaves no reference that would turn a later
    donation into a copy.
    """
    if not shard.size:
        return np.empty(shard.shape, shard.dtype)
    start = shard.unsafe_buffer_pointer(), False  # not read-only
    interface = {"data": start, "shape": (shard.nbytes,), "typestr": "|u1", "version": 3}
    data = np.asarray(SimpleNamespace(__array_interface__=interface))
    return data.view(shard.dtype).reshape(shard.shape)


def writable_alias(array: jax.Array, view: HostArray) -> HostArray | None:
    """The flat memory of a page-locked array, if its NumPy `view` is that memory and not a copy."""
    is_plain = len(array.devices()) == 1 and all(d.platform != "tpu" for d in array.devices())
    if is_plain and view.ctypes.data == array.unsafe_buffer_pointer():
        return memory_of(array).reshape(-1)
    return None


def physical_bytes(shape: Shape, dtype: np.dtype[Any], device: Device) -> int:
    """What one shard occupies on `device`, padding included."""
    if device.platform != "tpu" or 0 in shape:
        return allocated_bytes(math.prod(shape) * dtype.itemsize, device)
    return _tiled_bytes(shape, dtype, device)


def allocated_bytes(nbytes: int, device: Device) -> int:
    """What the device's allocator takes at least, for a request of `nbytes`."""
    if device.platform in ("cpu", "tpu"):
        return nbytes
    return -(-nbytes // _GPU_ALIGNMENT) * _GPU_ALIGNMENT


@functools.lru_cache(maxsize=4096)
def _tiled_bytes(shape: Shape, dtype: np.dtype[Any], device: Device) -> int:
    # On a TPU the compiler picks the tiled layout and the axis order, so only it knows the size.
    value = jax.ShapeDtypeStruct(shape, dtype, sharding=single_device(device))
    try:
        analysis: Any = caching.compiled(jax.jit(lambda x: x).lower(value)).memory_analysis()
    except jax.errors.JaxRuntimeError:  # the array is too large for the device, padded or not
        return math.prod(shape) * dtype.itemsize
    return int(analysis.argument_size_in_bytes)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` is an allocation failure of JAX's. Its status code varies by version."""
    if isinstance(error, OSError):  # on CPU, the pages of a block could not be mapped
        return error.errno == errno.ENOMEM
    text = str(error).lower()
    return isinstance(error, RuntimeError | ValueError) and (
        "resource_exhausted" in text or "out of memory" in text
    )


def is_too_large(error: BaseException) -> bool:
    """Whether a compiler found that a program could never fit, however empty the device."""
    text = str(error).lower()
    return is_out_of_memory(error) and ("permanent error" in text or "in memory space" in text)


def calls_python(hlo: str) -> bool:
    """Whether a compiled program holds a callback. On a TPU that is a transfer to the host."""
    return bool(re.search(r'custom_call_target="\w*callback|is_host_transfer=true', hlo))


def memory_fraction_variable() -> str:
    """The environment variable for JAX's share of a GPU. JAX refuses both its names at once."""
    older = "XLA_PYTHON_CLIENT_MEM_FRACTION"
    return older if os.environ.get(older) else "XLA_CLIENT_MEM_FRACTION"


def checks_values() -> bool:
    """Whether JAX raises when compiled code gives a NaN or an infinity."""
    config: Any = jax.config
    return bool(config.jax_debug_nans or config.jax_debug_infs)


def keeping_64_bits() -> AbstractContextManager[Any]:
    """Stops JAX from narrowing 64-bit arrays on this thread."""
    home: Any = jax if hasattr(jax, "enable_x64") else jax.experimental
    return cast(AbstractContextManager[Any], home.enable_x64(True))


def takes_directly(dtype: np.dtype[Any]) -> bool:
    """Whether an executable can be called on arrays of `dtype` without going through `jax.jit`.

    Some versions refuse the layout that they themselves give to types narrower than a byte.
    """
    return bit_width(dtype) >= 8


def can_rearrange(device: Device, dtype: np.dtype[Any]) -> bool:
    """Whether compiled code may slice, broadcast and update arrays of `dtype`.

    On CPU, JAX 0.7 writes past the end of a 2-bit result. Probing for that would corrupt the heap,
    so this goes by version.
    """
    return jax.__version_info__ >= (0, 8) or bit_width(dtype) != 2 or not is_host_memory(device)


def compiler_options(device: Device) -> dict[str, Any] | None:
    """Turns XNNPACK off on a CPU, in the versions of JAX where it can give stale results.

    In JAX 0.7 it caches a matrix product's operand by address, and a pool reuses addresses all the
    time. Only some shapes and processors show the fault, so this goes by version. JAX 0.10 is known
    to be free of it.
    """
    is_faulty = jax.__version_info__ < (0, 10) and device.platform == "cpu"
    return {"xla_cpu_use_xnnpack": False} if is_faulty else None


def no_ambient_mesh(sharding: Sharding) -> AbstractContextManager[Any]:
    """A context in which code compiles for `sharding`'s devices, even under `jax.set_mesh`."""
    if hasattr(sharding, "mesh") or jax.sharding.get_abstract_mesh().empty:
        return nullcontext()
    return jax.set_mesh(jax.sharding.Mesh(np.array([*sharding.device_set]), ("device",)))
