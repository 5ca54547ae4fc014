"""Decompositions of FFTs over several axes, and of FFTs along an axis that is too long to fit."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from accelbuf.planning.ir.graph import Function, Op
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.decompositions.table import decomposition

Kind = lax.FftType
_SHORTEST = 16


def _along(x: Any, axis: int, kind: Kind) -> Any:
    moved = jnp.moveaxis(x, axis, -1)
    return jnp.moveaxis(lax.fft(moved, kind, moved.shape[-1:]), -1, axis)


def by_axes(x: Any, kind: Kind, lengths: tuple[int, ...]) -> Any:
    """A multidimensional FFT, one axis at a time. A real transform is always of the last axis."""
    is_inverse = kind in (Kind.IFFT, Kind.IRFFT)
    x = x if kind == Kind.IRFFT else lax.fft(x, kind, lengths[-1:])
    for axis in range(-len(lengths), -1):
        x = _along(x, axis, Kind.IFFT if is_inverse else Kind.FFT)
    return lax.fft(x, kind, lengths[-1:]) if kind == Kind.IRFFT else x


def long_transform(x: Any, kind: Kind, length: int) -> Any:
    if kind == Kind.RFFT:
        return lax.fft(lax.complex(x, jnp.zeros_like(x)), Kind.FFT, (length,))[
            ..., : length // 2 + 1
        ]
    if kind == Kind.IRFFT:
        mirrored = jnp.conj(x[..., 1 : (length + 1) // 2][..., ::-1])
        return lax.fft(jnp.concatenate([x, mirrored], -1), Kind.IFFT, (length,)).real
    rows = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    return _four_step(x, kind, rows) if rows > 1 else _chirp(x, kind)


def _turns(fraction: Any, kind: Kind) -> Any:
    angle = fraction * (2 * np.pi if kind == Kind.IFFT else -2 * np.pi)
    return lax.complex(jnp.cos(angle), jnp.sin(angle))


def _four_step(x: Any, kind: Kind, rows: int) -> Any:
    """Cooley and Tukey's FFT: views the vector as a matrix, and transforms columns, then rows."""
    shape = rows, x.shape[-1] // rows
    row, column = (lax.broadcasted_iota(np.uint32, shape, axis) for axis in (0, 1))
    twiddle = _turns((row * column).astype(x.real.dtype) / x.shape[-1], kind)
    columns = _along(x.reshape(*x.shape[:-1], *shape), -2, kind)
    twiddled = columns * lax.expand_dims(twiddle, range(x.ndim - 1))
    return _along(twiddled, -1, kind).mT.reshape(x.shape)


def _chirp(x: Any, kind: Kind) -> Any:
    """Bluestein's FFT, for a prime length: a convolution, done by FFTs of a power-of-two length."""
    length = x.shape[-1]
    size = 2 ** (2 * length - 1).bit_length()

    def chirp(k: Any) -> Any:
        fraction = _square_modulo(k, 2 * length).astype(x.real.dtype) / (2 * length)
        return lax.expand_dims(_turns(fraction, kind), range(x.ndim - 1))

    k = lax.iota(np.uint32, size)
    weights, kernel = chirp(lax.iota(np.uint32, length)), chirp(jnp.minimum(k, np.uint32(size) - k))
    padded = jnp.pad(x * weights, [(0, 0)] * (x.ndim - 1) + [(0, size - length)])
    spectrum = _along(padded, -1, Kind.FFT) * _along(jnp.conj(kernel), -1, Kind.FFT)
    result = _along(spectrum, -1, Kind.IFFT)[..., :length] * weights
    return result / length if kind == Kind.IFFT else result


def _square_modulo(k: Any, modulus: int) -> Any:
    """`k * k % modulus`, taking a few bits of `k` at a time so that no product overflows uint32."""
    width, limit = 31 - modulus.bit_length(), np.uint32(modulus)
    k, total = k % limit, np.uint32(0)
    for shift in reversed(range(0, modulus.bit_length(), width)):
        total = ((total << width) + k * ((k >> shift) & (2**width - 1))) % limit
    return total


@decomposition("fft", params="fft_type fft_lengths")
def _fft(op: Op, costs: Costs) -> Function | None:
    kind, lengths = op.params["fft_type"], tuple(op.params["fft_lengths"])
    if len(lengths) > 1:
        return lambda x: [by_axes(x, kind, lengths)]
    if not lengths or not _SHORTEST <= lengths[0] < 2**32:
        return None
    is_prime = all(lengths[0] % n for n in range(2, math.isqrt(lengths[0]) + 1))
    return (
        None if is_prime and lengths[0] >= 2**29 else lambda x: [long_transform(x, kind, *lengths)]
    )
