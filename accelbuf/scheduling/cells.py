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

_TINY_SHARE = 1024  # a cell under 1/1024 of the budget costs more to upload than evicting it saves


class Standing(NamedTuple):
    """Where one of the caller's arrays is when a call begins."""

    resident: bool = False
    tier: Tier | None = Tier.HOST  # None if the device has the only copy
    pinned: bool = False
    wanted_whole: bool = False  # see `Storage.has_earned_upload`
    spilled: bool = False  # its `Tier.FILE` copy is in the pool's spill file, not a user's
    forfeited: bool = False  # state under `atomic=False`, which the call may overwrite
    file_ratio: float = 1.0  # see `Medium.file_ratio`


@dataclass(eq=False, slots=True)
class Cell:
    """An array, or a view of one. A view is resident as a dense copy, and has no lower copy."""

    register: Register
    type: TensorType
    base: Cell | None = None
    layout: Layout | None = None
    moves: bool = False  # whether this view's offset is set at run time, in its register
    owned: bool = True  # False for the caller's arrays, whose values must survive
    is_state: bool = False  # whether this is an argument that the call updates in place
    pinned: bool = False
    read_only: bool = False  # whether this is an argument from a file that no step overwrites
    may_cache: bool = False  # whether data read from its file should stay cached on the host
    is_new_state: bool = False
    references: int = 1

    resident: bool = False  # whether device memory is reserved for the value
    certain: bool = False  # whether the value is on the device whichever branches were taken
    tier: Tier | None = None  # the tier in which a lower copy is certain to exist
    reading: bool = False  # whether the value has been prefetched, but not yet uploaded
    has_forked: bool = False  # after a `cond` or `while_loop`, it may have untracked copies
    needs_lower: bool = False  # whether the lower copy must be kept even while it is resident
    is_shared: bool = False  # whether another cell shares the lower copy, which must not change

    rank: tuple[int, int] = (0, 0)  # (-depth, step) of the next use; the highest is evicted first
    priority: int = 0  # cells with the highest priority stay resident for the next call
    untouched: bool = False  # whether this is an argument that no step has used yet
    copied_before_write: bool = False  # steps overwrite a device copy, to spare a download
    brings_base: bool = False  # whether to upload this view's whole base, which may then stay
    bands: tuple[tuple[int, Cell], ...] = ()  # (first row, band); loops read bands, not the array
    made_at: int | None = None  # the position of the outermost step that produced the value

    @property
    def array(self) -> Cell:
        """The cell that holds the data: a view's base, or else this cell."""
        return self.base or self

    @property
    def part(self) -> Part:
        """The region of `array` that holds this cell's values."""
        if self.base is None or self.layout is None:
            return self.whole
        shift = self.register if self.moves else NOTHING
        return Part(self.base.register, self.layout, self.type, shift)

    @property
    def whole(self) -> Part:
        """A `Part` that covers the whole value in this cell's own register."""
        return Part(self.register, self.type.raw_layout, self.type)

    @property
    def missing_bytes(self) -> int:
        """The device bytes that making this cell resident would add."""
        return 0 if self.resident else self.type.device_bytes

    def next_needed(self, rank: tuple[int, int]) -> None:
        self.rank = rank
        if self.brings_base and self.base is not None:
            self.base.rank = rank


Snapshot = dict[Cell, Cell]
"""Each live cell, and a copy of it as it was."""

_FIELDS = [field.name for field in fields(Cell)]


class Cells:
    """The live cells, and how many of each device's `room` bytes the resident ones use."""

    def __init__(self, room: int) -> None:
        self.room = room
        self.registers = NOTHING + 1
        self.live: dict[Cell, None] = {}
        self.resident: dict[Cell, None] = {}
        self.large: dict[Cell, None] = {}  # resident cells large enough to be worth evicting
        self.used = 0

    def register(self) -> Register:
        self.registers += 1
        return self.registers - 1

    def new(self, type: TensorType) -> Cell:
        cell = Cell(self.register(), type)
        self.live[cell] = None
        return cell

    def view(self, source: Cell, layout: Layout, type: TensorType) -> Cell:
        """Makes a view of `source.array`. If `source.moves`, the caller must set its offset."""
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
