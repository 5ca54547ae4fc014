"""Decides which cells are on the device during a walk, and has a machine move them.

Steps are left running while the next is prepared, so that transfers overlap the device's work.
"""

from __future__ import annotations

import functools
from collections import Counter, deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from accelbuf.execution.flights import Flights
from accelbuf.execution.machine import STAYS, Cell, Machine
from accelbuf.layout.strided import Layout
from accelbuf.memory.books.ledger import is_reusable
from accelbuf.memory.books.policy import OVERSIZE
from accelbuf.planning.program import Compute
from accelbuf.tensor_type import TensorType

_MOST_AHEAD = 2  # steps left running; two even out layers whose parts differ in size
_TINY_SHARE = 1024  # below this share of the budget, evicting saves less than the upload costs
_SOON = 3  # steps; what is needed within them is not evicted merely to get ahead
# A piece is stored this many steps after its own, which is first held back, then runs, and then
# downloads.
_PIPELINE_DEPTH = 3


class _Piece(NamedTuple):
    """A piece of a result, not yet stored."""

    target: Cell
    layout: Layout
    cell: Cell
    step: int  # how many had been handed over when it was made


class _Request(NamedTuple):
    """For room: the bytes of uploads, and those that a step takes beside its inputs."""

    incoming: int
    growth: int
    overlaps: bool  # whether the step can wait for the running ones while its uploads go on


class Residence:
    def __init__(self, machine: Machine, room: int, arrays: Iterable[Cell]) -> None:
        """`room` is the budget, less what is pinned outside the caller's `arrays`."""
        self._machine, self._room = machine, room
        self._resident: dict[Cell, None] = {}
        self._large: dict[Cell, None] = {}  # those of them that are worth evicting
        self._used = 0
        self._flights = Flights(machine)
        self._outbox: deque[_Piece] = deque()
        self._now = self._end = self._outer_now = self._outer_end = (0, 0)
        self.peak = 0
        for cell in arrays:
            if machine.standing(cell.data).resident:
                self._arrive(cell)
        self._expect(0)

    def at(self, now: tuple[int, int], end: tuple[int, int]) -> None:
        """Gives the ranks of the step about to run, and of its program's end."""
        self._now, self._end = now, end
        if not now[0]:
            self._outer_now, self._outer_end = now, end

    def foresee(self, cell: Cell, layout: Layout | None, type: TensorType) -> None:
        """Says that a step will soon read the cell, or the part of its base in `layout`."""
        base, own = cell.place
        if cell in self._resident or base in self._resident or base.data is None:
            return
        if layout is None and cell.brings_base:
            self._machine.foresee(base.data, base.type.raw_layout, base.type)
        else:
            self._machine.foresee(base.data, layout or own, type)

    def finish(self) -> None:
        self._flights.dispatch()

    def copy(self, cell: Cell, type: TensorType) -> Any:
        """An array of its own with the cell's values, on the device if that moves nothing."""
        self._flights.dispatch()
        base, layout = cell.place
        resident = base in self._resident and self._total(type.device_bytes) <= self._room
        self._expect(type.device_bytes * resident)
        self._used += type.device_bytes * resident
        return self._machine.copy(base.data, layout, type, resident=resident)

    def dense(self, cell: Cell, type: TensorType) -> Cell:
        """The cell's values in row-major order, as a new array off the device."""
        self._flights.dispatch()
        base, layout = cell.place
        return Cell(type, self._machine.copy(base.data, layout, type, resident=False))

    def take(self, table: Cell, rows: Cell, type: TensorType) -> Cell:
        (base, layout), spare = table.place, {table, rows}
        self._load([rows] if rows.base else [], 0, spare)
        self._flights.dispatch()
        fits = type.device_bytes <= self._room // 4
        self._make_room([type] * fits, 0, spare)
        self._expect(type.device_bytes * fits)
        result = Cell(type, self._machine.take(base.data, layout, rows.data, type, resident=fits))
        if fits:
            self._arrive(result)
        return result

    def number(self, cell: Cell, guess: int) -> int:
        self._load([cell] if cell.base else [], 0, {cell})
        self._flights.dispatch()
        return self._machine.number(cell.data, guess)

    def compute(self, step: Compute, inputs: list[Cell], types: list[TensorType]) -> list[Cell]:
        machine, cost, inputs = self._machine, step.cost, list(inputs)
        copies = self._copy_what_must_survive(step, inputs)
        self._flights.wait(max(_MOST_AHEAD, self._flights.held + 1))
        self._load(inputs, cost.growth, set(inputs))
        for cell in (inputs[at] for at in cost.donated):
            if cell.base is None and (cell.references > 1 or not cell.owned):
                if self._flights.holds_back(cell):
                    self._flights.dispatch()
                machine.back_up(cell.data)
        self._make_room([], cost.growth, set(inputs))
        self._expect(cost.growth)
        before = self._used + cost.growth
        results = [Cell(type, None) for type in types]
        flight = self._flights.add(step, inputs, results)
        for cell in (inputs[at] for at in cost.donated):
            self._depart(cell)
        for cell in results:
            self._arrive(cell)
        flight.draining = max(before - self._used, 0)
        self.release(copies)
        return results

    def post(self, target: Cell, layout: Layout, piece: Cell) -> None:
        """Takes over a piece of a result, to be written into `target`."""
        self._outbox.append(_Piece(target, layout, piece, self._flights.count))
        if piece.base is None and piece in self._resident:
            self._flights.once_dispatched(piece, lambda: self._machine.send(piece.data))

    def store_finished_pieces(self) -> None:
        self._store(_PIPELINE_DEPTH if self._machine.is_pipelined else 1)

    def store_all_pieces(self) -> None:
        self._store(0)

    def release(self, cells: Iterable[Cell]) -> None:
        for cell in list(cells):
            cell.references -= 1
            if cell.references or not cell.owned:
                continue
            if cell in self._resident:
                if flight := self._flights.using(cell):
                    flight.draining += cell.type.device_bytes
                self._depart(cell)
            if cell.base is None:
                self._flights.once_dispatched(cell, functools.partial(self._free, cell))
            else:
                self.release([cell.base])

    def _free(self, cell: Cell) -> None:
        self._machine.release(cell.data)

    def _store(self, age: int) -> None:
        """Writes into place the pieces that were made at least `age` steps ago."""
        while self._outbox and self._outbox[0].step + age <= self._flights.count:
            target, layout, cell, _ = self._outbox.popleft()
            while self._flights.using(cell) or self._flights.holds_back(cell.place[0]):
                self._flights.wait_for_oldest()
            base, part = (cell, cell.type.raw_layout) if cell.data is not None else cell.place
            self._machine.paste(target.data, layout, base.data, part)
            self.release([cell])

    def _copy_what_must_survive(self, step: Compute, inputs: list[Cell]) -> list[Cell]:
        """Replaces those of the step's donated `inputs` with views, and returns the views."""
        copies, need = [], step.peak_bytes
        for at in step.cost.donated:
            cell = inputs[at]
            more = need + cell.type.device_bytes
            is_spared = cell.spared and cell in self._resident and more <= self._room
            if is_spared or inputs.count(cell) > 1 or self._is_pinned(cell):
                inputs[at], need = cell.view(cell.place[1], cell.type), more
                copies.append(inputs[at])
        return copies

    def _load(self, cells: list[Cell], growth: int, spare: set[Cell]) -> None:
        """Makes the cells resident. Their uploads go ahead of the step that is held back."""
        missing = [cell for cell in dict.fromkeys(cells) if cell not in self._resident]
        views = [cell for cell in missing if cell.base]
        bases = self._bases_to_bring(views, growth + sum(c.type.device_bytes for c in spare))
        arrays = [
            c for c in {**bases, **dict.fromkeys(missing)} if not c.base and c not in self._resident
        ]
        # These copies can wait for room until earlier steps end, so that more bases stay resident.
        late = [cell for cell in views if cell.brings_base and cell.base in bases]
        views = [cell for cell in views if cell not in late]
        late_bytes = sum(cell.type.device_bytes for cell in late)
        types = [cell.type for cell in arrays + views]
        self._make_room(types, growth + late_bytes, spare.union(bases), may_wait=bool(late))
        self._expect(sum(type.device_bytes for type in types))
        absent = [cell.place[0] for cell in missing if cell.place[0] not in self._resident]
        if any(map(self._flights.holds_back, absent)):  # that step is about to overwrite it
            self._flights.dispatch()
        if arrays:
            self._machine.upload([cell.data for cell in arrays])
        for cell in arrays:
            self._arrive(cell)
        # A copy on the device would hold up that step until its own base had arrived.
        on_device = [cell for cell in views if cell.base in self._resident]
        self._fill(cell for cell in views if cell.base not in self._resident)
        # With nothing to upload, steps stay held, so that the next upload overlaps them all.
        has_uploaded = bool(arrays) or len(on_device) < len(views)
        if has_uploaded or any(cell.place[0].data is None for cell in on_device + late):
            self._flights.dispatch()
        self._fill(on_device)
        if late:
            while self._flights and self._total(late_bytes + growth) > self._room:
                self._flights.wait_for_oldest()
            self._expect(late_bytes)
            self._fill(late)

    def _bases_to_bring(self, views: list[Cell], need: int) -> dict[Cell, None]:
        """The arrays that are uploaded whole, for their views to be taken on the device."""
        bases: dict[Cell, None] = {}
        for cell in views:
            base = cell.place[0]
            # Windows and broadcasts are far larger than what they view.
            unfolds = base.type.nbytes < min(cell.type.nbytes, self._room // 8)
            is_wanted = cell.brings_base or (base.spared and base in self._resident)
            fits = need + base.type.device_bytes <= self._room
            if base not in bases and (unfolds or (is_wanted and fits)):
                bases[base], need = None, need + base.type.device_bytes
        return bases

    def _fill(self, views: Iterable[Cell]) -> None:
        for cell in views:
            base, layout = cell.place
            cell.data = self._machine.copy(base.data, layout, cell.type, resident=True)
            self._arrive(cell)

    def _make_room(
        self, types: list[TensorType], growth: int, spare: set[Cell], *, may_wait: bool = False
    ) -> None:
        """Makes room for uploads of `types`, and for a step's `growth`. It keeps the cells `spare`.

        `growth` is needed only once the running steps have ended, if there are uploads to overlap
        them or the caller `may_wait`.
        """
        incoming = sum(type.device_bytes for type in types)
        request = _Request(incoming, growth, overlaps=bool(incoming) or may_wait)
        if self._shortage(request) <= 0:
            return
        self._wait_while_that_is_free(request)
        if self._shortage(request) <= 0:
            return
        large = (cell for cell in self._large if cell.priority != STAYS)
        candidates = self._candidates(large, spare.union(piece.cell for piece in self._outbox))
        victims = self._around_running_steps(request, candidates)
        if victims is None:
            victims = self._at_any_cost(request, candidates, spare)
        for cell in dict.fromkeys(self._donors(types, victims) + victims):
            if self._shortage(request) > 0 and cell in self._resident:  # or it was stored meanwhile
                if cell.base is None:
                    self._machine.evict(cell.data)
                self._depart(cell)

    def _shortage(self, request: _Request) -> int:
        growth, draining = request.growth, self._flights.draining
        beside = max(growth, draining) if request.overlaps else growth + draining
        return self._used + request.incoming + beside - self._room

    def _wait_while_that_is_free(self, request: _Request) -> None:
        flights = self._flights
        if self._machine.is_pipelined:
            # These uploads could not start before the dispatched steps end.
            self._store(_PIPELINE_DEPTH - 1)
            leaving = flights.held
        else:
            # One running step keeps a CPU busy, and with no upload to overlap none need run.
            self._store(1)
            leaving = int(request.overlaps)
        while len(flights) > leaving and self._shortage(request) > 0:
            flights.wait_for_oldest()

    def _around_running_steps(self, request: _Request, candidates: list[Cell]) -> list[Cell] | None:
        """Waits for steps until enough can go that they do not use and is not needed soon.

        A cell far larger than the request stays: it would cost much to bring back, for little room.
        """
        flights, soon = self._flights, (self._now[0], self._now[1] + _SOON)
        largest = OVERSIZE * (request.incoming + request.growth)
        while True:
            if not flights and self._shortage(request) > 0:
                self._store(0)
            running = flights.cells
            around = [
                cell
                for cell in candidates
                if cell.rank >= soon and cell.type.device_bytes <= largest
                if cell in self._resident and cell not in running
            ]
            if sum(cell.type.device_bytes for cell in around) >= self._shortage(request):
                return around
            if not flights:
                return None
            self._store(1)
            if flights and self._shortage(request) > 0:
                flights.wait_for_oldest()

    def _at_any_cost(
        self, request: _Request, candidates: list[Cell], spare: set[Cell]
    ) -> list[Cell]:
        """The candidates; and if they are too few, even what is tiny or was meant to stay."""
        victims = [cell for cell in candidates if cell in self._resident]
        if sum(cell.type.device_bytes for cell in victims) < self._shortage(request):
            victims += self._candidates(self._resident, spare.union(victims))
        return victims

    def _candidates(self, cells: Iterable[Cell], spare: set[Cell]) -> list[Cell]:
        """In the order in which they should leave."""
        is_pipelined = self._machine.is_pipelined
        # Their downloads have hardly begun, and waiting for one would leave the device idle.
        fresh = set(self._flights.newest_results if is_pipelined else ())
        far = (0, self._outer_now[1] + _SOON)

        def order(cell: Cell) -> tuple[Any, ...]:
            # One that is yet to be used costs one upload, like one that the next run needs.
            is_waiting = is_pipelined and cell.untouched and cell.rank >= far
            is_idle = is_waiting or cell.rank >= self._outer_end
            # Those that cannot stay go oldest first, which is the order of their downloads.
            rank = (0, 0) if is_idle and is_pipelined and not cell.priority else cell.rank
            return is_idle and cell not in fresh, is_idle, -cell.priority * is_idle, rank

        free = [cell for cell in cells if cell not in spare and not self._is_pinned(cell)]
        return sorted(free, key=order, reverse=True)

    def _donors(self, types: list[TensorType], cells: list[Cell]) -> list[Cell]:
        """Cells that this run is done with, and whose blocks the uploads can take as they are."""
        wanted, donors = Counter(type.kind for type in types if is_reusable(type)), []
        for cell in cells if wanted and not self._machine.is_pipelined else ():
            if wanted[cell.type.kind] and cell.rank >= self._end and not cell.priority:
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
        cell.spared = False  # a lower tier has it now
        if cell.base is not None:
            data, cell.data = cell.data, None
            self._flights.once_dispatched(cell, functools.partial(self._machine.release, data))

    def _is_pinned(self, cell: Cell) -> bool:
        return not cell.owned and self._machine.is_pinned(cell.data)

    def _total(self, more: int) -> int:
        return self._used + self._flights.draining + more

    def _expect(self, more: int) -> None:
        self.peak = max(self.peak, self._total(more))
        self._machine.expect(self._total(more))
