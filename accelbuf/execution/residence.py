"""Decides which cells are on the device during a walk, and has a machine move them.

Steps are left running while the next is prepared, so uploads and write-backs overlap the
device's work without any thread of ours.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from accelbuf.execution.machine import Cell, Machine
from accelbuf.layout.strided import Layout
from accelbuf.memory.books.ledger import is_reusable
from accelbuf.memory.books.policy import OVERSIZE
from accelbuf.planning.program import Compute
from accelbuf.tensor_type import TensorType

_MOST_AHEAD = 2  # steps left running; two even out layers whose parts differ in size
_TINY_SHARE = 1024  # below this share of the budget, evicting saves less than the upload costs


@dataclass(slots=True)
class _Flight:
    """A step that may still be running."""

    cells: set[Cell]  # what it reads and writes
    draining: int  # bytes that come free when it ends


class Residence:
    def __init__(self, machine: Machine, room: int, arrays: Iterable[Cell]) -> None:
        """`room` is the budget, less what is pinned outside the caller's `arrays`."""
        self._machine, self._room = machine, room
        self._resident: dict[Cell, None] = {}
        self._large: dict[Cell, None] = {}  # those of them that are worth evicting
        self._used = 0
        self._flights: deque[_Flight] = deque()
        self._outbox: list[tuple[Cell, Layout, Cell]] = []  # pieces of results, not yet stored
        self._now = self._end = (0, 0)
        self.peak = 0
        for cell in arrays:
            if machine.is_resident(cell.data):
                self._arrive(cell)
        self._expect(0)

    def at(self, now: tuple[int, int], end: tuple[int, int]) -> None:
        """Gives the ranks of the step about to run, and of its program's end."""
        self._now, self._end = now, end

    def copy(self, cell: Cell, type: TensorType) -> Any:
        """An array of its own with the cell's values, on the device if that moves nothing."""
        base, layout = cell.place
        resident = base in self._resident and self._total(type.device_bytes) <= self._room
        self._expect(type.device_bytes * resident)
        self._used += type.device_bytes * resident
        return self._machine.copy(base.data, layout, type, resident=resident)

    def dense(self, cell: Cell, type: TensorType) -> Cell:
        """The cell's values in row-major order, as a new array off the device."""
        base, layout = cell.place
        return Cell(type, self._machine.copy(base.data, layout, type, resident=False))

    def take(self, table: Cell, rows: Cell, type: TensorType) -> Cell:
        (base, layout), spare = table.place, {table, rows}
        self._load([rows] if rows.base else [], 0, spare)
        fits = type.device_bytes <= self._room // 4
        self._make_room([type] * fits, 0, spare)
        self._expect(type.device_bytes * fits)
        result = Cell(type, self._machine.take(base.data, layout, rows.data, type, resident=fits))
        if fits:
            self._arrive(result)
        return result

    def post(self, target: Cell, layout: Layout, piece: Cell) -> None:
        """Takes over a piece of a result, for `store_pieces` to write into `target`."""
        self._outbox.append((target, layout, piece))

    def number(self, cell: Cell, guess: int) -> int:
        self._load([cell] if cell.base else [], 0, {cell})
        return self._machine.number(cell.data, guess)

    def compute(self, step: Compute, inputs: list[Cell], types: list[TensorType]) -> list[Cell]:
        machine, cost, inputs, copies = self._machine, step.cost, list(inputs), []
        for at in cost.donated:
            cell = inputs[at]
            if inputs.count(cell) > 1 or (cell.base is None and machine.is_pinned(cell.data)):
                inputs[at] = cell.view(cell.place[1], cell.type)
                copies.append(inputs[at])
        self._wait(_MOST_AHEAD)
        self._load(inputs, cost.growth, set(inputs))
        for cell in (inputs[at] for at in cost.donated):
            if cell.base is None and (cell.references > 1 or not cell.owned):
                machine.back_up(cell.data)
        self._make_room([], cost.growth, set(inputs))
        self._expect(cost.growth)
        before = self._used + cost.growth
        arrays = machine.run(step, [cell.data for cell in inputs])
        for cell in (inputs[at] for at in cost.donated):
            self._depart(cell)
        results = [Cell(type, data) for type, data in zip(types, arrays, strict=True)]
        for cell in results:
            self._arrive(cell)
        self._flights.append(_Flight({*inputs, *results}, max(before - self._used, 0)))
        self.release(copies)
        return results

    def store_pieces(self, *, overlapping: bool) -> None:
        """Writes pieces of results into place: with `overlapping`, not those still being made."""
        waiting, self._outbox = self._outbox, []
        for target, layout, cell in waiting:
            if overlapping and self._flights and cell in self._flights[-1].cells:
                self._outbox.append((target, layout, cell))
                continue
            while self._flight_of(cell):
                self._wait(len(self._flights) - 1)
            base, part = (cell, cell.type.raw_layout) if cell.data is not None else cell.place
            self._machine.paste(target.data, layout, base.data, part)
            self.release([cell])

    def release(self, cells: Iterable[Cell]) -> None:
        for cell in list(cells):
            cell.references -= 1
            if cell.references or not cell.owned:
                continue
            if cell in self._resident:
                if flight := self._flight_of(cell):
                    flight.draining += cell.type.device_bytes
                self._depart(cell)
            if cell.base is None:
                self._machine.release(cell.data)
            else:
                self.release([cell.base])

    def _load(self, cells: list[Cell], growth: int, spare: set[Cell]) -> None:
        missing = [cell for cell in dict.fromkeys(cells) if cell not in self._resident]
        # Windows and broadcasts are far larger than what they view, so they unfold on the device.
        bases = {
            cell.base: None
            for cell in missing
            if cell.base and cell.base.type.nbytes < min(cell.type.nbytes, self._room // 8)
        }
        arrays = [
            c for c in {**bases, **dict.fromkeys(missing)} if not c.base and c not in self._resident
        ]
        views = [cell for cell in missing if cell.base]
        incoming = sum(cell.type.device_bytes for cell in arrays + views)
        self._make_room([cell.type for cell in arrays + views], growth, spare.union(bases))
        self._expect(incoming)
        if arrays:
            self._machine.upload([cell.data for cell in arrays])
        for cell in views:
            base, layout = cell.place
            cell.data = self._machine.copy(base.data, layout, cell.type, resident=True)
        for cell in arrays + views:
            self._arrive(cell)

    def _make_room(self, types: list[TensorType], growth: int, spare: set[Cell]) -> None:
        """Evicts what is needed furthest ahead: around the running step if that is cheap."""
        incoming = sum(type.device_bytes for type in types)

        def shortage() -> int:
            beside = max(growth, self._draining) if incoming else growth + self._draining
            return self._used + incoming + beside - self._room

        if shortage() <= 0:
            return
        self.store_pieces(overlapping=True)
        candidates = self._candidates(self._large, spare.union(cell for *_, cell in self._outbox))
        while self._flights and shortage() > 0:
            # To get one step ahead, what is not needed at once may go; to get further, only what
            # this run is done with.
            is_first = incoming and len(self._flights) == 1
            later = (self._now[0], self._now[1] + 3) if is_first else self._end
            running = set().union(*(flight.cells for flight in self._flights))
            largest = OVERSIZE * (incoming + growth)
            around = [
                cell
                for cell in candidates
                if cell.rank >= later and cell not in running and cell.type.device_bytes <= largest
            ]
            if sum(cell.type.device_bytes for cell in around) >= shortage():
                break
            self._wait(len(self._flights) - 1)
        else:
            self.store_pieces(overlapping=bool(self._flights))
            around = [cell for cell in candidates if cell in self._resident]
            if sum(cell.type.device_bytes for cell in around) < shortage():
                around += self._candidates(self._resident, spare.union(around))
        for cell in dict.fromkeys(self._donors(types, around) + around):
            if shortage() <= 0:
                break
            if cell.base is None:
                self._machine.evict(cell.data)
            self._depart(cell)

    def _candidates(self, cells: Iterable[Cell], spare: set[Cell]) -> list[Cell]:
        free = [cell for cell in cells if cell not in spare and not self._is_pinned(cell)]
        return sorted(free, key=attrgetter("rank"), reverse=True)

    def _donors(self, types: list[TensorType], cells: list[Cell]) -> list[Cell]:
        """Cells that this run is done with, and whose blocks the uploads can take as they are."""
        wanted, donors = Counter(type.kind for type in types if is_reusable(type)), []
        for cell in cells if wanted else ():
            if wanted[cell.type.kind] and cell.rank >= self._end:
                wanted[cell.type.kind] -= 1
                donors.append(cell)
        return donors

    def _arrive(self, cell: Cell) -> None:
        self._resident[cell] = None
        if cell.type.device_bytes * _TINY_SHARE > self._room:
            self._large[cell] = None
        self._used += cell.type.device_bytes

    def _depart(self, cell: Cell) -> None:
        del self._resident[cell]
        self._large.pop(cell, None)
        self._used -= cell.type.device_bytes
        if cell.base is not None:
            self._machine.release(cell.data)
            cell.data = None

    def _is_pinned(self, cell: Cell) -> bool:
        return not cell.owned and self._machine.is_pinned(cell.data)

    def _flight_of(self, cell: Cell) -> _Flight | None:
        return next((flight for flight in reversed(self._flights) if cell in flight.cells), None)

    @property
    def _draining(self) -> int:
        return sum(flight.draining for flight in self._flights)

    def _wait(self, leaving: int) -> None:
        self._machine.wait(leaving)
        while len(self._flights) > leaving:
            self._flights.popleft()

    def _total(self, more: int) -> int:
        return self._used + self._draining + more

    def _expect(self, more: int) -> None:
        self.peak = max(self.peak, self._total(more))
        self._machine.expect(self._total(more))
