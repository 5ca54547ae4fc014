"""Walks a program and decides what is resident when. A `Machine` carries the decisions out.

The executor and `ab.plan` are two machines under this one walk, so a plan predicts a run.

Steps are left running while the next is prepared, so uploads and write-backs overlap the
device's work without any thread of ours.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Protocol

from accelbuf.layout.strided import Layout
from accelbuf.memory.ledger import is_reusable
from accelbuf.memory.policy import OVERSIZE
from accelbuf.memory.types import TensorType
from accelbuf.planning.program import Branch, Compute, FreeOp, Loop, Program, Select, Step, While

_MOST_AHEAD = 2  # steps left running; two even out layers whose parts differ in size
_TINY_SHARE = 1024  # below this share of the budget, evicting saves less than the upload costs


class Machine(Protocol):
    """Works on its own kind of array, which the walk holds but never looks into."""

    def is_resident(self, data: Any) -> bool: ...
    def is_pinned(self, data: Any) -> bool: ...
    def expect(self, nbytes: int) -> None:
        """Says that the program is about to hold `nbytes` on each device."""

    def upload(self, items: list[Any]) -> None: ...
    def back_up(self, data: Any) -> None: ...
    def evict(self, data: Any) -> None: ...
    def release(self, data: Any) -> None: ...
    def copy(self, data: Any, layout: Layout, type: TensorType, *, resident: bool) -> Any: ...
    def blank(self, type: TensorType) -> Any: ...
    def paste(self, target: Any, layout: Layout, data: Any, part: Layout) -> None: ...
    def take(
        self, data: Any, layout: Layout, rows: Any, type: TensorType, *, resident: bool
    ) -> Any: ...
    def number(self, data: Any, guess: int) -> int: ...
    def run(self, step: Compute, inputs: list[Any]) -> list[Any]: ...
    def wait(self, leaving: int) -> None:
        """Waits until only the last `leaving` steps may be running."""

    def begin(self, step: Step) -> None:
        """Marks the start of a step of the outermost program."""


@dataclass(eq=False, slots=True)
class Cell:
    """A value during the walk. For a view, `data` is a dense copy, only ever on the device."""

    type: TensorType
    data: Any
    owned: bool = True  # False for the caller's, whose values must survive
    base: Cell | None = None
    layout: Layout | None = None
    references: int = 1
    rank: tuple[int, int] = (0, 0)  # higher is needed later

    @property
    def place(self) -> tuple[Cell, Layout]:
        return (
            (self.base, self.layout) if self.base and self.layout else (self, self.type.raw_layout)
        )

    def view(self, layout: Layout, type: TensorType) -> Cell:
        """`layout` is over the array of `place`."""
        base = self.place[0]
        base.references += 1
        return Cell(type, None, base=base, layout=layout)


@dataclass(slots=True)
class _Flight:
    """A step that may still be running."""

    cells: set[Cell]  # what it reads and writes
    draining: int  # bytes that come free when it ends


class Walk:
    def __init__(self, machine: Machine, room: int, arrays: Iterable[Cell]) -> None:
        """`room` is the budget, less what is pinned outside the caller's `arrays`."""
        self._machine, self._room = machine, room
        self._resident: dict[Cell, None] = {}
        self._large: dict[Cell, None] = {}  # those of them that are worth evicting
        self._used = 0
        self._flights: deque[_Flight] = deque()
        self._outbox: list[tuple[Cell, Layout, Cell]] = []  # pieces of results, not yet stored
        self._now = self._end = (0, 0)  # the ranks of this step, and of its program's end
        self.peak = 0
        for cell in arrays:
            if machine.is_resident(cell.data):
                self._arrive(cell)
        self._expect(0)

    def run(self, program: Program, inputs: Sequence[Cell]) -> list[Any]:
        """The outputs, each an array of its own. Takes one reference to each input."""
        results, seen = [], set()
        for cell, id in zip(self._frame(program, inputs, 0), program.outputs, strict=True):
            if cell.owned and cell.base is None and cell not in seen:
                seen.add(cell)
                results.append(cell.data)
            else:
                base, layout = cell.place
                type = program.types[id.index]
                resident = base in self._resident and self._total(type.device_bytes) <= self._room
                self._expect(type.device_bytes * resident)
                self._used += type.device_bytes * resident
                results.append(self._machine.copy(base.data, layout, type, resident=resident))
        return results

    def _frame(self, program: Program, inputs: Sequence[Cell], depth: int) -> list[Cell]:
        """Takes one reference to each input, and gives one to each output."""
        cells = dict(zip(program.inputs, inputs, strict=True))
        for cell, use in sorted(zip(inputs, program.first_use, strict=True), key=lambda p: -p[1]):
            cell.rank = (-depth, use)  # what an outer frame holds is needed later than any of ours
        self._release(cells.pop(id) for id in program.unused)
        position = 0
        for step in program.steps:
            if isinstance(step, FreeOp):
                self._release(cells.pop(id) for id in step.targets if id in cells)
                continue
            if not depth:
                self._machine.begin(step)
            self._now, self._end = (-depth, position), (-depth, len(program.next_use))
            position += 1
            operands = [cells[id] for id in step.inputs]
            types = [program.types[id.index] for id in step.outputs]
            if isinstance(step, Compute):
                results = self._compute(step, operands, types)
            else:  # it takes over what dies here, and so can free or donate that early
                _share(operands)
                self._release(cells.pop(id) for id in program.last_use[step] if id in cells)
                results = self._python_step(step, operands, types, depth + 1)
            cells.update(zip(step.outputs, results, strict=True))
            for id, cell in zip(step.inputs + step.outputs, operands + results, strict=True):
                cell.rank = (-depth, program.next_use[step][id])
        outputs = _share([cells[id] for id in program.outputs])
        self._release(cells.values())
        return outputs

    def _python_step(
        self, step: Step, inputs: list[Cell], types: list[TensorType], depth: int
    ) -> list[Cell]:
        if isinstance(step, Loop):
            return self._loop(step, inputs, types, depth)
        if isinstance(step, While):
            return self._while(step, inputs, depth)
        if isinstance(step, Branch):
            lengths = [len(list(program.computes())) for program in step.branches]
            chosen = self._number(inputs[0], lengths.index(max(lengths)))
            self._release(inputs[:1])
            return self._frame(
                step.branches[min(max(chosen, 0), len(lengths) - 1)], inputs[1:], depth
            )
        (type,), (base, layout) = types, inputs[0].place
        if isinstance(step, Select):
            sizes = zip(inputs[1:], inputs[0].type.shape, type.shape, strict=False)
            starts = [min(max(self._number(cell, 0), 0), full - size) for cell, full, size in sizes]
            index = step.index or tuple(
                slice(a, a + n) for a, n in zip(starts, type.shape, strict=False)
            )
            result = base.view(layout.indexed(index), type)
        else:
            self._load([inputs[1]] if inputs[1].base else [], 0, set(inputs))
            fits = type.device_bytes <= self._room // 4
            self._make_room([type] * fits, 0, set(inputs))
            self._expect(type.device_bytes * fits)
            result = Cell(
                type, self._machine.take(base.data, layout, inputs[1].data, type, resident=fits)
            )
            if fits:
                self._arrive(result)
        self._release(inputs)
        return [result]

    def _loop(
        self, step: Loop, inputs: list[Cell], types: list[TensorType], depth: int
    ) -> list[Cell]:
        carried, body = step.carried, step.body
        carries, others = inputs[:carried], inputs[carried:]
        targets = [Cell(type, self._machine.blank(type)) for type in types[carried:]]
        for at in range(step.pieces)[:: -1 if step.reverse else 1]:
            program = step.last if at == step.count and step.last else body

            def piece(cell: Cell, axis: int, full: Any, this: Any) -> Layout:
                start = at * body.types[full.index].shape[axis]  # noqa: B023
                return cell.place[1].narrowed(axis, start, program.types[this.index].shape[axis])  # noqa: B023

            ids = zip(body.inputs[carried:], program.inputs[carried:], strict=True)
            operands = [
                _share([cell])[0]
                if axis is None
                else cell.view(piece(cell, axis, full, this), program.types[this.index])
                for cell, axis, (full, this) in zip(others, step.input_axes, ids, strict=True)
            ]
            results = self._frame(program, carries + operands, depth)
            carries = results[:carried]
            self._store_pieces(overlapping=True)
            ids = zip(body.outputs[carried:], program.outputs[carried:], strict=True)
            for target, axis, pair, cell in zip(
                targets, step.output_axes, ids, results[carried:], strict=True
            ):
                self._outbox.append((target, piece(target, axis, *pair), cell))
        self._store_pieces(overlapping=False)
        self._release(others)
        return carries + targets

    def _while(self, step: While, inputs: list[Cell], depth: int) -> list[Cell]:
        shared = len(inputs) - len(step.outputs)
        tested = len(step.test.inputs) - len(step.outputs)
        carries, guess = inputs[shared:], 1
        while True:
            (flag,) = self._frame(step.test, _share(inputs[:tested] + carries), depth)
            again = self._number(flag, guess)
            self._release([flag])
            if not again:
                self._release(inputs[:shared])
                return carries
            carries, guess = (
                self._frame(step.body, _share(inputs[tested:shared]) + carries, depth),
                0,
            )

    def _number(self, cell: Cell, guess: int) -> int:
        self._load([cell] if cell.base else [], 0, {cell})
        return self._machine.number(cell.data, guess)

    def _compute(self, step: Compute, inputs: list[Cell], types: list[TensorType]) -> list[Cell]:
        machine, cost, inputs, copies = self._machine, step.cost, list(inputs), []
        for at in cost.donated:
            cell = inputs[at]
            if inputs.count(cell) > 1 or (cell.base is None and machine.is_pinned(cell.data)):
                inputs[at] = cell.view(cell.place[1], cell.type)
                copies.append(inputs[at])
        self._wait(_MOST_AHEAD)
        self._load(inputs, cost.growth, set(inputs))
        for cell in (inputs[at] for at in cost.donated):
            if cell.base is None and (cell.references > 1 or not cell.owned):
                machine.back_up(cell.data)
        self._make_room([], cost.growth, set(inputs))
        self._expect(cost.growth)
        before = self._used + cost.growth
        arrays = machine.run(step, [cell.data for cell in inputs])
        for cell in (inputs[at] for at in cost.donated):
            self._depart(cell)
        results = [Cell(type, data) for type, data in zip(types, arrays, strict=True)]
        for cell in results:
            self._arrive(cell)
        self._flights.append(_Flight({*inputs, *results}, max(before - self._used, 0)))
        self._release(copies)
        return results

    # Room on the device.

    def _load(self, cells: list[Cell], growth: int, spare: set[Cell]) -> None:
        missing = [cell for cell in dict.fromkeys(cells) if cell not in self._resident]
        # Windows and broadcasts are far larger than what they view, so they unfold on the device.
        bases = {
            cell.base: None
            for cell in missing
            if cell.base and cell.base.type.nbytes < min(cell.type.nbytes, self._room // 8)
        }
        arrays = [
            c for c in {**bases, **dict.fromkeys(missing)} if not c.base and c not in self._resident
        ]
        views = [cell for cell in missing if cell.base]
        incoming = sum(cell.type.device_bytes for cell in arrays + views)
        self._make_room([cell.type for cell in arrays + views], growth, spare.union(bases))
        self._expect(incoming)
        if arrays:
            self._machine.upload([cell.data for cell in arrays])
        for cell in views:
            base, layout = cell.place
            cell.data = self._machine.copy(base.data, layout, cell.type, resident=True)
        for cell in arrays + views:
            self._arrive(cell)

    def _make_room(self, types: list[TensorType], growth: int, spare: set[Cell]) -> None:
        """Evicts what is needed furthest ahead: around the running step if that is cheap."""
        incoming = sum(type.device_bytes for type in types)

        def shortage() -> int:
            beside = max(growth, self._draining) if incoming else growth + self._draining
            return self._used + incoming + beside - self._room

        if shortage() <= 0:
            return
        self._store_pieces(overlapping=True)
        candidates = self._candidates(self._large, spare.union(cell for *_, cell in self._outbox))
        while self._flights and shortage() > 0:
            # To get one step ahead, what is not needed at once may go; to get further, only what
            # this run is done with.
            is_first = incoming and len(self._flights) == 1
            later = (self._now[0], self._now[1] + 3) if is_first else self._end
            running = set().union(*(flight.cells for flight in self._flights))
            largest = OVERSIZE * (incoming + growth)
            around = [
                cell
                for cell in candidates
                if cell.rank >= later and cell not in running and cell.type.device_bytes <= largest
            ]
            if sum(cell.type.device_bytes for cell in around) >= shortage():
                break
            self._wait(len(self._flights) - 1)
        else:
            self._store_pieces(overlapping=bool(self._flights))
            around = [cell for cell in candidates if cell in self._resident]
            if sum(cell.type.device_bytes for cell in around) < shortage():
                around += self._candidates(self._resident, spare.union(around))
        for cell in dict.fromkeys(self._donors(types, around) + around):
            if shortage() <= 0:
                break
            if cell.base is None:
                self._machine.evict(cell.data)
            self._depart(cell)

    def _candidates(self, cells: Iterable[Cell], spare: set[Cell]) -> list[Cell]:
        free = [cell for cell in cells if cell not in spare and not self._is_pinned(cell)]
        return sorted(free, key=attrgetter("rank"), reverse=True)

    def _donors(self, types: list[TensorType], cells: list[Cell]) -> list[Cell]:
        """Cells that this run is done with, and whose blocks the uploads can take as they are."""
        wanted, donors = Counter(type.kind for type in types if is_reusable(type)), []
        for cell in cells if wanted else ():
            if wanted[cell.type.kind] and cell.rank >= self._end:
                wanted[cell.type.kind] -= 1
                donors.append(cell)
        return donors

    def _store_pieces(self, *, overlapping: bool) -> None:
        """Writes pieces of results into place: with `overlapping`, not those still being made."""
        waiting, self._outbox = self._outbox, []
        for target, layout, cell in waiting:
            if overlapping and self._flights and cell in self._flights[-1].cells:
                self._outbox.append((target, layout, cell))
                continue
            while self._flight_of(cell):
                self._wait(len(self._flights) - 1)
            base, part = (cell, cell.type.raw_layout) if cell.data is not None else cell.place
            self._machine.paste(target.data, layout, base.data, part)
            self._release([cell])

    def _release(self, cells: Iterable[Cell]) -> None:
        for cell in list(cells):
            cell.references -= 1
            if cell.references or not cell.owned:
                continue
            if cell in self._resident:
                if flight := self._flight_of(cell):
                    flight.draining += cell.type.device_bytes
                self._depart(cell)
            if cell.base is None:
                self._machine.release(cell.data)
            else:
                self._release([cell.base])

    def _arrive(self, cell: Cell) -> None:
        self._resident[cell] = None
        if cell.type.device_bytes * _TINY_SHARE > self._room:
            self._large[cell] = None
        self._used += cell.type.device_bytes

    def _depart(self, cell: Cell) -> None:
        del self._resident[cell]
        self._large.pop(cell, None)
        self._used -= cell.type.device_bytes
        if cell.base is not None:
            self._machine.release(cell.data)
            cell.data = None

    def _is_pinned(self, cell: Cell) -> bool:
        return not cell.owned and self._machine.is_pinned(cell.data)

    def _flight_of(self, cell: Cell) -> _Flight | None:
        return next((flight for flight in reversed(self._flights) if cell in flight.cells), None)

    @property
    def _draining(self) -> int:
        return sum(flight.draining for flight in self._flights)

    def _wait(self, leaving: int) -> None:
        self._machine.wait(leaving)
        while len(self._flights) > leaving:
            self._flights.popleft()

    def _total(self, more: int) -> int:
        return self._used + self._draining + more

    def _expect(self, more: int) -> None:
        self.peak = max(self.peak, self._total(more))
        self._machine.expect(self._total(more))


def _share(cells: list[Cell]) -> list[Cell]:
    for cell in cells:
        cell.references += 1
    return cells
