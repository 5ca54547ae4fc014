"""Records how long values stay off the device in a first schedule, to improve a second one.

If long-lived values fill the host, short-lived ones spill to disk, and every layer waits for that.
The second schedule then reserves host memory for the short-lived values, and for reading large
values back from disk well before they are needed.
"""

import itertools
from collections import Counter
from typing import NamedTuple

from accelbuf.scheduling.cells import Cell

_BRIEF = 16  # a stay off the device is brief if it lasts at most 1/16 of the program's steps
_FEW = 16  # up to this many large spilled values are not worth a prefetch reserve
_AHEAD = 3  # how many of the largest spilled values the prefetch reserve has room for

Key = tuple[int, int]  # the step at which a value leaves the device, and its size


class Reserve(NamedTuple):
    nbytes: int = 0
    lasting: frozenset[Key] = frozenset()  # long-lived values, which may not use the reserve
    ahead: int = 0  # further host bytes, set aside for prefetching from disk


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
        """The host memory to set aside, if any helps. Reads up to `read_ahead` bytes need none."""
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
        is_worth_it = len(large) > _FEW and 2 * brief <= host_room
        ahead = min(_AHEAD * max(large), host_room // 4) if is_worth_it else 0
        return Reserve(brief, frozenset(lasting), ahead) if brief or ahead else None
