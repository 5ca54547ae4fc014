"""Schedules one step at a time: brings its operands to the device, and dispatches it.

Steps are left running while the next is prepared, so that transfers overlap the device's work.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from accelbuf.memory.operations.reading import can_slice
from accelbuf.memory.transports.base import Transport
from accelbuf.planning.ir.program import Compute
from accelbuf.scheduling.cells import Cell, Cells
from accelbuf.scheduling.commands import (
    Copy,
    Fetch,
    Load,
    Part,
    Register,
    Run,
    Share,
    Shift,
    Slice,
    Tier,
    Upload,
)
from accelbuf.scheduling.eviction import Eviction
from accelbuf.scheduling.flights import Flight, Flights
from accelbuf.scheduling.listing import Listing
from accelbuf.scheduling.outbox import Outbox
from accelbuf.scheduling.stores import Stores
from accelbuf.tensor_type import TensorType

_MOST_AHEAD = 2  # steps in flight; with two, a long step also hides a short step's uploads

SliceGrowth = Callable[[TensorType, Part], int]
"""The bytes that it takes to copy a part of a resident array of that type, the copy included."""


class Lookup(NamedTuple):
    """Describes gathers from a table argument: the type of a row, and the most rows in a gather."""

    row: TensorType
    count: int  # type: ignore[assignment]


class _Cut(NamedTuple):
    """A pending on-device copy of the part `source` of `array` into `target`."""

    target: Cell
    array: Cell
    source: Part
    temporaries: int


class Device:
    def __init__(
        self, cells: Cells, host_room: int, transport: Transport, slice_growth: SliceGrowth
    ) -> None:
        """`cells` must already hold the caller's arrays, in their initial tiers."""
        self.cells, self.listing = cells, Listing(cells.room, host_room)
        self.stores = Stores(cells, self.listing, host_room)
        self.flights = Flights(cells, self.listing, self.stores)
        self.outbox = Outbox(self.listing, self.stores, self.flights)
        self.eviction = Eviction(cells, self.flights, self.outbox, transport)
        self.reads_ahead = transport.keeps_files
        self.lookups: dict[Register, Lookup] = {}
        self._slice_growth = slice_growth
        self._pinned = [cell for cell in cells.live if cell.pinned]
        self.recount()

    def recount(self) -> None:
        """Adds up the bytes in each tier again. No step may be in flight."""
        self.stores.recount()
        self.listing.restart(self.cells.used)

    def drain(self) -> None:
        self.outbox.store()
        self.flights.wait(0)

    def view(self, source: Cell, part: Part) -> Cell:
        """Makes a view of `source.array` that inherits any run-time offset of `source`."""
        cell = self.cells.view(source, part.layout, part.type)
        if cell.moves:
            self.listing.add(Shift(cell.register, source.register))
        return cell

    def foresee(self, cell: Cell, *, is_far: bool = False) -> bool:
        """Prefetches a cell that a later step needs. False if there is no room for that yet."""
        array = cell.array
        if cell.resident or array.resident or self.flights.holds_back(array):
            return True
        if is_far and array.tier not in (Tier.FILE, Tier.DISK):
            return True  # only reads from disk are slow enough to start so far ahead
        return self.stores.read_ahead(array if cell.brings_base else cell, is_far=is_far)

    def compute(self, step: Compute, inputs: list[Cell], types: list[TensorType]) -> list[Cell]:
        cells, flights, cost, inputs = self.cells, self.flights, step.cost, list(inputs)
        copies = self._copy_what_must_survive(step, inputs)
        donated = [inputs[at] for at in cost.donated]
        flights.wait(max(_MOST_AHEAD, flights.held + 1))
        cuts = self._load(inputs, cost.growth, donated)
        for cell in donated:
            if cell.base is None and (cell.references > 1 or not cell.owned):
                self._back_up(cell)
        flight = self._cutting(cuts, inputs, cost.growth)
        before = cells.used + cost.growth
        flight.results = [cells.new(type) for type in types]
        for cell in donated:
            cells.depart(cell)
        for cell in flight.results:
            cell.made_at, flight.cells[cell] = self.listing.position, None
            cells.arrive(cell)
        registers = (tuple(cell.register for cell in each) for each in (inputs, flight.results))
        run = Run(step, next(registers), next(registers), self.listing.position)
        temporaries = max(before - cells.used, 0)
        flight.work.append((run, cost.growth + max(cells.used - before, 0)))
        flight.temporaries += temporaries
        flights.add(flight)
        flights.release(copies)
        return flight.results

    def fetch(self, cell: Cell) -> Register:
        """Brings a small value to the host, into a new register."""
        if cell.base is not None and not cell.certain and cell.base.tier is None:
            self._dispatch(self._cutting(self._load([cell], 0), [cell], 0))
        self.flights.dispatch()
        source = cell.whole if cell.certain and cell.array.tier is None else cell.part
        self.listing.add(Fetch(target := self.cells.register(), source, self.listing.position))
        return target

    def take(self, table: Cell, rows: Cell, type: TensorType) -> Cell:
        part = table.part._replace(type=type, rows=self.fetch(rows))
        if type.device_bytes > self.cells.room // 4:
            return self.copy_below(table, part)
        result = self.cells.new(type)
        if not self._copy_on_device(result, table.array, part, may_evict=True):
            self.eviction.make_room([result], 0, set())
            self._back_up(table.array)
            self._upload([Load(result.register, part)], [result])
            self._note_lookup(table.array, type.kind.shaped(part.layout.shape[1:]), type)
        return result

    def _note_lookup(self, array: Cell, row: TensorType, result: TensorType) -> None:
        is_lasting = not (array.owned or array.is_state or array.tier is Tier.LENT)
        if is_lasting and result.nbytes and can_slice(result) and not result.is_sharded:
            before = self.lookups.setdefault(array.register, Lookup(row, 0))
            if before.row is row:
                self.lookups[array.register] = Lookup(
                    row, max(before.count, result.nbytes // row.nbytes)
                )

    def own(self, cell: Cell, type: TensorType, *, may_share: bool) -> Cell:
        """Consumes a reference to `cell`, and returns its values as an array with no other users.

        With `may_share`, the two cells may share one lower copy, which neither ever changes.
        """
        if cell.owned and cell.base is None and cell.references == 1:
            return cell
        array, part = (cell, cell.whole) if cell.certain else (cell.array, cell.part)
        result, part = self.cells.new(type), part._replace(type=type)
        is_small = type.device_bytes <= self.cells.room // 8 and array.tier is None
        if not self._copy_on_device(result, array, part, may_evict=is_small):
            if may_share and cell.base is None and type.kind is cell.type.kind:
                self._share(result, cell)
            else:
                del self.cells.live[result]
                result = self.copy_below(cell, cell.part._replace(type=type))
        self.flights.release([cell])
        return result

    def detach(self, view: Cell) -> None:
        """Turns a view into an independent array on the device, and releases its base."""
        base, view.brings_base = view.array, False
        self._dispatch(self._cutting(self._load([view], 0), [view], 0))
        view.base, view.layout, view.moves, view.made_at = None, None, False, self.listing.position
        self.flights.release([base])

    def below_only(self, cell: Cell) -> Cell:
        """Evicts an array that no step is using, and gives a cell that owns its lower copy."""
        if cell.resident:
            self.flights.evict(cell)
        self.stores.stop_reading(cell)
        if cell.owned:
            return cell
        self._share(result := self.cells.new(cell.type), cell)
        self.flights.release([cell])
        return result

    def _share(self, result: Cell, cell: Cell) -> None:
        self._back_up(cell)
        hands_over = cell.is_state and cell.references == 1 and not cell.pinned
        self.listing.add(Share(result.register, cell.register, hands_over))
        result.tier, cell.is_shared = Tier.LENT, True

    def copy_below(self, cell: Cell, part: Part) -> Cell:
        """Copies `part` of the cell's array into a new array on the host or the disk."""
        self._back_up(cell.array)
        result = self.stores.blank(part.type)
        self.listing.add(Copy(part, result.whole))
        return result

    def _back_up(self, cell: Cell) -> None:
        if cell.tier is None and self.flights.holds_back(cell):
            self.flights.dispatch()
        self.stores.back_up(cell)
        cell.needs_lower = True

    def _copy_what_must_survive(self, step: Compute, inputs: list[Cell]) -> list[Cell]:
        """Makes the step overwrite a copy of each donated input whose values must survive.

        Those copies are views, which replace the originals in `inputs`, and are returned.
        """
        copies, need = [], step.peak_bytes
        for at in step.cost.donated:
            cell = inputs[at]
            if cell in self.outbox.cells:
                self.outbox.store()
            more = need + cell.type.device_bytes
            # A read-only upload may lie in memory that XLA would copy rather than take as donated.
            is_kept = cell.resident and (cell.copied_before_write or cell.read_only)
            if cell.pinned or inputs.count(cell) > 1 or (is_kept and more <= self.cells.room):
                inputs[at], need = self.view(cell, cell.part), more
                copies.append(inputs[at])
            elif cell.resident and cell.read_only:
                self.flights.wait(0)
                self.flights.evict(cell)
        return copies

    def _load(self, inputs: list[Cell], growth: int, donated: Collection[Cell] = ()) -> list[_Cut]:
        """Uploads the missing inputs, and returns the views to be sliced on the device instead.

        The uploads are issued before the steps that are held back, so that the two overlap.
        """
        missing = [cell for cell in dict.fromkeys(inputs) if not cell.certain]
        if not missing:
            return []
        views = [cell for cell in missing if cell.base is not None]
        cuts, bases = self._cuts(views, inputs, growth) if views else ([], {})
        # A view of a base in `bases` is sliced just before its step, so takes no room until then.
        late = [cut for cut in cuts if cut.array in bases]
        growth += sum(cut.target.missing_bytes for cut in late)
        growth += sum(cut.temporaries for cut in cuts)
        incoming = {**bases, **dict.fromkeys(missing)}
        for cut in late:
            del incoming[cut.target]
        self.eviction.make_room(list(incoming), growth, {*inputs, *bases}, overlaps=True)
        cuts = [cut for cut in cuts if cut.array.resident or cut.array in bases]
        incoming.update((cut.array, None) for cut in cuts)
        for cut in cuts:
            incoming.pop(cut.target, None)
        # With nothing to upload, steps stay held, so that the next upload overlaps them all.
        if uploads := [cell for cell in incoming if not cell.certain]:
            if any(map(self.flights.holds_back, uploads)):  # a held step donates its device copy
                self.flights.dispatch()
            for cell in uploads:
                if cell.base is not None:
                    self._back_up(cell.base)
            self._upload(
                [self.stores.load(c, is_overwritten=c in donated) for c in uploads], uploads
            )
            self.flights.dispatch()
        return cuts

    def _cuts(
        self, views: list[Cell], inputs: list[Cell], growth: int
    ) -> tuple[list[_Cut], dict[Cell, None]]:
        """Chooses the views to slice on the device, not upload, and the bases that they need."""
        room, counted = self.cells.room, {*inputs, *self._pinned}
        need = growth + sum(cell.type.device_bytes for cell in counted)
        cuts: list[_Cut] = []
        bases: dict[Cell, None] = {}
        for view in views:
            base = view.array
            # A window or a broadcast is larger than its base, so upload the base and expand there.
            unfolds = base.type.nbytes < min(view.type.nbytes, room // 8)
            is_wanted = view.brings_base or unfolds or (base.copied_before_write and base.resident)
            if not ((is_wanted or base.resident) and can_slice(base.type)):
                continue
            cut = self._cut(view, base, view.part)
            more = cut.temporaries + base.type.device_bytes * (base not in counted)
            if need + more <= room:
                cuts.append(cut)
                need += more if is_wanted else cut.temporaries
                if is_wanted:
                    bases[base] = None
                    counted.add(base)
        return cuts, bases

    def _cut(self, target: Cell, array: Cell, part: Part) -> _Cut:
        temporaries = self._slice_growth(array.type, part) - target.type.device_bytes
        return _Cut(target, array, part, temporaries)

    def _cutting(self, cuts: list[_Cut], inputs: list[Cell], growth: int) -> Flight:
        """Makes room for `cuts` and a step's `growth`, and returns a flight with their slices."""
        used = dict.fromkeys([*inputs, *(cell for cut in cuts for cell in cut[:2])])
        nbytes = sum(cut.target.missing_bytes + cut.temporaries for cut in cuts)
        is_short = self.cells.used + self.flights.draining + growth + nbytes > self.cells.room
        if is_short and any(cut.target.brings_base for cut in cuts):
            self.flights.dispatch()  # lets earlier steps' slices be freed, to avoid evicting
        self.eviction.make_room([], growth + nbytes, set(used))
        flight = Flight([], used, [], sum(cut.temporaries for cut in cuts))
        for target, array, part, temporaries in cuts:
            most = target.type.device_bytes + temporaries
            command = Slice(target.register, part, array.type, most)
            flight.work.append((command, target.missing_bytes + temporaries))
            self.cells.arrive(target)
        return flight

    def _copy_on_device(self, result: Cell, array: Cell, part: Part, *, may_evict: bool) -> bool:
        """Slices `part` into `result` on the device. False if not resident or there is no room."""
        cells = self.cells
        if not (array.resident and result.type.size and can_slice(array.type)):
            return False
        cut = self._cut(result, array, part)
        kept = sum(cell.type.device_bytes for cell in {array, *self._pinned})
        if (
            kept if may_evict else cells.used
        ) + cut.temporaries + result.missing_bytes > cells.room:
            return False
        self._load([array], 0)
        self._dispatch(self._cutting([cut], [], 0))
        return True

    def _dispatch(self, flight: Flight) -> None:
        if flight.work:
            self.flights.add(flight)
        self.flights.dispatch()

    def _upload(self, loads: list[Load], cells: list[Cell]) -> None:
        nbytes = sum(cell.missing_bytes for cell in cells)
        self.listing.add(Upload(tuple(loads), self.listing.position), nbytes)
        for cell in cells:
            self.cells.arrive(cell)
