"""Shows that the positions outside a window add nothing to any result.

They are followed together, as one more position, by interval arithmetic. What cannot be known from
the graph becomes a condition to check at run time: chiefly, that `exp` of their greatest value is
zero. In a row that sees nothing it is not, since there the hidden scores are the row's maximum.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from accelbuf.dtypes import is_float
from accelbuf.planning.ir.graph import Op, Value
from accelbuf.planning.ir.patterns import Producers, number_in
from accelbuf.planning.ir.primitives import COPIES
from accelbuf.planning.passes.masks.gates import Gate
from accelbuf.planning.passes.masks.windows import Unproven, Window
from accelbuf.planning.rules.tilings import changed, run_alone

_MOVES = COPIES | {"broadcast_in_dim", "reshape", "sharding_constraint", "squeeze", "transpose"}
_MOVES |= {"convert_element_type", "reduce_precision"}
# Operations whose result never falls when an operand rises.
_RISING = _MOVES | {"add", "add_any", "logistic", "max", "min", "tanh"}
# Operations that give zero if any operand is zero (`_ANY`), if the first is (`_FIRST`), or if all
# are (`_ALL`). A NaN that they would have made at a hidden position is lost.
_ANY = frozenset({"dot_general", "mul"})
_FIRST = _MOVES | {"abs", "div", "neg", "reduce_sum", "square", "tanh"}
_ALL = frozenset({"add", "add_any", "max", "min", "select_n", "sub"})
_ROUNDING = 1.05  # widens a matrix product's bound to cover rounding, even in bfloat16


class _Range(NamedTuple):
    low: Any
    high: Any


def conditions(gate: Gate, top: Any, window: Window, producer: Producers) -> list[Any]:
    """Run-time predicates that hidden positions change nothing. `top` bounds the bias there."""
    return _Proof(gate, top, window, producer).conditions()


class _Proof:
    def __init__(self, gate: Gate, top: Any, window: Window, producer: Producers) -> None:
        self._gate, self._top, self._window, self._producer = gate, top, window, producer
        self._conditions: list[Any] = []
        self._range = functools.cache(self._bounded)
        self._is_zero = functools.cache(self._vanishes)
        self._is_masked = functools.cache(self._follows_gate)

    def conditions(self) -> list[Any]:
        window, region = self._window, self._window.region
        for op, tiling in region.masked.items():
            (result,), (axis,) = op.outputs, tiling.outputs
            if result in region.sums:
                is_proven = self._is_zero(op.inputs[op.inputs[0] is region.sums[result]])
            elif axis is not None:
                is_proven = result not in region.outputs or self._is_zero(result)
            elif op.name in ("reduce_max", "reduce_min"):
                low, high = (op.apply([x])[0] for x in self._operands(op)[0])
                found, is_proven = window.get(result), self._is_masked(op.inputs[0])
                self._conditions.append(high <= found if op.name == "reduce_max" else low >= found)
            else:
                is_proven = any(map(self._is_zero, op.inputs))
            if not is_proven:
                raise Unproven
        return [each.all() for each in self._conditions]

    def _follows_gate(self, value: Value) -> bool:
        op = self._window.producer.get(value)
        if op not in self._window.region.masked or self._window.tilings[op].outputs == (None,):
            return False
        return op is self._gate.op or any(map(self._is_masked, op.inputs))

    def _vanishes(self, value: Value) -> bool:
        if not self._is_masked(value):
            number = number_in(value, self._producer)
            return number is not None and bool(number == 0)
        op = self._window.producer[value]
        if op is self._gate.op:
            return self._gate.fill is not None and bool(self._gate.fill == 0)
        if op.name == "exp" and (self._gate.fill is None or self._gate.fill != 0):
            self._conditions.append(op.apply([self._operands(op)[0].high])[0] == 0)
            return True
        if op.name in _ANY:
            return any(map(self._is_zero, op.inputs))
        if op.name in _ALL:
            return all(map(self._is_zero, op.inputs[op.name == "select_n" :]))
        is_power = op.name == "integer_pow" and op.params["y"] > 0
        return (op.name in _FIRST or is_power) and self._is_zero(op.inputs[0])

    def _operands(self, op: Op, first: int = 0) -> list[_Range]:
        reaches = zip(op.inputs[first:], self._window.tilings[op].inputs[first:], strict=True)
        return [self._range(value, reach and reach.axis) for value, reach in reaches]

    def _bounded(self, value: Value, axis: int | None) -> _Range:
        """Lower and upper bounds on `value` at the hidden positions, with size 1 along `axis`."""
        window = self._window
        if axis is None:
            return _Range(window.get(value), window.get(value))
        if not is_float(value.dtype):
            raise Unproven
        if (op := window.maker(value, axis)) is None:
            low, high = -(most := abs(window.get(value)).max()), most
        else:
            low, high = self._at_gate() if op is self._gate.op else self._through(op)
        shape = changed(value.shape, axis, 1)
        return _Range(*(jnp.broadcast_to(x, shape).astype(value.dtype) for x in (low, high)))

    def _at_gate(self) -> _Range:
        gate = self._gate
        if gate.fill is not None:
            return _Range(gate.fill, gate.fill)
        reach = self._window.tilings[gate.op].inputs[gate.scores]
        scores = self._range(gate.op.inputs[gate.scores], reach and reach.axis)
        return _Range(-np.inf, scores.high + self._top)

    def _through(self, op: Op) -> _Range:
        def at(*operands: Any) -> Any:
            return run_alone(op, self._window.tilings[op], operands, 0, 1)

        if op.name == "select_n":
            return _hull([x for case in self._operands(op, 1) for x in case])
        if not op.inputs or op.name == "decode_blocks":
            raise Unproven
        a, *others = self._operands(op)
        if op.name in _RISING:
            return _Range(*(at(*ends) for ends in zip(a, *others, strict=True)))
        if op.name == "neg":
            return _Range(at(a.high), at(a.low))
        if op.name == "sub":
            return _Range(at(a.low, others[0].high), at(a.high, others[0].low))
        if op.name == "mul" or (op.name == "div" and self._window.tilings[op].inputs[1] is None):
            return _hull([at(x, y) for x in a for y in others[0]])
        if op.name == "dot_general":
            most = at(*(jnp.maximum(abs(x.low), abs(x.high)) for x in (a, *others))) * _ROUNDING
            return _Range(-most, most)
        raise Unproven


def _hull(ends: Sequence[Any]) -> _Range:
    return _Range(functools.reduce(jnp.minimum, ends), functools.reduce(jnp.maximum, ends))
