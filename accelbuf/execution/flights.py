"""The steps that a walk has handed over, and that may not have finished."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from accelbuf.execution.machine import Cell, Machine
from accelbuf.planning.program import Compute

_MOST_HELD = 2


@dataclass(slots=True)
class Flight:
    step: Compute
    inputs: list[Cell]
    arguments: list[object]  # their data, but None for results of steps that were held back
    results: list[Cell]
    cells: set[Cell]  # what it reads and writes
    draining: int = 0  # bytes that come free when it ends
    afterwards: list[Callable[[], None]] = field(default_factory=list)  # once it is dispatched


class Flights:
    """On an accelerator, an upload waits for every step that was dispatched before it.

    So there the newest steps are held back until the next uploads have been issued, or until
    something needs their results. That takes no knowledge of what comes next, and so works the same
    across loops and branches.
    """

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._flights: deque[Flight] = deque()
        self._held: deque[Flight] = deque()  # the newest of them
        self.newest_results: list[Cell] = []  # of the last step dispatched
        self.count = 0  # of all steps so far

    def __len__(self) -> int:
        return len(self._flights)

    @property
    def held(self) -> int:
        return len(self._held)

    @property
    def draining(self) -> int:
        return sum(flight.draining for flight in self._flights)

    @property
    def cells(self) -> set[Cell]:
        return set().union(*(flight.cells for flight in self._flights))

    def using(self, cell: Cell) -> Flight | None:
        return next((flight for flight in reversed(self._flights) if cell in flight.cells), None)

    def holds_back(self, cell: Cell) -> bool:
        return any(cell in flight.cells for flight in self._held)

    def add(self, step: Compute, inputs: list[Cell], results: list[Cell]) -> Flight:
        flight = Flight(step, inputs, [cell.data for cell in inputs], results, {*inputs, *results})
        self._flights.append(flight)
        self._held.append(flight)
        self.count += 1
        self.dispatch(_MOST_HELD if self._machine.is_pipelined else 0)
        return flight

    def dispatch(self, keeping: int = 0) -> None:
        """Lets go of the steps that are held back, but for the newest `keeping`."""
        while len(self._held) > keeping:
            flight = self._held.popleft()
            pairs = zip(flight.inputs, flight.arguments, strict=True)
            arguments = [cell.data if data is None else data for cell, data in pairs]
            arrays = self._machine.run(flight.step, arguments)
            for cell, data in zip(flight.results, arrays, strict=True):
                cell.data = data
            self.newest_results = flight.results
            for action in flight.afterwards:
                action()

    def once_dispatched(self, cell: Cell, action: Callable[[], None]) -> None:
        """Acts now, unless a step that is held back uses `cell`."""
        for flight in reversed(self._held):
            if cell in flight.cells:
                return flight.afterwards.append(action)
        action()

    def wait(self, leaving: int) -> None:
        """Waits until only the newest `leaving` steps may be unfinished."""
        self.dispatch(leaving)
        self._machine.wait(leaving - len(self._held))
        while len(self._flights) > leaving:
            self._flights.popleft()

    def wait_for_oldest(self) -> None:
        self.wait(len(self._flights) - 1)
