"""`quantize`: packs an array into one of ggml's block formats."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from accelbuf.buffers import array_likes, intake
from accelbuf.buffers.buffer import TPUTensorBuffer
from accelbuf.dtypes import is_float
from accelbuf.errors import DTypeError, LayoutError
from accelbuf.layout import blocks
from accelbuf.layout.element import Element
from accelbuf.memory.books.storage import Residency
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.operations import placing
from accelbuf.memory.tiers.boxed import dtype_of
from accelbuf.memory.tiers.media import Source
from accelbuf.memory.tiers.packing import packing
from accelbuf.tensor_type import spread, tensor_type

if TYPE_CHECKING:
    from accelbuf.pool import MemoryPool


def quantize(
    array: Any, format: str, pool: MemoryPool, *, name: str | None = None
) -> TPUTensorBuffer:
    """A "Q4_0", "Q8_0" or "Q8_1" buffer, in blocks of 32 along the last axis.

    It stays packed in every tier; `to_host()` and `ab.jit` see float32 values. It starts on the
    device if it fits the budget. `array` is read a few megabytes at a time.

    >>> packed = ab.quantize(np.ones((4, 64)), "Q8_0", ab.MemoryPool("1MiB"))
    >>> packed.shape, packed.size_bytes
    ((4, 64), 272)
    """
    pool._check_usable("quantize")
    if not isinstance(format, str) or format.upper() not in blocks.PACKABLE:
        raise DTypeError(
            f"{format!r} is not a block format that quantize makes. Choose from "
            f"{list(blocks.PACKABLE)}."
        )
    format = format.upper()
    if isinstance(array, TPUTensorBuffer):
        array, name = array_likes.Decoded(array._use(), array._view), name or array.name
    elif not array_likes.is_read_in_parts(array):
        array = intake.host_array(intake.raw_array(array, "The array")[0])
    if not is_float(dtype := dtype_of(array)):
        raise DTypeError(f"quantize takes floats, not {dtype}. Cast the array first.")
    element, size = Element(np.dtype(np.float32), format=format), blocks.PACKABLE[format].size
    values = array_likes.sliced(array, "The array", dtype=element.dtype)
    if not values.shape or values.shape[-1] % size:
        raise LayoutError(
            f"{format} packs the last axis in blocks of {size}, so it cannot hold shape "
            f"{values.shape}. Pad or reshape the array, or leave it unquantised."
        )
    type = tensor_type(values.shape, element, spread(pool._placement))
    packed, tier = packing(values, format), None
    source = Source.reading(packed, type.raw_layout)
    if type.device_bytes <= pool.budget:
        # Reading a buffer may need room on the device, so it must end before the upload begins.
        whole = np.empty(type.raw_shape, np.uint8)
        packed.read(type.raw_layout, whole)
        source, tier = Source.of(whole), Residency.DEVICE
    with deferred:
        return TPUTensorBuffer(pool, placing.create(pool._memory, type, source, tier, name))
