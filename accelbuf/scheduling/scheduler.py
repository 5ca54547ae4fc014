"""From a program and a starting residency to a schedule. It is a pure function of the two."""

import functools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from accelbuf.hardware import Hardware
from accelbuf.layout.strided import Layout
from accelbuf.memory.operations.reading import can_slice
from accelbuf.memory.transports.base import Transport
from accelbuf.planning.ir.program import Join, Program, Row
from accelbuf.scheduling import homes, keeping
from accelbuf.scheduling.cells import STAYS, Cell, Cells, Standing
from accelbuf.scheduling.commands import Command, Register, Tier
from accelbuf.scheduling.device import Device, Lookup, SliceGrowth
from accelbuf.scheduling.outbox import PIPELINE_DEPTH
from accelbuf.scheduling.stays import Reserve
from accelbuf.scheduling.stores import Stores
from accelbuf.scheduling.walk import Walk
from accelbuf.tensor_type import TensorType

_SMALL_STATE = 4  # state within 1/4 of the budget stays resident, old values beside new


class Start(NamedTuple):
    """The initial conditions of a call: all that a schedule depends on, beside its program.

    The arrays take the first registers, in order, and the views the next. A call puts each view's
    offset in its register, so that one schedule serves a view at any offset.
    """

    room: int  # device bytes: the budget, less what is pinned outside these arrays
    host_room: int
    types: tuple[TensorType, ...]  # one for each distinct array among the arguments
    standings: tuple[Standing, ...]
    arrays: tuple[int, ...]  # for each input of the program, its array's number
    layouts: tuple[Layout | None, ...]  # for each input that is a view, its raw layout from 0
    rows: frozenset[Row] = frozenset()  # layers and bands that are resident on their own
    cached_rows: frozenset[Row] = frozenset()  # layers and bands that are cached on the host
    targets: tuple[int, ...] = ()  # the positions of the outputs that are written straight to `out`


@dataclass(frozen=True, eq=False)
class Schedule:
    start: Start
    commands: Sequence[Command]
    registers: int
    outputs: tuple[Register, ...]
    rows: Mapping[Row, Register]  # layers and bands that may stay resident from call to call
    apart: Mapping[Row, TensorType]  # those `rows` that are read from disk as separate arrays
    targets: Mapping[int, Register]
    lookups: Mapping[Register, Lookup]
    peaks: Mapping[int, int]  # bytes on each device, by the position of the outermost step
    disk_growth: int
    read_room: int  # host bytes set aside for prefetching

    @functools.cached_property
    def peak(self) -> int:
        """The most bytes held on each device, whichever branches the call takes."""
        return max(self.peaks.values())


class Scheduler:
    def __init__(
        self,
        program: Program,
        state: Sequence[int],
        given: Collection[int],
        hardware: Hardware,
        transport: Transport,
        slice_growth: SliceGrowth,
        bands: Sequence[Row] = (),
    ) -> None:
        """Output `i` replaces the input at position `state[i]`, for each entry of `state`.

        `given` has the positions of all the inputs that the caller donates or updates in place.
        """
        self.program, self.state, self.given = program, state, given
        self.hardware, self.transport, self._slice_growth = hardware, transport, slice_growth
        self._priorities = keeping.priorities(program, hardware)
        types = [program.types[id.index] for id in program.inputs]
        layers = zip(program.rows, types[len(types) - len(program.rows) :], strict=True)
        self.row_types = dict(layers) | {x: types[x.input].resized(0, x.height) for x in bands}

    def schedule(self, start: Start) -> Schedule:
        first, stores = self._scheduled(start, Reserve())
        reserve = stores.stays.reserve(len(self.program.work), start.host_room, stores.far_reads)
        return self._scheduled(start, reserve)[0] if reserve else first

    def _scheduled(self, start: Start, reserve: Reserve) -> tuple[Schedule, Stores]:
        cells = Cells(start.room)
        inputs = self._inputs(cells, start)
        device = Device(cells, start.host_room, self.transport, self._slice_growth)
        device.stores.set_aside(reserve)
        rows = self._rows(device, start, inputs)
        inputs += (rows[row] for row in self.program.rows)
        self._prioritise(cells, inputs)
        self._share_host(device, start, inputs)
        device.recount()
        on_disk, program = device.stores.most_on_disk, self.program
        into = {at: cells.new(program.types[program.outputs[at].index]) for at in start.targets}
        for cell in into.values():
            cell.tier = Tier.TARGET
        pairs = zip(program.outputs, self.state, strict=False)
        walk = Walk(device, {id: inputs[at].priority for id, at in pairs})
        results = walk.run(program, inputs, {program.outputs[at]: into[at] for at in into})
        if self.transport.has_link:
            self._send_down(device, results[: len(self.state)])
        commands = device.listing.close(0)
        schedule = Schedule(
            start,
            commands,
            cells.registers,
            tuple(cell.register for cell in results),
            {row: cell.register for row, cell in rows.items() if not cell.owned},
            {row: cell.type for row, cell in rows.items() if not cell.owned and cell.base is None},
            {at: cell.register for at, cell in into.items()},
            device.lookups,
            device.listing.peaks,
            device.stores.most_on_disk - on_disk,
            reserve.ahead,
        )
        return schedule, device.stores

    @functools.cached_property
    def written_in_parts(self) -> set[int]:
        """The positions of the outputs that can be written to `out` a tile at a time."""
        program = self.program
        joined = {step.outputs[0] for step in program.work if isinstance(step, Join)}
        ids = program.direct | joined.difference(*(step.inputs for step in program.work))
        once = (at for at, id in enumerate(program.outputs) if program.outputs.count(id) == 1)
        return {at for at in once if program.outputs[at] in ids}

    def _share_host(self, device: Device, start: Start, inputs: list[Cell]) -> None:
        state = {inputs[at] for at in self.state}
        others = (cell for cell in device.cells.live if cell not in state)
        room = start.host_room - sum(cell.type.nbytes for cell in others if cell.tier is Tier.HOST)
        if any(not cell.owned for cell in state):
            # Cap the new state's share, or old and new state would take turns to fill the host.
            device.stores.room_for_new_state = room // 2
        if self.transport.keeps_files:
            room -= sum(cell.type.nbytes * (1 if cell.owned else 2) for cell in state)
            homes.assign(self.program, inputs, start.room, room)

    def _send_down(self, device: Device, state: list[Cell]) -> None:
        """Downloads new state that cannot stay resident during the last steps, on an idle link.

        Otherwise those downloads would delay all of the next call's downloads.
        """
        too_late = len(self.program.work) - (PIPELINE_DEPTH - 1)
        for cell in state:
            if not cell.priority and cell.made_at is not None and cell.made_at < too_late:
                device.stores.back_up(cell)

    def _inputs(self, cells: Cells, start: Start) -> list[Cell]:
        """Makes a cell for each input of the program: the array's own cell, or a view of it."""
        arrays = [cells.new(type) for type in start.types]
        given = {start.arrays[at] for at in self.given}
        for number, (cell, standing) in enumerate(zip(arrays, start.standings, strict=True)):
            cell.owned, cell.references, cell.untouched = standing.forfeited, 0, True
            cell.tier, cell.pinned = standing.tier, standing.pinned
            cell.read_only = standing.tier is Tier.FILE and not (
                standing.spilled or number in given
            )
            if standing.resident:
                cells.arrive(cell)
        viewed: Counter[int] = Counter()
        for number, layout in zip(start.arrays, start.layouts, strict=True):
            viewed[number] += layout.size if layout else 0
        inputs = []
        for id, number, layout in zip(self.program.inputs, start.arrays, start.layouts):  # noqa: B905
            cell, whole = arrays[number], start.types[number]
            if layout is None:
                cell.references += 1
            else:
                is_most = viewed[number] * 2 > whole.raw_layout.size
                is_wanted = is_most or start.standings[number].wanted_whole
                fits = whole.device_bytes <= start.room // 2 and not whole.is_sharded
                cell = cells.view(cell, layout, self.program.types[id.index])
                cell.moves, cell.brings_base = True, is_wanted and fits and can_slice(whole)
            inputs.append(cell)
        return inputs

    def kept_rows(
        self, arrays: Sequence[int], layouts: Sequence[Layout | None], standings: Sequence[Standing]
    ) -> list[Row]:
        """The layers and bands that may stay resident: those of whole arrays that are only read.

        Only an array that is nowhere but on disk is read by bands.
        """
        given = {arrays[at] for at in self.given}
        firsts = {number: at for at, number in reversed(list(enumerate(arrays)))}
        return [
            row
            for row in self.row_types
            if layouts[row.input] is None and arrays[row.input] not in given
            if firsts[arrays[row.input]] == row.input
            if (standing := standings[arrays[row.input]]).tier is not Tier.LENT
            if not row.height or (standing.tier is Tier.FILE and not standing.resident)
        ]

    def _rows(self, device: Device, start: Start, inputs: list[Cell]) -> dict[Row, Cell]:
        kept, cells = set(self.kept_rows(start.arrays, start.layouts, start.standings)), {}
        total = sum(type.nbytes for type in start.types)
        is_crowded = self.transport.keeps_files and 0 < start.host_room < total
        for row, type in self.row_types.items():
            stack = inputs[row.input]
            is_kept = row in kept
            is_on_disk = stack.tier is Tier.FILE and not (stack.resident or type.is_sharded)
            if is_kept and is_on_disk and (is_crowded or row.height):
                cell = cells[row] = device.cells.new(type)
                cell.tier = Tier.CACHED if row in start.cached_rows else Tier.FILE
                stack.bands += ((row.number, cell),) if row.height else ()
            elif row.height:
                continue
            else:
                part = stack.part._replace(layout=stack.part.layout.indexed(row.number), type=type)
                cell = cells[row] = device.view(stack, part)
            if is_kept:
                cell.owned, cell.untouched = False, True
            if row in start.rows:
                device.cells.arrive(cell)
        return cells

    def _prioritise(self, cells: Cells, inputs: list[Cell]) -> None:
        for id, cell in zip(self.program.inputs, inputs, strict=True):
            lasting = cell.array if cell.owned else cell
            lasting.priority = max(lasting.priority, self._priorities.get(id, 0))
        state = [inputs[at] for at in self.state]
        for cell in state:
            cell.is_state = True
        self._protect(state, cells.room)
        # A quarter of the room is left for the running steps and their transfers.
        _drop_hopeless_priorities(list(cells.live), set(state), cells.room * 3 // 4)

    def _protect(self, state: list[Cell], room: int) -> None:
        """Has steps overwrite copies of resident state, so that its old values need no download.

        Where a copy on the device costs as much as a download, that pays only for a small state.
        """
        is_small = sum(cell.type.device_bytes for cell in state) * _SMALL_STATE <= room
        for cell in state if is_small or self.transport.has_link else ():
            is_only_copy = cell.resident and cell.tier is None and not cell.owned
            cell.copied_before_write = is_only_copy and can_slice(cell.type)
            cell.priority = STAYS if is_small else cell.priority


def _drop_hopeless_priorities(arrays: list[Cell], state: set[Cell], room: int) -> None:
    """Zeroes the priority of each state array that has no room for both its old and new value."""
    for cell in sorted((cell for cell in arrays if cell.priority), key=lambda c: -c.priority):
        size = cell.type.device_bytes * (2 if cell in state and not cell.owned else 1)
        if size <= room:
            room -= size
        elif cell in state and cell.priority != STAYS:
            cell.priority = 0
