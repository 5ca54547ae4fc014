"""A program as one call runs it: what stays resident, and which results start down early."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from accelbuf.cache import Cache
from accelbuf.execution.dry_run import DryRun, Imagined, Leaving
from accelbuf.execution.machine import STAYS, Cell, Machine, Standing
from accelbuf.execution.walk import Walk
from accelbuf.hardware import Hardware
from accelbuf.layout.strided import Layout
from accelbuf.memory.operations.reading import can_slice
from accelbuf.planning.program import Program
from accelbuf.scheduling import keeping
from accelbuf.tensor_type import TensorType

_SMALL_STATE = 4  # a state within this share of the room stays resident, old beside new


class Place(NamedTuple):
    """An input of a program: a machine's array, or the view of it in the raw `layout`."""

    array: Any
    layout: Layout | None = None


class Schedule:
    def __init__(
        self,
        program: Program,
        types: Sequence[TensorType],
        state: Sequence[int],
        hardware: Hardware,
        *,
        pipelined: bool,
    ) -> None:
        """`state` has the position of the input that each of the first outputs replaces."""
        self.program, self._types, self._state = program, types, state
        self._hardware, self.pipelined = hardware, pipelined
        self._priorities = keeping.priorities(program, hardware) if pipelined else {}
        self._leaving: Cache[Hashable, Leaving] = Cache(8)

    def run(self, machine: Machine, room: int, places: Sequence[Place]) -> list[Any]:
        """The outputs. `room` is the budget, less what is pinned outside the `places`."""
        arrays, inputs = self._cells(machine, room, places)
        priorities = {
            id: inputs[at].priority
            for id, at in zip(self.program.outputs, self._state, strict=False)
        }
        return Walk(machine, room, arrays, priorities).run(self.program, inputs)

    def leaving(
        self, room: int, places: Sequence[Place], standing: Callable[[Any], Standing]
    ) -> Leaving:
        """What a run will have to download, found by a dry run from the same start."""
        if not self.pipelined:
            return Leaving()
        numbers = {array: n for n, array in enumerate(dict.fromkeys(p.array for p in places))}
        standings = {array: standing(array) for array in numbers}
        start = [(numbers[a], standings[a], a.type, layout is None) for a, layout in places]

        def find() -> Leaving:
            imagined = {array: Imagined.of(array.type, at) for array, at in standings.items()}
            copies = [Place(imagined[array], layout) for array, layout in places]
            machine = DryRun(self._hardware, pipelined=True)
            self.run(machine, room, copies)
            return machine.leaving([place.array for place in copies])

        return self._leaving.get((room, *start), find)

    def rehearse(self, room: int, places: Sequence[Place]) -> DryRun:
        """A dry run on `Imagined` arrays, which it leaves as the next call would find them."""
        machine = DryRun(self._hardware, pipelined=self.pipelined)
        arrays = [place.array for place in places]
        machine.start(arrays, self.leaving(room, places, machine.standing))
        results = self.run(machine, room, places)
        for at, result in zip(self._state, results, strict=False):
            arrays[at].become(result)
        return machine

    def _cells(
        self, machine: Machine, room: int, places: Sequence[Place]
    ) -> tuple[list[Cell], list[Cell]]:
        """A cell for each distinct array, and one for each input: the array's own, or a view."""
        counts = Counter(array for array, layout in places if layout is None)
        viewed: Counter[Any] = Counter()
        for array, layout in places:
            viewed[array] += layout.size if layout else 0
        arrays = {
            array: Cell(array.type, array, owned=False, references=counts[array], untouched=True)
            for array in viewed
        }
        inputs = []
        for (array, layout), type, id in zip(places, self._types, self.program.inputs, strict=True):
            cell = arrays[array]
            cell.priority = max(cell.priority, self._priorities.get(id, 0))
            if layout is None:
                cell.type = type
            else:
                whole = array.type
                is_most = viewed[array] * 2 > whole.raw_layout.size
                is_wanted = is_most or machine.standing(array).wanted_whole
                cell = cell.view(layout, type)
                fits = whole.device_bytes <= room // 2 and not whole.is_sharded
                cell.brings_base = is_wanted and fits and can_slice(whole)
            inputs.append(cell)
        state = [inputs[at] for at in self._state]
        self._protect_state(machine, room, state)
        if self.pipelined:  # the steps and their transfers take at least the rest of the room
            _drop_hopeless_priorities(list(arrays.values()), set(state), room * 3 // 4)
        return list(arrays.values()), inputs

    def _protect_state(self, machine: Machine, room: int, state: list[Cell]) -> None:
        """The old values must last until all the new exist. On the device they cost no download.

        Where a copy on the device costs as much as a download, that pays only for a small state.
        """
        is_small = sum(cell.type.device_bytes for cell in state) * _SMALL_STATE <= room
        for cell in state if is_small or self.pipelined else ():
            standing = machine.standing(cell.data)
            cell.spared = standing.resident and not standing.saved and can_slice(cell.type)
            cell.priority = STAYS if is_small else cell.priority


def _drop_hopeless_priorities(arrays: list[Cell], state: set[Cell], room: int) -> None:
    """A state's cell has none if it cannot stay, old and new, beside those that rank higher."""
    for cell in sorted((cell for cell in arrays if cell.priority), key=lambda c: -c.priority):
        size = cell.type.device_bytes * (2 if cell in state else 1)
        if size <= room:
            room -= size
        elif cell in state and cell.priority != STAYS:
            cell.priority = 0
