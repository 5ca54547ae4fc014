"""How long values stay off the device, as a first schedule has shown.

If those that wait long fill the host, the brief ones go to disk, and every layer waits for that.
A second schedule then keeps room on the host for the brief ones, and for reading large values back
from disk well before they are needed.
"""

import itertools
from collections import Counter
from typing import NamedTuple

from accelbuf.scheduling.cells import Cell

_BRIEF = 16  # a stay is shorter than the program by so many times
_AHEAD = 3  # values

Key = tuple[int, int]  # the step at which a value leaves the device, and its size


class Reserve(NamedTuple):
    nbytes: int = 0
    lasting: frozenset[Key] = frozenset()  # the values that may not use it
    ahead: int = 0  # more, which only reads may use


class Stays:
    def __init__(self) -> None:
        self._began: dict[Cell, tuple[int, bool]] = {}
        self._ended: list[tuple[int, int, int, bool]] = []

    def begin(self, cell: Cell, position: int, *, is_on_disk: bool) -> None:
        self._began[cell] = position, is_on_disk

    def end(self, cell: Cell, position: int) -> None:
        if (began := self._began.pop(cell, None)) is not None:
            self._ended.append((began[0], position, cell.type.nbytes, began[1]))

    def reserve(self, steps: int, host_room: int, read_ahead: int) -> Reserve | None:
        """None if it would spare nothing. To read `read_ahead` bytes early needs no room."""
        changes, lasting, spared, large = Counter[int](), set[Key](), 0, list[int]()
        for start, end, nbytes, is_on_disk in self._ended:
            if (end - start) * _BRIEF > steps:
                lasting.add((start, nbytes))
                large += [nbytes] * (is_on_disk and nbytes > read_ahead)
            else:
                changes.update({2 * start: nbytes, 2 * end + 1: -nbytes})
                spared += nbytes * is_on_disk
        brief = max(itertools.accumulate(changes[moment] for moment in sorted(changes)), default=0)
        brief = min(brief, host_room) * (bool(lasting) and spared > 2 * brief)
        is_worth_it = len(large) > _BRIEF and 2 * brief <= host_room
        ahead = min(_AHEAD * max(large), host_room // 4) if is_worth_it else 0
        return Reserve(brief, frozenset(lasting), ahead) if brief or ahead else None
