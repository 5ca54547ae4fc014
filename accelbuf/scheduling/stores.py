"""Decides where copies off the device go: to the host while it has room, and then to disk."""

from accelbuf.scheduling.cells import Cell, Cells
from accelbuf.scheduling.commands import (
    Blank,
    Cache,
    Download,
    Drop,
    Finish,
    Load,
    Part,
    Read,
    Tier,
    Uncache,
)
from accelbuf.scheduling.listing import Listing
from accelbuf.sizes import GiB
from accelbuf.tensor_type import TensorType

_MOST_READ_AHEAD = GiB


class Stores:
    def __init__(
        self, cells: Cells, listing: Listing, host_room: int, *, keeps_files: bool
    ) -> None:
        self._cells, self._listing = cells, listing
        self._host_room, self._keeps_files = host_room, keeps_files
        self._cached: dict[Cell, None] = {}
        self.on_host = self._reading = 0

    def recount(self) -> None:
        """Takes its figures from the cells, after those have been set or restored."""
        live = self._cells.live
        self._cached = {cell: None for cell in live if cell.tier is Tier.CACHED}
        self.on_host = sum(c.type.nbytes for c in live if c.tier in (Tier.HOST, Tier.CACHED))
        self._reading = sum(cell.type.nbytes for cell in live if cell.reading)

    def blank(self, type: TensorType) -> Cell:
        cell = self._cells.new(type)
        cell.tier = self._place(type)
        self._listing.add(Blank(cell.register, type, cell.tier))
        return cell

    def back_up(self, cell: Cell) -> None:
        """Makes sure that an array, whose step has been dispatched, has a lower copy."""
        if cell.tier is not None:
            return
        cell.tier, listing = self._place(cell.type), self._listing
        position = listing.position if cell.made_at is None else cell.made_at
        listing.add(Download(cell.register, cell.whole, cell.register, cell.tier, position))
        listing.add(Finish(cell.register, not cell.owned, cell.register))

    def read_ahead(self, cell: Cell) -> None:
        """Says that the cell is soon to be uploaded from the lower copy that its array has."""
        most = min(self._cells.room // 2, _MOST_READ_AHEAD)
        if not cell.reading and self._reading + cell.type.nbytes <= most:
            cell.reading = True
            self._reading += cell.type.nbytes
            self._listing.add(Read(cell.register, self._source(cell)))

    def load(self, cell: Cell, *, is_overwritten: bool) -> Load:
        self.stop_reading(cell)
        return Load(cell.register, self._source(cell), cell.read_only and not is_overwritten)

    def drop(self, cells: list[Cell]) -> None:
        cells = [cell for cell in cells if cell.tier or cell.reading or cell.has_forked]
        for cell in cells:
            self.stop_reading(cell)
            self.on_host -= cell.type.nbytes * (cell.tier is Tier.HOST)
            cell.tier = None
        if cells:
            self._listing.add(Drop(tuple(cell.register for cell in cells)))

    def stop_reading(self, cell: Cell) -> None:
        self._reading -= cell.type.nbytes * cell.reading
        cell.reading = False

    def _source(self, cell: Cell) -> Part:
        array = cell.array
        fits = self.on_host + array.type.nbytes <= self._host_room > 0
        if array.tier is Tier.FILE and self._keeps_files and fits:
            array.tier, self._cached[array] = Tier.CACHED, None
            self.on_host += array.type.nbytes
            self._listing.add(Cache(array.register, array.type))
        return cell.part

    def _place(self, type: TensorType) -> Tier:
        """A file's copy gives way, since reading it again is cheaper than a spill to disk."""
        lacking = self.on_host + type.nbytes - self._host_room
        if not self._host_room or (
            lacking > 0 and lacking > sum(cell.type.nbytes for cell in self._cached)
        ):
            return Tier.DISK
        while self.on_host + type.nbytes > self._host_room:
            cell = max(self._cached, key=lambda cell: (not cell.reading, cell.rank))
            del self._cached[cell]
            cell.tier = Tier.FILE
            self.on_host -= cell.type.nbytes
            self._listing.add(Uncache(cell.register))
        self.on_host += type.nbytes
        return Tier.HOST
