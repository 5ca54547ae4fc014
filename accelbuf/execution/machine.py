"""What a walk works on: cells, and a machine that holds their arrays."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from accelbuf.layout.strided import Layout
from accelbuf.planning.program import Compute, Step
from accelbuf.tensor_type import TensorType

STAYS = 2**60
"""The priority of a cell that is evicted only if nothing else will do."""


class Standing(NamedTuple):
    """Where one of the caller's arrays is when a run begins."""

    resident: bool = False
    saved: bool = True  # whether a lower tier has it
    pinned: bool = False
    wanted_whole: bool = False  # see `Storage.has_earned_upload`


class Machine(Protocol):
    """Works on its own kind of array, which the walk holds but never looks into."""

    @property
    def is_pipelined(self) -> bool:
        """Whether an upload overlaps a step only if it is issued before that step is dispatched."""

    @property
    def reads_ahead(self) -> bool:
        """Whether it has any use for `foresee`."""

    def standing(self, data: Any) -> Standing: ...
    def is_pinned(self, data: Any) -> bool: ...
    def expect(self, nbytes: int) -> None:
        """Says that the program is about to hold `nbytes` on each device."""

    def foresee(self, data: Any, layout: Layout, type: TensorType) -> None:
        """Says that this part of an array is soon to be uploaded."""

    def upload(self, items: list[Any]) -> None: ...
    def send(self, data: Any) -> None:
        """Says that the array is soon to be pasted, so its download may start."""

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
    data: Any  # None too for a result whose step is yet to be dispatched
    owned: bool = True  # False for the caller's, whose values must survive
    base: Cell | None = None
    layout: Layout | None = None
    references: int = 1
    rank: tuple[int, int] = (0, 0)  # higher is needed later
    priority: int = 0  # of the cells that a run is not using, the highest stay for the next
    untouched: bool = False  # the caller's, and no step has used it yet
    spared: bool = False  # a step is given a copy of it to overwrite, so it needs no download
    brings_base: bool = False  # a view for which the whole base is uploaded, and may then stay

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

    def next_needed(self, rank: tuple[int, int]) -> None:
        self.rank = rank
        if self.brings_base and self.base is not None:
            self.base.rank = rank
