"""Decodes ggml's K formats: 256 values a block, in groups that each have a small integer scale.

Each function takes bytes with a block along the last axis, as NumPy or as traced arrays.
"""

from typing import Any

import numpy as np


def half(blocks: Any, at: int) -> Any:
    """The float16 number at byte `at` of each block, as float32."""
    low, high = (blocks[..., i : i + 1].astype(np.uint16) for i in (at, at + 1))
    return (low | high << 8).view(np.float16).astype(np.float32)


def q4_k(xp: Any, blocks: Any) -> Any:
    return _affine(xp, blocks, _fields(blocks[..., 16:], run=32, bits=4))


def q5_k(xp: Any, blocks: Any) -> Any:
    fifth = _fields(blocks[..., 16:48], run=32, bits=1)
    return _affine(xp, blocks, _fields(blocks[..., 48:], run=32, bits=4) | fifth << 4)


def q6_k(xp: Any, blocks: Any) -> Any:
    low = _fields(blocks[..., :128], run=64, bits=4)
    codes = low | _fields(blocks[..., 128:192], run=32, bits=2) << 4
    scales = ((blocks[..., 192:208] ^ 128).astype(np.float32) - 128) * half(blocks, 208)
    return scales[..., None] * (_grouped(codes, 16) - 32)


def _affine(xp: Any, blocks: Any, codes: Any) -> Any:
    """Eight groups, each with a 6-bit scale and a 6-bit minimum.

    The first four of each have a byte to themselves. The other four share bytes 12 to 15, and keep
    their top two bits in the spare bits of the first four.
    """
    scales, minima, shared = blocks[..., 4:8], blocks[..., 8:12], blocks[..., 12:16]

    def eight(own: Any, nibbles: Any, unit: Any) -> Any:
        # With a concatenation in its place, XLA on CPU decodes several times more slowly.
        first, second = (own & 63)[..., None, :], (own >> 6 << 4 | nibbles)[..., None, :]
        numbers = xp.where(np.array([[True], [False]]), first, second).reshape(*own.shape[:-1], 8)
        return (numbers.astype(np.float32) * unit)[..., None]

    scale = eight(scales, shared & 15, half(blocks, 0))
    return scale * _grouped(codes, 32) - eight(minima, shared >> 4, half(blocks, 2))


def _fields(data: Any, *, run: int, bits: int) -> Any:
    """256 codes. Each `run` of bytes gives all its lowest fields, then all the next, and so on."""
    lead, shifts = data.shape[:-1], np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    runs = data.reshape(*lead, data.shape[-1] // run, 1, run)
    return (runs >> shifts & 2**bits - 1).reshape(*lead, 256)


def _grouped(codes: Any, size: int) -> Any:
    return codes.astype(np.float32).reshape(*codes.shape[:-1], 256 // size, size)
