"""The loop that carries out a schedule's commands.

Device memory was reserved beforehand, so it never waits for room there. It takes the pool's lock
only to make or release a copy on the host.
"""

import time
import traceback
import types
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax

from accelbuf.compat import backend
from accelbuf.errors import BufferFreedError, OutOfBudgetError
from accelbuf.execution.reservation import Reservation
from accelbuf.execution.slicing import kernel_for
from accelbuf.execution.slots import Slot, Step
from accelbuf.execution.transfers import Transfers
from accelbuf.memory.allocator.state import Memory
from accelbuf.memory.device import kernels
from accelbuf.memory.device.compiling import Executable
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.transports.base import Transport
from accelbuf.scheduling import commands as c
from accelbuf.scheduling.commands import Command, Register
from accelbuf.tensor_type import TensorType

_PROFILED = {c.Run: "accelbuf.step", c.Upload: "accelbuf.upload", c.Finish: "accelbuf.spill"}

Action = Callable[..., None]


class Replay:
    def __init__(
        self,
        memory: Memory,
        transport: Transport,
        slots: list[Slot],
        blocks: Reservation,
        on_step: Callable[[int], object] | None,
    ) -> None:
        """`on_step` is called with each step's position in the program, as it is dispatched."""
        self._memory, self._transport, self._on_step = memory, transport, on_step
        self._slots, self._blocks = slots, blocks
        self._running: deque[Step] = deque()
        self._computed_until = 0.0
        self.transfers = Transfers(memory, transport, slots, blocks)
        self._actions = _bound(self._ACTIONS, self) | _bound(Transfers.ACTIONS, self.transfers)
        if jax.profiler.TraceAnnotation.is_enabled():
            self._actions |= {kind: _annotated(kind, self._actions[kind]) for kind in _PROFILED}

    def follow(self, commands: Sequence[Command]) -> None:
        actions = self._actions
        for command in commands:
            actions[type(command)](*command)

    def close(self) -> None:
        self.transfers.crew.close()
        self._actions.clear()  # the bound methods form a reference cycle with this object

    def abandon(self, *, explains: bool, is_atomic: bool = True) -> None:
        """Waits for every dispatched step after an error. With `explains`, a failed step raises."""
        while self._running:
            try:
                self._wait(1)
            except Exception as error:
                name = self._running.popleft().name
                if not explains:
                    continue
                self.abandon(explains=False)
                traceback.clear_frames(error.__traceback__)
                if backend.is_out_of_memory(error):
                    raise
                raise BufferFreedError(
                    f"{name.capitalize()} failed on the device, so the call has no results. "
                    f"{'Its arguments are as they were. ' * is_atomic}JAX said: {error}"
                ) from error

    def _run(
        self, step: Any, inputs: Sequence[Register], outputs: Sequence[Register], position: int
    ) -> None:
        if deferred.is_pending or self._memory.closed:
            deferred.check()
            self._memory.check_open()
        self._dispatch(step.cost.compiled, inputs, (), outputs)
        if self._on_step is not None:
            self._on_step(position)

    def _slice(self, target: Register, source: c.Part, whole: TensorType, growth: int) -> None:
        slot, transfers = self._slots[target], self.transfers
        if slot.array is None and slot.arriving is None:
            layout, rows = transfers.place(source)
            kernel, plain = kernel_for(self._transport, whole, source, layout, rows)
            if kernel.growth <= growth:
                slot.staged = None
                return self._dispatch(kernel, [source.array], plain, [target])
            # At this offset the view straddles the array's axes, and needs more memory than
            # planned.
            transfers.by_way_of_host(target, source)
        self._running.append(Step("", (), 0, 0.0))

    def _dispatch(
        self,
        executable: Executable,
        inputs: Sequence[Register],
        plain: Sequence[Any],
        outputs: Sequence[Register],
    ) -> None:
        slots, blocks, needs = self._slots, self._blocks, executable.needs
        arrays = []
        for register in inputs:
            slot = slots[register]
            arrays.append(slot.array if slot.arriving is None else self.transfers.arrived(slot))
        spares: Sequence[jax.Array] = ()
        if needs.spares:
            spares = self._spares(needs.spares, executable.growth)
        else:
            blocks.claim(executable.growth)
        start = time.perf_counter()
        made = executable.compiled(*arrays, *plain, *spares)
        dispatch = Step(needs.name, made, executable.growth, start)
        self._running.append(dispatch)
        for position in needs.donated:
            slot = slots[inputs[position]]
            if slot.maker is not None:
                slot.maker.heir = dispatch
            dispatch.temporaries += slot.type.device_bytes
            slot.array, slot.maker, slot.shared = None, None, False
        for register, array, type in zip(outputs, made, executable.outputs, strict=False):
            slot = slots[register]
            slot.array, slot.type, slot.maker = array, type, dispatch
            dispatch.temporaries -= type.device_bytes
        self.transfers.log("run", needs.name, start, executable.peak_bytes)

    def _spares(self, kinds: Sequence[TensorType], growth: int) -> list[jax.Array]:
        taken = [self._blocks.take(kind, may_be_mapped=False) for kind in kinds]
        self._blocks.claim(growth)
        pairs = zip(kinds, taken, strict=True)
        return [kernels.zeros(kind) if idle is None else idle.array for kind, idle in pairs]

    def _wait(self, count: int, is_last: bool = False) -> None:
        for _ in range(count):
            dispatch = self._running[0]
            witness: Any = dispatch.witness()
            if witness is not None:
                witness.block_until_ready()
            self._running.popleft()
            self._blocks.used -= dispatch.temporaries
            dispatch.arrays, dispatch.heir = (), None
            if dispatch.name:
                start = max(dispatch.started, self._computed_until)
                self._computed_until = self.transfers.log("compute", dispatch.name, start, 0)

    def _shift(self, target: Register, source: Register, by: int) -> None:
        self._slots[target].shift = self._slots[source].shift + by

    def _locate(
        self,
        target: Register,
        source: Register,
        counter: Register,
        ahead: int,
        starts: Sequence[int],
        stride: int,
    ) -> None:
        slots = self._slots
        slots[target].shift = slots[source].shift + starts[slots[counter].shift + ahead] * stride

    def _seek(self, target: Register, number: Register, most: int, stride: int) -> None:
        self._slots[target].shift += min(max(self._number(number), 0), most) * stride

    def _rename(self, sources: Sequence[Register], targets: Sequence[Register]) -> None:
        slots, moved = self._slots, []
        for source in sources:
            moved.append(slots[source])
            slots[source] = Slot()
        for target, slot in zip(targets, moved, strict=True):
            slots[target] = slot

    def _repeat(self, body: Sequence[Command], times: int, between: c.Rename) -> None:
        for _ in range(times - 1):
            self.follow(body)
            self._rename(*between)
            deferred.check()
        self.follow(body)

    def _while(
        self, test: Sequence[Command], flag: Register, body: Sequence[Command], counted: int
    ) -> None:
        self.follow(test)
        while self._number(flag):
            deferred.check()
            self.follow(body)
            self.follow(test)

    def _branch(
        self, index: Register, branches: Sequence[Sequence[Command]], _: int | None
    ) -> None:
        self.follow(branches[min(max(self._number(index), 0), len(branches) - 1)])

    def _refuse(self, message: str) -> None:
        raise OutOfBudgetError(message)

    def _number(self, register: Register) -> int:
        return int(self._slots[register].fetched)

    _ACTIONS: ClassVar[dict[type, Action]] = {
        c.Run: _run,
        c.Slice: _slice,
        c.Wait: _wait,
        c.Shift: _shift,
        c.Locate: _locate,
        c.Seek: _seek,
        c.Rename: _rename,
        c.Repeat: _repeat,
        c.While: _while,
        c.Branch: _branch,
        c.Refuse: _refuse,
    }


def _bound(methods: dict[type, Action], owner: object) -> dict[type, Action]:
    return {kind: types.MethodType(method, owner) for kind, method in methods.items()}


def _annotated(kind: type, action: Action) -> Action:
    def annotated(*fields: Any) -> None:
        name = f"{_PROFILED[kind]} {fields[0].label}" if kind is c.Run else _PROFILED[kind]
        with jax.profiler.TraceAnnotation(name):
            action(*fields)

    return annotated
