"""Decides where copies off the device go: to the host while it has room, and then to disk."""

import contextlib
from collections.abc import Iterator

from accelbuf.memory.limits import ENDLESS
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
    Recycle,
    Tier,
    Uncache,
)
from accelbuf.scheduling.listing import Listing
from accelbuf.scheduling.stays import Reserve, Stays
from accelbuf.sizes import MiB
from accelbuf.tensor_type import TensorType

_MOST_READ_AHEAD = 512 * MiB  # the most host memory for prefetches, which neither budget counts


class Stores:
    def __init__(self, cells: Cells, listing: Listing, host_room: int) -> None:
        self._cells, self._listing, self._host_room = cells, listing, host_room
        self._cached: dict[Cell, None] = {}
        self._on_disk = self._reading = self._forks = 0
        self.most_on_disk = 0
        self.room_for_new_state = ENDLESS  # host bytes that new state may still take
        self.stays, self._reserve = Stays(), Reserve()
        self.far_reads = min(cells.room // 16, _MOST_READ_AHEAD // 2)  # bytes prefetched far ahead

    @property
    def has_read_room(self) -> bool:
        return self._reserve.ahead > 0

    def set_aside(self, reserve: Reserve) -> None:
        self._reserve = reserve
        self._host_room -= reserve.ahead

    def recount(self) -> None:
        """Adds up the bytes on the host and on disk again, after cells were set or restored."""
        live = self._cells.live
        self._cached = {cell: None for cell in live if cell.tier is Tier.CACHED}
        on_host = (cell for cell in live if cell.tier in (Tier.HOST, Tier.CACHED))
        self._listing.on_host = sum(cell.type.nbytes for cell in on_host)
        self._on_disk = sum(cell.type.nbytes for cell in live if cell.tier is Tier.DISK)
        self.most_on_disk = max(self.most_on_disk, self._on_disk)
        self._reading = sum(cell.type.nbytes for cell in live if cell.reading)

    @contextlib.contextmanager
    def forked(self) -> Iterator[None]:
        """Marks a `cond` or `while_loop`, in which resident values keep their host copies."""
        self._forks += 1
        yield
        self._forks -= 1

    def blank(self, type: TensorType, *, is_new_state: bool = False) -> Cell:
        cell = self._cells.new(type)
        cell.is_new_state = is_new_state
        cell.tier = self._place(cell)
        self._listing.add(Blank(cell.register, type, cell.tier))
        return cell

    def recycled(self, old: Cell, type: TensorType) -> Cell:
        """Makes a new array that reuses the lower copy of `old`, which dies as it is written."""
        cell = self._cells.new(type)
        cell.tier, old.tier = old.tier, Tier.LENT
        self._listing.add(Recycle(cell.register, old.register))
        return cell

    def back_up(self, cell: Cell) -> None:
        """Makes sure that an array, whose step has been dispatched, has a lower copy."""
        if cell.tier is not None:
            return
        cell.tier, listing = self._place(cell), self._listing
        position = listing.position if cell.made_at is None else cell.made_at
        listing.add(Download(cell.register, cell.whole, cell.register, cell.tier, position))
        listing.add(Finish(cell.register, cell.is_state or not cell.owned, cell.register))

    def read_ahead(self, cell: Cell, *, is_far: bool = False) -> bool:
        """Starts to prefetch a cell for a coming upload. False if too much is prefetched already.

        A read that `is_far` from its use gets a smaller share, so that it never blocks a near one.
        """
        most = self.far_reads if is_far else min(self._cells.room // 2, _MOST_READ_AHEAD)
        most += self._reserve.ahead * (self._listing.on_host <= self._host_room)
        fits = self._reading + cell.type.nbytes <= most or not (self._reading or is_far)
        if fits and not cell.reading:
            cell.reading = True
            self._reading += cell.type.nbytes
            self._listing.add(Read(cell.register, self._source(cell)))
        return cell.reading

    def load(self, cell: Cell, *, is_overwritten: bool) -> Load:
        self.stop_reading(cell)
        return Load(cell.register, self._source(cell), cell.read_only and not is_overwritten)

    def drop(self, cells: list[Cell]) -> None:
        cells = [cell for cell in cells if cell.tier or cell.reading or cell.has_forked]
        for cell in cells:
            self.stop_reading(cell)
            self.stays.end(cell, self._listing.position)
            self._listing.on_host -= cell.type.nbytes * (cell.tier is Tier.HOST)
            self._on_disk -= cell.type.nbytes * (cell.tier is Tier.DISK)
            cell.tier = None
        if cells:
            self._listing.add(Drop(tuple(cell.register for cell in cells)))

    def stop_reading(self, cell: Cell) -> None:
        self._reading -= cell.type.nbytes * cell.reading
        cell.reading = False

    def _source(self, cell: Cell) -> Part:
        array = cell.array
        is_wanted = array.tier is Tier.FILE and array.may_cache
        if is_wanted and self._take_room(array.type.nbytes, is_for_file=True):
            array.tier, self._cached[array] = Tier.CACHED, None
            self._listing.add(Cache(array.register, array.type))
        return cell.part

    def _place(self, cell: Cell) -> Tier:
        nbytes, is_allowed = cell.type.nbytes, not cell.is_new_state or self.room_for_new_state > 0
        listing = self._listing
        if (listing.position, nbytes) in self._reserve.lasting:
            is_allowed &= listing.on_host + nbytes <= self._host_room - self._reserve.nbytes
        is_on_host = is_allowed and self._take_room(nbytes, is_for_file=False)
        self.stays.begin(cell, listing.position, is_on_disk=not is_on_host)
        if is_on_host:
            self.room_for_new_state -= nbytes * cell.is_new_state
            return Tier.HOST
        self._on_disk += nbytes
        self.most_on_disk = max(self.most_on_disk, self._on_disk)
        return Tier.DISK

    def _take_room(self, nbytes: int, *, is_for_file: bool) -> bool:
        """Reserves host memory, first dropping copies that also exist elsewhere if need be."""
        listing = self._listing
        lacking = listing.on_host + nbytes - self._host_room
        spare = self._second_copies(is_for_file=is_for_file) if lacking > 0 else []
        if not self._host_room or lacking > sum(cell.type.nbytes for cell in spare):
            return False
        for cell in spare:
            if listing.on_host + nbytes <= self._host_room:
                break
            if cell.tier is Tier.HOST:
                self.drop([cell])
            else:
                del self._cached[cell]
                cell.tier = Tier.FILE
                listing.on_host -= cell.type.nbytes
                listing.add(Uncache(cell.register))
        listing.on_host += nbytes
        return True

    def _second_copies(self, *, is_for_file: bool) -> list[Cell]:
        """Host copies that are also in a file or on the device, the cheapest to lose first."""
        unwanted = [cell for cell in self._cached if not cell.may_cache]
        if is_for_file:
            return unwanted
        viewed = {cell.base for cell in self._cells.live}
        resident = [
            cell
            for cell in ([] if self._forks else self._cells.resident)
            if cell.owned and cell.certain and cell.tier is Tier.HOST
            if not (cell.needs_lower or cell.has_forked or cell in viewed)
        ]
        wanted = [cell for cell in self._cached if cell.may_cache]
        wanted.sort(key=lambda cell: (not cell.reading, cell.rank), reverse=True)
        return unwanted + sorted(resident, key=lambda cell: cell.rank) + wanted
