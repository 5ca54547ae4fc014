"""A host copy for an accelerator: runs of elements, each page-locked, pageable or not yet there.

JAX transfers a page-locked array only whole. So an array that is read in tiles is divided as it
is read, and from then on each tile goes to the device with no copy on the host.
"""

import bisect
import threading
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from accelbuf.compat import backend
from accelbuf.dtypes import HostArray
from accelbuf.layout.strided import Layout, span_of
from accelbuf.memory import limits
from accelbuf.memory.tiers import media
from accelbuf.memory.tiers.host import HostTier
from accelbuf.memory.tiers.media import InMemory, Medium
from accelbuf.tensor_type import TensorType

_start_of = attrgetter("start")


class _Segment(NamedTuple):
    start: int
    end: int
    data: Any = None  # a flat NumPy array, a page-locked JAX array, or None if not yet allocated
    locked_as: TensorType | None = None  # the type of the page-locked array

    def part(self, start: int, end: int, step: int) -> list["_Segment"]:
        """Copies elements `start` to `end` into new segments of at most `step` elements."""
        if self.data is None:
            return [_Segment(start, end)]
        bounds = [(at, min(at + step, end)) for at in range(start, end, step)]
        return [
            _Segment(a, b, self.data[a - self.start : b - self.start].copy()) for a, b in bounds
        ]


class Segments(Medium):
    """A host copy in segments. Thread-safe: a change takes a lock, and swaps in a new list."""

    writable = True

    def __init__(self, tier: HostTier, type: TensorType) -> None:
        self._tier, self._type = tier, type
        self._lock = threading.RLock()
        self._segments = [_Segment(0, type.raw_layout.size)]
        self._is_idle = False  # true while no upload can be reading this copy
        self._uploaded: set[int] = set()  # offsets of the runs uploaded since their last write
        self.holds_results = False  # whether a call has downloaded a result into this copy
        self.source: Medium | None = None  # the file that fills missing segments when they are read

    def page_locked(self, layout: Layout, type: TensorType) -> jax.Array | None:
        start, _, array, held = self._at(layout.offset)
        if (
            held is None
            or start != layout.offset
            or (held is not type and held.kind is not type.kind)
        ):
            return None
        is_same = layout.shape == type.raw_shape and _is_run(layout, type)
        return array if is_same else None

    def is_worth_locking(self, layout: Layout, type: TensorType) -> bool:
        """Whether `layout` can be page-locked, and is likely enough to be uploaded again.

        A result is often uploaded once and then dropped, so it is locked only at its second upload.
        """
        with self._lock:
            is_first = self.holds_results and layout.offset not in self._uploaded
            self._uploaded.add(layout.offset)
            return not is_first and self._replaced(layout, type) is not None

    def keep(self, layout: Layout, array: jax.Array, type: TensorType) -> bool:
        """Stores `layout` as the finished, page-locked `array`. Returns whether it could."""
        end = layout.offset + type.raw_layout.size
        with self._lock:
            if (found := self._replaced(layout, type)) is not None:
                self._insert(found, _Segment(layout.offset, end, array, type))
        return found is not None

    def _replaced(self, layout: Layout, type: TensorType) -> list[_Segment] | None:
        """The segments that page-locking `layout` would replace. None if it may not be locked.

        Page-locked segments are never divided, or two different tilings would undo each other.
        """
        if not (type.nbytes and _is_run(layout, type)):
            return None
        found = self._covering(layout.offset, layout.offset + type.raw_layout.size)
        touched = sum(end - start for start, end, data, _ in found if data is not None)
        is_wasteful = not limits.is_worth_dividing(touched * type.raw_dtype.itemsize, type.nbytes)
        return None if is_wasteful or any(segment.locked_as for segment in found) else found

    def view(self, layout: Layout) -> HostArray | None:
        if not layout.size:
            return None
        first, end = layout.first, layout.first + span_of(layout.axes)
        with self._lock:
            segment = self._at(first)
            if end > segment.end or (segment.data is None and end - first != layout.size):
                return None
            if segment.data is None:  # read just this run, which `keep` can then replace whole
                segment = self._fill(segment, first, end)
        return _within(layout, segment).over(self._flat(segment))

    def read(self, layout: Layout, out: HostArray) -> None:
        for segment, part, target in self._parts(layout, out):
            np.copyto(target, part.over(self._flat(segment)))

    def write(self, layout: Layout, values: HostArray) -> None:
        with self._lock:
            self._uploaded.discard(layout.offset)
            for segment, part, source in self._parts(layout, np.broadcast_to(values, layout.shape)):
                np.copyto(part.over(self._writable(segment)), source)

    def read_rows(self, layout: Layout, rows: HostArray, out: HostArray) -> None:
        if len(segments := self._segments) > 1 or segments[0].data is None:
            return super().read_rows(layout, rows, out)
        InMemory(self._flat(segments[0])).read_rows(layout, rows, out)

    def write_rows(self, layout: Layout, rows: HostArray, values: HostArray) -> None:
        with self._lock:
            if len(segments := self._segments) > 1 or segments[0].data is None:
                return super().write_rows(layout, rows, values)
            InMemory(self._writable(segments[0])).write_rows(layout, rows, values)

    def patch_rows(self, layout: Layout, rows: HostArray, values: HostArray) -> None:
        """Writes rows in place, even if page-locked, so that the next upload needs no copy."""
        with self._lock:
            self._is_idle = True
            try:
                self.write_rows(layout, rows, values)
            finally:
                self._is_idle = False

    def complete(self) -> None:
        """Fills every missing segment from `source`, which is then no longer needed."""
        for segment in self._segments:
            position = segment.start if segment.data is None else segment.end
            while position < segment.end:
                position = self._filled_at(position).end
        self.source = None

    def release(self, *, reuse: bool) -> None:
        self._tier.release(self._type.nbytes)
        self._segments = []

    def _covering(self, start: int, end: int) -> list[_Segment]:
        segments = self._segments
        first = bisect.bisect_right(segments, start, key=_start_of) - 1
        return segments[first : bisect.bisect_left(segments, end, key=_start_of)]

    def _at(self, position: int) -> _Segment:
        segments = self._segments
        return segments[bisect.bisect_right(segments, position, key=_start_of) - 1]

    def _filled_at(self, position: int) -> _Segment:
        with self._lock:
            segment = self._at(position)
            if segment.data is not None:
                return segment
            step = max(media.CHUNK // self._type.raw_dtype.itemsize, 1)
            start = position // step * step
            return self._fill(segment, max(start, segment.start), min(start + step, segment.end))

    def _fill(self, empty: _Segment, start: int, end: int) -> _Segment:
        new = _Segment(start, end, np.empty(end - start, self._type.raw_dtype))
        if self.source is not None:
            self.source.read(Layout.dense(new.data.shape, start), new.data)
            self.source.uncache(start, end - start)
        self._insert([empty], new)
        return new

    def _parts(
        self, layout: Layout, array: HostArray
    ) -> Iterator[tuple[_Segment, Layout, HostArray]]:
        """Divides a view, and an array of its shape, into parts that each lie in one segment."""
        waiting = [(layout, array)] if layout.size else []
        while waiting:
            layout, array = waiting.pop()
            segment, core = self._filled_at(layout.first), layout.core()
            room = segment.end - layout.first
            if span_of(core) <= room:
                yield segment, _within(layout, segment), array
                continue
            axis, (size, stride) = layout.order()[0], core[0]
            rows = max((room - span_of(core[1:])) // stride + 1, 1)
            cut = rows if layout.strides[axis] > 0 else size - rows
            for start, end in ((cut, size), (0, cut)):
                index = (slice(None),) * axis + (slice(start, end),)
                waiting.append((layout.narrowed(axis, start, end - start), array[index]))

    def _flat(self, segment: _Segment) -> HostArray:
        flat: HostArray = self._tier.view_of(segment.data) if segment.locked_as else segment.data
        return flat

    def _writable(self, segment: _Segment) -> HostArray:
        """A segment's data for writing. A page-locked one is copied if an upload may read it."""
        if segment.locked_as is not None:
            flat = self._flat(segment)
            if self._is_idle and (own := backend.writable_alias(segment.data, flat)) is not None:
                return own
            copy = _Segment(segment.start, segment.end, flat.copy())
            self._tier.forget_view()
            self._insert([segment], copy)
            segment = copy
        return self._flat(segment)

    def _insert(self, old: list[_Segment], new: _Segment) -> None:
        """Puts `new` in place of the elements that it covers, which lie in `old`."""
        # The remainder is split into short segments, so that locking the next tile copies little.
        first, last, step = old[0], old[-1], 4 * (new.end - new.start)
        before = first.part(first.start, new.start, step) if first.start < new.start else []
        after = last.part(new.end, last.end, step) if new.end < last.end else []
        segments = self._segments
        at = bisect.bisect_left(segments, first.start, key=_start_of)
        self._segments = [*segments[:at], *before, new, *after, *segments[at + len(old) :]]


def _is_run(layout: Layout, type: TensorType) -> bool:
    """Whether `layout`, which has the shape of `type`, is contiguous in row-major order."""
    dense = type.raw_layout.strides
    return layout.strides == dense or all(
        size == 1 or a == b for size, a, b in zip(layout.shape, layout.strides, dense, strict=True)
    )


def _within(layout: Layout, segment: _Segment) -> Layout:
    return Layout(layout.shape, layout.strides, layout.offset - segment.start)
