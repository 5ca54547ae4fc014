"""`Handle`, a storage seen through a layout: a buffer's properties and the views that it gives."""

from __future__ import annotations

import itertools
import math
from typing import Any, Generic, TypeVar

from jax.sharding import Sharding

from accelbuf.buffers.computing import Computing
from accelbuf.buffers.intake import tracing
from accelbuf.buffers.owner import Owner
from accelbuf.buffers.scope import note, open_scopes
from accelbuf.dtypes import Shape, TPUDataType
from accelbuf.errors import BufferFreedError, DTypeError, LayoutError, UsageError
from accelbuf.layout.blocks import BlockQuantFact
from accelbuf.layout.strided import Layout, integers
from accelbuf.memory.allocator.storage import Residency, Storage
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.operations import placing
from accelbuf.sizes import format_size
from accelbuf.tensor_type import TensorType

Buffer = TypeVar("Buffer")  # the subclass of `Handle` that view methods return

_ids = itertools.count(1)


class _WithRemedy(type):
    """Puts advice in the class's repr, since JAX prints only the type of a value it refuses."""

    def __repr__(cls) -> str:
        remedy = "use ab.jit(function)(buffer), or function(buffer.device_buffer())"
        return f"<class 'accelbuf.{cls.__name__}' (with JAX's functions, {remedy})>"


class Handle(Computing, Generic[Buffer], metaclass=_WithRemedy):
    __slots__ = ("__weakref__", "_ended", "_id", "_layout", "_pool", "_storage")

    def __init__(self, pool: Owner, storage: Storage, layout: Layout | None = None) -> None:
        """Takes over one reference to `storage`. Users get buffers from a pool instead."""
        self._storage = storage
        self._pool = pool
        self._layout = layout  # None for the whole storage, rather than a view
        self._ended: str | None = None  # how this view was freed, for error messages
        self._id = next(_ids)
        if open_scopes.get():
            note(self)

    def __del__(self) -> None:
        # A finaliser may run anywhere, even under the pool's lock, so it only queues the release.
        if getattr(self, "_ended", "was never made") is None:
            self._pool._memory.dropped.append(self._storage)

    @property
    def buffer_id(self) -> int:
        """A number that identifies this buffer, and is never reused. A view has its own."""
        return self._id

    @property
    def name(self) -> str | None:
        return self._storage.name

    @property
    def shape(self) -> Shape:
        return (self._layout or self._storage.type).shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> Shape:
        """The step along each axis, in elements, not bytes."""
        return self._view.strides

    @property
    def offset(self) -> int:
        """The position of the view's first element in the storage, in elements."""
        return self._view.offset

    @property
    def dtype(self) -> Any:
        """NumPy's dtype, or JAX's for PRNG keys. A quantised buffer decodes to float32."""
        return self._storage.type.element.dtype

    @property
    def datum_type(self) -> TPUDataType:
        is_key = self._storage.type.element.is_key
        return TPUDataType.PRNG_KEY if is_key else TPUDataType(self.dtype.name)

    @property
    def size_bytes(self) -> int:
        """The bytes that the elements take as stored (packed, if quantised), with no padding."""
        return self._storage.type.element.raw_bytes(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of the decoded values, as `to_host` gives them."""
        return self.size * 4 if self.opaque_fact else self.size_bytes

    @property
    def opaque_fact(self) -> BlockQuantFact | None:
        format = self._storage.type.element.format
        return BlockQuantFact(format, self.shape) if format else None

    @property
    def sharding(self) -> Sharding:
        """The sharding that the buffer has when it is on the device."""
        return self._type.sharding

    @property
    def device_id(self) -> int:
        devices: set[Any] = self._storage.type.sharding.device_set
        return int(min(device.id for device in devices))

    @property
    def residency(self) -> Residency:
        storage = self._storage
        if self._pool._memory.forked:
            return storage.residency
        with self._pool._memory:
            return Residency.FREED if self._ended else storage.residency

    @property
    def on_device(self) -> bool:
        return self.residency is Residency.DEVICE

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError(f"{self!r} has no axes, so no len().")
        return self.shape[0]

    def __repr__(self) -> str:
        name = f" {self.name!r}" if self.name else ""
        shape = f"{self._storage.type.element}[{','.join(map(str, self.shape))}]"
        view = " view" if self._layout else ""
        size = format_size(self.size_bytes)
        return f"<TPUTensorBuffer{name} {shape}{view}, {size}, {self.residency}>"

    # Views. None of these moves data, runs anything or takes device memory.

    def restrided(self, strides: Any) -> Buffer:
        """A view with the same shape and offset, and new strides.

        >>> buffer = ab.MemoryPool("1MiB").put(np.arange(6).reshape(2, 3))
        >>> buffer.restrided((1, 2)).to_host().tolist()
        [[0, 2, 4], [1, 3, 5]]
        """
        return self.as_strided(self.shape, strides, self.offset)

    def as_strided(self, shape: Any, strides: Any, offset: int = 0) -> Buffer:
        """A view with any in-bounds strides. `offset` counts from the start of the storage.

        >>> buffer = ab.MemoryPool("1MiB").put(np.arange(6))
        >>> buffer.as_strided((3,), (2,), offset=1).to_host().tolist()
        [1, 3, 5]
        """
        return self._viewed(Layout.checked(shape, strides, offset, self._storage.type.size))

    def transpose(self, *axes: Any) -> Buffer:
        """A view with its axes in the order given, or reversed.

        >>> buffer = ab.MemoryPool("1MiB").put(np.arange(6).reshape(2, 3))
        >>> buffer.transpose().strides
        (1, 3)
        """
        order = axes[0] if len(axes) == 1 else axes or None
        return self._viewed(
            self._view.transposed(None if order is None else integers(order, "Axes"))
        )

    @property
    def T(self) -> Buffer:  # noqa: N802
        return self.transpose()

    @property
    def mT(self) -> Buffer:  # noqa: N802
        return self.swapaxes(-1, -2)

    def swapaxes(self, axis1: int, axis2: int) -> Buffer:
        """A view with two axes exchanged.

        >>> ab.MemoryPool("1MiB").zeros((2, 3, 4)).swapaxes(0, 1).shape
        (3, 2, 4)
        """
        order, (first, second) = list(range(self.ndim)), self._axes((axis1, axis2))
        order[first], order[second] = second, first
        return self.transpose(order)

    def squeeze(self, axis: Any = None) -> Buffer:
        """A view without the given axes of length 1, by default all of them.

        >>> ab.MemoryPool("1MiB").zeros((1, 3, 1)).squeeze(-1).shape
        (1, 3)
        """
        units = [at for at, size in enumerate(self.shape) if size == 1]
        gone = units if axis is None else self._axes(axis)
        if not set(gone) <= set(units) or len(set(gone)) < len(gone):
            raise LayoutError(f"Cannot squeeze axis {axis} out of shape {self.shape}.")
        index = tuple(0 if at in gone else slice(None) for at in range(self.ndim))
        return self._viewed(self._view.indexed(index))

    def _axes(self, axes: Any) -> list[int]:
        given = integers(axes, "Axes")
        if not all(-self.ndim <= axis < self.ndim for axis in given):
            raise LayoutError(f"Axis {axes} is out of range for shape {self.shape}.")
        return [axis % self.ndim for axis in given]

    def broadcast_to(self, shape: Any) -> Buffer:
        """A view that repeats its elements, by NumPy's rules.

        >>> buffer = ab.MemoryPool("1MiB").put(np.arange(6))
        >>> buffer.broadcast_to((1000, 6)).strides
        (0, 1)
        """
        return self._viewed(self._view.broadcast(shape))

    def sliding_window(self, size: int, axis: int = -1, step: int = 1) -> Buffer:
        """A view of windows along `axis`, `step` apart. A new last axis runs through each.

        >>> buffer = ab.MemoryPool("1MiB").put(np.arange(6))
        >>> buffer.sliding_window(4, step=2).to_host().tolist()
        [[0, 1, 2, 3], [2, 3, 4, 5]]
        """
        return self._viewed(self._view.windowed(size, axis, step))

    def _beside(self, storage: Storage, layout: Layout) -> Buffer:
        raise NotImplementedError

    def _viewed(self, layout: Layout) -> Buffer:
        storage = self._storage
        try:
            storage.type.element.raw_layout(layout)
        except LayoutError:  # the view splits a quantised block, so it needs decoded values
            self._check()
            with deferred:
                if (decoded := placing.decoded_from_file(storage)) is None:
                    raise
                return self._beside(decoded, layout)
        with self._pool._memory:
            self._check()
            storage.references += 1
            return self._beside(storage, layout)

    @property
    def _view(self) -> Layout:
        return self._layout or Layout.dense(self._storage.type.shape)

    @property
    def _raw(self) -> Layout:
        type = self._storage.type
        return type.element.raw_layout(self._layout) if self._layout else type.raw_layout

    @property
    def _type(self) -> TensorType:
        """The type that a dense copy of this view would have."""
        type = self._storage.type
        return type.viewed(self._layout) if self._layout else type

    def _check(self) -> None:
        if self._ended:
            raise BufferFreedError(f"This view of buffer {self._storage} {self._ended}.")
        self._storage.check()

    def _is_readable(self) -> bool:
        storage = self._storage
        is_gone = self._ended or storage.fate or storage.stale or self._pool._memory.forked
        is_plain = storage.type.is_complete and not storage.type.element.is_key
        return is_plain and not (is_gone or tracing.get())

    def _use(self) -> Storage:
        """The storage, after checking that its values may be read or changed now."""
        if tracing.get():
            raise self._closed_over()
        self._check()
        return self._storage

    def _closed_over(self) -> UsageError:
        return UsageError(
            f"The function under ab.jit closes over buffer {self._storage}, which would go stale "
            "as a constant of the compiled program. Pass it as an argument."
        )

    def _end(self, fate: str) -> None:
        """Invalidates this view, and drops its reference to the storage. Other views stay valid."""
        with self._pool._memory:
            if self._ended is None:
                self._ended = fate
                self._pool._memory.unreference(self._storage)
