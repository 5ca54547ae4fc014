"""The tiles of results that are on their way off the device, oldest first."""

from collections import deque

from accelbuf.scheduling.cells import Cell
from accelbuf.scheduling.commands import Copy, Finish
from accelbuf.scheduling.flights import Flights, Tile
from accelbuf.scheduling.listing import Listing
from accelbuf.scheduling.stores import Stores

PIPELINE_DEPTH = 3
"""Steps from scheduling a tile to storing it: its step is held back, runs, then downloads."""


class Outbox:
    def __init__(self, listing: Listing, stores: Stores, flights: Flights) -> None:
        self._listing, self._stores, self._flights = listing, stores, flights
        self.posted: deque[Tile] = deque()

    @property
    def cells(self) -> list[Cell]:
        return [tile.cell for tile in self.posted]

    def post(self, cell: Cell, target: Cell) -> None:
        """Starts to write `cell` into the view `target`, and consumes a reference to each."""
        flights = self._flights
        if cell.certain:
            tile = Tile(cell, target, self._listing.position, flights.count)
            flights.send(tile)
            self.posted.append(tile)
            return
        if cell.array.tier is None and flights.holds_back(cell.array):
            flights.dispatch()
        self._stores.back_up(cell.array)
        self._listing.add(Copy(cell.part, target.part))
        flights.release([cell, target])

    def store(self, age: int = 0) -> None:
        """Waits for the downloads of tiles produced at least `age` steps ago, and frees them."""
        flights = self._flights
        while self.posted and self.posted[0].step + age <= flights.count:
            cell, target, *_ = self.posted.popleft()
            while flights.using(cell):
                flights.wait_for_oldest()
            self._listing.add(Finish(target.register, False, cell.register))
            flights.release([cell, target])
