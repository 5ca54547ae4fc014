"""Runs a function that does not fit: leases its arguments, replays a schedule, and commits."""

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from accelbuf.buffers import intake
from accelbuf.cache import Cache
from accelbuf.compat import backend
from accelbuf.errors import AccelbufError
from accelbuf.execution.lease import Lease, standing
from accelbuf.execution.session import Session
from accelbuf.layout.strided import Layout
from accelbuf.memory.allocator.state import Memory
from accelbuf.memory.allocator.storage import Storage
from accelbuf.memory.device import admission, moves
from accelbuf.memory.device.admission import CrowdedError, Needs, refusal
from accelbuf.memory.device.launch import bring_in
from accelbuf.memory.device.recovery import Relief
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.operations import placing, reading
from accelbuf.memory.tiers.lent import lent
from accelbuf.memory.tiers.media import Medium
from accelbuf.planning.ir.program import Row
from accelbuf.render.progress import progress
from accelbuf.run.debugging import check_values
from accelbuf.run.programs import Programs
from accelbuf.run.views import from_zero
from accelbuf.scheduling.cells import Standing
from accelbuf.scheduling.commands import Tier
from accelbuf.scheduling.scheduler import Schedule, Start
from accelbuf.tensor_type import local_devices

_MOST_SCHEDULES = 16
_LENT = Standing(tier=Tier.LENT)
_LOST = "{} ran under atomic=False, so its state is lost. Restore it from a checkpoint."


class _Arguments(NamedTuple):
    storages: list[Storage]  # distinct; these take the first registers, and `lent` the next
    lent: list[Medium]
    arrays: tuple[int, ...]  # each input's array number, as in `Start.arrays`
    layouts: tuple[Layout | None, ...]
    shifts: list[int]  # each view's offset in its storage, in elements
    targets: dict[int, Medium]


class CutCall:
    def __init__(self, programs: Programs) -> None:
        self._programs, self._trace = programs, programs.trace
        self._scheduler = programs.scheduler(programs.cut())
        self._schedules: Cache[Start, Schedule] = Cache(_MOST_SCHEDULES)
        self._needs = Needs(f"a step of {self._trace.name}", local_devices(self._trace.base))
        self._has_run = self._has_succeeded = False
        self._largest_step = max(
            (s.peak_bytes for s in self._scheduler.program.computes()), default=0
        )
        has_effects = any(op.effectful for op in self._trace.graph.ops)
        self._is_repeatable = self._trace.base.is_fully_addressable and not has_effects

    def run(
        self, memory: Memory, leaves: list[Any], targets: Mapping[int, Medium]
    ) -> list[Storage | None]:
        """Runs the call to completion, and returns its results other than the new state.

        A result that was written straight to its entry in `targets` is None. If the device runs out
        of memory while the arguments are intact, the run is repeated.
        """
        trace, arguments, relief = self._trace, self._arguments(memory, leaves, targets), None
        with contextlib.ExitStack() as cleanup:
            on_step = None if self._has_run else self._progress(cleanup)
            while True:
                try:
                    results = self._in_turn(memory, arguments, on_step)
                    break
                except Exception as error:
                    state = [leaves[at]._storage for at in trace.updated]
                    if not self._programs.atomic and any(storage.fate for storage in state):
                        error.add_note(_LOST.format(trace.name))
                        raise
                    if isinstance(error, AccelbufError) or not backend.is_out_of_memory(error):
                        raise
                    relief = relief or Relief(memory, self._needs, self._largest_step)
                    relief.make_room(error, repeatable=self._is_repeatable)
        count, self._has_succeeded = len(trace.updated), True
        with placing.abandoning(results[count:]):
            for storage in results[:count]:
                if storage.pins:
                    bring_in(memory, [storage])
        made: list[Storage | None] = [*results[count:]]
        for at in sorted(arguments.targets):
            made.insert(at, None)
        return made

    def _progress(self, cleanup: contextlib.ExitStack) -> Callable[[int], object]:
        """Opens a progress bar for the first run, which is slow since it reads the weights."""
        self._has_run, steps = True, len(self._scheduler.program.work)
        name = f"Loading and running {self._trace.name}"
        bar = cleanup.enter_context(progress(name, steps, unit=" steps"))
        return lambda position: bar.update(position + 1 - bar.n)

    def _arguments(
        self, memory: Memory, leaves: list[Any], targets: Mapping[int, Medium]
    ) -> _Arguments:
        trace = self._trace
        numbers: dict[Storage, int] = {}
        arrays, layouts, shifts = [], [], []
        for at in trace.stored:
            buffer, layout = leaves[at], None
            if buffer._layout is not None:
                reading.check_complete(buffer._storage)
                layout, shift = from_zero(buffer, trace.absorbed.get(at))
                shifts += [] if layout is None else [shift]
            arrays.append(numbers.setdefault(buffer._storage, len(numbers)))
            layouts.append(layout)
        values = [leaves[at] for at in trace.plain] + trace.constants
        media = [lent(intake.lendable(x, "An argument", memory.host.budget // 2)) for x in values]
        arrays += range(len(numbers), len(numbers) + len(media))
        layouts += [None] * len(media)
        direct = {at: x for at, x in targets.items() if at in self._scheduler.written_in_parts}
        return _Arguments(list(numbers), media, tuple(arrays), tuple(layouts), shifts, direct)

    def _in_turn(
        self, memory: Memory, arguments: _Arguments, on_step: Callable[[int], object] | None
    ) -> list[Storage]:
        """Runs one cut call per pool at a time. It releases its lease while it waits for room."""
        while not memory.program_lock.acquire(timeout=0.05):
            deferred.check()
        try:
            deadline = time.monotonic() + admission.PIN_PATIENCE
            while True:
                with Lease(memory, arguments.storages, self._needs.devices) as lease:
                    rows = self._rows(lease, arguments) if self._scheduler.row_types else {}
                    schedule = self._schedule(memory, lease, arguments, rows)
                    if schedule.peak > schedule.start.room:
                        self._check_pins(memory, schedule, arguments.storages, deadline)
                    else:
                        with contextlib.suppress(CrowdedError):
                            return self._replay(memory, lease, schedule, arguments, rows, on_step)
                with memory:
                    memory.wait()
        finally:
            memory.program_lock.release()

    def _rows(self, lease: Lease, arguments: _Arguments) -> dict[Row, Storage]:
        """Holds the storages of those layers and bands that may be resident on their own."""
        (storages, media, arrays, layouts, *_), scheduler = arguments, self._scheduler
        standings = [*map(standing, storages), *[_LENT] * len(media)]
        rows = scheduler.kept_rows(arrays, layouts, standings)
        wanted = [(storages[arrays[r.input]], r[1:], scheduler.row_types[r]) for r in rows]
        return dict(zip(rows, lease.hold_rows(wanted), strict=True))

    def _schedule(
        self, memory: Memory, lease: Lease, arguments: _Arguments, rows: dict[Row, Storage]
    ) -> Schedule:
        storages, media, arrays, layouts, shifts, targets = arguments
        for position in self._scheduler.given:
            if (storage := storages[arrays[position]]).mapped and not storage.pins:
                moves.evict(storage)  # XLA cannot take memory that it does not own as a donation
        viewed = {n for n, layout in zip(arrays, layouts, strict=True) if layout} if shifts else ()
        given = {arrays[at] for at in self._scheduler.given}
        is_atomic = self._programs.atomic or backend.checks_values()
        forfeited = () if is_atomic else {arrays[at] for at in self._scheduler.state}
        standings = [
            standing(s, is_viewed=n in viewed, is_given=n in given, may_forfeit=n in forfeited)
            for n, s in enumerate(storages)
        ]
        types = [s.type for s in storages] + self._programs.inputs[len(self._trace.stored) :]
        standings += [_LENT] * len(media)
        start = Start(
            lease.room(),
            memory.host.budget,
            tuple(types),
            tuple(standings),
            arrays,
            layouts,
            frozenset(row for row, storage in rows.items() if storage.array is not None),
            frozenset(row for row, storage in rows.items() if storage.host is not None),
            tuple(targets),
        )
        return self._schedules.get(start, lambda: self._scheduler.schedule(start))

    def _check_pins(
        self, memory: Memory, schedule: Schedule, storages: list[Storage], deadline: float
    ) -> None:
        """Raises if pinned buffers leave too little room, unless another thread may unpin them."""
        with memory:
            if time.monotonic() > deadline or not memory.others_pin():
                account = memory.ledger.accounts_of(self._needs.devices)[0]
                need = schedule.peak - sum(s.type.device_bytes for s in storages if s.pins)
                raise refusal(memory, self._needs.name, need, account, list(account.pinned))

    def _replay(
        self,
        memory: Memory,
        lease: Lease,
        schedule: Schedule,
        arguments: _Arguments,
        rows: dict[Row, Storage],
        on_step: Callable[[int], object] | None,
    ) -> list[Storage]:
        storages, media, arrays, _, shifts, targets = arguments
        name, hardware = self._trace.name, self._scheduler.hardware
        if schedule.disk_growth:
            memory.spill.check_room(schedule.disk_growth, name, hardware.disk_bytes)
        # A table's hot rows are cached only from the second call on: a single call gains nothing.
        slabs = lease.hold_slabs(schedule) if schedule.lookups and self._has_succeeded else {}
        beside = sum(slab.type.device_bytes + scratch for _, slab, scratch in slabs.values())
        self._has_succeeded, types = False, self._programs.outputs
        blocks = lease.reserve(self._needs.name, schedule.peak + beside)
        transport = self._scheduler.transport
        session = Session(memory, transport, lease, schedule, blocks, on_step, name)
        with session, contextlib.nullcontext() if self._programs.atomic else deferred.sealed():
            state = [storages[arrays[at]] for at in self._scheduler.state]
            session.run(storages, media, shifts, rows, slabs, types, state, targets)
            if backend.checks_values():
                check_values(self._trace, types, session.readers(types))
            return session.commit(types, state)
