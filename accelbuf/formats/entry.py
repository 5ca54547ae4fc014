"""`Entry`: the description of a stored tensor that every format's reader gives."""

from typing import NamedTuple

import numpy as np

from accelbuf.dtypes import HostArray, Shape
from accelbuf.errors import StorageError
from accelbuf.layout.element import Element
from accelbuf.layout.strided import Layout
from accelbuf.memory.tiers.boxed import Viewed
from accelbuf.memory.tiers.media import Sequential

MOST_AXES = 32


class Entry(NamedTuple):
    """A tensor in a file. Nothing of it has been read."""

    shape: Shape
    element: Element
    source: Sequential
    layout: Layout | None = None  # where its raw elements lie in the source, if not in order
    is_copied: bool = False  # copy into the pool now: it is in no file, or costly to reread
    parts: tuple["Entry", ...] = ()  # the entries that this one stacks, if any

    @property
    def tensors(self) -> list["Entry"]:
        """The entries that this one stacks, at any depth, or else only this one."""
        return [each for part in self.parts for each in part.tensors] or [self]

    @property
    def in_order(self) -> Sequential:
        source = self.source
        return source if self.layout is None else Viewed(source, self.layout, source.dtype)


class Unreadable(Sequential):
    """Stands for a tensor of a type that cannot be read, so that the rest of its file can be."""

    def __init__(self, reason: str) -> None:
        super().__init__(np.dtype(np.uint8))
        self.reason = reason

    def read_run(self, start: int, out: HostArray) -> None:
        raise StorageError(self.reason)


def unreadable(shape: Shape, reason: str) -> Entry:
    source = Unreadable(reason)
    return Entry(shape, Element(source.dtype), source)


def truncated(what: object, size: int, needed: int) -> StorageError:
    return StorageError(
        f"{what} is truncated: it has {size:,} bytes, and its header needs {needed:,}. "
        "Download or copy it again."
    )


class Lone(dict[str, Entry]):
    """The entries of a file that holds a single array, as `.npy` does. Its name is ""."""
