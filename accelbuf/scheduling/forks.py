"""Schedules data-dependent control flow: `cond` and `while_loop`.

Every path must leave the values in the same registers. Where the paths differ in what is resident,
a cell keeps its reservation, but is no longer `certain` to be on the device.
"""

import bisect
import copy
import itertools
from collections.abc import Sequence

from accelbuf.errors import OutOfBudgetError
from accelbuf.planning.ir import program
from accelbuf.scheduling.cells import Cell, Snapshot, share
from accelbuf.scheduling.commands import Branch, Command, Refuse, Register, Rename, While
from accelbuf.scheduling.device import Device
from accelbuf.scheduling.loops import Frame
from accelbuf.tensor_type import TensorType


def branch(
    device: Device, frame: Frame, step: program.Branch, inputs: list[Cell], types: list[TensorType]
) -> list[Cell]:
    cells, listing = device.cells, device.listing
    refusals = [_refusal(each) for each in step.branches]
    possible = [at for at, message in enumerate(refusals) if message is None]
    if not possible:
        raise OutOfBudgetError(refusals[0])
    possible.sort(key=lambda at: -len(list(step.branches[at].computes())))
    index = device.fetch(inputs[0])
    device.flights.release(inputs[:1])
    device.drain()
    start, mark, ends = cells.snapshot(), listing.mark(), {}
    level = listing.level
    results = [Cell(cells.register(), type) for type in types]
    for at in possible:
        _restore(device, start)
        _become(device, frame(step.branches[at], inputs[1:]), results)
        ends[at] = listing.take(mark), cells.snapshot()
    merged = _merged([end for _, end in ends.values()], cells.room)
    branches: list[Sequence[Command]] = [[Refuse(message or "")] for message in refusals]
    for at, (lines, end) in ends.items():
        listing.resume(lines)
        _restore(device, end)
        _conform(device, merged)
        branches[at] = listing.close(mark)
    median = bisect.bisect(list(itertools.accumulate(step.odds)), 0.5) if step.odds else None
    listing.add_since(Branch(index, tuple(branches), median), level)
    return results


def repeat_while(
    device: Device, frame: Frame, step: program.While, inputs: list[Cell], types: list[TensorType]
) -> list[Cell]:
    cells, listing = device.cells, device.listing
    shared = len(inputs) - len(types)
    tested = len(step.test.inputs) - len(types)
    carries = [Cell(cells.register(), type) for type in types]

    def test() -> Register:
        (flag,) = frame(step.test, share(inputs[:tested] + carries))
        fetched = device.fetch(flag)
        device.flights.release([flag])
        device.drain()
        return fetched

    def body() -> None:
        _become(device, frame(step.body, share(inputs[tested:shared]) + carries), carries)

    _become(device, inputs[shared:], carries)
    entry, mark = cells.snapshot(), listing.mark()
    test()  # a trial iteration, to see what it leaves resident
    body()
    listing.take(mark)
    head = _merged([cells.snapshot(), entry], cells.room)
    for cell, state in head.items():
        state.certain = cell.pinned
        if state.resident and cell in carries:
            state.tier = None
    _restore(device, entry)
    level = _conform(device, head)
    mark, flag = listing.mark(), test()
    tests, after = listing.close(mark), cells.snapshot()
    body()
    _conform(device, head)
    command = While(tests, flag, listing.close(mark), max(step.iterations or 1, 1))
    _restore(device, after)
    listing.add_since(command, level)
    device.flights.release(inputs[:shared])
    return carries


def owned(
    device: Device, cells: list[Cell], types: Sequence[TensorType], *, may_share: bool
) -> list[Cell]:
    """Consumes a reference to each cell, returns unaliased arrays, and waits for all steps."""
    device.outbox.store()
    results = list(cells)
    # Views go first: once they are released, their bases may need no copy.
    for at in sorted(range(len(cells)), key=lambda at: cells[at].base is None):
        results[at] = device.own(cells[at], types[at], may_share=may_share)
    device.drain()
    return results


def _become(device: Device, sources: list[Cell], targets: list[Cell]) -> None:
    """Moves `sources` into the registers of `targets`, each of which is dead or also a source."""
    cells = device.cells
    sources = owned(device, sources, [cell.type for cell in targets], may_share=True)
    states = [copy.copy(cell) for cell in sources]
    for cell in sources:
        del cells.live[cell]
        if cell.resident:
            cells.depart(cell)
    for cell, state in zip(targets, states, strict=True):
        cells.live[cell], cell.resident = None, False
        if state.resident:
            cells.arrive(cell)
        cell.references, cell.certain, cell.rank = 1, state.certain, state.rank
        cell.tier, cell.reading, cell.has_forked = state.tier, state.reading, True
    registers = (tuple(cell.register for cell in each) for each in (sources, targets))
    device.listing.add(Rename(*registers))


def _merged(ends: list[Snapshot], room: int) -> Snapshot:
    """Merges the paths' end states into one that each reaches by evicting, the first for free."""
    merged = {cell: copy.copy(state) for cell, state in ends[0].items()}
    room -= sum(state.type.device_bytes for state in merged.values() if state.resident)
    for end in ends[1:]:
        for cell, other in end.items():
            state = merged[cell]
            if other.resident and not state.resident and cell.type.device_bytes <= room:
                state.resident, room = True, room - cell.type.device_bytes
            state.certain &= other.certain
            state.copied_before_write &= other.copied_before_write
            if state.resident and other.tier is None:
                state.tier = None
    return merged


def _conform(device: Device, merged: Snapshot) -> int:
    """Evicts down to the `merged` residency. Returns the bytes that this path has resident."""
    for cell in list(device.cells.resident):
        if not merged[cell].resident:
            device.flights.evict(cell)
    level = device.listing.level
    for state in merged.values():
        state.has_forked = True
    _restore(device, merged)
    return level


def _restore(device: Device, snapshot: Snapshot) -> None:
    device.cells.restore(snapshot)
    device.recount()


def _refusal(branch: program.Program) -> str | None:
    return next((step.message for step in branch.work if isinstance(step, program.Refuse)), None)
