"""What a buffer's elements mean, and the plain ("raw") array that holds them in every tier."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from accelbuf.dtypes import HostArray, Shape, is_key
from accelbuf.errors import LayoutError
from accelbuf.layout.blocks import FORMATS, decode_p, unpack
from accelbuf.layout.strided import Axis, Layout


@dataclass(frozen=True, slots=True)
class Element:
    """A dtype, with what NumPy cannot hold: a weak type, a PRNG key, or a block format."""

    dtype: Any
    weak: bool = False
    format: str | None = None

    @staticmethod
    def of(value: Any) -> Element:
        return Element(value.dtype, bool(getattr(value, "weak_type", False)))

    @staticmethod
    def of_key(impl: Any) -> Element:
        return Element(jax.eval_shape(lambda: jax.random.key(0, impl=impl)).dtype)

    @property
    def is_key(self) -> bool:
        return not isinstance(self.dtype, np.dtype) and is_key(self.dtype)

    @property
    def key_impl(self) -> Any:
        return _key_form(self.dtype)[0]

    @property
    def raw_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8 if self.format else np.uint32 if self.is_key else self.dtype)

    def raw_shape(self, shape: Shape) -> Shape:
        if self.format:
            size, width = FORMATS[self.format]
            return (*shape[:-1], shape[-1] // size * width)
        return shape + _key_form(self.dtype)[1] if self.is_key else shape

    def raw_bytes(self, shape: Shape) -> int:
        return math.prod(self.raw_shape(shape)) * self.raw_dtype.itemsize

    def raw_layout(self, layout: Layout) -> Layout:
        if self.format:
            return self._packed_layout(layout, *FORMATS[self.format])
        if not self.is_key:
            return layout
        key = Layout.dense(_key_form(self.dtype)[1])
        axes = [Axis(size, stride * key.size) for size, stride in layout.axes]
        return Layout.of(axes + key.axes, layout.offset * key.size)

    def _packed_layout(self, layout: Layout, block: int, width: int) -> Layout:
        *outer, last = layout.axes or [Axis(1, 1)]
        figures = [layout.offset, last.size, *(stride for size, stride in outer if size > 1)]
        if (last.stride != 1 and last.size) or any(figure % block for figure in figures):
            raise LayoutError(
                f"A view of shape {layout.shape}, strides {layout.strides} and offset "
                f"{layout.offset} would split a {self.format} block of {block} values. Slice whole "
                "rows or blocks, or pass the buffer to ab.jit and take the view there."
            )
        axes = [Axis(size, stride // block * width) for size, stride in outer]
        axes.append(Axis(last.size // block * width, 1))
        return Layout.of(axes, layout.offset // block * width)

    def decode(self, raw: Any) -> Any:
        """Turns a raw array into what a function sees, such as PRNG keys or dequantised floats."""
        if self.format:
            return decode_p.bind(raw, format=self.format)
        return jax.random.wrap_key_data(raw, impl=self.key_impl) if self.is_key else raw

    def decode_on_host(self, raw: HostArray) -> HostArray:
        """Dequantises a raw NumPy array. PRNG keys stay as their data, as NumPy has no key type."""
        values: HostArray = unpack(raw, self.format) if self.format else raw
        return values

    def read_decoded(
        self, box: tuple[slice, ...], read: Callable[[tuple[slice, ...]], HostArray]
    ) -> HostArray:
        """Decoded values in `box`, which may split quantised blocks. `read` gives raw slices."""
        if not self.format:
            return read(box)
        (size, width), last = FORMATS[self.format], box[-1]
        first, end = last.start // size, -(-last.stop // size)
        values = self.decode_on_host(read((*box[:-1], slice(first * width, end * width))))
        return values[..., last.start - first * size : last.stop - first * size]

    def encode(self, values: Any) -> Any:
        return jax.random.key_data(values) if self.is_key else values

    def __str__(self) -> str:
        return self.format or str(self.dtype)


@functools.cache
def _key_form(dtype: Any) -> tuple[Any, Shape]:
    """The implementation behind a key dtype, and the shape of one key's data."""
    found = []

    def look(key: jax.Array) -> jax.Array:
        found.append(jax.random.key_impl(key))
        return jax.random.key_data(key)

    shape = jax.eval_shape(look, jax.ShapeDtypeStruct((), dtype)).shape
    return found[0], shape
