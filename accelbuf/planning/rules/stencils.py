"""Recognises a loop's body as a stencil along one axis, and runs it on a shorter grid.

Away from its ends, a stencil does the same at every position, from neighbours within a bounded
distance. At the ends it may do anything with what lies near either end: wrap round, hold a value,
or pad. So it can run with a stretch of the middle taken out, and is wrong only near the gap.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from accelbuf.planning.ir.graph import Graph, Op, Value
from accelbuf.planning.rules.splits import true_tilings
from accelbuf.planning.rules.tilings import Reach, Tile, Tiling, changed
from accelbuf.planning.rules.updates import update_of

_SHIFTING = frozenset({"concatenate", "conv_general_dilated", "pad", "slice"})
_SHIFTING |= {"reduce_window", "reduce_window_max", "reduce_window_min", "reduce_window_sum"}
_NEAR = 8  # boundary handling may reach at most 1 / _NEAR of the grid's length from an end


class NoStencil(Exception):  # noqa: N818 (caught inside the package, never seen by users)
    pass


class _Grid(NamedTuple):
    """Position `i` of a value depends on positions `i + low` to `i + high` of the carried grids."""

    axis: int | None  # the grid axis; None for a short value that was sliced from near an end
    low: int = 0
    high: int = 0
    margin: int = 0  # within this distance of an end, boundary handling may break the pattern


class Stencil:
    """A loop body as a stencil, or else `NoStencil`. `grids` maps each carried grid to its axis."""

    def __init__(self, body: Graph, grids: dict[Value, int], varying: Sequence[Value]) -> None:
        self.body, self.length = body, next(v.shape[axis] for v, axis in grids.items())
        self.known = {value: _Grid(axis) for value, axis in grids.items()}
        # Grid-sized operands that no iteration changes, each with its grid axis.
        self.fields: dict[tuple[Value, int], None] = {}
        self._producer, self._varying = body.producers(), set(varying)
        # The tiling along the grid axis of each operation that produces a grid-sized value.
        self._tilings: dict[tuple[Op, int | None], Tiling | None] = {}
        for op in body.ops:
            if not self._varying.isdisjoint(op.inputs):
                self._varying.update(op.outputs)
            if any(value in self.known for value in op.inputs):
                self._follow(op)

    def run(self, known: dict[tuple[Value, int | None], Any], length: int) -> list[Any]:
        """Evaluates the body on a grid of `length`. `known` holds its inputs and the `fields`."""
        cut = self.length - length

        def get(value: Value, axis: int | None) -> Any:
            if (key := self._key(value, axis)) not in known:
                if value.literal is not None:
                    return value.literal
                op, operands = self._producer[value], [get(*x) for x in self._operands(*key)]
                made = self._shortened(op, self._tilings.get((op, key[1])), operands, cut)
                known.update(((v, key[1]), x) for v, x in zip(op.outputs, made, strict=True))
            return known[key]

        for op in self.body.ops:  # in order, so that `get` never recurses deeply
            if op.outputs and op.outputs[0] in self.known:
                get(op.outputs[0], None)
        return [get(value, None) for value in self.body.outputs]

    def whole_inputs(self) -> set[Value]:
        """The body's inputs that are used whole, and are not shortened along the grid axis."""
        stack: list[tuple[Value, int | None]] = [(value, None) for value in self.body.outputs]
        seen = set()
        while stack:
            if (key := self._key(*stack.pop())) not in seen and key not in self.fields:
                seen.add(key)
                stack += self._operands(*key) if key[0] in self._producer else ()
        return {value for value, axis in seen if axis is None}.intersection(self.body.inputs)

    def _key(self, value: Value, axis: int | None) -> tuple[Value, int | None]:
        return value, self.known[value].axis if value in self.known else axis

    def _operands(self, value: Value, axis: int | None) -> list[tuple[Value, int | None]]:
        op = self._producer[value]
        reaches = (
            tiling.inputs if (tiling := self._tilings.get((op, axis))) else (None,) * len(op.inputs)
        )
        pairs = zip(op.inputs, reaches, strict=True)
        return [(v, r.axis if r and self._is_long(v, r.axis) else None) for v, r in pairs]

    def _is_long(self, value: Value, axis: int) -> bool:
        return 2 * value.shape[axis] > self.length

    def _follow(self, op: Op) -> None:
        grids = [(at, self.known[v]) for at, v in enumerate(op.inputs) if v in self.known]
        margin = max(grid.margin for _, grid in grids)
        at, axis = next(((at, g.axis) for at, g in grids if g.axis is not None), (0, None))
        if axis is None:
            self.known.update(dict.fromkeys(op.outputs, _Grid(None, margin=margin)))
            return
        is_update = update_of(op) is not None
        tiling, spread = (
            self._update(op, at, axis) if is_update else (self._tiling(op, at, axis), 0)
        )
        low, high = [], []
        for value, reach in zip(op.inputs, tiling.inputs, strict=True):
            grid = self.known.get(value)
            if reach is None:
                self._require(grid is None or (is_update and grid.axis is None))
            elif not self._is_long(value, reach.axis):
                self._require(op.name == "concatenate")
                spread = max(spread, _depth(-reach.offset, value.shape[reach.axis], tiling.length))
            elif grid is None:
                self._lengthen(value, reach.axis)
            else:
                self._require(grid.axis == reach.axis)
                low.append(grid.low + reach.offset)
                high.append(grid.high + reach.offset + int(reach.window) - 1)
            if reach and self._is_long(value, reach.axis) and 2 * tiling.length > self.length:
                after = (
                    reach.offset + tiling.length + int(reach.window) - 1 - value.shape[reach.axis]
                )
                spread = max(spread, abs(reach.offset), abs(after))
        made = _Grid(tiling.outputs[0], min(low), max(high), margin + spread)
        if 2 * tiling.length <= self.length:
            self._require(op.name == "slice")
            depth = _depth(
                op.params["start_indices"][axis], tiling.length, op.inputs[0].shape[axis]
            )
            made = _Grid(None, margin=margin + depth + max(-grids[0][1].low, grids[0][1].high, 0))
        self._require(made.margin * _NEAR <= self.length)
        self._tilings[op, made.axis] = tiling
        self.known.update(dict.fromkeys(op.outputs, made))

    def _tiling(self, op: Op, at: int, axis: int) -> Tiling:
        found = (
            tiling for tiling in true_tilings(op) if (r := tiling.inputs[at]) and r.axis == axis
        )
        tiling = next((tiling for tiling in found if _is_even(tiling)), None)
        if tiling is None or op.effectful or (tiling.shifts and op.name not in _SHIFTING):
            raise NoStencil
        return tiling

    def _update(self, op: Op, at: int, axis: int) -> tuple[Tiling, int]:
        """The tiling for an update of one window at a constant place, and its depth from an end."""
        target, is_scatter = op.inputs[0], op.name != "dynamic_update_slice"
        given, starts = (
            (op.inputs[2], op.inputs[1:2]) if is_scatter else (op.inputs[1], op.inputs[2:])
        )
        gone = op.params["dimension_numbers"].inserted_window_dims if is_scatter else ()
        kept = [own for own in range(len(target.shape)) if own not in gone]
        self._require(len(given.shape) == len(kept) and all(v.literal is not None for v in starts))
        axis = kept[axis] if at else axis
        start, size = _start(op, axis), given.shape[kept.index(axis)] if axis in kept else 1
        self._require(0 <= start <= target.shape[axis] - size)
        reaches: list[Reach | None] = [Reach(axis), *[None] * (len(op.inputs) - 1)]
        if 2 * size > self.length:
            reaches[1 + is_scatter] = Reach(kept.index(axis), 1, -start)
        depth = 0 if 2 * size > self.length else _depth(start, size, target.shape[axis])
        return Tiling(target.shape[axis], tuple(reaches), (axis,), True, None), depth

    def _lengthen(self, value: Value, axis: int) -> None:
        """Records how to shorten a grid-sized operand that does not depend on the carried grids."""
        op = self._producer.get(value)
        tilings = (tiling for tiling in true_tilings(op) if tiling.outputs[0] == axis) if op else ()
        tiling = next(
            (tiling for tiling in tilings if _is_even(tiling) and not tiling.shifts), None
        )
        is_level = op is not None and op.name == "broadcast_in_dim"
        if op is None or tiling is None or not (is_level or value in self._varying):
            self._require(value not in self._varying and value.shape[axis] <= self.length)
            self.fields[value, axis] = None
        elif (op, axis) not in self._tilings:
            self._tilings[op, axis] = tiling
            for operand, reach in zip(op.inputs, tiling.inputs, strict=True):
                if reach is not None:
                    self._lengthen(operand, reach.axis)

    def _shortened(
        self, op: Op, tiling: Tiling | None, operands: list[Any], cut: int
    ) -> Sequence[Any]:
        def moved(position: Any) -> Any:
            return position - cut if 2 * position > self.length else position

        if tiling is None or (op.name in _SHIFTING and op.name != "slice"):
            return op.apply(operands)
        axis = tiling.outputs[0] or 0
        if op.name == "slice":
            keys = ("start_indices", "limit_indices")
            bounds = {
                key: changed(op.params[key], axis, moved(op.params[key][axis])) for key in keys
            }
            return op.apply(operands, {**op.params, **bounds})
        if tiling.run is not None:
            return tiling.run(Tile(op, tiling, operands, 0, tiling.length - cut))
        if op.name == "dynamic_update_slice":
            start = np.asarray(moved(_start(op, axis)), op.inputs[2 + axis].dtype)
            return op.apply(changed(operands, 2 + axis, start))
        is_axis = np.equal(op.params["dimension_numbers"].scatter_dims_to_operand_dims, axis)
        starts = np.where(is_axis, moved(_start(op, axis)), op.inputs[1].literal)
        return op.apply(changed(operands, 1, starts.astype(op.inputs[1].dtype)))

    @staticmethod
    def _require(holds: bool) -> None:
        if not holds:
            raise NoStencil


def _depth(start: int, size: int, length: int) -> int:
    """How far a short slice of an axis extends inwards from the nearer end."""
    return int(min(start + size, length - start))


def _is_even(tiling: Tiling) -> bool:
    """Whether a tiling computes the same thing at every position, with a stride of 1."""
    is_plain = tiling.run is not None and not (tiling.fold or tiling.counts or tiling.grain > 1)
    return (
        is_plain
        and len(set(tiling.outputs)) == 1
        and all(r.stride == 1 for r in tiling.inputs if r)
    )


def _start(op: Op, axis: int) -> int:
    if op.name == "dynamic_update_slice":
        return int(op.inputs[2 + axis].literal)
    indexed = list(op.params["dimension_numbers"].scatter_dims_to_operand_dims)
    return int(np.asarray(op.inputs[1].literal)[indexed.index(axis)]) if axis in indexed else 0
