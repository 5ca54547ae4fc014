"""Compiles a function over raw arrays, and works out how much device memory a call will take."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from accelbuf.compat import backend, caching
from accelbuf.memory.allocator.ledger import is_reusable
from accelbuf.memory.device.admission import Needs
from accelbuf.tensor_type import TensorType, spread

RawFunction = Callable[..., Sequence[jax.Array]]


@dataclass(eq=False)
class Executable:
    """A compiled program and its memory needs.

    It takes the storages' arrays, then plain (unmanaged) arguments, then a donated spare block for
    each large output. Spares are always passed, whether idle or new, so a function compiles once
    and gives the same bits each time.
    """

    compiled: Any
    needs: Needs
    outputs: tuple[TensorType, ...]
    growth: int  # bytes needed beyond the inputs: outputs, unmanaged arguments and temporaries
    peak_bytes: int
    proven: bool = False  # whether the program has run to completion at least once
    is_small: bool = False  # whether `launch_small` can run it
    text: Callable[[], str] = str  # returns the program's HLO

    @functools.cached_property
    def has_callback(self) -> bool:
        """Whether the HLO calls Python. A jaxpr would hide other libraries' callbacks."""
        return backend.calls_python(self.text())

    def __call__(self, *arrays: Any) -> Any:
        """Runs the program with JAX's NaN checks off: they would raise after inputs are donated."""
        if not backend.checks_values():
            return self.compiled(*arrays)
        with jax.debug_nans(False), jax.debug_infs(False):
            return self.compiled(*arrays)

    def prove(self) -> None:
        self.proven = True
        self.is_small = not (self.needs.spares or self.needs.donated or self.outputs[0].is_sharded)


def lower_function(
    name: str,
    function: RawFunction,
    inputs: Sequence[TensorType],
    outputs: Sequence[TensorType],
    *,
    plain: Sequence[TensorType] = (),
    donatable: Sequence[int] = (),
    pooled: bool = True,
) -> Callable[[], Executable]:
    """Lowers under this thread's JAX settings. Returns a function that compiles, on any thread.

    A `donatable` input is donated only if an output can reuse its memory.
    """
    unplaced = Counter(type.kind for type in outputs)
    donated = []
    for position in donatable:
        if unplaced[kind := inputs[position].kind] and kind.device_bytes:
            unplaced[kind] -= 1
            donated.append(position)
    spares = [k for k in unplaced.elements() if pooled and is_reusable(k) and not k.is_sharded]
    arguments = [*inputs, *plain, *spares]
    count = len(inputs) + len(plain)

    def program(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(function(*arrays[:count]))

    program.__name__ = program.__qualname__ = _identifier(name)
    jitted = jax.jit(
        program,
        donate_argnums=(*donated, *range(count, len(arguments))),
        keep_unused=True,  # otherwise JAX silently drops the unused spare blocks
        in_shardings=tuple(type.sharding for type in arguments),
        out_shardings=tuple(type.sharding for type in outputs),
        compiler_options=backend.compiler_options(outputs[0].devices[0]),
    )
    with backend.no_ambient_mesh(outputs[0].sharding):
        lowered = jitted.lower(*(type.raw_struct() for type in arguments))

    def finish() -> Executable:
        compiled = caching.compiled(lowered)
        analysis: Any = compiled.memory_analysis()
        given = _bytes([inputs[i] for i in donated]) + _bytes(spares)
        # The compiler's figure leaves out the allocator's rounding, which `given` counts.
        rounding = sum(map(_rounding, [inputs[i] for i in donated] + spares))
        aliased = min(given, analysis.alias_size_in_bytes + rounding)
        temporaries = backend.allocated_bytes(analysis.temp_size_in_bytes, outputs[0].devices[0])
        extra = _bytes(outputs) - aliased + _bytes(plain) + temporaries
        needs = Needs(name, outputs[0].devices, extra, tuple(spares), tuple(donated))
        growth = extra + _bytes(spares)
        call = compiled if all(backend.takes_directly(t.raw_dtype) for t in arguments) else jitted
        peak = _bytes(inputs) + growth
        return Executable(call, needs, tuple(outputs), growth, peak, text=compiled.as_text)

    return finish


def compile_function(*args: Any, **options: Any) -> Executable:
    return lower_function(*args, **options)()


def infer_shardings(
    function: RawFunction, inputs: Sequence[TensorType], fixed: Sequence[TensorType | None]
) -> list[Any]:
    """The shardings that `jax.jit` would give the outputs, but for those that are `fixed`."""
    jitted = jax.jit(
        lambda *arrays: tuple(function(*arrays)),
        keep_unused=True,
        out_shardings=tuple(type and type.sharding for type in fixed),
    )
    compiled = caching.compiled(jitted.lower(*(type.raw_struct() for type in inputs)))
    return [spread(found, getattr(found, "spec", ())) for found in compiled.output_shardings]


def _bytes(types: Sequence[TensorType]) -> int:
    return sum(type.device_bytes for type in types)


def _rounding(type: TensorType) -> int:
    nbytes = type.upload_bytes // len(type.devices)
    return backend.allocated_bytes(nbytes, type.devices[0]) - nbytes


def _identifier(name: str) -> str:
    return "".join(c if c.isascii() and c.isalnum() else "_" for c in name)
