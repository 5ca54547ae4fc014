"""Arrays that may not fit in memory: memmaps, and whatever has a shape, a dtype and slicing."""

import math
from typing import Any

import jax
import numpy as np

from accelbuf.dtypes import HostArray, Shape, canonical
from accelbuf.errors import DTypeError, UsageError
from accelbuf.layout.strided import Layout
from accelbuf.memory.allocator.storage import Storage
from accelbuf.memory.operations import reading
from accelbuf.memory.tiers.boxed import (
    Sliced,
    alone,
    declared_dtype,
    dtype_of,
    shape_of,
)
from accelbuf.memory.tiers.media import CHUNK
from accelbuf.memory.tiers.targets import ArrayTarget
from accelbuf.render.progress import progress
from accelbuf.tensor_type import Box


def is_array_like(value: Any) -> bool:
    """Whether `value` is read by slicing, as an h5py dataset is, but no NumPy or DLPack array."""
    kind = type(value)
    is_sliced = (
        hasattr(kind, "__getitem__")
        and not hasattr(kind, "__dlpack__")
        and not isinstance(value, np.generic | jax.Array | jax.core.Tracer)
        and kind.__module__.partition(".")[0] not in ("jax", "jaxlib", "builtins")
    )
    if not is_sliced:
        return False
    with alone(value):
        has_shape = isinstance(getattr(value, "shape", None), tuple | list)
        return has_shape and declared_dtype(value) is not None


def is_read_in_parts(value: Any, beyond: int = CHUNK) -> bool:
    """True of array-likes, and of NumPy arrays that are too large to convert in one go."""
    if isinstance(value, np.ndarray):
        return value.nbytes > beyond and not isinstance(value, np.ma.MaskedArray | np.matrix)
    return is_array_like(value)


def own_type(value: Any, what: str) -> tuple[Shape, np.dtype[Any]]:
    """The shape of an array-like, and the dtype that JAX would use for it."""
    try:
        return shape_of(value, what), canonical(dtype_of(value))
    except DTypeError as error:
        raise DTypeError(f"{what}: {error}") from None


def sliced(value: Any, what: str, *, dtype: Any = None, most_kept: int = 0) -> Sliced:
    """A reader of `value` as `dtype`, by default the one that JAX would use."""
    own = own_type(value, what)[1]
    return Sliced(value, own if dtype is None else dtype, what, most_kept)


def whole(source: Sliced) -> HostArray:
    return source.get(source.whole, source.dtype)


def check_not_table(value: Any, what: str) -> None:
    kind = type(value)
    if not hasattr(kind, "__len__"):
        return
    if hasattr(kind, "column_names"):
        conversion = 'table["name"].to_numpy() for a column, or table.to_pandas().to_numpy()'
    elif hasattr(kind, "to_dataarray"):
        conversion = 'dataset["name"] for a variable, or dict(dataset) for all'
    elif hasattr(kind, "to_numpy") and not (is_array_like(value) or hasattr(kind, "__dlpack__")):
        conversion = "its to_numpy()"
    else:
        return
    raise UsageError(f"{what} is a {kind.__name__}, not an array. Give {conversion}.")


class Decoded:
    """An array-like over a view's decoded values. A slice may start or end in a quantised block."""

    def __init__(self, storage: Storage, view: Layout) -> None:
        element = self._element = storage.type.element
        self._storage, self._raw = storage, element.raw_layout(view)
        self.shape = self._raw.shape if element.is_key else view.shape
        self.dtype = element.raw_dtype if element.is_key else element.dtype

    def __getitem__(self, box: Box | slice) -> HostArray:
        return self._element.read_decoded(
            box if isinstance(box, tuple) else (box,),
            lambda part: reading.to_host(self._storage, self._raw.indexed(part)),
        )


def write_into(medium: ArrayTarget, source: Decoded) -> None:
    """Copies `source` into the user's array-like, in parts that follow the target's chunks."""
    with progress("Writing", math.prod(source.shape) * source.dtype.itemsize) as bar:
        for box in medium.boxes():
            medium.write_box(box, values := source[box])
            bar.update(values.nbytes)
