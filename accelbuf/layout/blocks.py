"""ggml's block formats: a few bits a value, with scales in each block, little-endian."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from accelbuf.dtypes import HostArray, Shape
from accelbuf.errors import DTypeError
from accelbuf.layout import decoders


class Block(NamedTuple):
    size: int  # values in a block
    width: int  # bytes in a block


PACKABLE = {"Q4_0": Block(32, 18), "Q8_0": Block(32, 34), "Q8_1": Block(32, 36)}
FORMATS = PACKABLE | {
    name: Block(size, width)
    for size, widths in {
        32: {"Q4_1": 20, "Q5_0": 22, "Q5_1": 24, "IQ4_NL": 18, "MXFP4": 17},
        256: {"Q2_K": 84, "Q3_K": 110, "Q4_K": 144, "Q5_K": 176, "Q6_K": 210, "IQ4_XS": 136},
    }.items()
    for name, width in widths.items()
}


@dataclass(frozen=True, slots=True)
class BlockQuantFact:
    """Says that a buffer is packed: in which format, and the shape of its decoded values.

    >>> ab.quantize(np.ones(64), "Q4_0", ab.MemoryPool("1MiB")).opaque_fact
    BlockQuantFact(format='Q4_0', shape=(64,))
    """

    format: str
    shape: Shape


def pack(values: HostArray, format: str) -> HostArray:
    """Quantises each row of 32 float32 values to one block of bytes, with ggml's rounding."""
    magnitudes = np.abs(values)
    if format == "Q4_0":
        scale = np.take_along_axis(values, magnitudes.argmax(1, keepdims=True), 1) / np.float32(-8)
    else:
        scale = magnitudes.max(1, keepdims=True) / np.float32(127)
    with np.errstate(all="ignore"):
        scaled = values * np.where(scale == 0, np.float32(0), 1 / scale)
        scaled[~np.isfinite(scaled)] = 0  # a scale too small to invert is zero as float16 too
        if format == "Q4_0":
            codes = np.minimum((scaled + np.float32(8.5)).astype(np.uint8), 15)
            header, body = [scale], codes[:, :16] | codes[:, 16:] << 4
        else:
            whole = np.trunc(scaled)
            body = (whole + np.trunc(2 * (scaled - whole))).astype(np.int8)  # ties away from 0
            total = body.sum(1, np.float32, keepdims=True) * scale
            header = [scale, total] if format == "Q8_1" else [scale]
        halves = np.concatenate(header, 1).astype("<f2")
    if not np.isfinite(halves).all():
        raise DTypeError(
            f"{format} cannot hold values as large as {magnitudes.max()}: its block scales are "
            "finite float16 numbers. Rescale the array, and remove NaN and infinity."
        )
    return np.concatenate([halves.view(np.uint8), body.view(np.uint8)], 1)


def unpack(packed: Any, format: str) -> Any:
    """Decodes the last axis, on the host for a NumPy array and as XLA ops for a traced one."""
    xp = np if isinstance(packed, np.ndarray) else jax.numpy
    size, width = FORMATS[format]
    count = packed.shape[-1] // width
    blocks = packed.reshape(*packed.shape[:-1], count, width)
    decode = decoders.q8 if format.startswith("Q8") else getattr(decoders, format.lower())
    return decode(xp, blocks).reshape(*packed.shape[:-1], count * size)


def _decoded_type(packed: Any, *, format: str) -> Any:
    size, width = FORMATS[format]
    shape = (*packed.shape[:-1], packed.shape[-1] // width * size)
    return packed.update(shape=shape, dtype=np.dtype(np.float32))


# One primitive, so that the planner can keep decoding in the step that uses the values.
decode_p = Primitive("decode_blocks")
decode_p.def_abstract_eval(_decoded_type)
mlir.register_lowering(decode_p, mlir.lower_fun(unpack, multiple_results=False))
