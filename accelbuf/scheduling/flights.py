"""The steps that have been scheduled and may not have finished, and what is freed when they do."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from accelbuf.scheduling.cells import Cell, Cells
from accelbuf.scheduling.commands import Download, Free, Run, Slice, Wait
from accelbuf.scheduling.listing import Listing
from accelbuf.scheduling.stores import Stores

_MOST_HELD = 2


class Tile(NamedTuple):
    """A computed tile, and the view of the full result that it is to be downloaded into."""

    cell: Cell
    target: Cell
    position: int
    step: int  # `Flights.count` when the tile was produced

    def download(self) -> Download:
        target = self.target
        return Download(self.cell.register, target.part, target.register, None, self.position)


@dataclass(eq=False, slots=True)
class Flight:
    """The device's work for one step: the slices that it needs, and then the step, if any."""

    work: list[tuple[Slice | Run, int]]  # each command, and the bytes that dispatching it adds
    cells: dict[Cell, None]  # the cells that the step reads or writes
    results: list[Cell]
    temporaries: int
    sends: list[Tile] = field(default_factory=list)  # downloads to start once it is dispatched
    frees: list[Cell] = field(default_factory=list)  # cells to free once the step has finished
    drops: list[Cell] = field(default_factory=list)


class Flights:
    """Queues unfinished steps. On an accelerator, an upload waits for all steps dispatched so far.

    So the newest steps are held back until the next uploads have been issued, or until something
    needs their results. That works the same across the iterations of a loop.
    """

    def __init__(self, cells: Cells, listing: Listing, stores: Stores) -> None:
        self._cells, self._listing, self._stores = cells, listing, stores
        self._flights: deque[Flight] = deque()
        self._held: deque[Flight] = deque()  # the newest flights, not yet dispatched
        self.newest_results: list[Cell] = []  # the results of the last step dispatched
        self.count = 0  # the number of steps scheduled so far
        self.draining = 0  # device bytes that come free once every flight has finished

    def __len__(self) -> int:
        return len(self._flights)

    def __iter__(self) -> Iterator[Flight]:
        return iter(self._flights)

    @property
    def held(self) -> int:
        return len(self._held)

    def using(self, cell: Cell) -> Flight | None:
        return next((flight for flight in reversed(self._flights) if cell in flight.cells), None)

    def holds_back(self, cell: Cell) -> bool:
        return any(cell in flight.cells for flight in self._held)

    def add(self, flight: Flight) -> None:
        self._flights.append(flight)
        self._held.append(flight)
        self.count += 1
        self.draining += flight.temporaries
        self.dispatch(_MOST_HELD)

    def send(self, tile: Tile) -> None:
        """Starts a tile's download, as soon as the step that makes it is dispatched."""
        for flight in reversed(self._held):
            if tile.cell in flight.cells:
                return flight.sends.append(tile)
        self._listing.add(tile.download())

    def dispatch(self, keeping: int = 0) -> None:
        """Dispatches the steps that were held back, except the newest `keeping`."""
        listing = self._listing
        while len(self._held) > keeping:
            flight = self._held.popleft()
            for command, growth in flight.work:
                listing.add(command, growth)
            for tile in flight.sends:
                listing.add(tile.download())
            self.newest_results, flight.sends = flight.results, []

    def wait(self, leaving: int) -> None:
        """Waits until only the newest `leaving` steps may be unfinished."""
        self.dispatch(leaving)
        while len(self._flights) > leaving:
            flight = self._flights.popleft()
            self.draining -= flight.temporaries + sum(x.type.device_bytes for x in flight.frees)
            self._listing.add(
                Wait(len(flight.work), len(self._flights) == len(self._held)), -flight.temporaries
            )
            self._free(flight.frees)
            self._stores.drop(flight.drops)

    def wait_for_oldest(self) -> None:
        self.wait(len(self._flights) - 1)

    def evict(self, cell: Cell) -> None:
        """Evicts a cell that no step is using, first downloading it if it has no lower copy."""
        if cell.base is None:
            self._stores.back_up(cell)
        self._cells.depart(cell)
        self._free([cell])

    def release(self, cells: Iterable[Cell]) -> None:
        """Drops a reference to each cell. One with none left is freed once its steps finish."""
        for cell in list(cells):
            cell.references -= 1
            if cell.references or not cell.owned:
                continue
            del self._cells.live[cell]
            if cell.resident:
                self._cells.depart(cell)
                if flight := self.using(cell):
                    flight.frees.append(cell)
                    self.draining += cell.type.device_bytes
                else:
                    self._free([cell])
            if self._flights:
                self._flights[-1].drops.append(cell)
            else:
                self._stores.drop([cell])
            if cell.base is not None:
                self.release([cell.base])

    def _free(self, cells: list[Cell]) -> None:
        if cells:
            nbytes = sum(cell.type.device_bytes for cell in cells)
            self._listing.add(Free(tuple(cell.register for cell in cells)), -nbytes)
