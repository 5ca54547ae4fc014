"""Runs a program on a pool's real memory."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from accelbuf.compat import backend
from accelbuf.errors import BufferFreedError
from accelbuf.execution.dry_run import Leaving
from accelbuf.execution.machine import Standing
from accelbuf.layout.strided import Layout
from accelbuf.memory.books.calls import Call
from accelbuf.memory.books.ledger import Account
from accelbuf.memory.books.state import DROPPED, Memory
from accelbuf.memory.books.storage import Residency, Storage
from accelbuf.memory.device import moves, staging
from accelbuf.memory.device.admission import check_usable
from accelbuf.memory.device.downloads import Downloads
from accelbuf.memory.device.launch import bring_in, launch
from accelbuf.memory.device.read_ahead import ReadAhead
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.operations import placing, reading, writing
from accelbuf.planning.program import Compute, Step
from accelbuf.sizes import GiB
from accelbuf.tensor_type import TensorType

_MOST_READ_AHEAD = GiB


class Executor:
    """The walk's real machine. What it works on is leased, so only the walk evicts it."""

    def __init__(
        self, memory: Memory, account: Account, on_step: Callable[[], object], *, pipelined: bool
    ) -> None:
        self._memory, self._account, self._on_step = memory, account, on_step
        self.is_pipelined = self.reads_ahead = pipelined
        self._inputs: set[Storage] = set()
        self._made: set[Storage] = set()
        self._calls: deque[Call] = deque()
        self._upload_error: Exception | None = None
        self._leaving = Leaving()
        self._downloads = Downloads(memory)
        self._ahead = ReadAhead(min(memory.budget // 2, _MOST_READ_AHEAD))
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
                self.reads_ahead = self.is_pipelined or any(map(_is_foreign, inputs))
                for storage in self._inputs:
                    self._lease(storage, leased=True)
                self._others = sum(s.type.device_bytes for s in self._account.policy)
                self._others += sum(s.type.device_bytes for s in self.pinned_outside())
            yield
        finally:
            self._ahead.close()
            self._downloads.close()
            self._upload_error = memory.finish_uploads()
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

    def start(self, inputs: Sequence[Storage], leaving: Leaving) -> None:
        """Says what the run will download, so that each download can start early."""
        self._leaving = leaving
        for position in leaving.inputs:
            self._downloads.expect_to_leave(inputs[position])
        self._downloads.advance()

    def finish(self) -> None:
        """Waits for every step and download. Raises if a step failed."""
        self.wait(0)
        self._downloads.finish()

    def out_of_memory(self) -> Exception | None:
        """After a failed run, the error with which the device ran out, if that was the cause."""
        self._memory.drain()
        errors = [self._upload_error, *(call.error for call in self._calls)]
        return next((e for e in errors if e is not None and backend.is_out_of_memory(e)), None)

    def claim(self, storage: Storage, type: TensorType) -> None:
        """Takes a result out of the run, under the lock."""
        self._made.remove(storage)
        self._lease(storage, leased=False)
        storage.type = type

    def _lease(self, storage: Storage, *, leased: bool) -> None:
        if storage.array is None:
            storage.leased = leased
            return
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

    def standing(self, data: Storage) -> Standing:
        return standing(data)

    def is_pinned(self, data: Storage) -> bool:
        return data.pins > 0

    def expect(self, nbytes: int) -> None:
        # Idle blocks may fill the gap up to the program's own peak, and no more.
        self._ceiling = min(max(self._ceiling, self._others + nbytes), self._memory.budget)

    def foresee(self, data: Storage, layout: Layout, type: TensorType) -> None:
        lower = data.lower
        if data.array is not None or lower is None or not lower.on_disk:
            return
        is_whole = layout == data.type.raw_layout
        if self.is_pipelined:
            # For a part, a file that the host tier has room for is read whole instead.
            is_wanted = is_whole or not staging.is_worth_keeping(data)
        else:
            # A CPU reads straight into a block. Only a slow source repays one more copy.
            is_wanted = _is_foreign(data) and not is_whole
        if is_wanted:
            self._ahead.start(lower, layout, type)

    def upload(self, items: list[Storage]) -> None:
        bring_in(self._memory, items, self._ceiling, self._ahead if self.is_pipelined else None)

    def send(self, data: Storage) -> None:
        if self.is_pipelined:
            self._downloads.start(data)

    def back_up(self, data: Storage) -> None:
        self._downloads.save(data)

    def evict(self, data: Storage) -> None:
        if not data.pins:
            self._downloads.save(data)
        with self._memory.holding(data, exclusive=True):
            if not data.pins:
                moves.evict(data)
        deferred.check()

    def release(self, data: Storage) -> None:
        self._downloads.drop(data)
        self._made.remove(data)
        with self._memory:
            self._memory.end(data, DROPPED)

    def copy(self, data: Storage, layout: Layout, type: TensorType, *, resident: bool) -> Storage:
        if resident and data.array is None and (self.is_pipelined or _is_foreign(data)):
            upload = reading.upload_part if self.is_pipelined else reading.copy_part
            return self._own(upload(data, layout, type, self._ceiling, self._ahead))
        if not resident:
            self._downloads.save(data)
        tier = Residency.DEVICE if resident else None
        return self._own(reading.copy_view(data, layout, type, tier, self._ceiling))

    def blank(self, type: TensorType) -> Storage:
        return self._own(placing.create(self._memory, type, None, None))

    def paste(self, target: Storage, layout: Layout, data: Storage, part: Layout) -> None:
        if part == data.type.raw_layout:
            self.send(data)
            writing.paste(target, layout, data, part, self._downloads.take(data))
        else:
            self._downloads.save(data)
            writing.paste(target, layout, data, part, None)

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
        for position in step.cost.donated:
            self._downloads.drop(inputs[position])
        with jax.profiler.TraceAnnotation(f"accelbuf.step {step.label}"):
            outputs = launch(
                self._memory, step.cost.compiled, inputs, ceiling=self._ceiling, calls=self._calls
            )
        for storage in outputs:
            self._own(storage)
        outputs[0].check()
        for witness in outputs[len(step.outputs) :]:
            self.release(witness)
        if self.is_pipelined:
            for position, storage in enumerate(outputs[: len(step.outputs)]):
                if (step, position) in self._leaving.results:
                    self._downloads.expect_to_leave(storage)
            self._downloads.advance()
        return outputs[: len(step.outputs)]

    def wait(self, leaving: int) -> None:
        while len(self._calls) > leaving:
            call = self._calls[0]
            self._memory.wait_for(call)
            if call.error is not None:
                raise BufferFreedError(
                    f"{call.name.capitalize()} failed on the device, so the call has no results. "
                    f"Its arguments are as they were. JAX said: {call.error}"
                ) from call.error
            self._calls.popleft()


def _is_foreign(storage: Storage) -> bool:
    return storage.lower is not None and storage.lower.is_foreign


def standing(storage: Storage) -> Standing:
    resident, saved = storage.array is not None, storage.lower is not None
    return Standing(resident, saved, storage.pins > 0, storage.has_earned_upload)
