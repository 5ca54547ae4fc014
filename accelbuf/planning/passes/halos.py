"""Runs many iterations of a stencil on each tile, with a halo wide enough for all of them."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from accelbuf.planning.ir.control import Scan
from accelbuf.planning.ir.graph import Graph, Op, Value, identity
from accelbuf.planning.ir.opening import without_calls
from accelbuf.planning.passes.simplifying import simplified
from accelbuf.planning.passes.splicing import spliced
from accelbuf.planning.passes.splitting import lookups
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.splits import is_repeatable
from accelbuf.planning.rules.stencils import NoStencil, Stencil
from accelbuf.planning.rules.tilings import Reach, Tile, Tiling, rule, tiling
from accelbuf.planning.rules.updates import update_of

_MOST_PASSES = 64


class _Sweep(NamedTuple):
    """Several iterations of a stencil's `scan`, run on a tile at once.

    Its operands are the grids (large carries), the fields (constants tiled likewise), and the rest.
    """

    scan: Scan
    stencil: Stencil
    grids: tuple[int, ...]  # the positions of the grids among the scan's carries
    axis: int
    iterations: int
    halo: int

    @property
    def axes(self) -> list[int]:
        return [self.axis] * len(self.grids) + [axis for _, axis in self.stencil.fields]

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        """Runs the iterations on grids of any length, and gives all the final carries."""
        scan, stencil, count = self.scan, self.stencil, len(self.grids)
        grids, small = arrays[:count], iter(arrays[len(self.axes) :])
        length = grids[0].shape[self.axis]
        fixed: dict[Any, Any] = {
            (value, axis): lax.slice_in_dim(
                x, 0, value.shape[axis] + length - stencil.length, 1, axis
            )
            for (value, axis), x in zip(stencil.fields, arrays[count:], strict=False)
        }
        constants, carried, stacked = scan.parts(stencil.body.inputs)
        needed = stencil.whole_inputs()
        shared: dict[Any, Any] = {
            (value, None): next(small) for value in constants if value in needed
        }
        start = [
            grids[self.grids.index(at)] if at in self.grids else next(small)
            for at in range(len(carried))
        ]
        keys = [(v, self.axis if at in self.grids else None) for at, v in enumerate(carried)]

        def iteration(carry: list[Any], items: list[Any]) -> tuple[list[Any], None]:
            own = zip([*keys, *((value, None) for value in stacked)], carry + items, strict=True)
            return stencil.run({**fixed, **shared, **dict(own)}, length), None

        return lax.scan(iteration, start, list(small), self.iterations)[0]


def with_wide_halos(graph: Graph, costs: Costs) -> Graph:
    found = {op: new for op in graph.ops if op.name == "scan" and (new := _in_sweeps(op, costs))}
    return graph.rewritten(found.get) if found else graph


def _in_sweeps(op: Op, costs: Costs) -> list[Op] | None:
    scan = Scan.of(op)
    carries = scan.parts(op.inputs)[1]
    grids = tuple(at for at, value in enumerate(carries) if value.nbytes > costs.negligible)
    is_plain = not any(v.opaque or v.type.is_sharded or v.type.element.is_key for v in op.outputs)
    if not costs.is_tight(2 * sum(carries[at].nbytes for at in grids)) or scan.length < 2:
        return None
    if scan.reverse or len(op.outputs) > scan.carried or not (is_plain and is_repeatable(op)):
        return None
    body = simplified(without_calls(scan.body))
    sweeps = (
        _sweep(scan, body, grids, axis, costs) for axis in range(len(carries[grids[0]].shape))
    )
    sweep = next(filter(None, sweeps), None)
    return None if sweep is None else _replacement(op, sweep)


def _sweep(
    scan: Scan, body: Graph, grids: tuple[int, ...], axis: int, costs: Costs
) -> _Sweep | None:
    _, carried, stacked = scan.parts(body.inputs)
    if len({carried[at].shape[axis : axis + 1] for at in grids}) > 1:
        return None
    try:
        stencil = Stencil(body, {carried[at]: axis for at in grids}, [*carried, *stacked])
    except NoStencil:
        return None
    made = [stencil.known.get(value) for value in body.outputs]
    if any((grid and grid.axis) != axis if at in grids else grid for at, grid in enumerate(made)):
        return None
    reach = max(max(-grid.low, grid.high) for grid in made if grid)
    if not reach or any(value.nbytes > costs.large for value in stencil.whole_inputs()):
        return None  # a body that reads no neighbours needs no halo to be tiled
    long = [*(carried[at] for at in grids), *(value for value, _ in stencil.fields)]
    row = sum(value.nbytes for value in long) / stencil.length
    widest = min(costs.halo / row, stencil.length / 8)
    margin = max(grid.margin for grid in made if grid)
    most = int(widest - margin) // reach
    if most < 2 or scan.length > most * _MOST_PASSES:
        return None
    iterations = math.ceil(scan.length / math.ceil(scan.length / most))
    return _Sweep(scan, stencil, grids, axis, iterations, margin + iterations * reach)


def _replacement(op: Op, sweep: _Sweep) -> list[Op]:
    scan, stencil = sweep.scan, sweep.stencil
    constants, carry, stacked = scan.parts(op.inputs)
    own = stencil.body.inputs[: scan.shared]
    making = Graph(own, stencil.body.ops, [value for value, _ in stencil.fields]).pruned()
    fields = [Value(value.type.resized(axis, stencil.length)) for value, axis in stencil.fields]

    def padded(*arrays: Any) -> list[Any]:
        pairs = zip(making.evaluate(*arrays), fields, strict=True)
        return [
            jnp.pad(x, [(0, a - b) for a, b in zip(v.shape, x.shape, strict=True)])
            for x, v in pairs
        ]

    ops = spliced(padded, constants, fields, op) if fields else []
    needed = stencil.whole_inputs()
    shared = [v for v, inner in zip(constants, own, strict=True) if inner in needed]
    for first in range(0, scan.length, sweep.iterations):
        this = sweep._replace(iterations=min(sweep.iterations, scan.length - first))
        items = [Value(value.type.resized(0, this.iterations)) for value in stacked]
        if items:
            ops += spliced(functools.partial(_items, first, this.iterations), stacked, items, op)
        grids = [carry[at] for at in sweep.grids]
        small = [value for at, value in enumerate(carry) if at not in sweep.grids]
        inputs = (*grids, *fields, *shared, *small, *items)
        middles = tuple(Value(op.outputs[at].type) for at in sweep.grids)
        carry = [value.fresh() for value in op.outputs]
        ops.append(
            Op("sweep", inputs, middles, None, {"sweep": this}, op.context, op.source, _middles)
        )
        for each in spliced(functools.partial(_with_ends, this), [*middles, *inputs], carry, op):
            is_paste = each.name == "dynamic_update_slice" and update_of(each) is not None
            ops += lookups.put(each, {}) if is_paste else [each]
    return [*ops, *map(identity, carry, op.outputs)]


def _items(first: int, count: int, *stacked: Any) -> list[Any]:
    return [x[first : first + count] for x in stacked]


def _middles(*arrays: Any, sweep: _Sweep) -> list[Any]:
    """The grids after the sweep. Elements within a halo's width of either end may be wrong."""
    made = sweep.run(arrays)
    return [made[at] for at in sweep.grids]


@rule("sweep", params="sweep")
def _with_halos(op: Op) -> Iterator[Tiling]:
    sweep: _Sweep = op.params["sweep"]

    def run(tile: Tile) -> list[Any]:
        made = tile.bind()
        return [
            lax.slice_in_dim(x, sweep.halo, sweep.halo + tile.size, 1, sweep.axis) for x in made
        ]

    reaches = [Reach(axis, 1, -sweep.halo, 2 * sweep.halo + 1) for axis in sweep.axes]
    whole = [None] * (len(op.inputs) - len(reaches))
    yield tiling(op, [*reaches, *whole], sweep.axis, run, least=2 * sweep.halo)


def _with_ends(sweep: _Sweep, *arrays: Any) -> list[Any]:
    """Sweeps the grid's two ends as one short grid, and writes them over the tiled result."""
    count, halo, length = len(sweep.grids), sweep.halo, sweep.stencil.length
    middles, long, small = arrays[:count], arrays[count:], arrays[count + len(sweep.axes) :]

    def ends(x: Any, axis: int) -> Any:
        halves = (lax.slice_in_dim(x, at, at + 3 * halo, 1, axis) for at in (0, length - 3 * halo))
        return lax.concatenate(list(halves), axis)

    made = sweep.run([*map(ends, long, sweep.axes), *small])
    for at, middle in zip(sweep.grids, middles, strict=True):
        first, last = (
            lax.slice_in_dim(made[at], x, x + halo, 1, sweep.axis) for x in (0, 5 * halo)
        )
        whole = lax.dynamic_update_slice_in_dim(middle, first, 0, sweep.axis)
        made[at] = lax.dynamic_update_slice_in_dim(whole, last, length - halo, sweep.axis)
    return made
