"""Compiles functions for one kind of machine, and remembers them by what they compute."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from accelbuf.compat import backend, jaxprs
from accelbuf.hardware import Hardware
from accelbuf.layout.element import Element
from accelbuf.memory.device.compiling import Executable, RawFunction, compile_function
from accelbuf.tensor_type import TensorType, spread, tensor_type

_MOST_COMPILED = 256

# Keyed by what a graph computes, not by where it came from: equal steps, and equal functions
# made anew on each turn of a loop, compile once.
_compiled: OrderedDict[Hashable, Executable | None] = OrderedDict()
_lock = threading.Lock()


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
        key = (key, tuple(outputs), donatable, jaxprs.config_key())
        with _lock:
            if key in _compiled:
                _compiled.move_to_end(key)
                return _compiled[key]
        run, results = _with_witness(function, list(outputs), base)
        try:
            made = compile_function(name, run, inputs, results, plain=plain, donatable=donatable)
        except jax.errors.JaxRuntimeError as error:
            if not backend.is_out_of_memory(error):
                raise
            made = None
        with _lock:
            _compiled[key] = made
            while len(_compiled) > _MOST_COMPILED:
                _compiled.popitem(last=False)
        return made


def _with_witness(
    function: RawFunction, outputs: list[TensorType], base: Any
) -> tuple[RawFunction, list[TensorType]]:
    """A call is known to be over when an output is ready, so it needs one."""
    if any(type.size for type in outputs):
        return function, outputs
    witness = tensor_type((), Element(np.dtype(bool)), spread(base))
    true: Any = np.True_
    return lambda *arrays: [*function(*arrays), true], [*outputs, witness]
