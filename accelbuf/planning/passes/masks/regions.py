"""Finds a mask's *region*: the operations around it that can run on a window of the masked axis."""

import heapq
from collections.abc import Mapping
from typing import NamedTuple

from accelbuf.dtypes import is_float
from accelbuf.planning.ir.graph import Op, Value
from accelbuf.planning.ir.primitives import LIGHT, REARRANGEMENTS
from accelbuf.planning.passes.masks.gates import Gate, parts_read
from accelbuf.planning.passes.rewriting import Surroundings
from accelbuf.planning.rules.splits import is_repeatable
from accelbuf.planning.rules.tilings import Tiling, along

_MOST_OPERATIONS = 160
_ENDS = frozenset({"dot_general", "reduce_max", "reduce_min", "reduce_sum"})


class Region(NamedTuple):
    masked: dict[Op, Tiling]  # the masking operation and its readers, up to the reductions
    sources: dict[Op, Tiling]  # producers of `masked`'s operands; copied into the region, not moved
    between: list[Op]  # operations from a reduction over the masked axis to a later masked one
    sums: dict[Value, Value]  # from each result that adds to an accumulator, to that accumulator
    outputs: list[Value]
    ops: list[Op]  # `masked`, `sources` and `between`, in running order

    @property
    def tilings(self) -> dict[Op, Tiling]:
        return self.sources | self.masked

    def leaves(self) -> list[Value]:
        """The arrays that a window is sliced from."""
        made = {op.outputs[0] for op in self.tilings}
        read = (v for op, tiling in self.tilings.items() for v, _ in parts_read(op, tiling))
        return [value for value in dict.fromkeys(read) if value not in made]


def region_of(gate: Gate, around: Surroundings, *, with_products: bool) -> Region | None:
    """The region around a gate, or None. `with_products` includes the product that is masked."""
    masked, sums = _after(gate, around)
    if not masked or len(masked) > _MOST_OPERATIONS:
        return None
    if (between := _between(masked, around)) is None:
        return None
    moved = {*masked, *between}
    outputs = [
        value
        for op in around.in_order(moved)
        for value in op.outputs
        if value in around.outputs or not moved.issuperset(around.readers[value])
    ]
    sources = _before(masked, around, with_products)
    return Region(masked, sources, between, sums, outputs, around.in_order({*sources, *moved}))


def _after(gate: Gate, around: Surroundings) -> tuple[dict[Op, Tiling], dict[Value, Value]]:
    first = along(gate.op, gate.op.outputs[0], gate.axis)
    masked, sums = {gate.op: first} if first else {}, dict[Value, Value]()
    stack = list(masked)
    while stack and len(masked) <= _MOST_OPERATIONS:
        op = stack.pop()
        (value,), (axis,) = op.outputs, masked[op].outputs
        readers = around.readers[value] if axis is not None else []
        # A product that keeps the masked axis is a gradient. It ends the region unless summed.
        if op.name == "dot_general":
            is_summed = len(readers) == 1 and readers[0].name in ("add", "add_any")
            readers = readers if is_summed and value not in around.outputs else []
        for reader in (x for x in readers if x not in masked and is_repeatable(x)):
            tiling = along(reader, value, axis or 0)
            if tiling is None or not (tiling.keeps_apart or reader.name in _ENDS):
                continue
            if op.name != "dot_general":
                masked[reader] = tiling
                stack.append(reader)
            elif (total := reader.inputs[reader.inputs[0] is value]).shape == value.shape:
                masked[reader], sums[reader.outputs[0]] = tiling, total
    return masked, sums


def _between(masked: Mapping[Op, Tiling], around: Surroundings) -> list[Op] | None:
    """The unmasked operations on paths between masked ones. None if any is impure, or too many.

    There are too many when, say, the rest of a model lies between a layer and its gradient.
    """
    first, last = (f(map(around.positions.__getitem__, masked)) for f in (min, max))
    reached, later = set[Value](), list[Op]()
    for op in around.graph.ops[first : last + 1]:
        if op in masked or not reached.isdisjoint(op.inputs):
            reached.update(op.outputs)
            later.append(op)
        if len(later) > 4 * _MOST_OPERATIONS:
            return None
    needed, between = set[Value](), list[Op]()
    for op in reversed(later):
        if op in masked or not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            between += [] if op in masked else [op]
    is_plain = len(between) <= _MOST_OPERATIONS and all(map(is_repeatable, between))
    return between[::-1] if is_plain else None


def _before(
    masked: Mapping[Op, Tiling], around: Surroundings, with_products: bool
) -> dict[Op, Tiling]:
    """The producers of the masked operations' operands that can run on the window too.

    They are visited last to first, so it is known by then whether anything else reads a result.
    """
    sources, queue = dict[Op, Tiling](), list[tuple[int, int, bool]]()

    def offer(op: Op, tiling: Tiling, may_multiply: bool) -> None:
        for value, axis in parts_read(op, tiling):
            if (maker := around.producer.get(value)) and maker not in masked:
                heapq.heappush(queue, (-around.positions[maker], axis, may_multiply))

    for op, tiling in masked.items():
        offer(op, tiling, with_products and op.name != "dot_general")
    while queue and len(sources) < _MOST_OPERATIONS:
        position, axis, may_multiply = heapq.heappop(queue)
        op = around.graph.ops[-position]
        is_wanted = op.name in LIGHT or (may_multiply and op.name == "dot_general")
        if op in sources or not (is_wanted and is_repeatable(op)):
            continue
        value, readers = op.outputs[0], around.readers[op.outputs[0]]
        is_private = value not in around.outputs and all(
            x in masked or x in sources for x in readers
        )
        is_exact = op.name in REARRANGEMENTS or not is_float(value.dtype) or op.remat
        found = along(op, value, axis) if is_private or is_exact else None
        if found is not None and found.keeps_apart:
            sources[op] = found
            offer(op, found, may_multiply and op.name != "dot_general")
    return sources
