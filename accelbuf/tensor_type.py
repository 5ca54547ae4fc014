"""The type of a storage: its shape, elements and placement, with the sizes that follow."""

from __future__ import annotations

import functools
import math
import threading
import weakref
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from accelbuf.compat import backend, meshes
from accelbuf.compat.backend import Device
from accelbuf.dtypes import Shape
from accelbuf.errors import LayoutError, UsageError
from accelbuf.layout.element import Element
from accelbuf.layout.strided import Layout

Box = tuple[slice, ...]

_known: weakref.WeakValueDictionary[Any, TensorType] = weakref.WeakValueDictionary()
_interning = threading.Lock()


class TensorType:
    """An array's shape, element and sharding. `tensor_type` interns it, for fast comparison."""

    def __init__(self, shape: Shape, element: Element, sharding: Sharding) -> None:
        self.shape = shape
        self.element = element
        self.sharding = sharding
        self.raw_shape = element.raw_shape(shape)
        self.raw_dtype = element.raw_dtype
        self.size = math.prod(shape)
        self.nbytes: int = math.prod(self.raw_shape) * self.raw_dtype.itemsize
        self.devices = local_devices(sharding)
        try:
            self.shard_shape = sharding.shard_shape(self.raw_shape)
        except (ValueError, IndexError) as error:
            raise LayoutError(f"Shape {shape} cannot be sharded as {sharding}: {error}") from None

    @functools.cached_property
    def device_bytes(self) -> int:
        """The bytes that the array occupies on each of its devices, padding included."""
        return backend.physical_bytes(self.shard_shape, self.raw_dtype, self.devices[0])

    @functools.cached_property
    def upload_bytes(self) -> int:
        return math.prod(self.shard_shape) * self.raw_dtype.itemsize * len(self.devices)

    @functools.cached_property
    def raw_layout(self) -> Layout:
        return Layout.dense(self.raw_shape)

    @functools.cached_property
    def boxes(self) -> dict[Device, Box]:
        """The part of the raw array that each of this process's devices holds."""
        return {d: self.sharding.devices_indices_map(self.raw_shape)[d] for d in self.devices}

    @functools.cached_property
    def originals(self) -> dict[Device, Device]:
        """For each of this process's devices, the first one that holds the same part."""
        first: dict[str, Device] = {}
        return {device: first.setdefault(str(box), device) for device, box in self.boxes.items()}

    @functools.cached_property
    def is_complete(self) -> bool:
        """Whether this process holds every element."""
        held = set(self.originals.values())
        return len(held) * math.prod(self.shard_shape) >= math.prod(self.raw_shape)

    @functools.cached_property
    def page_locked(self) -> Sharding | None:
        """The array's sharding in page-locked host memory, or None if it cannot be stored there."""
        is_possible = (
            0 < self.nbytes == self.upload_bytes  # replicas would be stored once for each device
            and self.sharding.is_fully_addressable
            and backend.has_page_locked(self.devices[0])
        )
        return self.sharding.with_memory_kind(backend.PAGE_LOCKED) if is_possible else None

    @functools.cached_property
    def is_sharded(self) -> bool:
        return len(self.sharding.device_set) > 1

    @property
    def kind(self) -> TensorType:
        """The type of the raw device allocation. Arrays of one kind can reuse the same memory."""
        return self._plain or self

    @functools.cached_property
    def _plain(self) -> TensorType | None:
        plain = Element(self.raw_dtype)
        return None if self.element == plain else tensor_type(self.raw_shape, plain, self.sharding)

    @property
    def spec(self) -> tuple[Any, ...]:
        """The mesh axes that each axis is sharded over, with one entry for every axis."""
        given = tuple(getattr(self.sharding, "spec", ()))
        return (given + (None,) * len(self.shape))[: len(self.shape)]

    def raw_struct(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            self.raw_shape, self.raw_dtype, sharding=self.sharding, weak_type=self.element.weak
        )

    def struct(self) -> jax.ShapeDtypeStruct:
        """The struct to trace the user's function with. Only an explicit sharding is kept."""
        sharding = self.sharding if meshes.is_explicit(self.sharding) else None
        return jax.ShapeDtypeStruct(
            self.shape, self.element.dtype, sharding=sharding, weak_type=self.element.weak
        )

    def resized(self, axis: int, size: int) -> TensorType:
        return self.shaped((*self.shape[:axis], size, *self.shape[axis + 1 :]), self.spec)

    def shaped(self, shape: Shape, spec: tuple[Any, ...] = ()) -> TensorType:
        """This type with another shape, sharded by `spec` along the axes that it divides evenly."""
        sharding = self.sharding
        if isinstance(sharding, NamedSharding):
            pairs = zip(spec, shape, strict=False)
            even = [None if size % self.shards(axes) else axes for axes, size in pairs]
            sharding = spread(sharding, even)
        return tensor_type(shape, self.element, sharding)

    def counting(self, shape: Shape) -> TensorType:
        """The type of an int32 index array of that shape, replicated on the same devices."""
        return tensor_type(shape, Element(np.dtype(np.int32)), spread(self.sharding))

    def viewed(self, layout: Layout) -> TensorType:
        """The type of a dense copy of a view. An axis that survives in it stays sharded."""
        if not self.is_sharded:
            return tensor_type(layout.shape, self.element, self.sharding)
        outer = Layout.dense(self.shape).axes
        by_stride = {a.stride: axes for a, axes in zip(outer, self.spec, strict=True) if axes}
        by_extent = {a.size * a.stride: a.stride for a in outer if a.stride in by_stride}
        strides = [by_extent.get(size * abs(step), abs(step)) for size, step in layout.axes]
        pairs = zip(layout.shape, strides, strict=True)
        spec = tuple(by_stride.pop(stride, None) if size > 1 else None for size, stride in pairs)
        return self.shaped(layout.shape, spec)

    def shards(self, axes: Any) -> int:
        """Into how many parts an entry of `spec` divides an axis."""
        return math.prod(self.sharding.mesh.shape[name] for name in axis_names(axes))  # type: ignore[attr-defined]

    @functools.cached_property
    def text(self) -> str:
        return f"{self.element}[{','.join(map(str, self.shape))}]"

    def __repr__(self) -> str:
        return self.text  # cached, since the timeline records it at every transfer


def tensor_type(shape: Shape, element: Element, sharding: Sharding) -> TensorType:
    key = (shape, element, sharding)
    found = _known.get(key)
    if found is None:
        made = TensorType(shape, element, sharding)
        with _interning:
            found = _known.setdefault(key, made)
    return found


@functools.lru_cache(maxsize=256)
def local_devices(sharding: Sharding) -> tuple[Device, ...]:
    return tuple(sorted(sharding.addressable_devices, key=lambda device: device.id))


def axis_names(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else (entry,) if isinstance(entry, str) else tuple(entry)


def spread(sharding: Sharding, spec: Any = ()) -> Sharding:
    """A sharding over the same devices: by `spec`, so replicated by default."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    entries = list(spec)
    while entries and entries[-1] is None:
        entries.pop()
    return NamedSharding(sharding.mesh, PartitionSpec(*entries))


def placement(target: Any) -> Sharding:
    """A caller's device or sharding, as a sharding of device memory."""
    has_no_mesh = isinstance(target, Sharding) and not isinstance(target, NamedSharding)
    if has_no_mesh and len(target.device_set) == 1:
        (target,) = target.device_set
    if isinstance(target, jax.Device):
        target = backend.single_device(target)
    elif isinstance(target, NamedSharding) and isinstance(target.mesh, jax.sharding.Mesh):
        target = spread(target, target.spec)
    else:
        raise UsageError(
            f"{target!r} is not a placement. Give a device, such as jax.devices()[0], or a "
            "jax.sharding.NamedSharding on a mesh of devices."
        )
    if not target.addressable_devices:
        raise UsageError(f"{target} has no device of this process. See jax.local_devices().")
    sharding: Sharding = target
    return sharding
