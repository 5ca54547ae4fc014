"""Turns what `ab.load`'s `pick` returns (a view, an array or a list to stack) into entries."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from accelbuf.buffers import intake
from accelbuf.buffers.buffer import TPUTensorBuffer
from accelbuf.dtypes import HostArray
from accelbuf.errors import LayoutError, UsageError
from accelbuf.formats.entry import Entry
from accelbuf.memory.operations import placing, reading
from accelbuf.memory.tiers.boxed import Boxed
from accelbuf.memory.tiers.media import Sequential
from accelbuf.pool import MemoryPool
from accelbuf.tensor_type import Box


def entry_of(chosen: Any, name: str, pool: MemoryPool) -> Entry:
    """The entry for a result of `pick`. An array is put in the pool at once, to keep to budgets."""
    if isinstance(chosen, list | tuple) and chosen:
        parts = [entry_of(each, name, pool) for each in chosen]
        if len(shapes := dict.fromkeys(part.shape for part in parts)) > 1:
            raise LayoutError(f"For {name!r}, pick gave a list of shapes {list(shapes)} to stack.")
        return stacked(parts)
    if not intake.is_foreign_array(chosen):
        raise UsageError(
            f"For {name!r}, pick returned {chosen!r}. It must return one of the file's tensors, a "
            "view, any other buffer or array, or a list of those to stack."
        )
    if not isinstance(chosen, TPUTensorBuffer):
        tier = placing.tier_below(4 * math.prod(chosen.shape), pool.host_budget)
        chosen = pool.put(chosen, name=name, residency=tier)
    type, source = chosen._storage.type, chosen._use().disk
    if not (isinstance(source, Sequential) and source.is_users_file):
        return Entry(chosen.shape, type.element, _InPool(chosen), is_copied=True)
    layout = None if chosen._raw == type.raw_layout else chosen._raw
    return Entry(chosen.shape, type.element, source, layout)


def stacked(parts: Sequence[Entry]) -> Entry:
    """An entry that stacks `parts` on a new axis. Their types need agree only once it is read."""
    first = parts[0]
    size = math.prod(first.element.raw_shape(first.shape))
    source = _Stacked([part.in_order for part in parts], size)
    is_copied = any(part.is_copied for part in parts)
    return Entry((len(parts), *first.shape), first.element, source, None, is_copied, tuple(parts))


class _Stacked(Sequential):
    """Reads several sources of `size` elements each as if they were concatenated."""

    def __init__(self, parts: Sequence[Sequential], size: int) -> None:
        super().__init__(parts[0].dtype)
        self._parts, self._size = parts, size
        self.file_ratio = sum(part.file_ratio for part in parts) / len(parts)
        self.files = frozenset().union(*(part.files for part in parts))

    def read_run(self, start: int, out: HostArray) -> None:
        while out.size:
            at, within = divmod(start, self._size)
            count = min(self._size - within, out.size)
            self._parts[at].read_run(within, out[:count])
            start, out = start + count, out[count:]


class _InPool(Boxed):
    """Reads a buffer's raw elements from whichever tier holds them."""

    def __init__(self, buffer: TPUTensorBuffer) -> None:
        super().__init__(buffer._raw.shape, buffer._storage.type.raw_dtype)
        self._buffer = buffer

    def fill(self, box: Box, out: HostArray) -> None:
        np.copyto(out, reading.to_host(self._buffer._use(), self._buffer._raw.indexed(box)))
