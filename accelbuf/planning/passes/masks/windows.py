"""Traces a mask's region on one window of the masked axis."""

from collections.abc import Mapping
from typing import Any

from jax import lax

from accelbuf.planning.ir.graph import Op, Value
from accelbuf.planning.passes.masks.regions import Region
from accelbuf.planning.rules.tilings import run_alone


class Window:
    """Evaluates a region on `size` positions from `start`, computing each value on demand."""

    def __init__(self, region: Region, given: Mapping[Value, Any], start: Any, size: int) -> None:
        self.region, self.tilings, self.start, self.size = region, region.tilings, start, size
        self._given, self._known = given, dict[tuple[Value, int | None], Any]()
        self.producer = {v: op for op in (*self.tilings, *region.between) for v in op.outputs}

    def maker(self, value: Value, axis: int | None) -> Op | None:
        """The operation whose tiling gives `value` split along `axis` (None: reduced), if any."""
        op = self.producer.get(value)
        return op if op in self.tilings and self.tilings[op].outputs == (axis,) else None

    def get(self, value: Value, axis: int | None = None) -> Any:
        """The window of `value` along `axis`, or all of `value` if `axis` is None."""
        if value.literal is not None and axis is None:
            return value.literal
        if (value, axis) not in self._known:
            self._compute(value, axis)
        return self._known[value, axis]

    def _compute(self, value: Value, axis: int | None) -> None:
        if (op := self.maker(value, axis)) is not None:
            reaches = zip(op.inputs, self.tilings[op].inputs, strict=True)
            operands = [self.get(v, reach and reach.axis) for v, reach in reaches]
            found = run_alone(op, self.tilings[op], operands, self.start, self.size)
        elif axis is not None:
            found = self.sliced(self.get(value), axis)
        elif value in self._given:
            found = self._given[value]
        elif (op := self.producer[value]) in self.region.masked:
            raise Unproven  # an operation in `region.between` needs all of a masked array
        else:
            results = op.apply([self.get(each) for each in op.inputs])
            self._known.update(((v, None), x) for v, x in zip(op.outputs, results, strict=True))
            return
        self._known[value, axis] = found

    def sliced(self, array: Any, axis: int) -> Any:
        if self.size == array.shape[axis]:
            return array
        return lax.dynamic_slice_in_dim(
            array, self.start, self.size, axis, allow_negative_indices=False
        )


class Unproven(Exception):  # noqa: N818 (caught inside the package, never seen by users)
    """No rule shows that what lies outside a window changes nothing."""
