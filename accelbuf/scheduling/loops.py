"""Schedules a loop over tiles: unrolls it until its state recurs, then emits one `Repeat`."""

import itertools
import math
from collections import deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from accelbuf.planning.ir.program import Compute, Loop, Program, TensorId, Tiles
from accelbuf.scheduling.cells import STAYS, Cell, share
from accelbuf.scheduling.commands import NOTHING, Locate, Register, Rename, Repeat, Run, Shift
from accelbuf.scheduling.device import Device
from accelbuf.scheduling.outbox import PIPELINE_DEPTH
from accelbuf.tensor_type import TensorType

LOOKAHEAD = 2
"""How many steps or tiles ahead to prefetch, so that disk reads overlap compute."""


class Frame(Protocol):
    def __call__(
        self, program: Program, inputs: Sequence[Cell], into: Mapping[TensorId, Cell] = ...
    ) -> list[Cell]:
        """Schedules a program. Consumes a reference to each input, and returns one per output.

        An output that is in both `program.direct` and `into` is written straight into that cell.
        """


class _Visit(NamedTuple):
    """Records when a scheduler state was seen: the iteration, listing position and registers."""

    iteration: int
    mark: int
    registers: tuple[Register, ...]


class Iterations:
    """Schedules one loop. Tile offsets are in registers, so equal states give equal commands."""

    def __init__(
        self,
        device: Device,
        frame: Frame,
        step: Loop,
        inputs: list[Cell],
        targets: list[Cell],
        *,
        is_nested: bool,
    ) -> None:
        """`is_nested` means that this loop only writes parts of an outer loop's results."""
        self._device, self._frame, self._step = device, frame, step
        self._carries, self._others = inputs[: step.carried], inputs[step.carried :]
        self._targets, self._is_nested = targets, is_nested
        self._order = range(step.tiles)[:: -1 if step.reverse else 1]
        self._counter = device.cells.register()  # higher registers belong to the iterations
        self._coming: deque[list[Cell]] = deque()  # the operands of the next iterations

    def run(self) -> list[Cell]:
        device, step, order = self._device, self._step, self._order
        device.listing.add(Shift(self._counter, NOTHING, order.start))
        # Only iterations before `regular` can repeat: later ones look ahead to the short last tile.
        regular = (step.tiles if step.reverse else step.count) - LOOKAHEAD
        period, iteration = _period(step), 0
        if any(cell.bands and tiles for cell, tiles in zip(self._others, step.reads, strict=True)):
            period = step.tiles  # iterations read different bands, so none can be repeated
        seen: dict[Hashable, _Visit] = {}
        while iteration < step.tiles:
            if 0 < iteration <= regular - period and not iteration % period:
                state, registers = self._state()
                visit = _Visit(iteration, device.listing.mark(), registers)
                iteration = self._fold(seen.setdefault(state, visit), visit, regular)
            self._iteration(iteration)
            iteration += 1
        if not self._is_nested:  # a nested loop's last downloads overlap the next outer iteration
            device.outbox.store()
        device.flights.release(self._others)
        return self._carries + self._targets

    def _fold(self, then: _Visit, now: _Visit, regular: int) -> int:
        """Emits a `Repeat` of the iterations between two equal states. Returns the next one."""
        length, listing = now.iteration - then.iteration, self._device.listing
        if not length or (times := (regular - then.iteration) // length) < 2:
            return now.iteration
        listing.add(Repeat(listing.close(then.mark), times, Rename(now.registers, then.registers)))
        return then.iteration + times * length

    def _iteration(self, iteration: int) -> None:
        device, step, coming = self._device, self._step, self._coming
        for ahead in range(len(coming), min(LOOKAHEAD + 1, step.tiles - iteration)):
            coming.append(self._operands(iteration, ahead))
        for at, operands in zip(self._order[iteration:], coming, strict=False):
            body = _body(step, at)
            whole = {id for s in body.work if isinstance(s, Compute) for id in s.inputs}
            for id, tiles, cell in zip(
                body.inputs[step.carried :], step.reads, operands, strict=True
            ):
                if tiles is not None and id in whole:
                    device.foresee(cell)
        body = _body(step, self._order[iteration])
        written = list(zip(body.outputs[step.carried :], self._targets, step.writes, strict=True))
        into = {
            id: self._tile(target, tiles, 0, body.types[id.index])
            for id, target, tiles in written
            if id in body.direct
        }
        results = self._frame(body, self._carries + coming.popleft(), into)
        self._carries = results[: step.carried]
        device.outbox.store(PIPELINE_DEPTH)
        for (id, target, tiles), cell in zip(written, results[step.carried :], strict=True):
            if id in into:
                device.flights.release([cell])
            else:
                device.outbox.post(cell, self._tile(target, tiles, 0, cell.type))
        device.listing.add(Shift(self._counter, self._counter, self._order.step))

    def _operands(self, iteration: int, ahead: int) -> list[Cell]:
        step, at = self._step, self._order[iteration + ahead]
        body, before, operands = _body(step, at), at - self._order.step, []
        is_alike = bool(self._coming) and max(at, before) < step.count
        for position, (cell, tiles) in enumerate(zip(self._others, step.reads, strict=True)):
            if tiles is None:
                operands += share([cell])
            elif is_alike and tiles.starts[before] == tiles.starts[at]:
                operands += share([self._coming[-1][position]])
            else:
                type = body.types[body.inputs[step.carried + position].index]
                operands.append(
                    self._in_band(cell, tiles, at, type) or self._tile(cell, tiles, ahead, type)
                )
        return operands

    def _in_band(self, cell: Cell, tiles: Tiles, at: int, type: TensorType) -> Cell | None:
        for first, band in cell.bands if tiles.axis == 0 else ():
            if 0 <= (start := tiles.starts[at] - first) <= band.type.shape[0] - type.shape[0]:
                layout = band.type.raw_layout.narrowed(0, start, type.shape[0])
                tile = self._device.cells.view(band, layout, type)
                tile.brings_base = band.priority == STAYS
                return tile
        return None

    def _tile(self, cell: Cell, tiles: Tiles, ahead: int, type: TensorType) -> Cell:
        _, whole, _, shift, _ = cell.part
        layout = whole.narrowed(tiles.axis, 0, type.shape[tiles.axis])
        tile = self._device.cells.view(cell, layout, type)
        tile.moves, stride = True, whole.strides[tiles.axis]
        where = self._counter, ahead * self._order.step, tiles.starts, stride
        self._device.listing.add(Locate(tile.register, shift, *where))
        return tile

    def _state(self) -> tuple[Hashable, tuple[Register, ...]]:
        """A key for the scheduler's state, up to register renaming, and the loop's own registers.

        Cells that the loop does not use are left out: they can only be evicted, as the totals show.
        """
        device, flights = self._device, self._device.flights
        numbers: dict[Register, int] = {}
        described: dict[Cell, Hashable] = {}

        def number(register: Register) -> int:
            is_own = register > self._counter
            return -1 - numbers.setdefault(register, len(numbers)) if is_own else register

        def name(cell: Cell) -> int:
            if cell not in described:
                base = cell.base and name(cell.base)
                where = cell.resident, cell.certain, cell.tier, cell.reading, cell.has_forked
                described[cell] = (
                    number(cell.register),
                    cell.type,
                    base,
                    cell.layout,
                    cell.moves,
                    where,
                    cell.references,
                )
            return number(cell.register)

        def names(cells: Iterable[Cell]) -> Hashable:
            return tuple(map(name, cells))

        state: list[Hashable] = [device.cells.used, device.listing.level, device.listing.on_host]
        state += map(names, (self._carries, self._others, self._targets, *self._coming))
        for flight in flights:
            state += map(names, (flight.cells, flight.frees, flight.drops))
            state.append(tuple(names(tile[:2]) for tile in flight.sends))
            for command, growth in flight.work:
                if isinstance(command, Run):
                    state.append((command.step, tuple(map(number, command.inputs)), growth))
                else:
                    state.append((number(command.target), command.growth, growth))
        state += [(names(tile[:2]), flights.count - tile.step) for tile in device.outbox.posted]
        return (flights.held, *state, *described.values()), tuple(numbers)


def _body(step: Loop, at: int) -> Program:
    return step.last if at == step.count and step.last else step.body


def _period(step: Loop) -> int:
    """The period, in iterations, of the pattern in which consecutive iterations reuse a tile."""
    period = 1
    for tiles in step.reads:
        if tiles is None or isinstance(tiles.starts, range):
            continue
        starts = tiles.starts[: step.count]
        moves = [a != b for a, b in itertools.pairwise(starts)]
        own = moves.index(True) + 1 if True in moves else 1
        period = math.lcm(period, own if moves[own:] == moves[:-own] else step.tiles)
    return period
