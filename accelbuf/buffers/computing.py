"""A buffer's operators and reductions, and its conversions to Python's numbers, lists and text.

Each operator or reduction is one `ab.jit` call, and means what NumPy's does.
"""

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from accelbuf.buffers import array_likes, intake
from accelbuf.dtypes import is_integer
from accelbuf.errors import DTypeError, LayoutError

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_KINDS = np.bool_, np.integer, np.floating, np.complexfloating  # in order of promotion
_MOST_SHOWN = 1000  # elements up to which `str` prints the values, as in NumPy


def _operand(buffer: "Computing", name: str, other: Any) -> Any:
    """An operator's second operand, in a form that `ab.jit` takes. None if it is not an array."""
    if type(other) is int and is_integer(buffer.dtype) and name != "truediv":
        limits = jnp.iinfo(buffer.dtype)
        if limits.min <= other <= limits.max:
            # JAX reads a Python int as int32, so a larger one is given the buffer's dtype.
            return other if other < 2**31 else np.asarray(other, buffer.dtype)
        if name in _COMPARISONS:  # JAX would wrap an out-of-range int before comparing
            return math.inf if other > 0 else -math.inf
        raise DTypeError(f"{other} does not fit {buffer.dtype}. Cast the buffer with astype.")
    if isinstance(other, Computing | numbers.Number | np.ndarray | jax.Array):
        return other
    if array_likes.is_array_like(other):
        return other
    if isinstance(other, list | tuple | range) or intake.is_foreign_array(other):
        return intake.host_array(other)
    return None


def _binary(name: str, *, swapped: bool = False) -> Callable[[Any, Any], Any]:
    function = getattr(operator, name)

    def method(self: "Computing", other: Any) -> Any:
        if name == "pow" and type(other) is int and not swapped:  # static, so JAX multiplies
            return self._jit(_power, static_argnums=1)(self, other)
        if (operand := _operand(self, name, other)) is None:
            return NotImplemented
        return self._jit(function)(*((operand, self) if swapped else (self, operand)))

    return method


def _augmented(name: str) -> Callable[[Any, Any], Any]:
    function = getattr(operator, name)

    def update(old: Any, other: Any) -> tuple[Any, None]:
        new = function(old, other)
        if new.shape != old.shape:
            raise LayoutError(
                f"A result of shape {new.shape} cannot be written in place to a buffer of shape "
                f"{old.shape}. To make a new buffer, write `x = x + y` rather than `x += y`."
            )
        if _kind(new.dtype) > _kind(old.dtype):
            raise DTypeError(
                f"A result of type {new.dtype} cannot be written in place to a buffer of "
                f"{old.dtype}. To make a new buffer, write `x = x + y` rather than `x += y`."
            )
        return new.astype(old.dtype), None

    def method(self: Any, other: Any) -> Any:
        static = (1,) if name == "pow" and type(other) is int else ()
        operand = other if static else _operand(self, name, other)
        if operand is None or not self.shape:
            return NotImplemented  # Python then computes `x = x + y` in place of `x += y`
        if self._layout is None:
            self._inplace(update, static_argnums=static)(self, operand)
        else:
            self[...], _ = self._jit(update, static_argnums=static)(self, operand)
        return self

    update.__name__ = name
    return method


def _kind(dtype: Any) -> int:
    return next(at for at, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind))


def _operators(name: str) -> tuple[Callable[[Any, Any], Any], ...]:
    return _binary(name), _binary(name, swapped=True), _augmented(name)


def _power(x: Any, exponent: int) -> Any:
    return x**exponent


def _unary(name: str) -> Callable[[Any], Any]:
    return lambda self: self._jit(getattr(operator, name))(self)


def _hashable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _method(name: str) -> Callable[..., Any]:
    def call(x: Any, args: tuple[Any, ...], options: tuple[tuple[str, Any], ...]) -> Any:
        return getattr(jnp.asarray(x), name)(*args, **dict(options))

    def method(self: "Computing", *args: Any, **options: Any) -> Any:
        # NumPy's functions, such as `np.mean`, pass `out` or `order`. Those calls run in NumPy.
        if "out" in options or "order" in options:
            return getattr(self.to_host(), name)(*args, **options)
        keywords = tuple((key, _hashable(value)) for key, value in options.items())
        return self._jit(call, static_argnums=(1, 2))(self, tuple(map(_hashable, args)), keywords)

    call.__name__ = method.__name__ = name
    method.__doc__ = f"`jax.Array.{name}`, as one `ab.jit` call."
    return method


def _conversion(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *more: function(self._number(f"{function.__name__}()"), *more)


class Computing:
    __slots__ = ()
    __array_priority__ = 1000  # so that `array + buffer` uses the buffer's operator

    # `ab.jit` and `ab.inplace`. Their modules import this one, so they assign these attributes.
    _jit: ClassVar[Callable[..., Any]]
    _inplace: ClassVar[Callable[..., Any]]

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("sub")
    __mul__, __rmul__, __imul__ = _operators("mul")
    __mod__, __rmod__, __imod__ = _operators("mod")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __and__, __rand__, __iand__ = _operators("and_")
    __or__, __ror__, __ior__ = _operators("or_")
    __xor__, __rxor__, __ixor__ = _operators("xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("lshift")
    __rshift__, __rrshift__, __irshift__ = _operators("rshift")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floordiv")
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_binary, _COMPARISONS)
    __neg__, __pos__, __invert__, __abs__ = map(_unary, ("neg", "pos", "invert", "abs"))
    __hash__ = object.__hash__

    def __contains__(self, value: Any) -> bool:
        equal = self == value
        return equal is not False and bool(equal.any())

    sum, mean, std, var = map(_method, ("sum", "mean", "std", "var"))
    min, max, argmin, argmax = map(_method, ("min", "max", "argmin", "argmax"))
    any, all, astype, reshape = map(_method, ("any", "all", "astype", "reshape"))

    @property
    def at(self) -> Any:
        raise AttributeError(
            "A buffer has no `at`. Write `buffer[index] = value`, or use `at` in a function that "
            "is given to ab.inplace or ab.jit."
        )

    def item(self) -> Any:
        """The value of a one-element buffer, as a Python number. Waits for it."""
        return self._number("item()")

    def _number(self, what: str) -> Any:
        self._use()
        if self.size != 1:
            raise DTypeError(
                f"{what} needs a buffer of one element, not {self!r}. Reduce it with .any() or "
                ".all(), or take the values with .to_host(). To ask whether two names are one "
                "buffer, use `is`."
            )
        return self.to_host().item()

    def __format__(self, spec: str) -> str:
        return format(self._number("Formatting"), spec) if spec or self.size == 1 else str(self)

    __bool__, __int__, __float__, __complex__ = map(_conversion, (bool, int, float, complex))
    __index__, __round__ = _conversion(operator.index), _conversion(round)

    def tolist(self) -> Any:
        return self.to_host().tolist()

    def __str__(self) -> str:
        return (
            str(self.to_host()) if self.size <= _MOST_SHOWN and self._is_readable() else repr(self)
        )

    # `Handle` and its subclasses define the rest.

    @property
    def dtype(self) -> Any:
        raise NotImplementedError

    @property
    def size(self) -> int:
        raise NotImplementedError

    def to_host(self) -> Any:
        raise NotImplementedError

    def _use(self) -> Any:
        raise NotImplementedError

    def _is_readable(self) -> bool:
        raise NotImplementedError
