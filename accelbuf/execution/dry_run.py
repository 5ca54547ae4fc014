"""A machine that only counts."""

from dataclasses import dataclass

from accelbuf.layout.strided import Layout
from accelbuf.planning.program import Compute, Step
from accelbuf.tensor_type import TensorType


@dataclass(eq=False)
class Imagined:
    type: TensorType
    resident: bool = False
    saved: bool = True  # whether a lower tier has it
    pinned: bool = False


@dataclass
class Figures:
    peak: int = 0
    to_device: int = 0
    from_device: int = 0
    calls: int = 0


class DryRun:
    """Takes the longest branch of a `cond`, and one turn of a `while_loop`."""

    def __init__(self) -> None:
        self._current = Figures()
        self.steps: dict[Step | None, Figures] = {None: self._current}

    def begin(self, step: Step) -> None:
        self._current = self.steps[step] = Figures()

    def expect(self, nbytes: int) -> None:
        self._current.peak = max(self._current.peak, nbytes)

    def is_resident(self, data: Imagined) -> bool:
        return data.resident

    def is_pinned(self, data: Imagined) -> bool:
        return data.pinned

    def upload(self, items: list[Imagined]) -> None:
        for data in items:
            self._current.to_device += data.type.upload_bytes
            data.resident = True

    def back_up(self, data: Imagined) -> None:
        self._current.from_device += 0 if data.saved else data.type.nbytes
        data.saved = True

    def evict(self, data: Imagined) -> None:
        self.back_up(data)
        data.resident = False

    def release(self, data: Imagined) -> None:
        pass

    def copy(self, data: Imagined, layout: Layout, type: TensorType, *, resident: bool) -> Imagined:
        if not resident:
            self.back_up(data)
        elif not data.resident:
            self._current.to_device += type.upload_bytes
        return Imagined(type, resident, saved=not resident)

    def blank(self, type: TensorType) -> Imagined:
        return Imagined(type)

    def paste(self, target: Imagined, layout: Layout, data: Imagined, part: Layout) -> None:
        if data.resident and part == data.type.raw_layout:
            self._current.from_device += data.type.nbytes
        else:
            self.back_up(data)

    def take(
        self, data: Imagined, layout: Layout, rows: Imagined, type: TensorType, *, resident: bool
    ) -> Imagined:
        self.number(rows, 0)
        return self.copy(data, layout, type, resident=resident)

    def number(self, data: Imagined, guess: int) -> int:
        self._current.from_device += 0 if data.saved else data.type.nbytes
        return guess

    def run(self, step: Compute, inputs: list[Imagined]) -> list[Imagined]:
        self._current.calls += 1
        for position in step.cost.donated:
            inputs[position].resident = False
        return [Imagined(value.type, resident=True, saved=False) for value in step.graph.outputs]

    def wait(self, leaving: int) -> None:
        pass
