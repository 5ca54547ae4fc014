"""A machine that only counts: bytes, and seconds under a model of the device's streams."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from accelbuf.execution.machine import Standing
from accelbuf.execution.streams import Streams
from accelbuf.hardware import Hardware
from accelbuf.layout.strided import Layout
from accelbuf.planning.costs import compute_seconds
from accelbuf.planning.program import Compute, Step
from accelbuf.tensor_type import TensorType

Origin = tuple[Compute, int]  # a step, and the position among its outputs


class Leaving(NamedTuple):
    """What a run downloads, and so can start to download as soon as it exists."""

    inputs: tuple[int, ...] = ()  # positions among the program's, in the order that they leave
    results: frozenset[Origin] = frozenset()


@dataclass(eq=False)
class Imagined:
    type: TensorType
    resident: bool = False
    saved: bool = True  # whether a lower tier has it
    pinned: bool = False
    wanted_whole: bool = False
    spilled: bool = False  # whether that copy takes the pool's own space
    origin: Origin | None = None
    sent: bool = False  # whether its download has started
    ready_at: float = 0.0
    saved_at: float = 0.0
    used_until: float = 0.0

    @staticmethod
    def of(type: TensorType, standing: Standing, *, spilled: bool = False) -> Imagined:
        return Imagined(type, *standing, spilled=spilled)

    def become(self, result: Imagined) -> None:
        """Takes the place of a result, as a buffer does under `ab.inplace`."""
        self.resident = result.resident or self.pinned
        self.saved, self.spilled = result.saved, result.spilled


@dataclass
class Figures:
    peak: int = 0
    to_device: int = 0
    from_device: int = 0


class DryRun:
    """Takes the longest branch of a `cond`, and one turn of a `while_loop`."""

    def __init__(self, hardware: Hardware, *, pipelined: bool) -> None:
        self.is_pipelined, self._hardware, self.reads_ahead = pipelined, hardware, False
        self.streams = Streams(hardware, pipelined=pipelined)
        self._current = Figures()
        self.steps: dict[Step | None, Figures] = {None: self._current}
        self._spilled = self.peak_spilled = 0
        self._leaving = Leaving()
        self._made: Counter[Compute] = Counter()
        self._left: Counter[Origin] = Counter()
        self._left_inputs: list[Imagined] = []
        self._seconds: dict[Compute, float] = {}
        self._ends: deque[float] = deque()

    @property
    def peak(self) -> int:
        return max(figures.peak for figures in self.steps.values())

    def start(self, inputs: Sequence[Imagined], leaving: Leaving) -> None:
        self._leaving = leaving
        for data in dict.fromkeys(inputs):
            data.sent, data.ready_at, data.saved_at, data.used_until = False, 0.0, 0.0, 0.0
            self._spill(data.type.nbytes * data.spilled)
        for position in leaving.inputs:
            self.send(inputs[position])

    def leaving(self, inputs: Sequence[Imagined]) -> Leaving:
        """Of the results of a loop's step, only those count that leave on every turn."""
        positions = {data: position for position, data in enumerate(inputs)}
        return Leaving(
            tuple(positions[data] for data in self._left_inputs if data in positions),
            frozenset(o for o, count in self._left.items() if count == self._made[o[0]]),
        )

    # The `Machine` protocol.

    def begin(self, step: Step) -> None:
        self._current = self.steps[step] = Figures()

    def expect(self, nbytes: int) -> None:
        self._current.peak = max(self._current.peak, nbytes)

    def standing(self, data: Imagined) -> Standing:
        return Standing(data.resident, data.saved, data.pinned, data.wanted_whole)

    def is_pinned(self, data: Imagined) -> bool:
        return data.pinned

    def foresee(self, data: Imagined, layout: Layout, type: TensorType) -> None:
        pass

    def upload(self, items: list[Imagined]) -> None:
        for data in items:
            self._current.to_device += data.type.upload_bytes
            data.resident, data.ready_at = True, self.streams.upload(data.type)

    def send(self, data: Imagined) -> None:
        if self.is_pipelined and not data.saved:
            self._download(data)

    def back_up(self, data: Imagined) -> None:
        if data.saved:
            return
        self.streams.wait(self._download(data))
        data.saved = data.spilled = True
        self._spill(data.type.nbytes)
        if data.origin is None:
            self._left_inputs.append(data)
        else:
            self._left[data.origin] += 1

    def evict(self, data: Imagined) -> None:
        self.back_up(data)
        self.streams.wait(data.used_until)
        data.resident = False

    def release(self, data: Imagined) -> None:
        self._spill(-data.type.nbytes * data.spilled)

    def copy(self, data: Imagined, layout: Layout, type: TensorType, *, resident: bool) -> Imagined:
        if not resident:
            self.back_up(data)
            return self.blank(type)
        made = Imagined(type, resident=True, saved=False)
        if data.resident:
            seconds = 2 * type.device_bytes / self._hardware.memory_bandwidth
            made.ready_at = data.used_until = self.streams.compute(seconds, data.ready_at)
        else:
            self.upload([made])
        return made

    def blank(self, type: TensorType) -> Imagined:
        self._spill(type.nbytes)
        return Imagined(type, spilled=True)

    def paste(self, target: Imagined, layout: Layout, data: Imagined, part: Layout) -> None:
        if data.resident and part == data.type.raw_layout:
            self.streams.wait(self._download(data))
            data.sent = False
        else:
            self.back_up(data)

    def take(
        self, data: Imagined, layout: Layout, rows: Imagined, type: TensorType, *, resident: bool
    ) -> Imagined:
        self.number(rows, 0)
        return self.copy(data, layout, type, resident=resident)

    def number(self, data: Imagined, guess: int) -> int:
        if not data.saved:
            self._current.from_device += data.type.nbytes
            self.streams.wait(self.streams.download(data.type, data.ready_at))
        return guess

    def run(self, step: Compute, inputs: list[Imagined]) -> list[Imagined]:
        if step not in self._seconds:
            self._seconds[step] = compute_seconds(step.graph, self._hardware)
        ready_at = max((data.ready_at for data in inputs), default=0.0)
        end = self.streams.compute(self._seconds[step], ready_at)
        self._ends.append(end)
        self._made[step] += 1
        for data in inputs:
            data.used_until = end
        for position in step.cost.donated:
            inputs[position].resident = False
        results = [
            Imagined(value.type, resident=True, saved=False, origin=(step, at), ready_at=end)
            for at, value in enumerate(step.graph.outputs)
        ]
        # A step that was held back is dispatched during the next, but the downloads are its own.
        current, self._current = self._current, self.steps.get(step, self._current)
        for data in results:
            if data.origin in self._leaving.results:
                self.send(data)
        self._current = current
        return results

    def wait(self, leaving: int) -> None:
        while len(self._ends) > leaving:
            self.streams.wait(self._ends.popleft())

    # What stands in for most turns of a long loop.

    def measure(self) -> tuple[Figures, tuple[float, ...]]:
        return replace(self._current), self.streams.measure()

    def repeat(self, since: tuple[Figures, tuple[float, ...]], times: int) -> None:
        """Counts what has happened `since` a measure that many times more."""
        (then, clock), now = since, self._current
        now.to_device += (now.to_device - then.to_device) * times
        now.from_device += (now.from_device - then.from_device) * times
        self.streams.repeat(clock, times)

    def _download(self, data: Imagined) -> float:
        """Starts the download, unless that has been done. Returns when it ends."""
        if not data.sent:
            self._current.from_device += data.type.nbytes
            data.sent, data.saved_at = True, self.streams.download(data.type, data.ready_at)
        return data.saved_at

    def _spill(self, nbytes: int) -> None:
        self._spilled += nbytes
        self.peak_spilled = max(self.peak_spilled, self._spilled)
