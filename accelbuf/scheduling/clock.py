"""Simulates the replay of a schedule, to count the bytes it moves and model the time it takes."""

from __future__ import annotations

import copy
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from accelbuf.layout.strided import Layout
from accelbuf.memory import limits
from accelbuf.planning.ir.graph import Graph
from accelbuf.planning.rules.costs import compute_seconds
from accelbuf.scheduling import commands as c
from accelbuf.scheduling.commands import Command, Part, Register, Tier
from accelbuf.scheduling.scheduler import Schedule, Scheduler, Start
from accelbuf.scheduling.streams import Stream, Streams
from accelbuf.tensor_type import TensorType

_ON_DISK = Tier.DISK, Tier.FILE, Tier.TARGET
_SAMPLED = 2  # iterations of a loop that are simulated; the rest are extrapolated from the last


@dataclass(eq=False, slots=True)
class _Dispatch:
    """A running step. If all its outputs were donated, a wait is for `heir`, which took them."""

    end: float
    outputs: int
    heir: _Dispatch | None = None


@dataclass(slots=True)
class _Slot:
    resident: bool = False
    tier: Tier | None = None
    held: int = 0  # bytes taken on the host, or in the spill file if the tier is `DISK`
    file_ratio: float = 1.0
    ready_at: float = 0.0
    written_at: float = 0.0
    staged_at: float | None = None
    leaving: tuple[float, Part] | None = None
    maker: _Dispatch | None = None


class Clock:
    """Simulates a schedule: a `cond`'s usual or longest branch, a `while_loop`'s bound or once."""

    def __init__(self, scheduler: Scheduler, schedule: Schedule) -> None:
        self._scheduler, self.schedule = scheduler, schedule
        self._has_link = scheduler.transport.has_link
        self.streams = Streams(scheduler.hardware, has_link=self._has_link)
        self.to_device: Counter[int] = Counter()  # bytes, by the position of the outermost step
        self.from_device: Counter[int] = Counter()
        self.disk: Counter[str] = Counter()  # bytes "read" and "written"
        self._on_host = self._on_disk = self.peak_host = self.peak_disk = self.peak_spilled = 0
        self._in_files = 0  # the part of `_on_disk` that is in users' files
        self._slots: defaultdict[Register, _Slot] = defaultdict(_Slot)
        self._running: deque[_Dispatch] = deque()
        self._fetched: dict[Register, int] = {}  # bytes that each `Fetch` brought to the host
        self._seconds: dict[Graph, float] = {}
        start = schedule.start
        for register, (type, standing) in enumerate(
            zip(start.types, start.standings, strict=True), 1
        ):
            self._slots[register].resident = standing.resident
            if standing.tier in (Tier.FILE, Tier.CACHED):
                self._slots[register].file_ratio = standing.file_ratio
                nbytes = round(type.nbytes * standing.file_ratio)
                self._on_disk += nbytes
                self._in_files += nbytes * (not standing.spilled)
            self._place(register, type, standing.tier)
        for row in start.rows:
            self._slots[schedule.rows[row]].resident = True
        for row, type in schedule.apart.items():
            tier = Tier.CACHED if row in start.cached_rows else Tier.FILE
            self._place(schedule.rows[row], type, tier)
            stack = start.standings[start.arrays[row.input]]
            self._slots[schedule.rows[row]].file_ratio = stack.file_ratio
        for at, register in schedule.targets.items():
            type = scheduler.program.types[scheduler.program.outputs[at].index]
            self._on_disk += type.nbytes
            self._in_files += type.nbytes
            self._place(register, type, Tier.TARGET)
        free = limits.host_memory_on(scheduler.hardware)
        kept = limits.page_locked_kept(limits.page_locked_limit(free, min(start.host_room, free)))
        self._pageable = max(1 - kept / max(self._on_host, 1), 0)  # share not page-locked
        self._follow(schedule.commands)
        self.peak_host += min(schedule.read_room, max(start.host_room - self.peak_host, 0))

    def next_start(self) -> Start:
        """Where the arguments lie at the start of the next call, if it is given the same ones."""
        start, outputs, slots = self.schedule.start, self.schedule.outputs, self._slots
        registers = list(range(1, len(start.types) + 1))
        for at, output in zip(self._scheduler.state, outputs, strict=False):
            registers[start.arrays[at]] = output
        standings, given = [], {start.arrays[at] for at in self._scheduler.given}
        for number, (old, register) in enumerate(zip(start.standings, registers, strict=True)):
            slot = slots[register]
            now = old._replace(resident=slot.resident or old.pinned, tier=slot.tier)
            if slot.tier is Tier.DISK and number not in given:
                now = now._replace(tier=Tier.FILE, spilled=True)
            standings.append(old if old.tier is Tier.LENT else now)
        rows = self.schedule.rows.items()
        return start._replace(
            standings=tuple(standings),
            rows=frozenset(row for row, at in rows if slots[at].resident),
            cached_rows=frozenset(row for row, at in rows if slots[at].tier is Tier.CACHED),
        )

    def _follow(self, commands: Sequence[Command]) -> None:
        for command in commands:
            slots, streams = self._slots, self.streams  # read each time: a `Branch` replaces both
            match command:
                case c.Run(step, inputs, outputs):
                    if (graph := step.graph) not in self._seconds:
                        self._seconds[graph] = compute_seconds(graph, self._scheduler.hardware)
                    donated = [inputs[at] for at in step.cost.donated]
                    self._dispatch(self._seconds[graph], inputs, outputs, donated)
                case c.Slice(target, source) if slots[target].resident:
                    self._running.append(_Dispatch(0.0, 1))
                case c.Slice(target, source):
                    rate = self._scheduler.hardware.memory_bandwidth
                    self._dispatch(
                        2 * source.type.device_bytes / rate, [source.array], [target], []
                    )
                case c.Wait(count):
                    for _ in range(count):
                        dispatch = self._running.popleft()
                        while not dispatch.outputs and dispatch.heir:
                            dispatch = dispatch.heir
                        streams.wait(dispatch.end)
                case c.Read(target, source):
                    self._stage(target, source)
                case c.Upload(loads, position):
                    for target, source, _ in loads:
                        self._upload(target, source, position)
                case c.Download():
                    self._download(command)
                case c.Finish(ticket, durable):
                    self._finish(slots[ticket], durable=durable)
                case c.Fetch():
                    self._fetch(*command)
                case c.Rename(sources, targets):
                    moved = [slots.pop(register, _Slot()) for register in sources]
                    slots.update(zip(targets, moved, strict=True))
                case c.While(test, _, body, counted):
                    self._follow(test)
                    self._repeat([*body, *test], counted)
                case c.Branch(_, branches, usual):
                    self._take_longest(branches, usual)
                case c.Repeat(body, times, between):
                    self._repeat(body, times, [between])
                case _:
                    self._record(command)

    def _fetch(self, target: Register, source: Part, position: int) -> None:
        slot, self._fetched[target] = self._slots[source.array], source.type.nbytes
        if slot.tier is None:
            self.from_device[position] += source.type.nbytes
            self.streams.wait(self.streams.download(_each(source.type), slot.ready_at))
        elif slot.tier in _ON_DISK:
            self.streams.wait(self._disk("read", slot, source.type.nbytes, slot.written_at))

    def _repeat(self, body: Sequence[Command], times: int, between: Sequence[Command] = ()) -> None:
        for _ in range(min(times, _SAMPLED) - 1):
            self._follow([*body, *between])
        since, before = self.streams.measure(), [each.copy() for each in self._counters()]
        self._follow(body)
        more = max(times - _SAMPLED, 0)
        self.streams.repeat(since, more)
        for now, then in zip(self._counters(), before, strict=True):
            now.update({at: nbytes * more for at, nbytes in (now - then).items()})

    def _counters(self) -> list[Counter[Any]]:
        return [self.to_device, self.from_device, self.disk]

    def _take_longest(self, branches: Sequence[Sequence[Command]], usual: int | None) -> None:
        """Simulates each branch on a copy of the state, then keeps the usual or the longest one."""
        start, ends = vars(self).copy(), {}
        for at, commands in enumerate(branches):
            if not any(type(command) is c.Refuse for command in commands):
                vars(self).update(start)
                self.streams, self._running = self.streams.fork(), self._running.copy()
                self.to_device, self.from_device, self.disk = map(copy.copy, self._counters())
                self._slots = defaultdict(_Slot, {r: copy.copy(x) for r, x in self._slots.items()})
                self._follow(commands)
                ends[at] = vars(self).copy()
        vars(self).update(
            ends[max(ends, key=lambda at: (at == usual, ends[at]["streams"].seconds))]
        )
        for peak in ("peak_host", "peak_disk", "peak_spilled"):
            setattr(self, peak, max(end[peak] for end in ends.values()))

    def _record(self, command: Command) -> None:
        slots = self._slots
        match command:
            case c.Free(targets):
                for target in targets:
                    slots[target].resident = False
            case c.Drop(targets):
                for target in targets:
                    self._vacate(slot := slots[target], None)
                    slot.staged_at = None
                    if not slot.resident:
                        del slots[target]
            case c.Blank(target, type, tier):
                self._place(target, type, tier)
            case c.Cache(target, type) if (slot := slots[target]).tier is Tier.FILE:
                slot.written_at = self._disk("read", slot, type.nbytes, slot.written_at)
                self._place(target, type, Tier.CACHED)
            case c.Uncache(target):
                self._vacate(slots[target], Tier.FILE)
            case c.Share(target, source):
                slots[target].tier = slots[source].tier
            case c.Recycle(target, source):
                old, new = slots[source], slots[target]
                new.tier, new.held, old.held = old.tier, old.held, 0
            case c.Patch(target, _, _, windows):
                slot, nbytes = slots[target], self._fetched[windows]
                # A patch reads the old values, saves them in the journal, and writes the new ones.
                end = self._disk("read", slot, nbytes, slot.written_at)
                end = self.streams.copy(Stream.WRITER, 3 * nbytes, end)
                self.streams.wait(self._disk("written", slot, nbytes, end))
            case c.Copy(source, target):
                old, new, nbytes = slots[source.array], slots[target.array], source.type.nbytes
                end = self._disk("read", old, nbytes, old.written_at)
                end = self.streams.copy(Stream.WRITER, nbytes, end)
                new.written_at = self._disk("written", new, nbytes, end)

    def _disk(self, what: str, slot: _Slot, nbytes: int, after: float) -> float:
        nbytes = round(nbytes * slot.file_ratio) if slot.tier in _ON_DISK else 0
        self.disk[what] += nbytes
        return self.streams.disk(nbytes, after)

    def _place(self, register: Register, type: TensorType, tier: Tier | None) -> None:
        slot = self._slots[register]
        slot.tier, slot.held = tier, type.nbytes * (tier in (Tier.HOST, Tier.DISK, Tier.CACHED))
        self._count(slot, 1)
        self.peak_host = max(self.peak_host, self._on_host)
        self.peak_disk = max(self.peak_disk, self._on_disk)
        self.peak_spilled = max(self.peak_spilled, self._on_host + self._on_disk - self._in_files)

    def _vacate(self, slot: _Slot, left: Tier | None) -> None:
        self._count(slot, -1)
        slot.tier, slot.held = left, 0

    def _count(self, slot: _Slot, sign: int) -> None:
        if slot.tier is Tier.DISK:
            self._on_disk += sign * slot.held
        else:
            self._on_host += sign * slot.held

    def _dispatch(
        self,
        seconds: float,
        inputs: Sequence[Register],
        outputs: Sequence[Register],
        donated: Sequence[Register],
    ) -> None:
        slots = self._slots
        end = self.streams.compute(seconds, max((slots[r].ready_at for r in inputs), default=0.0))
        self._running.append(dispatch := _Dispatch(end, len(outputs)))
        for slot in map(slots.__getitem__, donated):
            if slot.maker is not None:
                slot.maker.outputs, slot.maker.heir = slot.maker.outputs - 1, dispatch
            slot.resident, slot.maker = False, None
        for slot in map(slots.__getitem__, outputs):
            slot.resident, slot.ready_at, slot.maker = True, end, dispatch

    def _stage(self, target: Register, source: Part) -> float:
        """Simulates the host's read of an upload's source, and returns the time when it ends."""
        slot, array = self._slots[target], self._slots[source.array]
        if slot.staged_at is None and not slot.resident:
            nbytes = source.type.nbytes * self._is_gathered(array.tier, source)
            if array.tier in _ON_DISK and self._scheduler.hardware.disk_bandwidth:
                self.streams.copy(Stream.READER, nbytes, 0.0)  # a disk thread copies as it reads
                nbytes = 0
            read_at = self._disk("read", array, source.type.nbytes, array.written_at)
            slot.staged_at = self.streams.copy(Stream.READER, nbytes, read_at)
        return slot.staged_at or 0.0

    def _upload(self, target: Register, source: Part, position: int) -> None:
        slot = self._slots[target]
        if not slot.resident:
            self.to_device[position] += source.type.upload_bytes
            array = self._slots[source.array]
            is_divided = limits.is_worth_dividing(array.held, source.type.nbytes)
            pageable = self._pageable_share(array.tier if is_divided else None, source)
            read_at = self._stage(target, source)
            slot.ready_at = self.streams.upload(_each(source.type), read_at, pageable)
            slot.resident, slot.staged_at, slot.maker = True, None, None

    def _download(self, command: c.Download) -> None:
        source, target, ticket, tier, position = command
        if tier is not None:
            if self._slots[source].tier is not None:
                return
            self._place(source, target.type, tier)
        self.from_device[position] += target.type.nbytes
        end = self.streams.download(_each(target.type), self._slots[source].ready_at)
        self._slots[ticket].leaving = end, target

    def _finish(self, slot: _Slot, *, durable: bool) -> None:
        if slot.leaving is not None:
            (end, target), slot.leaving = slot.leaving, None
            array = self._slots[target.array]
            self.streams.wait(end)
            nbytes = target.type.nbytes * self._pageable_share(array.tier, target)
            end = self.streams.copy(Stream.WRITER, nbytes, 0.0)
            array.written_at = self._disk("written", array, target.type.nbytes, end)
            self.streams.wait(array.written_at * durable)

    def _pageable_share(self, tier: Tier | None, part: Part) -> float:
        """The fraction of a transfer that the host copies between pageable and locked memory.

        With no link, the transfer itself is the copy.
        """
        may_be_locked = _is_run(part) and tier in (Tier.HOST, Tier.CACHED)
        return self._has_link * (self._pageable if may_be_locked else 1)

    def _is_gathered(self, tier: Tier | None, part: Part) -> bool:
        """Whether a part must be copied into a contiguous host array before XLA can upload it."""
        return self._has_link and not (_is_run(part) and tier not in _ON_DISK)


def repeated(scheduler: Scheduler, first: Clock) -> Clock:
    """The clock of the next call, which starts from what `first` left behind."""
    start = first.next_start()
    return first if start == first.schedule.start else Clock(scheduler, scheduler.schedule(start))


def _each(type: TensorType) -> float:
    """The bytes that a transfer of this type puts on each device's own link."""
    return type.upload_bytes / len(type.devices)


def _is_run(part: Part) -> bool:
    shape, strides = part.layout.shape, part.layout.strides
    axes = zip(shape, strides, Layout.dense(shape).strides, strict=True)
    return not part.rows and all(size <= 1 or own == dense for size, own, dense in axes)
