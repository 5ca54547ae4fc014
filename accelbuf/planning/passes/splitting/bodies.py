"""Runs the members of a fusion group on one tile, under a trace that becomes the loop's body."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from accelbuf.planning.ir.graph import Op, Value
from accelbuf.planning.ir.nodes import Unfit
from accelbuf.planning.passes.splitting.fusing import Part
from accelbuf.planning.passes.splitting.spans import Grid, Span, Stretch
from accelbuf.planning.rules.tilings import Tile, Tiling, changed


def inside(stretch: Stretch, length: int) -> Stretch:
    """Shifts and clips a stretch that may be out of bounds into an axis of that `length`."""
    size = min(stretch.size, length)
    return Stretch(min(max(stretch.start, 0), length - size), size)


class Iteration:
    """Traces a fusion group on tile `index`, or on the odd last tile, whose start is static."""

    def __init__(self, grid: Grid, index: Any, *, is_last: bool, first: Any) -> None:
        self._grid, self._index, self._is_last, self._first = grid, index, is_last, first
        self._known: defaultdict[Part, list[tuple[Span | None, Any]]] = defaultdict(list)
        self._starts: dict[tuple[int, int], Any] = {}  # cached, as tracing each start is slow

    def run(self, arrays: Sequence[Any], states: dict[Op, list[Any]]) -> None:
        """Runs the members on `arrays`, one for each of `grid.reads`. Updates folds' `states`."""
        for ((value, axis), span), array in zip(self._grid.reads, arrays, strict=True):
            aligned = (
                array if span is None or axis is None else self._aligned(array, value, axis, span)
            )
            self._known[value, axis].append((span, aligned))
        for op, tiling, span in self._grid.runs:
            if tiling is None or span is None:
                results = op.apply([self.fetch(value, None, None) for value in op.inputs])
                self._known[op.outputs[0], None].append((None, results[0]))
            else:
                self._run_tile(op, tiling, span, states)

    def fetch(self, value: Value, axis: int | None, span: Span | None) -> Any:
        if span is None or axis is None:
            return self._known[value, None][0][1] if value.literal is None else value.literal
        held, array = next(
            item for item in self._known[value, axis] if item[0] and item[0].holds(span)
        )
        assert held is not None
        have, want = self._stretch(held), self._stretch(span)
        if have == want:
            return array
        return lax.slice_in_dim(array, want.start - have.start, want.end - have.start, axis=axis)

    def _run_tile(self, op: Op, tiling: Tiling, span: Span, states: dict[Op, list[Any]]) -> None:
        operands = [
            None if at in tiling.seeds else self.fetch(v, r and r.axis, r and span.through(r))
            for at, (v, r) in enumerate(zip(op.inputs, tiling.inputs, strict=True))
        ]
        tile = Tile(op, tiling, operands, self.start(span), self._stretch(span).size, self._first)
        with op.traced():
            if tiling.fold is not None:
                old = states[op]
                new, made = tiling.fold.merge(tile, old)
                _check(op, new, _forms(old))
                states[op] = list(new)
            else:
                assert tiling.run is not None
                made = tiling.run(tile)
        parts = [
            (v, axis)
            for v, axis in zip(op.outputs, tiling.outputs, strict=True)
            if axis is not None
        ]
        _check(op, made, [(changed(v.shape, axis, tile.size), v.dtype) for v, axis in parts])
        for part, array in zip(parts, made, strict=True):
            self._known[part].append((span, array))

    def _stretch(self, span: Span) -> Stretch:
        return span.last if self._is_last else span.usual

    def start(self, span: Span) -> Any:
        if self._is_last:
            return span.last.start
        if (key := (span.step, span.usual.start)) not in self._starts:
            self._starts[key] = self._index * span.step + span.usual.start
        return self._starts[key]

    def _aligned(self, array: Any, value: Value, axis: int, span: Span) -> Any:
        """Undoes the shift that `inside` gave a read. Out-of-bounds elements are arbitrary."""
        length, size, read = value.shape[axis], self._stretch(span).size, array.shape[axis]
        ends = [0] if self._is_last else [0, (self._grid.count - 1) * span.step]
        starts = [self._stretch(span).start + end for end in ends]
        shifts = [start - inside(Stretch(start, size), length).start for start in starts]
        before = min(max(-min(shifts), 0), size)
        after = min(max(max(shifts) + size - read, 0), size)
        if not (before or after):
            return array
        config = changed(((0, 0, 0),) * array.ndim, axis, (before, after, 0))
        padded, start = lax.pad(array, np.zeros((), array.dtype), config), self.start(span)
        at = jnp.clip(
            before + start - jnp.clip(start, 0, length - read), 0, before + read + after - size
        )
        return lax.dynamic_slice_in_dim(padded, at, size, axis, allow_negative_indices=False)


def _forms(arrays: Sequence[Any]) -> list[tuple[Any, Any]]:
    return [(aval.shape, aval.dtype) for aval in map(jax.typeof, arrays)]


def _check(op: Op, arrays: Sequence[Any], forms: Sequence[tuple[Any, Any]]) -> None:
    """Raises `Unfit` if a tile has the wrong shape or dtype: its values would be wrong too."""
    if _forms(arrays) != list(forms):
        need = sum(value.nbytes for value in op.inputs + op.outputs)
        raise Unfit(op, need, "its tiles do not have the shapes that they should")
