"""A function at one signature: takes a call's leaves, and gives its result."""

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from accelbuf.buffers import intake
from accelbuf.buffers.buffer import TPUTensorBuffer, check_writable
from accelbuf.errors import StateError, UsageError
from accelbuf.execution.dry_run import DryRun, Imagined
from accelbuf.execution.executor import Executor
from accelbuf.execution.machine import Cell
from accelbuf.execution.walk import Walk
from accelbuf.memory.books.state import Memory
from accelbuf.memory.books.storage import Residency, Storage
from accelbuf.memory.device.admission import PIN_PATIENCE, check_usable, refusal
from accelbuf.memory.device.compiling import Executable
from accelbuf.memory.device.launch import launch, launch_small
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.operations import placing, reading
from accelbuf.memory.tiers.host import JaxCopy
from accelbuf.memory.tiers.media import InMemory
from accelbuf.planning.program import Program
from accelbuf.pool import MemoryPool
from accelbuf.render.progress import progress
from accelbuf.run.arguments import Role, plain_argument
from accelbuf.run.programs import Form, Programs
from accelbuf.run.views import raw_layout, route
from accelbuf.tensor_type import TensorType, local_devices
from accelbuf.trees import call_site

_MOST_VARIANTS = 16


class Specialised:
    def __init__(self, programs: Programs, budget: int) -> None:
        trace, donated = programs.trace, programs.donated
        self._trace, self._budget, self._programs = trace, budget, programs
        roles = [leaf.role for leaf in trace.leaves]
        self._donated = [at for at in donated if roles[at] in (Role.BUFFER, Role.VIEW)]
        self._given = trace.updated + [at for at in self._donated if roles[at] is Role.BUFFER]
        stored = set(trace.stored)
        # Launching checks the storages that it is given. These leaves it would not see.
        self._unseen = [
            at
            for at, role in enumerate(roles)
            if role is Role.VIEW or (role is Role.BUFFER and at not in stored)
        ]
        self._has_run = False
        self._variants: dict[tuple[Form, ...], Executable | None] = {}
        self._whole = None if programs.has_views else programs.whole(programs.plain_forms, budget)
        self._is_simple = not (self._given or self._donated or self._unseen or programs.has_views)

    @functools.cached_property
    def _program(self) -> Program:
        return self._programs.cut(self._budget)

    def __call__(self, pool: MemoryPool, leaves: list[Any]) -> Any:
        trace, executable, memory = self._trace, self._whole, pool._memory
        if message := memory.adviser.message:
            memory.adviser.message = None
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        if self._is_simple and executable is not None:
            inputs = [leaves[at]._storage for at in trace.stored]
            plain = self._plain(memory, leaves) if trace.plain or trace.constants else ()
            with deferred:
                return self._result(pool, launch_small(memory, executable, inputs, plain))
        memory.check_open()
        self._check(memory, leaves)
        routes = None
        if self._programs.has_views:
            types = self._programs.inputs
            pairs = zip(trace.stored, types, strict=False)
            routes = [route(leaves[at], t, trace.windows.get(at), self._budget) for at, t in pairs]
            executable = self._variant(tuple(each.form for each in routes))
        program = self._program if executable is None else None
        fate = f"was donated to {trace.name} at {call_site()}" if self._donated else None
        with deferred:
            with contextlib.ExitStack() as cleanup:
                if program is not None:
                    outputs = self._run_cut(memory, program, leaves, cleanup)
                else:
                    assert executable is not None
                    outputs = self._run_whole(memory, executable, leaves, routes, fate, cleanup)
            for at in self._donated:
                if leaves[at]._layout is not None:
                    leaves[at]._end(fate)
                else:
                    with memory:
                        memory.end(leaves[at]._storage, fate or "")
            return self._result(pool, outputs)

    def _variant(self, forms: tuple[Form, ...]) -> Executable | None:
        try:
            return self._variants[forms]
        except KeyError:
            if len(self._variants) >= _MOST_VARIANTS:
                self._variants = {}
            found = self._variants[forms] = self._programs.whole(forms, self._budget)
            return found

    def _check(self, memory: Memory, leaves: list[Any]) -> None:
        trace = self._trace
        for at in self._unseen:
            leaves[at]._check()
            check_usable(memory, leaves[at]._storage)
        first: dict[Storage, int] = {}
        for at in trace.updated:
            storage = leaves[at]._storage
            check_writable(storage)
            if first.setdefault(storage, at) != at:
                raise UsageError(
                    f"The state holds buffer {storage} at both {trace.leaves[first[storage]].path} "
                    f"and {trace.leaves[at].path}, so one update would be lost. Keep it in the "
                    "state once, or clone() it."
                )
        for at in self._donated:
            storage = leaves[at]._storage
            if leaves[at]._layout is None and (storage.read_only or storage.pins):
                why = storage.read_only or "is pinned"
                raise StateError(
                    f"{trace.leaves[at].path} cannot be donated: buffer {storage} {why}."
                )

    def _plain(self, memory: Memory, leaves: list[Any]) -> list[Any]:
        trace = self._trace
        plain = [plain_argument(leaves[at]) for at in trace.plain] + trace.constants
        if moved := sum(item.nbytes for item in plain if type(item) is np.ndarray):
            with memory.lock:
                for account in memory.accounts_of(local_devices(trace.base)):
                    account.to_device += moved
        return plain

    def _result(self, pool: MemoryPool, outputs: list[Storage]) -> Any:
        trace = self._trace
        leaves = trace.template.copy()
        for slot, name, storage in zip(trace.slots, trace.names, outputs):  # noqa: B905
            storage.name = name
            leaves[slot] = TPUTensorBuffer(pool, storage)
        if len(outputs) > len(trace.slots):
            placing.release(outputs[-1])  # it only marked the end of the call
        return trace.structure.unflatten(leaves)

    def _run_whole(
        self,
        memory: Memory,
        executable: Executable,
        leaves: list[Any],
        routes: Sequence[Any] | None,
        fate: str | None,
        cleanup: contextlib.ExitStack,
    ) -> list[Storage]:
        trace = self._trace
        inputs = [leaves[at]._storage for at in trace.stored]
        plain = self._plain(memory, leaves)

        def copy(position: int, layout: Any, type: TensorType) -> None:
            inputs[position] = reading.copy_view(inputs[position], layout, type, Residency.DEVICE)
            cleanup.callback(placing.release, inputs[position])

        for position, (form, starts, excerpt) in enumerate(routes or ()):
            if excerpt is not None:
                copy(position, excerpt, form.type)
            if starts is not None:
                plain.append(starts)
        donated = executable.needs.donated
        if donated and len(set(inputs)) < len(inputs):  # a donated array cannot be read as well
            owners = {inputs[position]: position for position in donated}
            for position, storage in enumerate(inputs):
                if owners.get(storage, position) != position:
                    copy(position, storage.type.raw_layout, storage.type)
        into = [leaves[at]._storage for at in trace.updated]
        targets = into + [None] * (len(executable.outputs) - len(into))
        return launch(memory, executable, inputs, plain, into=targets, fate=fate)[len(into) :]

    def _run_cut(
        self, memory: Memory, program: Program, leaves: list[Any], cleanup: contextlib.ExitStack
    ) -> list[Storage]:
        trace, types = self._trace, self._programs.inputs
        places = []
        for at in trace.stored:
            buffer = leaves[at]
            if buffer._layout is not None:
                reading.check_complete(buffer._storage)
            places.append(
                (buffer._storage, buffer._layout and raw_layout(buffer, trace.windows.get(at)))
            )
        plain = [leaves[at] for at in trace.plain] + trace.constants
        for position, (value, type) in enumerate(zip(plain, types[len(places) :], strict=True)):
            storage = _stand_in(memory, value, type, cleanup, fixed=position >= len(trace.plain))
            places.append((storage, None))

        account = memory.accounts_of(local_devices(trace.base))[0]
        # A first run is the one that reads the checkpoint.
        bar = progress(
            f"Loading and running {trace.name}",
            len(program.work),
            unit=" steps",
            shown=not self._has_run,
        )
        executor, self._has_run = Executor(memory, account, cleanup.enter_context(bar).update), True
        with executor.leasing([storage for storage, _ in places]):
            room = self._room(memory, executor, program, places)
            arrays, cells = make_cells(places, types, lambda storage: storage)
            results = Walk(executor, room, arrays).run(program, cells)
            if self._given:  # the old values are given up only once the new ones all exist
                executor.wait(0)
            state = [leaves[at]._storage for at in trace.updated]
            with placing.exchanging(memory, state, results[: len(state)]):
                for storage, type in zip(results, self._programs.outputs, strict=True):
                    executor.claim(storage, type)
        return results[len(state) :]

    def _room(
        self,
        memory: Memory,
        executor: Executor,
        program: Program,
        places: list[tuple[Storage, Any]],
    ) -> int:
        """The budget less what is pinned. Raises, before anything runs, if that is too little."""
        account = memory.accounts_of(local_devices(self._trace.base))[0]
        waited = 0.0
        while True:
            outside = executor.pinned_outside()
            room = memory.budget - sum(storage.type.device_bytes for storage in outside)
            if not account.pinned:
                return room
            arrays, cells = make_cells(places, self._programs.inputs, imagined)
            rehearsal = Walk(DryRun(), room, arrays)
            rehearsal.run(program, cells)
            if rehearsal.peak <= room:
                return room
            with memory:
                if waited > PIN_PATIENCE or not memory.others_pin():
                    pinned = list(account.pinned)
                    need = rehearsal.peak - sum(
                        s.type.device_bytes for s in pinned if s not in outside
                    )
                    raise refusal(memory, f"a step of {self._trace.name}", need, account, pinned)
                waited += memory.wait()


def imagined(storage: Storage) -> Imagined:
    resident = storage.array is not None
    return Imagined(storage.type, resident, storage.lower is not None, storage.pins > 0)


def make_cells(
    places: Sequence[tuple[Any, Any]], types: Sequence[TensorType], data_of: Any
) -> tuple[list[Cell], list[Cell]]:
    """A cell for each distinct array, and one for each input: the array's own, or a view of it."""
    counts = Counter(array for array, layout in places if layout is None)
    arrays = {
        array: Cell(array.type, None, owned=False, references=counts[array]) for array, _ in places
    }
    for array, cell in arrays.items():
        cell.data = data_of(array)
    inputs = []
    for (array, layout), type in zip(places, types, strict=True):
        if layout is None:
            arrays[array].type = type
        inputs.append(arrays[array] if layout is None else arrays[array].view(layout, type))
    return list(arrays.values()), inputs


def _stand_in(
    memory: Memory, value: Any, type: TensorType, cleanup: contextlib.ExitStack, *, fixed: bool
) -> Storage:
    """A storage for the length of a call, over a caller's array. A `fixed` one stays resident."""
    raw = intake.raw_array(value, "An argument")[0]
    if fixed and placing.can_borrow(raw, type):
        storage = placing.borrow(memory, type, raw, "a closed-over array")  # type: ignore[arg-type]
    else:
        lower = (
            JaxCopy(raw)
            if isinstance(raw, jax.Array)
            else InMemory(np.ascontiguousarray(raw).reshape(-1))
        )
        storage = placing.register(memory, type, "a closed-over array" if fixed else None, lower)
    cleanup.callback(placing.release, storage)
    if fixed:
        cleanup.callback(placing.unpin, storage, placing.pin(storage))
    return storage
