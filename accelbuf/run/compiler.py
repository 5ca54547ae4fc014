"""Compiles functions for one kind of machine, and caches them by what they compute."""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from accelbuf.cache import Cache
from accelbuf.compat import backend, jaxprs, meshes
from accelbuf.hardware import Hardware
from accelbuf.layout.element import Element
from accelbuf.memory.device.admission import Needs
from accelbuf.memory.device.compiling import Executable, RawFunction, lower_function
from accelbuf.memory.device.recovery import Relief
from accelbuf.memory.interrupts import interruptible
from accelbuf.memory.limits import ENDLESS
from accelbuf.memory.transports.choice import transport_for
from accelbuf.planning.ir.graph import Graph, Op
from accelbuf.planning.ir.keys import graph_key
from accelbuf.planning.ir.program import Cost
from accelbuf.planning.rules.estimate import footprint, half_products, whole_peak, widening
from accelbuf.tensor_type import TensorType, local_devices, spread, tensor_type

_KEPT = 256
_MOST_AT_ONCE = 4  # concurrent compilations; on a GPU each of them takes device memory
_UNSUPPORTED = NotImplementedError, ValueError, jax.errors.JaxRuntimeError

# Keyed by what a graph computes, not by where it came from: equal steps, and equal functions
# made anew on each iteration of a loop, compile once.
_compiled: Cache[Hashable, Executable | None] = Cache(_KEPT)


class Request(NamedTuple):
    """A function to compile. Requests that compute the same from the same types share a `key`."""

    key: Hashable
    name: str
    function: RawFunction
    inputs: Sequence[TensorType]
    outputs: Sequence[TensorType]
    base: Sharding
    plain: Sequence[TensorType] = ()
    donatable: tuple[int, ...] = ()
    is_step: bool = False  # whether it is a step of a cut call, and not a whole call
    estimate: Callable[[], int] = int  # peak bytes, used if the compiler cannot give them
    half_products: Callable[[], Sequence[Op]] = list


Compile = Callable[[Request], Executable | None]


class Compiler:
    def __init__(
        self, hardware: Hardware, *, is_for_plan: bool = False, is_rehearsed: bool = False
    ) -> None:
        """`is_rehearsed` means that the planned call may really run on this CPU, as a rehearsal."""
        self.hardware, self._is_for_plan, self._is_rehearsed = hardware, is_for_plan, is_rehearsed

    @property
    def may_estimate(self) -> bool:
        """Whether some steps may be sized by estimates, where a real call would compile them."""
        return self._is_for_plan and not self._is_rehearsed and self.hardware.accelerator

    def compile(self, request: Request) -> Executable | None:
        """Compiles through the cache. Returns None if XLA finds it too large for the device."""
        needs = Needs(f"compiling {request.name}", local_devices(request.base))
        nbytes = sum(t.device_bytes for t in (*request.inputs, *request.plain, *request.outputs))

        def build() -> Executable:
            return interruptible(self._lowered(request))

        with self._standing_in(request):
            if not self._would_mislead(request):
                return _compiled.get(self._key(request), lambda: _with_room(build, needs, nbytes))
        peak = request.estimate() + widening(request.half_products()) * self.hardware.widens
        growth = max(peak - sum(type.device_bytes for type in request.inputs), 0)
        return Executable(None, needs, tuple(request.outputs), growth, peak)

    def _standing_in(self, request: Request) -> contextlib.suppress:
        """Ignores unsupported-operation errors when a CPU compiles an accelerator's plan."""
        return contextlib.suppress(*_UNSUPPORTED * self._is_stand_in(request))

    def _would_mislead(self, request: Request) -> bool:
        """Whether a CPU would overstate an accelerator's memory, by widening 16-bit matrices."""
        is_guessed = self._is_stand_in(request) and not self._is_rehearsed
        return is_guessed and bool(request.half_products())

    def _is_stand_in(self, request: Request) -> bool:
        is_cpu = backend.is_host_memory(local_devices(request.base)[0])
        return self._is_for_plan and is_cpu and self.hardware.accelerator

    @contextlib.contextmanager
    def side_by_side(self) -> Iterator[tuple[Callable[[Request], None], Compile]]:
        """Yields two functions: one starts compiling on a thread, the other awaits the result."""
        started: dict[Hashable, Future[Executable]] = {}
        workers = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_AT_ONCE), "accelbuf-compile")

        def start(request: Request) -> None:
            key = self._key(request)
            if (
                key not in started
                and _compiled.peek(key) is None
                and not self._would_mislead(request)
            ):
                with self._standing_in(request):
                    started[key] = workers.submit(self._lowered(request))

        def finish(request: Request) -> Executable | None:
            future = started.get(key := self._key(request))
            if future is not None and future.exception() is None:
                return _compiled.get(key, future.result)
            return self.compile(request)  # retry here, to make room or report the failure

        try:
            yield start, finish
        finally:
            workers.shutdown(cancel_futures=True)

    def _is_pooled(self, request: Request) -> bool:
        # An accelerator's allocator reuses memory by itself. There, idle blocks go only to whole
        # calls that give up no input, which is what keeps a plain loop's results at one address.
        transport = transport_for(self.hardware, local_devices(request.base)[0])
        return transport.reuses_blocks or not (request.donatable or request.is_step)

    def _key(self, request: Request) -> Hashable:
        settings = self._is_pooled(request), jaxprs.config_key()
        return request.key, tuple(request.outputs), request.donatable, settings

    def _lowered(self, request: Request) -> Callable[[], Executable]:
        run, results = _with_witness(request.function, list(request.outputs), request.base)
        pooled = self._is_pooled(request)
        return lower_function(
            request.name,
            run,
            request.inputs,
            results,
            plain=request.plain,
            donatable=request.donatable,
            pooled=pooled,
        )


def step_request(graph: Graph, donatable: tuple[int, ...]) -> Request:
    name = f"a step with {max(graph.ops, key=lambda op: footprint(op, {})).name}"
    types = [value.type for value in graph.inputs], [value.type for value in graph.outputs]
    base = graph.ops[-1].base
    estimate = functools.partial(whole_peak, graph)
    return Request(
        graph_key(graph),
        name,
        meshes.with_types(graph.evaluate_raw, [type.sharding for type in types[1]]),
        *types,
        base,
        (),
        donatable,
        True,
        estimate,
        functools.partial(half_products, graph),
    )


def cost_of(executable: Executable | None) -> Cost:
    if executable is None:
        return Cost(ENDLESS, ())
    return Cost(executable.growth, executable.needs.donated, executable)


def _with_room(build: Callable[[], Executable], needs: Needs, nbytes: int) -> Executable | None:
    """Compiles, evicting buffers if a GPU's autotuner runs out of memory. None if too large."""
    relief = Relief(None, needs, nbytes)
    while True:
        try:
            return build()
        except jax.errors.JaxRuntimeError as error:
            if backend.is_too_large(error):
                return None
            if not backend.is_out_of_memory(error):
                raise
            relief.make_room(error)


def _with_witness(
    function: RawFunction, outputs: list[TensorType], base: Any
) -> tuple[RawFunction, list[TensorType]]:
    """Adds an output to a function that has none, since only outputs show that a call ended."""
    if any(type.size for type in outputs):
        return function, outputs
    witness = tensor_type((), Element(np.dtype(bool)), spread(base))
    true: Any = np.True_
    return lambda *arrays: [*function(*arrays), true], [*outputs, witness]
