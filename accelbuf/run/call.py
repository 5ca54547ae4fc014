"""Runs a function that was traced for one signature, as a whole call or as a cut call."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from accelbuf.buffers.buffer import TPUTensorBuffer, check_writable
from accelbuf.cache import Cache
from accelbuf.compat import backend
from accelbuf.errors import StateError, UsageError
from accelbuf.memory.allocator.state import Memory
from accelbuf.memory.allocator.storage import Residency, Storage
from accelbuf.memory.device.admission import check_usable
from accelbuf.memory.device.compiling import Executable
from accelbuf.memory.device.launch import launch, launch_small
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.operations import placing, reading
from accelbuf.places import call_site
from accelbuf.pool import MemoryPool
from accelbuf.run.advice import advise, note_cut_call
from accelbuf.run.arguments import Role, plain_argument
from accelbuf.run.cut_call import CutCall
from accelbuf.run.debugging import check_storages
from accelbuf.run.out import Delivery
from accelbuf.run.programs import Form, Programs
from accelbuf.run.variables import Outcome
from accelbuf.run.views import route
from accelbuf.tensor_type import TensorType, local_devices


class Specialised:
    def __init__(self, programs: Programs) -> None:
        trace, donated = programs.trace, programs.donated
        self._trace, self._programs = trace, programs
        node = trace.structure.node_data()
        self.has_outcome = node is not None and node[0] is Outcome
        roles = [leaf.role for leaf in trace.leaves]
        self._donated = [at for at in donated if roles[at] in (Role.BUFFER, Role.VIEW)]
        self._given = programs.given
        stored = set(trace.stored)
        # `launch` checks that its storages are alive, but never sees views or unused buffers.
        self._unseen = [
            at
            for at, role in enumerate(roles)
            if role is Role.VIEW or (role is Role.BUFFER and at not in stored)
        ]
        self._variants: Cache[tuple[Form, ...], Executable | None] = Cache(16)
        self._whole = None if programs.has_views else programs.whole(programs.plain_forms)
        self._is_simple = not (self._given or self._donated or self._unseen or programs.has_views)

    @functools.cached_property
    def _cut(self) -> CutCall:
        return CutCall(self._programs)

    def __call__(
        self,
        pool: MemoryPool,
        leaves: list[Any],
        out: Any = None,
        finish: Callable[[Any], Any] = lambda result: result,
    ) -> Any:
        """Runs the call. `finish` is applied to the result before a deferred Ctrl-C is raised."""
        trace, executable, memory = self._trace, self._whole, pool._memory
        if memory.history.traffic.period:
            advise(memory, pool.hardware, executable.growth if executable else 0)
        is_checked = backend.checks_values()
        if self._is_simple and executable is not None and not is_checked and out is None:
            inputs = [leaves[at]._storage for at in trace.stored]
            plain = self._plain(memory, leaves) if trace.plain or trace.constants else ()
            with deferred:
                outputs: list[Any] = launch_small(memory, executable, inputs, plain)
                return finish(self._tree(self._buffers(pool, outputs)))
        memory.check_open()
        self._check(memory, leaves)
        routes = None
        if self._programs.has_views:
            types = self._programs.inputs
            pairs = zip(trace.stored, types, strict=False)
            routes = [
                route(leaves[at], t, trace.absorbed.get(at), memory.budget) for at, t in pairs
            ]
            forms = tuple(each.form for each in routes)
            executable = self._variants.get(forms, lambda: self._programs.whole(forms))
        # A NaN check must leave donated arguments intact, which only a cut call can do.
        cut = self._cut if executable is None or (is_checked and self._given) else None
        fate = f"was donated to {trace.name} at {call_site()}" if self._donated else None
        with deferred, contextlib.ExitStack() as files:
            delivery, targets = None, {}
            if jax.tree.leaves(out):
                delivery = files.enter_context(Delivery(out, trace, self._programs.outputs))
                targets = delivery.open(leaves, self._donated)
            with contextlib.ExitStack() as cleanup:
                if cut is not None:
                    note_cut_call(memory, self._programs)
                    outputs = cut.run(memory, leaves, {} if is_checked else targets)
                else:
                    assert executable is not None
                    outputs = self._run_whole(memory, executable, leaves, routes, fate, cleanup)
                    with placing.abandoning(outputs):
                        check_storages(trace, outputs)
            results = self._buffers(pool, outputs)
            if delivery is not None:
                results = delivery.finish(results, pool)
            for at in self._donated:
                if leaves[at]._layout is not None:
                    leaves[at]._end(fate)
                else:
                    with memory:
                        memory.end(leaves[at]._storage, fate or "")
            return finish(self._tree(results))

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
                memory.ledger.count_upload(local_devices(trace.base), moved)
        return plain

    def _buffers(self, pool: MemoryPool, outputs: list[Any]) -> list[Any]:
        """Wraps output storages as buffers. An output already written to `out` stays None."""
        trace = self._trace
        if len(outputs) > len(trace.positions):
            placing.release(outputs.pop())  # a dummy output that only signals completion
        for name, storage in zip(trace.names, outputs):  # noqa: B905
            if storage is not None:
                storage.name = name
        return [storage and TPUTensorBuffer(pool, storage) for storage in outputs]

    def _tree(self, leaves: list[Any]) -> Any:
        trace = self._trace
        if len(leaves) < len(trace.template):
            buffers, leaves = leaves, trace.template.copy()
            for position, buffer in zip(trace.positions, buffers, strict=True):
                leaves[position] = buffer
        try:
            return trace.structure.unflatten(leaves)
        except Exception as error:
            raise UsageError(
                f"{trace.name} has run, but the class of its result does not take buffers. Return "
                "the arrays that it holds, such as `output.logits`, or a tuple or dict of them."
            ) from error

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
        is_atomic = bool(into) and self._programs.atomic
        made = launch(memory, executable, inputs, plain, into=targets, fate=fate, atomic=is_atomic)
        return made[len(into) :]
