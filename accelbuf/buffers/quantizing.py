"""`quantize`: packs an array into one of ggml's block formats."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from accelbuf.buffers import intake
from accelbuf.buffers.buffer import TPUTensorBuffer
from accelbuf.dtypes import is_float
from accelbuf.errors import DTypeError, LayoutError
from accelbuf.layout import blocks
from accelbuf.layout.element import Element
from accelbuf.layout.strided import Layout
from accelbuf.memory.books.storage import Residency
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.operations import placing
from accelbuf.memory.tiers.media import Source, chunks
from accelbuf.tensor_type import spread, tensor_type

if TYPE_CHECKING:
    from accelbuf.pool import MemoryPool


def quantize(
    array: Any, format: str, pool: MemoryPool, *, name: str | None = None
) -> TPUTensorBuffer:
    """A "Q4_0", "Q8_0" or "Q8_1" buffer, in blocks of 32 along the last axis.

    It stays packed in every tier; `to_host()` and `ab.jit` see float32 values. It starts on the
    device if it fits the budget. A buffer given as `array` is read a few megabytes at a time.
    """
    pool._check_usable("quantize")
    if not isinstance(format, str) or format.upper() not in blocks.BLOCK_BYTES:
        raise DTypeError(
            f"{format!r} is not a block format. Choose from {list(blocks.BLOCK_BYTES)}."
        )
    element = Element(np.dtype(np.float32), format=format.upper())
    if isinstance(array, TPUTensorBuffer):
        values, name = array, name or array.name
    else:
        values = intake.host_array(intake.raw_array(array, "The array")[0])  # type: ignore[assignment]
    shape = values.shape
    if not is_float(values.dtype):
        raise DTypeError(f"quantize takes floats, not {values.dtype}. Cast the array first.")
    if not shape or shape[-1] % blocks.BLOCK:
        raise LayoutError(
            f"{format} packs the last axis in blocks of {blocks.BLOCK}, so it cannot hold shape "
            f"{shape}. Pad or reshape the array, or leave it unquantised."
        )
    packed = np.empty(element.raw_shape(shape), np.uint8)
    for box in chunks(shape, 4) if packed.size else ():
        part = np.asarray(values[box], np.float32).reshape(-1, blocks.BLOCK)
        target = element.raw_layout(Layout.dense(shape).indexed(box)).over(packed.reshape(-1))
        target[...] = blocks.pack(part, format.upper()).reshape(target.shape)
    type = tensor_type(shape, element, spread(pool._placement))
    tier = Residency.DEVICE if type.device_bytes <= pool.budget else None
    with deferred:
        return TPUTensorBuffer(
            pool, placing.create(pool._memory, type, Source.of(packed), tier, name)
        )
