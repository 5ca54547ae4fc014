"""Element types, and JAX's rules for narrowing to them."""

import contextlib
import enum
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import numpy.typing as npt

from accelbuf.errors import DTypeError

HostArray: TypeAlias = npt.NDArray[Any]
Shape: TypeAlias = tuple[int, ...]


class TPUDataType(enum.Enum):
    """A JAX element type. Members work wherever a dtype does, in NumPy and JAX too.

    >>> np.zeros(2, ab.TPUDataType.BFLOAT16).dtype.name
    'bfloat16'
    """

    BOOL = "bool"
    INT1 = "int1"
    INT2 = "int2"
    INT4 = "int4"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT1 = "uint1"
    UINT2 = "uint2"
    UINT4 = "uint4"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT4_E2M1FN = "float4_e2m1fn"
    FLOAT6_E2M3FN = "float6_e2m3fn"
    FLOAT6_E3M2FN = "float6_e3m2fn"
    FLOAT8_E3M4 = "float8_e3m4"
    FLOAT8_E4M3 = "float8_e4m3"
    FLOAT8_E4M3B11FNUZ = "float8_e4m3b11fnuz"
    FLOAT8_E4M3FN = "float8_e4m3fn"
    FLOAT8_E4M3FNUZ = "float8_e4m3fnuz"
    FLOAT8_E5M2 = "float8_e5m2"
    FLOAT8_E5M2FNUZ = "float8_e5m2fnuz"
    FLOAT8_E5M3FNU = "float8_e5m3fnu"
    FLOAT8_E8M0FNU = "float8_e8m0fnu"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    COMPLEX64 = "complex64"
    COMPLEX128 = "complex128"
    PRNG_KEY = "prng_key"

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype."""
        if self is TPUDataType.PRNG_KEY:
            raise DTypeError("PRNG keys have no NumPy dtype. Use pool.put(jax.random.key(seed)).")
        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.value, self.value))
        return dtype


_NAMES = frozenset(member.value for member in TPUDataType)


def is_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, np.floating)


def is_integer(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, np.integer)


def bit_width(dtype: np.dtype[Any]) -> int:
    if dtype.itemsize == 1 and is_integer(dtype):
        return int(ml_dtypes.iinfo(dtype).bits)
    if dtype.itemsize == 1 and is_float(dtype):
        return int(ml_dtypes.finfo(dtype).bits)
    return dtype.itemsize * 8


def canonical(dtype: Any) -> np.dtype[Any]:
    """The dtype that JAX would use for `dtype`, under the present 64-bit mode."""
    try:
        resolved = dtype.dtype if isinstance(dtype, TPUDataType) else np.dtype(dtype)
    except TypeError as error:
        raise DTypeError(f"{dtype!r} is not an element type: {error}") from None
    if resolved.name not in _NAMES:
        raise DTypeError(f"JAX has no element type {resolved}. Convert it to a numeric type.")
    native = resolved if resolved.isnative else resolved.newbyteorder("=")
    return np.dtype(jax.dtypes.canonicalize_dtype(native))


def narrow(values: HostArray, dtype: np.dtype[Any], what: str) -> HostArray:
    """Casts `values` to `dtype`. Raises if a value would overflow or lose an imaginary part."""
    if values.dtype == dtype:
        return values
    if values.dtype.kind == "c" and dtype.kind != "c":
        raise DTypeError(f"{what} is complex and does not fit {dtype}. Take its real part first.")
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(dtype)
        if not values.size or dtype.kind == "b" or values.dtype.kind == "b":
            return cast
        if is_integer(dtype):
            limits = ml_dtypes.iinfo(dtype)
            low, high = values.min().item(), values.max().item()
            if limits.min - 1 < low and high < limits.max + 1:
                return cast
            culprit = high if limits.min - 1 < low else low
        else:
            lost = ~np.isfinite(cast)
            if not lost.any() or not (lost := lost & np.isfinite(values)).any():
                return cast
            culprit = values[lost].flat[0]
    raise DTypeError(
        f"{what} holds {culprit}, which does not fit {dtype}. Use a wider type (64-bit types "
        "need jax.config.update('jax_enable_x64', True)), or cast it yourself."
    )


def narrow_into(out: HostArray, values: HostArray, what: str) -> None:
    """Casts `values` into `out`, which has the same shape, with the range checks of `narrow`."""
    if out.dtype.char in "fd" and values.dtype.char in "fd":
        # The processor flags an overflow, which saves two passes in search of one.
        with contextlib.suppress(FloatingPointError), np.errstate(all="ignore", over="raise"):
            np.copyto(out, values)
            return
    np.copyto(out, narrow(values, out.dtype, what))


def is_number(leaf: Any) -> bool:
    """Whether `leaf` is a Python number other than a bool, which JAX traces with a weak type."""
    is_other = isinstance(leaf, bool | enum.Enum | np.generic)
    return isinstance(leaf, int | float | complex) and not is_other
