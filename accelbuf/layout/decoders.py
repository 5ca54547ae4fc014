"""Decodes ggml's block formats. In the larger blocks, each group has a small integer scale.

Each function takes bytes with a block along the last axis, as NumPy or as traced arrays. Codes stay
unsigned until they are floats: on CPU, JAX 0.10 and later lose the sign of a cast from uint8 to
int8 that is fused into a sum.
"""

from typing import Any

import numpy as np

_NON_LINEAR = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32
)
_TWICE_E2M1 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.float32)


def half(blocks: Any, at: int) -> Any:
    """The float16 number at byte `at` of each block, as float32."""
    low, high = (blocks[..., i : i + 1].astype(np.uint16) for i in (at, at + 1))
    return (low | high << 8).view(np.float16).astype(np.float32)


def q4_0(xp: Any, blocks: Any) -> Any:
    return (_nibbles(xp, blocks).astype(np.float32) - 8) * half(blocks, 0)


def q4_1(xp: Any, blocks: Any) -> Any:
    return _nibbles(xp, blocks).astype(np.float32) * half(blocks, 0) + half(blocks, 2)


def q5_0(xp: Any, blocks: Any) -> Any:
    return (_five_bits(xp, blocks) - 16) * half(blocks, 0)


def q5_1(xp: Any, blocks: Any) -> Any:
    return _five_bits(xp, blocks) * half(blocks, 0) + half(blocks, 2)


def q8(xp: Any, blocks: Any) -> Any:
    return ((blocks[..., -32:] ^ 128).astype(np.float32) - 128) * half(blocks, 0)


def iq4_nl(xp: Any, blocks: Any) -> Any:
    return _looked_up(xp, _NON_LINEAR, _nibbles(xp, blocks)) * half(blocks, 0)


def mxfp4(xp: Any, blocks: Any) -> Any:
    """Decodes MXFP4. The scale is halved, since the table holds twice the E2M1 values."""
    exponent = blocks[..., :1].astype(np.uint32)
    bits = xp.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)
    return _looked_up(xp, _TWICE_E2M1, _nibbles(xp, blocks)) * bits.view(np.float32)


def iq4_xs(xp: Any, blocks: Any) -> Any:
    numbers = (
        _fields(blocks[..., 4:8], run=1, bits=4) | _fields(blocks[..., 2:4], run=1, bits=2) << 4
    )
    scales = (numbers.astype(np.float32) - 32) * half(blocks, 0)
    values = _looked_up(xp, _NON_LINEAR, _fields(blocks[..., 8:], run=16, bits=4))
    return scales[..., None] * _grouped(values, 32)


def q2_k(xp: Any, blocks: Any) -> Any:
    scales = (blocks[..., :16] & 15).astype(np.float32) * half(blocks, 80)
    minima = (blocks[..., :16] >> 4).astype(np.float32) * half(blocks, 82)
    codes = _fields(blocks[..., 16:80], run=32, bits=2)
    return scales[..., None] * _grouped(codes, 16) - minima[..., None]


def q3_k(xp: Any, blocks: Any) -> Any:
    low = _fields(blocks[..., 96:104], run=8, bits=4)
    numbers = low | _fields(blocks[..., 104:108], run=4, bits=2) << 4
    scales = (numbers.astype(np.float32) - 32) * half(blocks, 108)
    third = _fields(blocks[..., :32], run=32, bits=1)
    codes = _fields(blocks[..., 32:96], run=32, bits=2) | third << 2
    return scales[..., None] * (_grouped(codes, 16) - 4)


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
    """Decodes a Q4_K or Q5_K block: eight groups, each with a 6-bit scale and a 6-bit minimum.

    The first four of each have a byte to themselves. The other four share bytes 12 to 15, and keep
    their top two bits in the spare bits of the first four.
    """
    scales, minima, shared = blocks[..., 4:8], blocks[..., 8:12], blocks[..., 12:16]

    def eight(own: Any, nibbles: Any, unit: Any) -> Any:
        # With a concatenation instead of `where`, XLA on CPU decodes several times more slowly.
        first, second = (own & 63)[..., None, :], (own >> 6 << 4 | nibbles)[..., None, :]
        numbers = xp.where(np.array([[True], [False]]), first, second).reshape(*own.shape[:-1], 8)
        return (numbers.astype(np.float32) * unit)[..., None]

    scale = eight(scales, shared & 15, half(blocks, 0))
    return scale * _grouped(codes, 32) - eight(minima, shared >> 4, half(blocks, 2))


def _nibbles(xp: Any, blocks: Any) -> Any:
    """The 32 codes in a block's last 16 bytes: the low halves, and then the high."""
    pairs = blocks[..., -16:]
    return xp.concatenate([pairs & 15, pairs >> 4], -1)


def _five_bits(xp: Any, blocks: Any) -> Any:
    fifth = _fields(blocks[..., -20:-16], run=1, bits=1)
    return (_nibbles(xp, blocks) | fifth << 4).astype(np.float32)


def _looked_up(xp: Any, table: Any, codes: Any) -> Any:
    return table[codes] if xp is np else xp.asarray(table).at[codes].get(mode="promise_in_bounds")


def _fields(data: Any, *, run: int, bits: int) -> Any:
    """Unpacks `bits`-wide fields. Each `run` of bytes gives its lowest fields, then the next."""
    lead, shifts = data.shape[:-1], np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    runs = data.reshape(*lead, data.shape[-1] // run, 1, run)
    return (runs >> shifts & 2**bits - 1).reshape(*lead, data.shape[-1] * 8 // bits)


def _grouped(codes: Any, size: int) -> Any:
    return codes.astype(np.float32).reshape(*codes.shape[:-1], 256 // size, size)
