"""`quantize`: packs an array into one of ggml's block formats."""

from __future__ import annotations

from typing import Any

import jax

from accelbuf.buffers import array_likes, intake, objects
from accelbuf.buffers.buffer import TPUTensorBuffer, created
from accelbuf.buffers.owner import Owner
from accelbuf.buffers.packed_shape import PackedShape
from accelbuf.dtypes import Shape, is_float, is_number
from accelbuf.errors import DTypeError, LayoutError, UsageError
from accelbuf.layout import blocks
from accelbuf.memory.allocator.storage import Residency
from accelbuf.memory.tiers.boxed import dtype_of, shape_of
from accelbuf.memory.tiers.media import Source
from accelbuf.memory.tiers.packing import packing
from accelbuf.render.progress import counted
from accelbuf.tensor_type import spread, tensor_type
from accelbuf.trees import dotted


def quantize(array: Any, format: str, pool: Owner | None = None, *, name: str | None = None) -> Any:
    """A "Q4_0", "Q8_0" or "Q8_1" buffer, in blocks of 32 along the last axis.

    It stays packed in every tier; `to_host()` and `ab.jit` see float32 values. It starts on the
    device if it fits the budget. `array` is read a few megabytes at a time.

    Given a `jax.ShapeDtypeStruct`, it needs no pool, and gives a leaf that `ab.plan` takes as a
    packed weight. Then `format` can be any that `ab.load` keeps packed. As a leaf of `ab.load`'s
    `like`, it has the tensor packed as it is read.

    In a tree, it packs each float leaf that has two or more axes and whole blocks along the last,
    and leaves the others. Those buffers start on the host.

    >>> packed = ab.quantize(np.ones((4, 64)), "Q8_0", ab.MemoryPool("1MiB"))
    >>> packed.shape, packed.size_bytes
    ((4, 64), 272)
    """
    pure = objects.split(array)
    paths, structure = jax.tree.flatten_with_path(pure)
    if not paths or all(not path or is_number(leaf) for path, leaf in paths):
        return _quantized(array, format, pool, name, Residency.DEVICE)
    size, leaves = blocks.FORMATS[_known(format, blocks.FORMATS)].size, []
    for path, leaf in counted(paths, "Packing"):
        is_packed = _is_matrix(leaf) and not leaf.shape[-1] % size
        leaves.append(
            _quantized(leaf, format, pool, dotted(path, name), None) if is_packed else leaf
        )
    return objects.merge(jax.tree.unflatten(structure, leaves))


def _is_matrix(leaf: Any) -> bool:
    is_array = intake.is_foreign_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)
    if not is_array or getattr(leaf, "opaque_fact", None) or len(leaf.shape) < 2:
        return False
    return is_float(leaf.dtype if isinstance(leaf, jax.Array) else dtype_of(leaf))


def _quantized(
    array: Any, format: str, pool: Owner | None, name: str | None, tier: Residency | None
) -> Any:
    if isinstance(array, jax.ShapeDtypeStruct):
        return _packed(array.shape, array.dtype, _known(format, blocks.FORMATS))
    if pool is None:
        raise UsageError("quantize needs a pool for the buffer: ab.quantize(array, format, pool).")
    pool._check_usable("quantize")
    format = _known(format, blocks.PACKABLE)
    if isinstance(array, TPUTensorBuffer):
        array, name = array_likes.Decoded(array._use(), array._view), name or array.name
    elif not array_likes.is_read_in_parts(array):
        array = intake.host_array(intake.raw_array(array, "The array")[0])
    wanted = _packed(shape_of(array, "The array"), dtype_of(array), format)
    values = array_likes.sliced(array, "The array", dtype=wanted.dtype)
    type = tensor_type(*wanted.raw, spread(pool._placement))
    packed, tier = packing(values, format), tier if type.device_bytes <= pool.budget else None
    source = Source.reading(packed, type.raw_layout)
    if tier is Residency.DEVICE:
        # Reading a buffer may need room on the device, so it must end before the upload begins.
        source = Source.of(packed.get(type.raw_layout, packed.dtype))
    return created(pool, type, source, tier, name)


def _known(format: str, formats: dict[str, blocks.Block]) -> str:
    if not isinstance(format, str) or format.upper() not in formats:
        raise DTypeError(
            f"{format!r} is not a block format that quantize makes. Choose from {list(formats)}."
        )
    return format.upper()


def _packed(shape: Shape, dtype: Any, format: str) -> PackedShape:
    if not is_float(dtype):
        raise DTypeError(f"quantize takes floats, not {dtype}. Cast the array first.")
    size = blocks.FORMATS[format].size
    if not shape or shape[-1] % size:
        raise LayoutError(
            f"{format} packs the last axis in blocks of {size}, so it cannot hold shape "
            f"{shape}. Pad or reshape the array, or leave it unquantised."
        )
    return PackedShape(tuple(shape), format)
