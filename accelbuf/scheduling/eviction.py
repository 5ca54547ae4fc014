"""Makes room on the device: by waiting for steps, by storing tiles, and by evicting cells."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from accelbuf.memory.allocator.ledger import is_reusable
from accelbuf.memory.allocator.policy import OVERSIZE
from accelbuf.memory.transports.base import Transport
from accelbuf.scheduling.cells import STAYS, Cell, Cells
from accelbuf.scheduling.flights import Flights
from accelbuf.scheduling.outbox import PIPELINE_DEPTH, Outbox

_SOON = 3  # a value needed within this many steps is not evicted just to overlap an upload

Rank = tuple[int, int]


class _Request(NamedTuple):
    incoming: int  # bytes to upload
    growth: int  # bytes that the step needs beyond its inputs
    overlaps: bool  # whether uploads overlap running steps, so `growth` is needed only after them


class Eviction:
    def __init__(
        self, cells: Cells, flights: Flights, outbox: Outbox, transport: Transport
    ) -> None:
        self._cells, self._flights, self._outbox = cells, flights, outbox
        self._transport = transport
        self._now = self._end = self._outer_now = self._outer_end = (0, 0)

    def at(self, now: Rank, end: Rank) -> None:
        """Records the ranks of the step about to be scheduled, and of its program's end."""
        self._now, self._end = now, end
        if not now[0]:
            self._outer_now, self._outer_end = now, end

    def make_room(
        self, incoming: Sequence[Cell], growth: int, protected: set[Cell], *, overlaps: bool = False
    ) -> None:
        """Makes room for uploads and for a step's growth, if that can be done.

        If the uploads are to overlap the running steps, `growth` is needed only once those end.
        """
        nbytes, flights = sum(cell.missing_bytes for cell in incoming), self._flights
        request = _Request(nbytes, growth, overlaps)
        if self._shortage(request) <= 0:
            return
        # The uploads cannot start before dispatched steps end, so waiting for old tiles is free.
        self._outbox.store(PIPELINE_DEPTH - 1)
        # If everything is resident, waiting for all the steps is much cheaper than evicting.
        can_drain = self._shortage(request) <= flights.draining and self._is_all_resident()
        while len(flights) > flights.held * (not can_drain) and self._shortage(request) > 0:
            flights.wait_for_oldest()
        if self._shortage(request) <= 0:
            return
        large = (cell for cell in self._cells.large if cell.priority != STAYS)
        candidates = self._candidates(large, protected.union(self._outbox.cells))
        victims = self._around_running_steps(request, candidates)
        if victims is None:
            victims = self._at_any_cost(request, candidates, protected)
        for cell in dict.fromkeys(self._donors(incoming, victims) + victims):
            if self._shortage(request) <= 0:
                break
            flights.evict(cell)

    def _is_all_resident(self) -> bool:
        return all(cell.array.resident or cell.resident for cell in self._cells.live)

    def _shortage(self, request: _Request) -> int:
        growth, draining = request.growth, self._flights.draining
        beside = max(growth, draining) if request.overlaps else growth + draining
        return self._cells.used + request.incoming + beside - self._cells.room

    def _around_running_steps(self, request: _Request, candidates: list[Cell]) -> list[Cell] | None:
        """Waits for steps until enough cells can be evicted that are neither in use nor due soon.

        A cell far larger than the request stays: it would cost much to bring back, for little room.
        """
        flights, soon = self._flights, (self._now[0], self._now[1] + _SOON)
        largest = OVERSIZE * (request.incoming + request.growth)
        while True:
            if not flights and self._shortage(request) > 0:
                self._outbox.store()
            running = {cell for flight in flights for cell in flight.cells}
            around = [
                cell
                for cell in candidates
                if cell.rank >= soon and cell.type.device_bytes <= largest
                if cell.resident and cell not in running
            ]
            if sum(cell.type.device_bytes for cell in around) >= self._shortage(request):
                return around
            if not flights:
                return None
            self._outbox.store(1)
            if flights and self._shortage(request) > 0:
                flights.wait_for_oldest()

    def _at_any_cost(
        self, request: _Request, candidates: list[Cell], protected: set[Cell]
    ) -> list[Cell]:
        """Picks victims: the resident candidates, then tiny and `STAYS` cells if need be."""
        victims = [cell for cell in candidates if cell.resident]
        if sum(cell.type.device_bytes for cell in victims) < self._shortage(request):
            victims += self._candidates(self._cells.resident, protected.union(victims))
        return victims

    def _donors(self, incoming: Sequence[Cell], victims: list[Cell]) -> list[Cell]:
        """The victims that this call no longer needs, and whose blocks an upload could reuse."""
        wanted, donors = Counter(c.type.kind for c in incoming if is_reusable(c.type)), []
        for cell in victims if wanted and self._transport.reuses_blocks else ():
            if wanted[cell.type.kind] and cell.rank >= self._end and cell.priority != STAYS:
                wanted[cell.type.kind] -= 1
                donors.append(cell)
        return donors

    def _candidates(self, cells: Iterable[Cell], protected: set[Cell]) -> list[Cell]:
        """The cells that may be evicted, the best victim first."""
        # Evicting the newest results means waiting for their downloads, with the device idle.
        fresh = set(self._flights.newest_results)
        far = (0, self._outer_now[1] + _SOON)

        def order(cell: Cell) -> tuple[Any, ...]:
            # Evicting an input needed much later costs one upload, as for one kept for next call.
            is_idle = (cell.untouched and cell.rank >= far) or cell.rank >= self._outer_end
            # Results that will not stay resident leave oldest first, as their downloads end.
            rank = (0, 0) if is_idle and not cell.priority else cell.rank
            is_kept = cell in fresh or cell in donors
            return is_idle and not is_kept, is_idle, -cell.priority * is_idle, rank

        free = [cell for cell in cells if cell not in protected and not cell.pinned]
        donors = self._future_donors(free) if self._transport.reuses_blocks else set()
        return sorted(free, key=order, reverse=True)

    def _future_donors(self, cells: list[Cell]) -> set[Cell]:
        """Picks one finished cell for each type still to be uploaded, to reuse its block."""
        coming = {cell.type for cell in self._cells.live if cell.untouched and not cell.resident}
        kinds = {type.kind for type in coming if is_reusable(type)}
        done = [cell for cell in cells if cell.rank >= self._end and cell.type.kind in kinds]
        done.sort(key=lambda cell: -cell.priority)
        return set({cell.type.kind: cell for cell in done}.values())
