"""What every format's reader gives."""

from typing import NamedTuple

from accelbuf.dtypes import Shape
from accelbuf.layout.element import Element
from accelbuf.memory.tiers.media import Sequential


class Entry(NamedTuple):
    """A tensor in a file. Nothing of it has been read."""

    shape: Shape
    element: Element
    source: Sequential
