"""Bounds a `while` loop's trip count, from a counter that its predicate compares with a limit."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from accelbuf.dtypes import is_integer
from accelbuf.planning.ir.graph import IDENTITY, Graph, Op, Value

_SAME_NUMBER = (IDENTITY, "broadcast_in_dim", "convert_element_type", "copy", "squeeze")
_SWAPPED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


class _Number(NamedTuple):
    """The sum of an unknown value `base` and a constant `offset`. With no `base`, a constant."""

    base: Value | None
    offset: int


def most_iterations(loop: Op, test: Graph, body: Graph, producer: Mapping[Value, Op]) -> int | None:
    """A bound on a `while`'s trip count, or None. `producer` maps operands to their operations."""
    carried, tested = len(loop.outputs), len(test.inputs) - len(loop.outputs)
    outside = [*loop.inputs[:tested], *loop.inputs[len(loop.inputs) - carried :]]
    starts = {own: _number(v, producer) for own, v in zip(test.inputs, outside, strict=True)}
    steps: dict[Value | None, int] = dict.fromkeys([None, *test.inputs[:tested]], 0)
    inside, olds = body.producers(), body.inputs[len(body.inputs) - carried :]
    for own, old, new in zip(test.inputs[tested:], olds, body.outputs, strict=True):
        if (number := _number(new, inside)).base is old:
            steps[own] = number.offset
    makers = test.producers()

    def bound(flag: Value, wanted: bool) -> int | None:
        """The most iterations for which the boolean `flag` can equal `wanted`, if known."""
        if (op := makers.get(flag)) is None:
            return None
        if op.name in ("not", "reduce_or", "reduce_and", *_SAME_NUMBER):
            return bound(op.inputs[0], wanted ^ (op.name == "not"))
        if op.name in ("and", "or"):
            each = [bound(value, wanted) for value in op.inputs]
            known = [count for count in each if count is not None]
            if (op.name == "and") == wanted:
                return min(known, default=None)
            return max(known) if len(known) == len(each) else None
        if op.name not in _SWAPPED:
            return None
        sides = [_number(value, makers) for value in op.inputs]
        return _compared(op.name if wanted else _NEGATED[op.name], sides, starts, steps)

    return bound(test.outputs[0], True)


def is_only_counted(test: Graph) -> bool:
    """Whether a predicate only compares a counter, so that its loop always runs to its bound."""
    names = [op.name for op in test.ops if op.name not in (*_SAME_NUMBER, "add", "sub")]
    return len(names) == 1 and names[0] in _SWAPPED and not test.outputs[0].shape


def _compared(
    name: str,
    sides: Sequence[_Number],
    starts: Mapping[Value, _Number],
    steps: Mapping[Value | None, int],
) -> int | None:
    """For how many iterations the comparison holds, if its sides approach at a constant pace."""
    if any(side.base not in steps for side in sides):
        return None
    left, right = (starts[side.base] if side.base else _Number(None, 0) for side in sides)
    gap = right.offset + sides[1].offset - left.offset - sides[0].offset
    pace = steps[sides[0].base] - steps[sides[1].base]
    if pace < 0:
        name, gap, pace = _SWAPPED[name], -gap, -pace
    if left.base is not right.base or not pace:
        return None
    if name == "ne":
        return gap // pace if gap >= 0 and not gap % pace else None
    return max(-(-(gap + (name == "le")) // pace), 0) if name in ("lt", "le") else None


def _number(value: Value, producer: Mapping[Value, Op]) -> _Number:
    if value.opaque or value.type.element.is_key:
        return _Number(value, 0)
    if value.literal is not None:
        is_known = value.type.size == 1 and value.type.raw_dtype.kind in "iuf"
        number = np.asarray(value.literal).item() if is_known else 0.5
        return _Number(None, int(number)) if float(number).is_integer() else _Number(value, 0)
    op = producer.get(value)
    if op is not None and op.name in _SAME_NUMBER:
        return _number(op.inputs[0], producer)
    if op is not None and op.name in ("add", "sub") and is_integer(value.dtype):
        first, second = (_number(operand, producer) for operand in op.inputs)
        if second.base is None:
            return _Number(first.base, first.offset + second.offset * (1 - 2 * (op.name == "sub")))
        if first.base is None and op.name == "add":
            return _Number(second.base, first.offset + second.offset)
    return _Number(value, 0)
