"""A buffer's operators and reductions. Each is one `ab.jit` call, and gives a buffer."""

import numbers
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from accelbuf.buffers.number_like import NumberLike

_OPERANDS = NumberLike, numbers.Number, np.generic, np.ndarray, jax.Array
_MOST_SHOWN = 1000  # as in NumPy


def _binary(name: str, *, swapped: bool = False) -> Callable[[Any, Any], Any]:
    function = getattr(operator, name)

    def method(self: "Computing", other: Any) -> Any:
        pair = (other, self) if swapped else (self, other)
        if self.size == 1 and not (isinstance(other, NumberLike) and other.size != 1):
            return function(*(x.item() if isinstance(x, NumberLike) else x for x in pair))
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        if name == "pow" and type(pair[1]) is int:  # JAX then multiplies, which is exact
            return self._jit(_power, static_argnums=1)(*pair)
        return self._jit(function)(*pair)

    return method


def _pair(name: str) -> tuple[Callable[[Any, Any], Any], ...]:
    return _binary(name), _binary(name, swapped=True)


def _power(x: Any, exponent: int) -> Any:
    return x**exponent


def _unary(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda self: function(self.item()) if self.size == 1 else self._jit(function)(self)


def _method(name: str) -> Callable[..., Any]:
    def call(x: Any, args: tuple[Any, ...], options: tuple[tuple[str, Any], ...]) -> Any:
        return getattr(jnp.asarray(x), name)(*args, **dict(options))

    def method(self: "Computing", *args: Any, **options: Any) -> Any:
        # `np.mean(buffer)` and its like come here, with one of these. They give NumPy's values.
        if "out" in options or "order" in options:
            return getattr(self.to_host(), name)(*args, **options)
        args = tuple(tuple(x) if isinstance(x, list) else x for x in args)
        return self._jit(call, static_argnums=(1, 2))(self, args, tuple(options.items()))

    call.__name__ = method.__name__ = name
    method.__doc__ = f"`jax.Array.{name}`, as one `ab.jit` call."
    return method


class Computing(NumberLike):
    """A buffer of one element is a Python number to its operators, unless the other is larger."""

    __slots__ = ()
    _jit: ClassVar[Callable[..., Any]]  # `ab.jit`, which is built on buffers, and so sets this

    __add__, __radd__ = _pair("add")
    __sub__, __rsub__ = _pair("sub")
    __mul__, __rmul__ = _pair("mul")
    __mod__, __rmod__ = _pair("mod")
    __pow__, __rpow__ = _pair("pow")
    __and__, __rand__ = _pair("and_")
    __or__, __ror__ = _pair("or_")
    __xor__, __rxor__ = _pair("xor")
    __matmul__, __rmatmul__ = _pair("matmul")
    __truediv__, __rtruediv__ = _pair("truediv")
    __floordiv__, __rfloordiv__ = _pair("floordiv")
    __lt__, __le__, __gt__, __ge__ = map(_binary, ("lt", "le", "gt", "ge"))
    __neg__, __abs__ = _unary(operator.neg), _unary(operator.abs)

    def __invert__(self) -> Any:
        return self._jit(operator.invert)(self)

    sum, mean, std, var = map(_method, ("sum", "mean", "std", "var"))
    min, max, argmin, argmax = map(_method, ("min", "max", "argmin", "argmax"))
    any, all, astype, reshape = map(_method, ("any", "all", "astype", "reshape"))

    def tolist(self) -> Any:
        return self.to_host().tolist()

    def __str__(self) -> str:
        return (
            str(self.to_host()) if self.size <= _MOST_SHOWN and self._is_readable() else repr(self)
        )

    def _is_readable(self) -> bool:
        raise NotImplementedError
