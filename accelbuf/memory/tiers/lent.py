"""Wraps a caller's array or medium as a lower copy for one call. The pool never changes it."""

import functools

import jax
import numpy as np

from accelbuf.compat import backend
from accelbuf.dtypes import HostArray
from accelbuf.layout.strided import Layout
from accelbuf.memory.tiers.media import InMemory, Medium, part_of
from accelbuf.sizes import KiB
from accelbuf.tensor_type import Box

TINY = 16 * KiB  # bytes up to which an array is uploaded directly, as a thread would be slower


def lent(values: HostArray | jax.Array | Medium) -> Medium:
    if isinstance(values, Medium):
        return _LentMedium(values)
    if isinstance(values, jax.Array):
        return _LentArray(values)
    medium = InMemory(np.ascontiguousarray(values).reshape(-1))
    if values.nbytes <= TINY:
        medium.array = values
    return medium


class _LentMedium(Medium):
    """Reads another medium, but neither writes nor releases it."""

    def __init__(self, medium: Medium) -> None:
        self._medium, self.on_disk = medium, medium.on_disk

    def read(self, layout: Layout, out: HostArray) -> None:
        self._medium.read(layout, out)

    def read_rows(self, layout: Layout, rows: HostArray, out: HostArray) -> None:
        self._medium.read_rows(layout, rows, out)


class _LentArray(Medium):
    """A caller's JAX array. The first read of any part downloads the whole array, once."""

    def __init__(self, array: jax.Array) -> None:
        self.array = self._array = array

    @functools.cached_property
    def _handle(self) -> jax.Array:
        return backend.second_handle(self._array)

    @functools.cached_property
    def _numpy(self) -> InMemory:
        return InMemory(np.ascontiguousarray(np.asarray(self._handle)).reshape(-1))

    def read(self, layout: Layout, out: HostArray) -> None:
        self._numpy.read(layout, out)

    def read_box(self, whole: Layout, box: Box, out: HostArray) -> None:
        if self._array.is_fully_addressable:
            super().read_box(whole, box, out)
        else:
            np.copyto(out, part_of(self._handle, box))
