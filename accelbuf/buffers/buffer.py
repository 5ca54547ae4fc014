"""`TPUTensorBuffer`: the operations on a handle that touch its data."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Iterator
from typing import Any, Protocol, Self, TypeVar, overload, runtime_checkable

import jax
import numpy as np

from accelbuf.buffers import array_likes, assigning, intake
from accelbuf.buffers.handle import Handle
from accelbuf.buffers.owner import Owner
from accelbuf.buffers.pinning import Pin
from accelbuf.compat import jaxprs
from accelbuf.dtypes import HostArray, Shape, TPUDataType
from accelbuf.errors import BadIndexError, DTypeError, LayoutError, StateError, UsageError
from accelbuf.layout.blocks import BlockQuantFact
from accelbuf.layout.strided import Layout, integers
from accelbuf.memory.allocator.state import memory_of
from accelbuf.memory.allocator.storage import Residency, Storage
from accelbuf.memory.device.admission import check_usable
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.operations import placing, reading, writing
from accelbuf.memory.tiers.boxed import Viewed
from accelbuf.memory.tiers.identities import Identity, file_identity, identities_of
from accelbuf.memory.tiers.media import Sequential, Source
from accelbuf.memory.tiers.targets import ArrayTarget
from accelbuf.places import call_site
from accelbuf.render.table import Table
from accelbuf.sizes import format_size
from accelbuf.tensor_type import TensorType, placement

Target = TypeVar("Target")

_SAVERS: dict[Any, str] = {np.save: ".npy", np.savez: ".npz", np.savez_compressed: ".npz"}

TRANSFORMED = (
    "JAX's transformations cannot see through buffers. Put them inside: write "
    "ab.jit(jax.grad(f)) or ab.jit(jax.vmap(f)), not jax.grad(ab.jit(f)). Wrap a library's own "
    "call too: ab.jit(lambda p, ids: model.generate(ids, params=p).sequences)(params, ids)."
)


@runtime_checkable
class OwnedDeviceTensor(Protocol):
    """What buffers, views, quantised buffers and cached tensors have in common.

    >>> pool = ab.MemoryPool("1MiB")
    >>> isinstance(pool.zeros(3)[1:], ab.OwnedDeviceTensor)
    True
    """

    @property
    def datum_type(self) -> TPUDataType: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def strides(self) -> Shape: ...
    @property
    def size(self) -> int: ...
    @property
    def opaque_fact(self) -> BlockQuantFact | None: ...
    def reshaped(self, shape: Any, *, copy: bool | None = None) -> OwnedDeviceTensor: ...
    def restrided(self, strides: Any) -> OwnedDeviceTensor: ...
    def get_bytes_slice(self, offset: int, length: int) -> bytes: ...
    def device_buffer(self) -> jax.Array: ...
    def to_host(self) -> HostArray: ...
    def clone(self) -> OwnedDeviceTensor: ...


class TPUTensorBuffer(Handle["TPUTensorBuffer"]):
    """An array in a pool, or a view of one. It is a pytree leaf, and `ab.jit` computes on it.

    >>> buffer = ab.MemoryPool("1MiB").put(np.arange(6).reshape(2, 3))
    >>> buffer[0] = 9
    >>> ab.jit(jnp.sum)(buffer[:, 1]).item()
    13
    """

    __slots__ = ()

    def _beside(self, storage: Storage, layout: Layout) -> TPUTensorBuffer:
        return TPUTensorBuffer(self._pool, storage, layout)

    # Reading.

    @overload
    def to_host(self, *, out: None = None) -> HostArray: ...
    @overload
    def to_host(self, *, out: Target) -> Target: ...
    def to_host(self, *, out: Any = None) -> Any:
        """A new NumPy array of the values. Waits for them, and moves nothing between tiers.

        With `out`, they are written into that array or array-like instead, a few megabytes at a
        time, and it is returned.

        >>> buffer = ab.MemoryPool("1MiB").put(np.arange(3))
        >>> buffer.to_host()
        array([0, 1, 2], dtype=int32)
        >>> buffer.to_host(out=np.lib.format.open_memmap("out.npy", "w+", "float64", (3,)))
        memmap([0., 1., 2.])
        """
        storage = self._use()
        if out is None:
            return storage.type.element.decode_on_host(reading.to_host(storage, self._raw))
        source = array_likes.Decoded(storage, self._view)
        target = ArrayTarget(out, source.shape, source.dtype, "out")
        if isinstance(out, Handle):
            out[...] = self  # type: ignore[index]
        else:
            placing.leave_files(identities_of(out))
            array_likes.write_into(target, source)
        return out

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise UsageError("A buffer's values are always copied out. Leave out copy=False.")
        return np.asarray(self.to_host(), dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Runs NumPy's function. If it saves over a file, buffers in the file are copied first."""
        if function in _SAVERS and (file := args[0] if args else kwargs.get("file")):
            placing.leave_files(_saved_over(file, _SAVERS[function]))
        return np.empty(0).__array_function__(function, (), args, kwargs)

    def device_buffer(self) -> jax.Array:
        """Copies the values to a new `jax.Array`, which counts against the budget only while made.

        >>> buffer = ab.MemoryPool("1MiB").put(np.arange(6))
        >>> buffer[:3].device_buffer()
        Array([0, 1, 2], dtype=int32)
        """
        storage = self._use()
        if self._layout:
            reading.check_complete(storage)
        return reading.hand_out(storage, self._raw, self._type)

    def __dlpack__(self, **options: Any) -> Any:
        if options.get("copy") is False:
            raise BufferError("A buffer is always exported as a copy. Leave out copy=False.")
        return self.device_buffer().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        with jax.default_device(self._storage.type.devices[0]):
            return jax.device_put(np.uint8(0)).__dlpack_device__()

    @property
    def __jax_array__(self) -> Any:
        # JAX reads this attribute just before it refuses an argument, so the reason is raised here.
        if intake.tracing.get():
            raise self._closed_over()
        if jaxprs.is_transforming():
            raise UsageError(TRANSFORMED)
        raise AttributeError("__jax_array__")

    def get_bytes_slice(self, offset: int, length: int) -> bytes:
        """Reads only a range of the storage's bytes, little-endian, whatever the view.

        >>> buffer = ab.MemoryPool("1MiB").put(np.arange(6))
        >>> buffer.get_bytes_slice(4, 2).hex()
        '0100'
        """
        storage = self._use()
        start, length = integers((offset, length), "A byte range")
        if start < 0 or length < 0 or start + length > storage.type.nbytes:
            raise LayoutError(
                f"Bytes {start} to {start + length} are out of bounds for buffer {storage}, which "
                f"has {storage.type.nbytes}."
            )
        width = storage.type.raw_dtype.itemsize
        first, end = start // width, -(-(start + length) // width)
        parts = Layout.dense(storage.type.raw_shape).runs(first, end)
        data = b"".join(reading.to_host(storage, part).tobytes() for part in parts)
        return data[start % width :][:length]

    def block_until_ready(self) -> Self:
        """Waits until the values exist. Raises if the call that makes them failed."""
        placing.await_values(self._use())
        return self

    # Copies and views.

    def clone(self) -> TPUTensorBuffer:
        """An independent, dense copy: on the device if this buffer is there and the copy fits.

        >>> buffer = ab.MemoryPool("1MiB").put(np.arange(6))
        >>> copy = buffer.clone()
        >>> buffer[0] = 9
        >>> copy[0].item()
        0
        """
        return self._copied(self._type)

    def _copied(self, type: TensorType) -> TPUTensorBuffer:
        storage = self._use()
        if self._layout or type is not storage.type:
            reading.check_complete(storage)
        tier = None if storage.residency is Residency.HOST else storage.residency
        if tier is Residency.DEVICE and type.device_bytes > self._pool._memory.budget // 2:
            tier = None
        with deferred:
            made = reading.copy_view(storage, self._raw, type, tier)
            made.name = storage.name
            return TPUTensorBuffer(self._pool, made)

    def __deepcopy__(self, memo: Any) -> TPUTensorBuffer:
        return self.clone()

    def __copy__(self) -> TPUTensorBuffer:
        return self.clone()

    def __reduce__(self) -> Any:
        return self._pool._pickled(self)

    def reshaped(self, shape: Any, *, copy: bool | None = None) -> TPUTensorBuffer:
        """The elements in row-major order as `shape`: a view where NumPy gives one, else a copy.

        >>> buffer = ab.MemoryPool("1MiB").put(np.arange(6))
        >>> buffer.reshaped((2, -1)).shape
        (2, 3)
        """
        target = self._view.resolved(shape)
        layout = None if copy else self._view.reshaped(target)
        if layout is not None:
            return self._viewed(layout)
        if copy is False:
            raise LayoutError(
                f"Shape {self.shape} with strides {self.strides} cannot be viewed as {target}. "
                "Leave out copy=False to get a copy."
            )
        self._storage.type.element.raw_layout(Layout.dense(target))  # refuses a partial block
        return self._copied(self._type.shaped(target))

    def ravel(self, order: str = "C") -> TPUTensorBuffer:
        """The elements along one axis: a view where `reshaped` gives one, else a copy.

        >>> ab.MemoryPool("1MiB").zeros((2, 3)).ravel().shape
        (6,)
        """
        if order not in ("C", "F"):
            raise UsageError(f"order={order!r} is not 'C' or 'F'.")
        return (self if order == "C" else self.T).reshaped(self.size)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        """A reshaped copy. If the data is in a user's file, the copy refers to that file unread."""
        storage = self._use()
        source, element = storage.disk, storage.type.element
        is_plain = not (options or element.format or element.is_key or storage.type.is_sharded)
        if not (is_plain and isinstance(source, Sequential) and source.is_users_file):
            return super().reshape(*shape, **options)
        type = self._type.shaped(self._view.resolved(shape[0] if len(shape) == 1 else shape))
        values = source if self._layout is None else Viewed(source, self._raw, source.dtype)
        with deferred:
            made = placing.register(self._pool._memory, type, storage.name, values)
            return TPUTensorBuffer(self._pool, made)

    def __getitem__(self, index: Any) -> TPUTensorBuffer:
        """A view by NumPy's basic indexing, or a new buffer of the rows in an integer array."""
        if (rows := self._rows(index)) is None:
            return self._viewed(self._view.indexed(index))
        storage, whole = self._use(), self._type
        type = whole.shaped(rows.shape + whole.shape[1:], (None,) * rows.ndim + whole.spec[1:])
        tier = Residency.DEVICE if type.device_bytes <= self._pool._memory.budget // 2 else None
        with deferred:
            return TPUTensorBuffer(
                self._pool, reading.copy_rows(storage, self._raw, rows, type, tier)
            )

    def __iter__(self) -> Iterator[TPUTensorBuffer]:
        return (self[row] for row in range(len(self)))

    def _rows(self, index: Any) -> HostArray | None:
        if isinstance(index, tuple) and index:  # `buf[rows, :]` or `[rows, ...]` means `buf[rows]`
            rest = index[1:]
            whole = [
                item is ... or (isinstance(item, slice) and item == slice(None)) for item in rest
            ]
            index = index[0] if all(whole) and len(index) <= self.ndim + 1 else None
        is_array = intake.is_foreign_array(index) and getattr(index, "ndim", None) != 0
        if not (is_array or isinstance(index, list | range)):
            return None
        if self.opaque_fact and self.ndim < 2:
            raise BadIndexError(f"{self!r} has no rows, only blocks. Index it inside ab.jit.")
        return intake.row_numbers(index, self.shape)

    # Writing.

    def __setitem__(self, index: Any, value: Any) -> None:
        """Writes in place, in the tier that holds the data. Every view sees it."""
        storage = self._use()
        element = storage.type.element
        rows = self._rows(index)
        layout = self._view if rows is not None else self._view.indexed(index)
        check_writable(storage)
        if layout.overlaps():
            raise LayoutError(
                f"A view of shape {layout.shape} and strides {layout.strides} overlaps itself, so "
                "a write to it is ambiguous. Write to the buffer that it views, or to a clone()."
            )
        target = layout.shape if rows is None else rows.shape + layout.shape[1:]
        with deferred, assigning.prepared(storage, value, target, rows) as values:
            if layout.size and (rows is None or rows.size):
                flat = None if rows is None else rows.reshape(-1)
                writing.write(storage, element.raw_layout(layout), values, flat)

    # Residency.

    def move_to(self, target: Any) -> Self:
        """Moves the storage to a residency, a device or a sharding. Blocks, and may evict.

        >>> buffer = ab.MemoryPool("1MiB").put(np.arange(6))
        >>> buffer.move_to("disk")
        <TPUTensorBuffer int32[6], 24 B, disk>
        """
        storage = self._use()
        with deferred:
            if isinstance(target, str):
                placing.move(storage, placing.tier_named(target))
            else:
                placing.relocate(storage, placement(target))
        return self

    def prefetch(self) -> Self:
        """Starts an upload in the background. If it fails, the buffer stays where it is.

        >>> buffer = ab.MemoryPool("1MiB").put(np.arange(6))
        >>> ab.jit(jnp.sum)(buffer.move_to("host").prefetch()).item()
        15
        """
        self._pool._prefetch(self._use())
        return self

    def pinned(self) -> contextlib.AbstractContextManager[jax.Array]:
        """Pins the storage on the device, and lends its array until the `with` ends or a write.

        >>> buffer = ab.MemoryPool("1MiB").put(np.arange(6))
        >>> with buffer.pinned() as array:
        ...     print(array * 2)
        [ 0  2  4  6  8 10]
        """
        return Pin(self)

    def as_ptr(self) -> int:
        """The device address of the storage. Given only inside `pinned()`, where it is stable."""
        storage = self._use()
        if not storage.pins or storage.type.is_sharded:
            raise StateError(
                f"Buffer {storage} has one stable address only if it is on one device and pinned. "
                "Call as_ptr() inside `with buffer.pinned():`."
            )
        return operator.index(placing.lend(storage).unsafe_buffer_pointer())

    def free(self) -> None:
        """Frees the memory now, which invalidates every view. On a view, ends only that view.

        >>> buffer = ab.MemoryPool("1MiB").put(np.arange(6))
        >>> buffer.free()
        >>> buffer.residency == "freed"
        True
        """
        fate = f"was freed at {call_site()}"
        if self._layout is None:
            placing.free(self._storage, fate)
        elif not self._pool._memory.forked:
            self._end(fate)

    def _repr_html_(self) -> str:
        facts = [str(self._storage.type.element), str(self.shape), format_size(self.size_bytes)]
        devices = ", ".join(map(str, self._storage.type.devices))
        title = f"TPUTensorBuffer {self.name or self.buffer_id}" + (
            " (view)" if self._layout else ""
        )
        columns = ["dtype", "shape", ">size", "residency", "device"]
        return Table(title, columns, [[*facts, self.residency, devices]]).html()


def _saved_over(file: Any, suffix: str) -> list[Identity]:
    """The file that NumPy would write for this name or stream, if there is one already."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        is_stream = hasattr(file, "write")
        place = file.fileno() if is_stream else os.fspath(file).removesuffix(suffix) + suffix
        return [Identity(file_identity(place))]
    return []


def created(
    pool: Owner, type: TensorType, source: Source, tier: Residency | None, name: str | None
) -> TPUTensorBuffer:
    """A new buffer of a copy of `source`, in `tier` or else the fastest lower tier."""
    with deferred:
        return TPUTensorBuffer(pool, placing.create(pool._memory, type, source, tier, name))


def is_array(value: Any) -> bool:
    """Whether `value` is a buffer or an array. A filter for `eqx.partition` and its like.

    >>> ab.is_array(ab.MemoryPool("1MiB").zeros(2)), ab.is_array(2.0)
    (True, False)
    """
    return isinstance(value, TPUTensorBuffer | jax.Array | np.ndarray | np.generic)


def check_writable(storage: Storage) -> None:
    check_usable(memory_of(storage), storage)
    if storage.read_only:
        raise StateError(f"Buffer {storage} {storage.read_only}.")
    if storage.type.element.format:
        raise DTypeError(
            f"Buffer {storage} is packed, so it cannot be changed. Quantize new values."
        )
