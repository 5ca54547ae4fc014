"""A buffer of one element converts to a number, and equals it."""

import numbers
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from accelbuf.errors import DTypeError


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *more: function(self._number(f"{function.__name__}()"), *more)


class NumberLike:
    __slots__ = ()
    __array_priority__ = 1000  # so that `array + buffer` comes here too
    __hash__ = object.__hash__

    @property
    def size(self) -> int:
        raise NotImplementedError

    def to_host(self) -> Any:
        raise NotImplementedError

    def _use(self) -> Any:
        raise NotImplementedError

    def item(self) -> Any:
        """The value of a one-element buffer, as a Python number. Waits for it."""
        return self._number("item()")

    def _number(self, what: str) -> Any:
        self._use()
        if self.size != 1:
            raise DTypeError(
                f"{what} needs a buffer of one element, not {self!r}. Reduce it, as with .any(); "
                "compute with ab.jit(fn)(buffer); or take the values with buffer.to_host()."
            )
        return self.to_host().item()

    def __eq__(self, other: object) -> Any:
        if isinstance(other, NumberLike):
            comparable = self.size == other.size == 1
            return self._number("'=='") == other._number("'=='") if comparable else self is other
        if isinstance(other, numbers.Number | np.generic | np.ndarray | jax.Array):
            return self._number("'=='") == other
        return NotImplemented

    def __ne__(self, other: object) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else equal ^ True

    def __format__(self, spec: str) -> str:
        return format(self._number("Formatting"), spec) if spec or self.size == 1 else str(self)

    __bool__, __int__, __float__, __complex__ = map(_unary, (bool, int, float, complex))
    __index__, __round__ = _unary(operator.index), _unary(round)
