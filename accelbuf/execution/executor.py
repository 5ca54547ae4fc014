"""Runs a program on a pool's real memory."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from accelbuf.errors import BufferFreedError
from accelbuf.layout.strided import Layout
from accelbuf.memory.books.ledger import Account
from accelbuf.memory.books.state import DROPPED, Memory
from accelbuf.memory.books.storage import Call, Residency, Storage
from accelbuf.memory.device import moves
from accelbuf.memory.device.admission import check_usable
from accelbuf.memory.device.launch import bring_in, launch
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.operations import placing, reading, writing
from accelbuf.planning.program import Compute, Step
from accelbuf.tensor_type import TensorType


class Executor:
    """The walk's real machine. What it works on is leased, so only the walk evicts it."""

    def __init__(self, memory: Memory, account: Account, on_step: Callable[[], object]) -> None:
        self._memory, self._account, self._on_step = memory, account, on_step
        self._inputs: set[Storage] = set()
        self._made: set[Storage] = set()
        self._calls: deque[Call | None] = deque()
        self._others = self._ceiling = 0

    @contextlib.contextmanager
    def leasing(self, inputs: Sequence[Storage]) -> Iterator[None]:
        """Surrounds a run. At its end, what was made is freed, but for what has been claimed."""
        memory = self._memory
        while not memory.program_lock.acquire(timeout=0.05):
            deferred.check()
        try:
            with memory:
                while any(storage.busy for storage in inputs):
                    memory.wait()
                for storage in inputs:
                    check_usable(memory, storage)
                memory.program_thread = threading.get_ident()
                self._inputs = set(inputs)
                for storage in self._inputs:
                    self._lease(storage, leased=True)
                self._others = sum(s.type.device_bytes for s in self._account.policy)
                self._others += sum(s.type.device_bytes for s in self.pinned_outside())
            yield
        finally:
            with memory:
                for storage in self._made:
                    memory.end(storage, DROPPED)
                for storage in dict.fromkeys(inputs):
                    self._lease(storage, leased=False)
                memory.program_thread = None
            memory.program_lock.release()

    def pinned_outside(self) -> list[Storage]:
        with self._memory:
            return [storage for storage in self._account.pinned if storage not in self._inputs]

    def claim(self, storage: Storage, type: TensorType) -> None:
        """Takes a result out of the run, under the lock."""
        self._made.remove(storage)
        self._lease(storage, leased=False)
        storage.type = type

    def _lease(self, storage: Storage, *, leased: bool) -> None:
        with self._memory.refiling(storage):
            storage.leased = leased

    def _own(self, storage: Storage) -> Storage:
        self._made.add(storage)
        with self._memory.lock:
            self._lease(storage, leased=True)
        return storage

    # The `Machine` protocol.

    def begin(self, step: Step) -> None:
        self._on_step()

    def is_resident(self, data: Storage) -> bool:
        return data.array is not None

    def is_pinned(self, data: Storage) -> bool:
        return data.pins > 0

    def expect(self, nbytes: int) -> None:
        # Idle blocks may fill the gap up to the program's own peak, and no more.
        self._ceiling = min(max(self._ceiling, self._others + nbytes), self._memory.budget)

    def upload(self, items: list[Storage]) -> None:
        bring_in(self._memory, items, self._ceiling)

    def back_up(self, data: Storage) -> None:
        if data.lower is None:
            with self._memory.holding(data, exclusive=True):
                moves.back_up(data)

    def evict(self, data: Storage) -> None:
        with self._memory.holding(data, exclusive=True):
            if not data.pins:
                moves.evict(data)
        deferred.check()

    def release(self, data: Storage) -> None:
        self._made.remove(data)
        with self._memory:
            self._memory.end(data, DROPPED)

    def copy(self, data: Storage, layout: Layout, type: TensorType, *, resident: bool) -> Storage:
        tier = Residency.DEVICE if resident else None
        return self._own(reading.copy_view(data, layout, type, tier, self._ceiling))

    def blank(self, type: TensorType) -> Storage:
        return self._own(placing.create(self._memory, type, None, None))

    def paste(self, target: Storage, layout: Layout, data: Storage, part: Layout) -> None:
        writing.paste(target, layout, data, part)

    def take(
        self, data: Storage, layout: Layout, rows: Storage, type: TensorType, *, resident: bool
    ) -> Storage:
        wanted = reading.to_host(rows, rows.type.raw_layout)[..., 0].astype(np.int64)
        chosen = np.asarray(wanted.clip(0, layout.shape[0] - 1))
        tier = Residency.DEVICE if resident else None
        return self._own(reading.copy_rows(data, layout, chosen, type, tier))

    def number(self, data: Storage, guess: int) -> int:
        return int(reading.to_host(data, data.type.raw_layout))

    def run(self, step: Compute, inputs: list[Storage]) -> list[Storage]:
        deferred.check()
        with jax.profiler.TraceAnnotation(f"accelbuf.step {step.label}"):
            outputs = launch(self._memory, step.cost.compiled, inputs, ceiling=self._ceiling)
        for storage in outputs:
            self._own(storage)
        self._calls.append(outputs[0].producer)
        outputs[0].check()
        for witness in outputs[len(step.outputs) :]:
            self.release(witness)
        return outputs[: len(step.outputs)]

    def wait(self, leaving: int) -> None:
        while len(self._calls) > leaving:
            call = self._calls.popleft()
            self._memory.wait_for(call)
            if call is not None and call.error is not None:
                raise BufferFreedError(
                    f"{call.name.capitalize()} failed on the device, so the call has no results. "
                    f"Its arguments are as they were. JAX said: {call.error}"
                ) from call.error
