"""A part of a medium, seen as an array of its own."""

from typing import NamedTuple

import numpy as np

from accelbuf.dtypes import HostArray
from accelbuf.layout.strided import Layout
from accelbuf.memory.tiers.media import Medium, chunks, inside
from accelbuf.tensor_type import Box, TensorType


class Region(NamedTuple):
    """The raw `layout` of `medium`, or those `rows` of it, as a dense array of `type`.

    If the shapes differ, the elements go in row-major order, and `type` must be replicated.
    """

    medium: Medium
    layout: Layout
    type: TensorType
    rows: HostArray | None = None

    @property
    def is_plain(self) -> bool:
        """Whether the region is `layout` itself, with no gather of rows and no reshape."""
        return self.rows is None and self.layout.shape == self.type.raw_shape

    def fill(self, box: Box, out: HostArray) -> None:
        medium, layout, type, rows = self
        if rows is not None:
            chosen = inside(rows, box[: rows.ndim]).reshape(-1)
            columns = layout.indexed((slice(None), *box[rows.ndim :]))
            medium.read_rows(columns, chosen, out.reshape(chosen.size, *columns.shape[1:]))
        elif self.is_plain:
            medium.read_box(layout, box, out)
        else:
            start, flat = type.raw_layout.indexed(box).offset, out.reshape(-1)
            for run in layout.runs(start, start + flat.size):
                medium.read(run, flat[: run.size].reshape(run.shape))
                flat = flat[run.size :]

    def boxes(self) -> list[Box]:
        """Boxes of a few megabytes that cover this process's shards of the region."""
        type = self.type
        held = [()] if type.is_complete else list(type.boxes.values())
        return [
            box for part in held for box in chunks(type.raw_shape, type.raw_dtype.itemsize, part)
        ]

    def copy_into(self, medium: Medium, layout: Layout, box: Box) -> None:
        """Copies `box` to that box of `layout` in `medium`, directly if either is in memory."""
        place = layout.indexed(box)
        values = self.medium.view(self.layout.indexed(box)) if self.is_plain else None
        if values is None:
            out = medium.writable_view(place)
            if out is not None and out.flags.c_contiguous:
                return self.fill(box, out)
            self.fill(box, values := np.empty(place.shape, self.type.raw_dtype))
        medium.write(place, values)
