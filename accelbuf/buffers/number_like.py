"""What a buffer does in Python's operators: act as a number if it is one, or name the remedy."""

import numbers
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from accelbuf.errors import DTypeError


def _binary(
    function: Callable[[Any, Any], Any], *, swapped: bool = False
) -> Callable[[Any, Any], Any]:
    def method(self: "NumberLike", other: Any) -> Any:
        what = f"'{function.__name__.strip('_')}'"
        mine = self._number(what)
        theirs = other._number(what) if isinstance(other, NumberLike) else other
        return function(theirs, mine) if swapped else function(mine, theirs)

    return method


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
                f"{what} needs a buffer of one element, not {self!r}. Buffers are not arrays: "
                "compute with ab.jit(fn)(buffer), or take the values with buffer.to_host()."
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
    __index__, __neg__ = _unary(operator.index), _unary(operator.neg)
    __abs__, __round__ = _unary(abs), _unary(round)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __add__, __radd__ = _binary(operator.add), _binary(operator.add, swapped=True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, swapped=True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, swapped=True)
    __mod__, __rmod__ = _binary(operator.mod), _binary(operator.mod, swapped=True)
    __pow__, __rpow__ = _binary(operator.pow), _binary(operator.pow, swapped=True)
    __matmul__, __rmatmul__ = _binary(operator.matmul), _binary(operator.matmul, swapped=True)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _binary(operator.truediv, swapped=True)
    __floordiv__ = _binary(operator.floordiv)
    __rfloordiv__ = _binary(operator.floordiv, swapped=True)
