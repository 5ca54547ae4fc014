"""A pattern matcher for the operations of a graph.

`made_by("exp", made_by("sub", named("x"), named("y")))` matches `exp(x - y)`. A label that stands
twice in a pattern must match the same value both times.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from accelbuf.planning.ir.graph import IDENTITY, Op, Value

Producers = Mapping[Value, Op]
Labels = dict[str, Value]


class Pattern(NamedTuple):
    label: str = ""
    names: Collection[str] = ()  # the operations that may produce the value; empty for any value
    operands: Sequence["Pattern"] = ()  # patterns for the operation's leading operands
    through: Collection[str] = ()  # unary operations to look through on the way to the match
    commutes: bool = False  # whether its two operands may be in either order
    where: Callable[[Op], bool] | None = None


def named(label: str) -> Pattern:
    """A pattern that matches any value, and binds it to `label`."""
    return Pattern(label)


def made_by(
    names: str | Collection[str],
    *operands: Pattern,
    label: str = "",
    through: Collection[str] = (),
    commutes: bool = False,
    where: Callable[[Op], bool] | None = None,
) -> Pattern:
    """Matches the result of an operation in `names`. `label` binds it before any `through`."""
    names = (names,) if isinstance(names, str) else names
    return Pattern(label, names, operands, through, commutes, where)


def matches(pattern: Pattern, op: Op, producer: Producers) -> Iterator[Labels]:
    """Yields the values bound to the labels, for each way in which `op` matches the pattern."""
    return _operation(pattern, op, producer, {})


def behind(value: Value, through: Collection[str], producer: Producers) -> Value:
    """Follows a value back through operations named in `through`, while each reads one array."""
    while (op := producer.get(value)) and op.name in through:
        arrays = [v for v in op.inputs if v.shape] or [v for v in op.inputs if v.literal is None]
        if len(arrays) != 1:
            break
        (value,) = arrays
    return value


def number_in(value: Value, producer: Producers) -> Any:
    """The scalar that fills an array, if the array is a broadcast constant. Otherwise None."""
    fills = "broadcast_in_dim", "convert_element_type", IDENTITY
    if value.literal is None:
        op = producer.get(value)
        found = number_in(op.inputs[0], producer) if op and op.name in fills else None
    else:
        is_number = not (value.shape or value.opaque or value.type.element.is_key)
        found = np.asarray(value.literal) if is_number and value.dtype.kind != "c" else None
    with np.errstate(all="ignore"):
        return None if found is None else found.astype(value.dtype)


def _value(pattern: Pattern, value: Value, producer: Producers, known: Labels) -> Iterator[Labels]:
    value = behind(value, pattern.through, producer)
    if pattern.label:
        if known.get(pattern.label, value) is not value:
            return
        known = {**known, pattern.label: value}
    if not pattern.names:
        yield known
    elif (op := producer.get(value)) is not None:
        yield from _operation(pattern, op, producer, known)


def _operation(pattern: Pattern, op: Op, producer: Producers, known: Labels) -> Iterator[Labels]:
    if op.name in pattern.names and (pattern.where is None or pattern.where(op)):
        for inputs in (op.inputs, op.inputs[::-1])[: 1 + pattern.commutes]:
            yield from _operands(pattern.operands, inputs, producer, known)


def _operands(
    patterns: Sequence[Pattern], values: Sequence[Value], producer: Producers, known: Labels
) -> Iterator[Labels]:
    if not patterns:
        yield known
    elif values:
        for more in _value(patterns[0], values[0], producer, known):
            yield from _operands(patterns[1:], values[1:], producer, more)
