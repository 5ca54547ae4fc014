"""Sorts the leaves of a tree that is to be saved: data, settings, and what must be refused."""

import enum
from collections.abc import Callable, Sized
from typing import Any, NamedTuple

import jax
import numpy as np

from accelbuf.buffers import array_likes, intake
from accelbuf.buffers.buffer import TPUTensorBuffer
from accelbuf.compat import backend
from accelbuf.dtypes import HostArray, Shape, is_number
from accelbuf.errors import UsageError
from accelbuf.layout.element import Element
from accelbuf.memory.operations import reading
from accelbuf.memory.tiers.boxed import dtype_of
from accelbuf.memory.tiers.media import part_of
from accelbuf.sizes import MiB
from accelbuf.tensor_type import Box
from accelbuf.trees import dotted

_MOST_KEPT = 64 * MiB  # the most bytes of an array-like's decoded chunks to cache during a save


class Tensor(NamedTuple):
    shape: Shape
    element: Element
    read: Callable[[Box], HostArray]  # reads one slice of the raw array


def is_scalar(leaf: Any) -> bool:
    return is_number(leaf) or isinstance(leaf, bool)


def tensors_of(tree: Any) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for keys, leaf in jax.tree.flatten_with_path(tree)[0]:
        name = dotted(keys)
        what = f"Leaf {name!r}" if name else "The value"
        array_likes.check_not_table(leaf, what)
        if intake.is_foreign_array(leaf) or is_scalar(leaf):
            if name in tensors or name == "__metadata__":
                raise UsageError(
                    f"Two leaves would be saved as {name!r}, or the name is reserved. Rename one."
                )
            tensors[name] = tensor_of(leaf, f"Array {name!r}")
        elif _holds_data(leaf):
            raise UsageError(
                f"{what} is a {type(leaf).__name__}, whose data cannot be saved. Give its contents "
                "as arrays in a dict or a list, register its class as a pytree, or leave it out."
            )
    return tensors


def tensor_of(leaf: Any, what: str) -> Tensor:
    if isinstance(leaf, TPUTensorBuffer):
        storage, layout = leaf._use(), leaf._raw
        element = storage.type.element
        return Tensor(
            leaf.shape, element, lambda box: reading.to_host(storage, layout.indexed(box))
        )
    if isinstance(leaf, jax.Array):
        raw, shape, element = intake.raw_array(leaf, what)
        handle = backend.second_handle(raw)  # type: ignore[arg-type]
        return Tensor(shape, element, lambda box: part_of(handle, box))
    values = leaf if array_likes.is_array_like(leaf) else intake.host_array(leaf, what)
    # 64-bit types are not narrowed as JAX would, since a file can hold them.
    dtype = np.dtype(dtype_of(values))
    dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
    source = array_likes.sliced(values, what, dtype=dtype, most_kept=_MOST_KEPT)
    return Tensor(
        source.shape, Element(dtype), lambda box: source.get(source.whole.indexed(box), dtype)
    )


def _holds_data(leaf: Any) -> bool:
    """Whether a leaf holds data that a save would lose, unlike a setting such as text or a type."""
    if isinstance(leaf, str | type | np.dtype | enum.Enum | jax.ShapeDtypeStruct):
        return False
    if isinstance(leaf, Sized) or hasattr(leaf, "__array__"):
        return True
    fields = [getattr(leaf, name, None) for name in getattr(leaf, "__slots__", ())]
    fields += getattr(leaf, "__dict__", {}).values()
    return any(map(intake.is_foreign_array, jax.tree.leaves(fields)))
