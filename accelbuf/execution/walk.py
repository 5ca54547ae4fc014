"""Follows a program's steps, loops and branches, and ranks each value by when it is next needed.

The executor and `ab.plan` are two machines under this one walk, so a plan predicts a run.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from accelbuf.errors import OutOfBudgetError
from accelbuf.execution.dry_run import DryRun
from accelbuf.execution.machine import Cell, Machine
from accelbuf.execution.residence import Residence
from accelbuf.layout.strided import Layout
from accelbuf.planning.program import (
    Branch,
    Compute,
    FreeOp,
    Join,
    Loop,
    Pieces,
    Program,
    Refuse,
    Reshape,
    Select,
    Step,
    TensorId,
    While,
)
from accelbuf.tensor_type import TensorType

_LOOKAHEAD = 2  # steps or pieces whose uploads are announced, so that the disk is read meanwhile
_SETTLING = 4  # turns after which a loop's traffic has become regular


class Walk:
    def __init__(
        self,
        machine: Machine,
        room: int,
        arrays: Iterable[Cell],
        priorities: Mapping[TensorId, int],
    ) -> None:
        """`priorities` are those of the outermost program's outputs. See `Cell.priority`."""
        self._machine, self._device = machine, Residence(machine, room, arrays)
        self._priorities = priorities

    def run(self, program: Program, inputs: Sequence[Cell]) -> list[Any]:
        """The outputs, each an array of its own. Takes one reference to each input."""
        results, seen, outputs = [], set(), self._frame(program, inputs, 0)
        self._device.finish()
        for cell, id in zip(outputs, program.outputs, strict=True):
            if cell.owned and cell.base is None and cell not in seen:
                seen.add(cell)
                results.append(cell.data)
            else:
                results.append(self._device.copy(cell, program.types[id.index]))
        return results

    def _frame(self, program: Program, inputs: Sequence[Cell], depth: int) -> list[Cell]:
        """Takes one reference to each input, and gives one to each output."""
        cells = dict(zip(program.inputs, inputs, strict=True))
        for cell, use in sorted(zip(inputs, program.first_use, strict=True), key=lambda p: -p[1]):
            # What an outer frame holds is needed later than any of ours.
            cell.next_needed((-depth, use))
        self._device.release(cells.pop(id) for id in program.unused)
        position, work = 0, program.work if self._machine.reads_ahead else []
        for step in program.steps:
            if isinstance(step, FreeOp):
                self._device.release(cells.pop(id) for id in step.targets if id in cells)
                continue
            if not depth:
                self._machine.begin(step)
            self._device.at((-depth, position), (-depth, len(program.next_use)))
            for coming in work[position : position + _LOOKAHEAD + 1]:
                for id in coming.inputs if isinstance(coming, Compute) else ():
                    if id in cells:
                        self._device.foresee(cells[id], None, cells[id].type)
            position += 1
            operands = [cells[id] for id in step.inputs]
            types = [program.types[id.index] for id in step.outputs]
            if isinstance(step, Compute):
                results = self._device.compute(step, operands, types)
            else:  # it takes over what dies here, and so can free or donate that early
                _share(operands)
                self._device.release(cells.pop(id) for id in program.last_use[step] if id in cells)
                results = self._python_step(step, operands, types, depth + 1)
            cells.update(zip(step.outputs, results, strict=True))
            for id, cell in zip(step.inputs + step.outputs, operands + results, strict=True):
                cell.next_needed((-depth, program.next_use[step][id]))
                cell.place[0].untouched = False
                if not depth:
                    cell.priority = self._priorities.get(id, cell.priority)
        outputs = _share([cells[id] for id in program.outputs])
        self._device.release(cells.values())
        return outputs

    def _python_step(
        self, step: Step, inputs: list[Cell], types: list[TensorType], depth: int
    ) -> list[Cell]:
        if isinstance(step, Loop):
            return self._loop(step, inputs, types, depth)
        if isinstance(step, While):
            return self._while(step, inputs, depth)
        if isinstance(step, Branch):
            lengths = [
                -1 if program.refuses else len(list(program.computes()))
                for program in step.branches
            ]
            chosen = self._device.number(inputs[0], lengths.index(max(lengths)))
            self._device.release(inputs[:1])
            return self._frame(
                step.branches[min(max(chosen, 0), len(lengths) - 1)], inputs[1:], depth
            )
        if isinstance(step, Refuse):
            raise OutOfBudgetError(step.message)
        if isinstance(step, Join):
            return [self._join(step, inputs, types[0])]
        (type,), (base, layout) = types, inputs[0].place
        if isinstance(step, Reshape):
            viewed = layout.reshaped(type.raw_shape)
            result = base.view(viewed, type) if viewed else self._device.dense(inputs[0], type)
        elif isinstance(step, Select):
            sizes = zip(inputs[1:], inputs[0].type.shape, type.shape, strict=False)
            starts = [
                min(max(self._device.number(cell, 0), 0), full - size) for cell, full, size in sizes
            ]
            index = step.index or tuple(
                slice(a, a + n) for a, n in zip(starts, type.shape, strict=False)
            )
            result = base.view(layout.indexed(index), type)
        else:
            result = self._device.take(inputs[0], inputs[1], type)
        self._device.release(inputs)
        return [result]

    def _join(self, step: Join, inputs: list[Cell], type: TensorType) -> Cell:
        target, start = Cell(type, self._machine.blank(type)), 0
        for cell in inputs:
            size = cell.type.shape[step.axis]
            self._device.post(target, type.raw_layout.narrowed(step.axis, start, size), cell)
            start += size
        self._device.store_all_pieces()
        return target

    def _loop(
        self, step: Loop, inputs: list[Cell], types: list[TensorType], depth: int
    ) -> list[Cell]:
        carried = step.carried
        carries, others = inputs[:carried], inputs[carried:]
        targets = [Cell(type, self._machine.blank(type)) for type in types[carried:]]
        held: dict[int, Cell] = {}  # pieces that the next turn reads again, by their position
        direction = -1 if step.reverse else 1
        for at in self._turns(step):
            program = _body(step, at)
            if self._machine.reads_ahead:
                self._foresee_pieces(step, others, at, direction)
            operands = []
            for position, (cell, pieces) in enumerate(zip(others, step.reads, strict=True)):
                if pieces is None:
                    operands += _share([cell])
                    continue
                type = program.types[program.inputs[carried + position].index]
                piece = held.pop(position, None) or cell.view(_piece(cell, pieces, at, type), type)
                then = at + direction
                if max(at, then) < step.count and pieces.starts[at] == pieces.starts[then]:
                    held[position] = _share([piece])[0]
                operands.append(piece)
            results = self._frame(program, carries + operands, depth)
            carries = results[:carried]
            self._device.store_finished_pieces()
            for target, pieces, cell in zip(targets, step.writes, results[carried:], strict=True):
                self._device.post(target, _piece(target, pieces, at, cell.type), cell)
        self._device.release(held.values())
        self._device.store_all_pieces()
        self._device.release(others)
        return carries + targets

    def _turns(self, step: Loop) -> Iterator[int]:
        """The pieces in order. A dry run takes a few at each end, and multiplies for the rest."""
        order = range(step.pieces)[:: -1 if step.reverse else 1]
        if not isinstance(self._machine, DryRun):
            yield from order
            return
        period = _period(step)
        settling, sample = max(_SETTLING, period), math.lcm(2, period)
        times = (step.pieces - settling - _LOOKAHEAD) // sample - 1
        if times < 1:
            yield from order
            return
        yield from order[:settling]
        before = self._machine.measure()
        yield from order[settling : settling + sample]
        self._machine.repeat(before, times)
        yield from order[settling + sample * (times + 1) :]

    def _foresee_pieces(self, step: Loop, others: list[Cell], now: int, direction: int) -> None:
        for at in range(now, now + direction * (_LOOKAHEAD + 1), direction):
            if not 0 <= at < step.pieces:
                return
            program = _body(step, at)
            whole = {id for s in program.work if isinstance(s, Compute) for id in s.inputs}
            reads = zip(others, step.reads, program.inputs[step.carried :], strict=True)
            for cell, pieces, id in reads:
                if pieces is None or id not in whole:
                    continue
                before = at - direction
                if not 0 <= before < step.pieces or pieces.starts[before] != pieces.starts[at]:
                    type = program.types[id.index]
                    self._device.foresee(cell, _piece(cell, pieces, at, type), type)

    def _while(self, step: While, inputs: list[Cell], depth: int) -> list[Cell]:
        shared = len(inputs) - len(step.outputs)
        tested = len(step.test.inputs) - len(step.outputs)
        carries, guess = inputs[shared:], 1
        while True:
            (flag,) = self._frame(step.test, _share(inputs[:tested] + carries), depth)
            again = self._device.number(flag, guess)
            self._device.release([flag])
            if not again:
                self._device.release(inputs[:shared])
                return carries
            carries, guess = (
                self._frame(step.body, _share(inputs[tested:shared]) + carries, depth),
                0,
            )


def _body(step: Loop, at: int) -> Program:
    return step.last if at == step.count and step.last else step.body


def _period(step: Loop) -> int:
    """After how many turns the pattern of pieces that are read again repeats itself."""
    period = 1
    for pieces in step.reads:
        if pieces is None or isinstance(pieces.starts, range):
            continue
        starts = pieces.starts[: step.count]
        moves = [a != b for a, b in itertools.pairwise(starts)]
        own = moves.index(True) + 1 if True in moves else 1
        period = math.lcm(period, own if moves[own:] == moves[:-own] else step.pieces)
    return period


def _piece(cell: Cell, pieces: Pieces, at: int, type: TensorType) -> Layout:
    return cell.place[1].narrowed(pieces.axis, pieces.starts[at], type.shape[pieces.axis])


def _share(cells: list[Cell]) -> list[Cell]:
    for cell in cells:
        cell.references += 1
    return cells
