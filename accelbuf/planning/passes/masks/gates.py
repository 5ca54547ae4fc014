"""Finds *gates*, which apply a mask: a `where`, a very negative bias, or a factor of 0 or 1."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from accelbuf.dtypes import is_float
from accelbuf.planning.ir.graph import IDENTITY, Graph, Op, Value
from accelbuf.planning.ir.patterns import Producers, behind, number_in
from accelbuf.planning.ir.primitives import HASHES, LIGHT, PRODUCTS, REARRANGEMENTS, REDUCTIONS
from accelbuf.planning.rules.tilings import Tiling, along

SHORTEST = 1024  # the shortest masked axis on which skipping repays the cost of branching
_FAR = 1000  # a fill or bias of this magnitude may be a mask; `proofs.py` checks that it is
_SPARSE = 16  # a mask's source is cheap to scan if this many times smaller than the masked array
_NEAR = 8  # most operations searched between a bias and its `exp`, or back from a bias or scores
_APPLY = "select_n", "mul"
_EXPONENTIALS = "exp", "shifted_dot", "shifted_sum"
_MIXING = PRODUCTS | REDUCTIONS

Part = tuple[Value, int]  # a value, and an axis of it


class Test(NamedTuple):
    """A mask array. It hides a position along `axis` if all its elements there are `hiding`."""

    value: Value
    axis: int
    hiding: bool | float  # the flag that hides; for a bias, the sign that makes it very negative

    def level(self, mask: Any, axes: Any) -> Any:
        """Reduces over `axes`: to whether any element is visible, or to the greatest bias."""
        if isinstance(self.hiding, bool):  # on a CPU, `any` can be ten times slower than this
            return (mask != self.hiding).astype(np.uint8).max(axes) > 0
        return (self.hiding * mask).max(axes)

    def is_visible(self, level: Any) -> Any:
        return level if isinstance(self.hiding, bool) else ~(level <= -_FAR)


class Gate(NamedTuple):
    op: Op
    axis: int  # the masked axis of the operation's result
    tests: list[Test]  # a position is hidden if any one of these masks hides it
    fill: Any = None  # what a hidden element becomes; None if the mask is an additive bias
    scores: int = 0  # the position of the operand that a bias is added to


def gates_in(graph: Graph, producer: Producers) -> Iterator[Gate]:
    """Finds each masking operation, once for each long axis its mask varies on, longest first."""
    biased = _before_exponentials(graph, producer)
    for op in graph.ops:
        if op.name not in _APPLY and op not in biased:
            continue
        shape = op.outputs[0].shape
        if max(shape, default=0) < SHORTEST or not is_float(op.outputs[0].dtype):
            continue
        for at, hiding, fill in _masks(op, producer):
            for axis in sorted(range(len(shape)), key=shape.__getitem__)[::-1]:
                if shape[axis] >= SHORTEST and op.inputs[at].shape[axis:][:1] == (shape[axis],):
                    tests = _tests(Test(op.inputs[at], axis, hiding), producer)
                    tests = [x for x in tests if _is_mask(x, op, fill, producer)]
                    if tests and (fill is not None or _is_scored(op.inputs[1 - at], producer)):
                        yield Gate(op, axis, tests, fill, 1 - at)


def parts_read(op: Op, tiling: Tiling) -> list[Part]:
    return [(v, reach.axis) for v, reach in zip(op.inputs, tiling.inputs, strict=True) if reach]


def _before_exponentials(graph: Graph, producer: Producers) -> set[Op]:
    """The additions and subtractions shortly before an `exp`, which could apply a mask's bias."""
    found, latest = set[Op](), {op for op in graph.ops if op.name in _EXPONENTIALS}
    for _ in range(_NEAR):
        sources = (v for op in latest for v in op.inputs if v.type.size >= op.outputs[0].type.size)
        latest = {op for op in map(producer.get, sources) if op and op.name in LIGHT} - found
        found |= latest
    return {op for op in found if op.name in ("add", "sub")}


def _masks(op: Op, producer: Producers) -> Iterator[tuple[int, bool | float, Any]]:
    """For each operand that could be a mask: its position, the value that hides, and the fill."""
    if op.name == "select_n" and op.inputs[0].dtype == bool:
        for case, value in enumerate(op.inputs[1:]):
            fill = number_in(value, producer)
            if fill is not None and (fill == 0 or abs(fill) >= _FAR):
                yield 0, bool(case), fill
    for at, value in enumerate(op.inputs) if op.name != "select_n" else ():
        if op.name == "mul":
            source = behind(value, REARRANGEMENTS | {"convert_element_type"}, producer)
            yield from [(at, False, np.zeros((), value.dtype))] * (source.dtype == bool)
        elif op.name == "add" or at:
            yield at, 1.0 if op.name == "add" else -1.0, None


def _tests(test: Test, producer: Producers) -> list[Test]:
    """Traces a mask back to smaller ones: through broadcasts, and to each side of an `and`."""
    op, is_flag = producer.get(test.value), isinstance(test.hiding, bool)
    if op is None or not op.inputs:
        return [test]
    is_joined = is_flag and (op.name, test.hiding) in (("and", False), ("or", True))
    is_cast = op.name == "convert_element_type" and is_flag and op.inputs[0].dtype == bool
    is_negated = op.name == "not"
    if not (is_joined or is_cast or is_negated or op.name in REARRANGEMENTS - {"decode_blocks"}):
        return [test]
    if (tiling := along(op, test.value, test.axis)) is None:
        return [test]
    hiding = not test.hiding if is_negated else test.hiding
    return [x for part in parts_read(op, tiling) for x in _tests(Test(*part, hiding), producer)]


def _is_mask(test: Test, gate: Op, fill: Any, producer: Producers) -> bool:
    """Whether the array in `test` could hide long stretches, and is cheap to inspect.

    This rules out an activation's sign, dropout and a layer's own bias, which look like masks.
    """
    ops, leaves = _cone(test.value, test.axis, producer)
    if any(op.name in HASHES or op.name == "is_finite" for op in ops) or not leaves:
        return False
    if any(is_float(v.dtype) and v in producer and producer[v].name in _MIXING for v in leaves):
        return False
    few = max(gate.outputs[0].type.size // _SPARSE, 2 * test.value.shape[test.axis])
    stored = [v for v in leaves if v not in producer or producer[v].name != "iota"]
    dense = [value for value in stored if value.type.size > few]
    if fill is not None:
        return not any(fill == 0 or is_float(value.dtype) for value in dense)
    is_given = test.value not in producer or producer[test.value].name == IDENTITY
    is_vector = len(test.value.shape) < 3 and test.value.type.size in test.value.shape
    is_meant = is_bias(test.value, producer) or (is_given and gate.name == "add" and not is_vector)
    return is_meant and not any(v in producer and is_float(v.dtype) for v in dense if ops)


def is_bias(value: Value, producer: Producers) -> bool:
    """Whether `value` looks like a mask's bias: a recent `where` or `mul` has a huge constant."""
    ops = list(_just_before(value, producer))
    numbers = (number_in(v, producer) for op in ops if op.name in _APPLY for v in op.inputs)
    has_number = any(x is not None and is_float(x.dtype) and abs(x) >= _FAR for x in numbers)
    return has_number or any(v.hides for v in (value, *(v for op in ops for v in op.inputs)))


def _is_scored(value: Value, producer: Producers) -> bool:
    return any(op.name == "dot_general" for op in _just_before(value, producer))


def _just_before(value: Value, producer: Producers) -> Iterator[Op]:
    """The last few operations that lead to `value`, stopping at any that is not in `LIGHT`."""
    latest = {value}
    for _ in range(_NEAR):
        ops = [producer[v] for v in latest if v in producer]
        yield from ops
        light = (op for op in ops if op.name in LIGHT)
        latest = {v for op in light for v in op.inputs if v.shape and is_float(v.dtype)}


def _cone(value: Value, axis: int, producer: Producers) -> tuple[list[Op], list[Value]]:
    """The cheap operations that lead to `value`, and the arrays that make it vary along `axis`."""
    ops, leaves, stack = dict[Op, None](), list[Value](), [(value, axis)]
    while stack:
        value, axis = stack.pop()
        if (op := producer.get(value)) in ops:
            continue
        tiling = along(op, value, axis) if op and op.name in LIGHT else None
        if op is None or tiling is None or tiling.counts:
            leaves.append(value)
        else:
            ops[op] = None
            stack += parts_read(op, tiling)
    return list(ops), leaves
