"""A host copy for an accelerator: runs of elements, each page-locked or not.

JAX transfers a page-locked array only whole. So an array that is read in pieces is divided as it
is read, and from then on each piece goes to the device with no copy on the host.
"""

import bisect
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import jax
import numpy as np

from accelbuf.compat import backend
from accelbuf.dtypes import HostArray
from accelbuf.layout.strided import Layout, span_of
from accelbuf.memory.tiers import media
from accelbuf.memory.tiers.host import HostTier
from accelbuf.memory.tiers.media import InMemory, Medium
from accelbuf.sizes import KiB
from accelbuf.tensor_type import TensorType

# Dividing a segment copies what is left of it, which a tiny piece of a large one is not worth.
_MOST_COPIED = 16
_ALWAYS_KEPT = 64 * KiB
_start_of = attrgetter("start")


@dataclass(frozen=True, eq=False, slots=True)
class _Segment:
    start: int
    data: Any  # a flat NumPy array, or a page-locked JAX array of any shape

    @property
    def end(self) -> int:
        return self.start + int(self.data.size)

    @property
    def is_locked(self) -> bool:
        return not isinstance(self.data, np.ndarray)

    def copies(self, start: int, end: int, step: int) -> list["_Segment"]:
        part = self.data[start - self.start : end - self.start]
        return [
            _Segment(start + at, part[at : at + step].copy()) for at in range(0, part.size, step)
        ]


class Segments(Medium):
    """Readers may overlap `keep`, which swaps in a new list and changes no values."""

    writable = True

    def __init__(self, tier: HostTier, type: TensorType) -> None:
        """It starts unwritten, in pages that take no memory until they are touched."""
        self._tier, self._nbytes = tier, type.nbytes
        self._lock = threading.Lock()
        size, step = type.raw_layout.size, max(media.CHUNK // type.raw_dtype.itemsize, 1)
        self._segments = [
            _Segment(start, np.empty(min(step, size - start), type.raw_dtype))
            for start in range(0, max(size, 1), step)
        ]

    def page_locked(self, layout: Layout, type: TensorType) -> jax.Array | None:
        found = self._covering(layout)
        if len(found) != 1 or not found[0].is_locked:
            return None
        array: jax.Array = found[0].data
        is_same = (found[0].start, array.shape) == (layout.offset, type.raw_shape)
        place = type.sharding.with_memory_kind(backend.PAGE_LOCKED)
        return array if is_same and array.sharding.is_equivalent_to(place, array.ndim) else None

    def can_keep(self, layout: Layout) -> bool:
        """Page-locked segments are never divided, or two ways of reading would undo each other."""
        found = self._covering(layout)
        if not found or any(segment.is_locked for segment in found):
            return False
        is_large = layout.size * found[0].data.itemsize >= _ALWAYS_KEPT
        return bool(is_large or found[-1].end - found[0].start <= _MOST_COPIED * layout.size)

    def keep(self, layout: Layout, array: jax.Array) -> bool:
        """Holds the elements of `layout` as the finished, page-locked `array`, if it can."""
        with self._lock:
            if not self.can_keep(layout):
                return False
            found, new = self._covering(layout), _Segment(layout.offset, array)
            # The rest goes into short segments, so that the next piece finds little to copy.
            before = found[0].copies(found[0].start, new.start, 4 * layout.size)
            after = found[-1].copies(new.end, found[-1].end, 4 * layout.size)
            self._replace(found, [*before, new, *after])
        return True

    def read(self, layout: Layout, out: HostArray) -> None:
        for segment, part, target in self._parts(layout, out):
            np.copyto(target, part.over(self._flat(segment)))

    def write(self, layout: Layout, values: HostArray) -> None:
        for segment, part, source in self._parts(layout, np.broadcast_to(values, layout.shape)):
            np.copyto(part.over(self._writable(segment)), source)

    def read_rows(self, layout: Layout, rows: HostArray, out: HostArray) -> None:
        if len(segments := self._segments) > 1:
            return super().read_rows(layout, rows, out)
        InMemory(self._flat(segments[0])).read_rows(layout, rows, out)

    def write_rows(self, layout: Layout, rows: HostArray, values: HostArray) -> None:
        if len(self._segments) > 1:
            return super().write_rows(layout, rows, values)
        InMemory(self._writable(self._segments[0])).write_rows(layout, rows, values)

    def release(self, *, reuse: bool) -> None:
        self._tier.release(self._nbytes)
        self._segments = []

    def _covering(self, layout: Layout) -> list[_Segment]:
        """The segments under a view that is one run in row-major order. None for any other."""
        if not layout.size:
            return []
        dense = Layout.dense(layout.shape).strides
        if any(n > 1 and a != b for (n, a), b in zip(layout.axes, dense, strict=True)):
            return []
        segments = self._segments
        first = bisect.bisect_right(segments, layout.offset, key=_start_of) - 1
        end = bisect.bisect_left(segments, layout.offset + layout.size, key=_start_of)
        return segments[first:end]

    def _at(self, position: int) -> _Segment:
        segments = self._segments
        return segments[bisect.bisect_right(segments, position, key=_start_of) - 1]

    def _parts(
        self, layout: Layout, array: HostArray
    ) -> Iterator[tuple[_Segment, Layout, HostArray]]:
        """Divides a view, and an array of its shape, into parts that each lie in one segment."""
        waiting = [(layout, array)] if layout.size else []
        while waiting:
            layout, array = waiting.pop()
            segment, core = self._at(layout.first), layout.core()
            room = segment.end - layout.first
            if span_of(core) <= room:
                part = Layout(layout.shape, layout.strides, layout.offset - segment.start)
                yield segment, part, array
                continue
            axis, (size, stride) = layout.order()[0], core[0]
            rows = max((room - span_of(core[1:])) // stride + 1, 1)
            cut = rows if layout.strides[axis] > 0 else size - rows
            for start, end in ((cut, size), (0, cut)):
                index = (slice(None),) * axis + (slice(start, end),)
                waiting.append((layout.narrowed(axis, start, end - start), array[index]))

    def _flat(self, segment: _Segment) -> HostArray:
        flat: HostArray = self._tier.view_of(segment.data) if segment.is_locked else segment.data
        return flat

    def _writable(self, segment: _Segment) -> HostArray:
        """An upload may still be reading a page-locked segment, so a write goes to a copy."""
        if segment.is_locked:
            copy = _Segment(segment.start, self._flat(segment).copy())
            self._tier.forget_view()
            self._replace([segment], [copy])
            segment = copy
        return self._flat(segment)

    def _replace(self, old: list[_Segment], new: list[_Segment]) -> None:
        segments = self._segments
        at = bisect.bisect_left(segments, old[0].start, key=_start_of)
        self._segments = segments[:at] + new + segments[at + len(old) :]
