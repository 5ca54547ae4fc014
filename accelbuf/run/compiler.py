"""Compiles functions for one kind of machine, and remembers them by what they compute."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from accelbuf.cache import Cache
from accelbuf.compat import backend, jaxprs
from accelbuf.hardware import Hardware
from accelbuf.layout.element import Element
from accelbuf.memory.device.admission import Needs
from accelbuf.memory.device.compiling import Executable, RawFunction, compile_function
from accelbuf.memory.device.recovery import Relief
from accelbuf.tensor_type import TensorType, local_devices, spread, tensor_type

# Keyed by what a graph computes, not by where it came from: equal steps, and equal functions
# made anew on each turn of a loop, compile once.
_compiled: Cache[Hashable, Executable | None] = Cache(256)


class Compiler:
    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware

    def compile(
        self,
        key: Hashable,
        name: str,
        function: RawFunction,
        inputs: Sequence[TensorType],
        outputs: Sequence[TensorType],
        *,
        base: Sharding,
        plain: Sequence[TensorType] = (),
        donatable: tuple[int, ...] = (),
    ) -> Executable | None:
        """None if the compiler itself finds the program too large for the device.

        `key` is equal for functions that compute the same from the same types.
        """
        # An accelerator's allocator reuses memory by itself. There, idle blocks go only to calls
        # that give up no input, which is what keeps a plain loop's results at one address.
        pooled = not (self.hardware.accelerator and donatable)

        def build() -> Executable:
            run, results = _with_witness(function, list(outputs), base)
            return compile_function(
                name, run, inputs, results, plain=plain, donatable=donatable, pooled=pooled
            )

        def attempt() -> Executable | None:
            nbytes = sum(type.device_bytes for type in (*inputs, *plain, *outputs))
            return _with_room(build, Needs(f"compiling {name}", local_devices(base)), nbytes)

        return _compiled.get((key, tuple(outputs), donatable, pooled, jaxprs.config_key()), attempt)


def _with_room(build: Callable[[], Executable], needs: Needs, nbytes: int) -> Executable | None:
    """A GPU's compiler tries kernels on full-size operands, in memory that pools may be holding."""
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
    """A call is known to be over when an output is ready, so it needs one."""
    if any(type.size for type in outputs):
        return function, outputs
    witness = tensor_type((), Element(np.dtype(bool)), spread(base))
    true: Any = np.True_
    return lambda *arrays: [*function(*arrays), true], [*outputs, witness]
