"""Values as the scheduler sees them, and the record of which are on the device."""

from __future__ import annotations

import copy
from dataclasses import dataclass, fields
from typing import NamedTuple

from accelbuf.layout.strided import Layout
from accelbuf.scheduling.commands import NOTHING, Part, Register, Tier
from accelbuf.tensor_type import TensorType

STAYS = 2**60
"""The priority of a cell that is evicted only as a last resort."""

_TINY_SHARE = 1024  # below this share of the room, evicting saves less than the upload costs


class Standing(NamedTuple):
    """Where one of the caller's arrays is when a call begins."""

    resident: bool = False
    tier: Tier | None = Tier.HOST  # None if the device has the only copy
    pinned: bool = False
    wanted_whole: bool = False  # see `Storage.has_earned_upload`
    spilled: bool = False  # its `FILE` is a part of the pool's own
    forfeited: bool = False  # it is state that the call may give up as it goes
    file_ratio: float = 1.0  # see `Medium.file_ratio`


@dataclass(eq=False, slots=True)
class Cell:
    """An array, or a view of one. A view is resident as a dense copy, and has no lower copy."""

    register: Register
    type: TensorType
    base: Cell | None = None
    layout: Layout | None = None
    moves: bool = False  # a view whose offset is in its register, and not only in its layout
    owned: bool = True  # False for the caller's arrays, whose values must survive
    is_state: bool = False  # it is an argument whose values the call replaces
    pinned: bool = False
    read_only: bool = False  # it is an argument from a file, which no step will overwrite
    may_cache: bool = False  # the host is to keep what is read of its file
    is_new_state: bool = False
    references: int = 1

    resident: bool = False  # whether room on the device is reserved for it
    certain: bool = False  # whether it is on the device on every path through earlier branches
    tier: Tier | None = None  # where it is certain to have a lower copy
    reading: bool = False  # whether it has been read ahead, and not yet uploaded
    has_forked: bool = False  # it came through a branch or a loop, so may have unknown copies
    needs_lower: bool = False  # something relies on its lower copy, even while it is resident
    is_shared: bool = False  # another cell has been given its lower copy, so that must not change

    rank: tuple[int, int] = (0, 0)  # when it is next needed; the highest is evicted first
    priority: int = 0  # when the call is done with it, the highest stay resident for the next
    untouched: bool = False  # it is an argument that no step has used yet
    copied_before_write: bool = False  # a step overwrites a copy of it, so it needs no download
    brings_base: bool = False  # a view for which the whole base is uploaded, and may then stay
    bands: tuple[tuple[int, Cell], ...] = ()  # with their first rows; loops read these instead
    made_at: int | None = None  # the position of the outermost step that made it

    @property
    def array(self) -> Cell:
        """The cell that has its lower copy."""
        return self.base or self

    @property
    def part(self) -> Part:
        """Where its values lie in `array`."""
        if self.base is None or self.layout is None:
            return self.whole
        shift = self.register if self.moves else NOTHING
        return Part(self.base.register, self.layout, self.type, shift)

    @property
    def whole(self) -> Part:
        """All that its own register holds."""
        return Part(self.register, self.type.raw_layout, self.type)

    @property
    def missing_bytes(self) -> int:
        """What making it resident would add."""
        return 0 if self.resident else self.type.device_bytes

    def next_needed(self, rank: tuple[int, int]) -> None:
        self.rank = rank
        if self.brings_base and self.base is not None:
            self.base.rank = rank


Snapshot = dict[Cell, Cell]
"""Each live cell, and a copy of it as it was."""

_FIELDS = [field.name for field in fields(Cell)]


class Cells:
    """The cells that are alive, and the bytes of each device's `room` that they use."""

    def __init__(self, room: int) -> None:
        self.room = room
        self.registers = NOTHING + 1
        self.live: dict[Cell, None] = {}
        self.resident: dict[Cell, None] = {}
        self.large: dict[Cell, None] = {}  # the resident ones that are worth evicting
        self.used = 0

    def register(self) -> Register:
        self.registers += 1
        return self.registers - 1

    def new(self, type: TensorType) -> Cell:
        cell = Cell(self.register(), type)
        self.live[cell] = None
        return cell

    def view(self, source: Cell, layout: Layout, type: TensorType) -> Cell:
        """`layout` is over `source.array`. If `source` moves, the caller sets the view's offset."""
        cell = self.new(type)
        cell.base, cell.layout, cell.moves = source.array, layout, source.moves
        cell.base.references += 1
        return cell

    def arrive(self, cell: Cell) -> None:
        if not cell.resident:
            self._enter(cell)
        cell.resident = cell.certain = True

    def depart(self, cell: Cell) -> None:
        del self.resident[cell]
        self.large.pop(cell, None)
        self.used -= cell.type.device_bytes
        cell.resident = cell.certain = cell.copied_before_write = False

    def snapshot(self) -> Snapshot:
        return {cell: copy.copy(cell) for cell in self.live}

    def restore(self, snapshot: Snapshot) -> None:
        self.live, self.resident, self.large, self.used = dict.fromkeys(snapshot), {}, {}, 0
        for cell, then in snapshot.items():
            for name in _FIELDS:
                setattr(cell, name, getattr(then, name))
            if cell.resident:
                self._enter(cell)

    def _enter(self, cell: Cell) -> None:
        self.resident[cell] = None
        if cell.type.device_bytes * _TINY_SHARE > self.room:
            self.large[cell] = None
        self.used += cell.type.device_bytes


def share(cells: list[Cell]) -> list[Cell]:
    for cell in cells:
        cell.references += 1
    return cells
