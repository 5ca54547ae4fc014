"""Runs a function that does not fit: leases its arguments, walks its program, and commits."""

import contextlib
from typing import Any

from accelbuf.buffers import intake
from accelbuf.errors import BufferFreedError
from accelbuf.execution.dry_run import Imagined
from accelbuf.execution.executor import Executor, standing
from accelbuf.execution.schedule import Place
from accelbuf.memory.books.ledger import Account
from accelbuf.memory.books.state import Memory
from accelbuf.memory.books.storage import Storage
from accelbuf.memory.device import admission
from accelbuf.memory.device.admission import Needs, refusal
from accelbuf.memory.device.recovery import Relief
from accelbuf.memory.operations import placing, reading
from accelbuf.memory.tiers.lent import lent
from accelbuf.render.progress import progress
from accelbuf.run.debugging import check_values
from accelbuf.run.programs import Programs
from accelbuf.run.views import raw_layout
from accelbuf.tensor_type import TensorType, local_devices


class CutCall:
    def __init__(self, programs: Programs, budget: int) -> None:
        self._programs, self._trace = programs, programs.trace
        self._schedule = programs.schedule(programs.cut(budget))
        self._devices = local_devices(self._trace.base)
        self._has_run = False

    def run(
        self, memory: Memory, leaves: list[Any], cleanup: contextlib.ExitStack, *, waits: bool
    ) -> list[Storage]:
        """The results, but for the new state. It `waits` if any argument is to be given up.

        The arguments are intact until the end, so a run in which the device ran out is repeated.
        """
        trace, schedule = self._trace, self._schedule
        places = self._places(memory, leaves, cleanup)
        state = [leaves[at]._storage for at in trace.updated]
        # A first run is the one that reads the checkpoint.
        bar = progress(
            f"Loading and running {trace.name}",
            len(schedule.program.work),
            unit=" steps",
            shown=not self._has_run,
        )
        on_step, self._has_run = cleanup.enter_context(bar).update, True
        account, relief = memory.ledger.accounts_of(self._devices)[0], None
        while True:
            executor = Executor(memory, account, on_step, pipelined=schedule.pipelined)
            try:
                return self._attempt(memory, account, executor, places, state, waits=waits)
            except BufferFreedError:
                if (error := executor.out_of_memory()) is None:
                    raise
            most = max(step.peak_bytes for step in schedule.program.computes())
            relief = relief or Relief(memory, Needs(f"a step of {trace.name}", self._devices), most)
            has_effects = any(op.effectful for op in trace.graph.ops)
            relief.make_room(error, repeatable=trace.base.is_fully_addressable and not has_effects)

    def _attempt(
        self,
        memory: Memory,
        account: Account,
        executor: Executor,
        places: list[Place],
        state: list[Storage],
        *,
        waits: bool,
    ) -> list[Storage]:
        schedule, inputs = self._schedule, [place.array for place in places]
        with executor.leasing(inputs):
            room = self._room(memory, account, executor, places)
            executor.start(inputs, schedule.leaving(room, places, standing))
            results = schedule.run(executor, room, places)
            # An accelerator may have run out in the last steps, and can still try again.
            if waits or schedule.pipelined:
                executor.finish()
            check_values(self._trace, results)
            with placing.exchanging(memory, state, results[: len(state)]):
                for storage, type in zip(results, self._programs.outputs, strict=True):
                    executor.claim(storage, type)
        return results[len(state) :]

    def _places(
        self, memory: Memory, leaves: list[Any], cleanup: contextlib.ExitStack
    ) -> list[Place]:
        trace, places = self._trace, []
        for at in trace.stored:
            buffer = leaves[at]
            if buffer._layout is not None:
                reading.check_complete(buffer._storage)
            layout = buffer._layout and raw_layout(buffer, trace.windows.get(at))
            places.append(Place(buffer._storage, layout))
        for value in [leaves[at] for at in trace.plain] + trace.constants:
            type = self._programs.inputs[len(places)]
            places.append(Place(_stand_in(memory, value, type, cleanup)))
        return places

    def _room(
        self, memory: Memory, account: Account, executor: Executor, places: list[Place]
    ) -> int:
        """The budget less what is pinned. Raises, before anything runs, if that is too little."""
        waited = 0.0
        while True:
            outside = executor.pinned_outside()
            room = memory.budget - sum(storage.type.device_bytes for storage in outside)
            if not account.pinned:
                return room
            arrays = {s: Imagined.of(s.type, standing(s)) for s, _ in places}
            peak = self._schedule.rehearse(room, [Place(arrays[s], at) for s, at in places]).peak
            if peak <= room:
                return room
            with memory:
                if waited > admission.PIN_PATIENCE or not memory.others_pin():
                    pinned = list(account.pinned)
                    need = peak - sum(s.type.device_bytes for s in pinned if s not in outside)
                    raise refusal(memory, f"a step of {self._trace.name}", need, account, pinned)
                waited += memory.wait()


def _stand_in(
    memory: Memory, value: Any, type: TensorType, cleanup: contextlib.ExitStack
) -> Storage:
    """A storage for the length of a call, over a caller's array."""
    raw = intake.lendable(value, "An argument", memory.host.budget // 2)
    storage = placing.register(memory, type, None, lent(raw))
    cleanup.callback(placing.release, storage)
    return storage
